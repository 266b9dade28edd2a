"""Compiles the steps of a model, and takes many in one loop, which may be one kernel."""

import contextlib
import contextvars
import inspect
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from gradsmith._tf import epochs, inlining, views
from gradsmith._tf.epochs import Run

# Keras's progress bar moves about so often, and Ctrl-C waits no longer.
_SECONDS_A_RUN = 0.05
_MAX_GROWTH = 16

# The view whose `fit` or `evaluate` is the innermost at work, and its phase if it may take Runs.
_AT_WORK: contextvars.ContextVar[tuple[Any, str | None]] = contextvars.ContextVar(
    "at_work", default=(None, None)
)


class _MadeFromData(Exception):
    """A variable starts as a tensor of the step, which only Keras's own first call can give it."""


def _unless_from_data(create: Callable[..., Any], **options: Any) -> Any:
    if tf.is_symbolic_tensor(options.get("initial_value")):
        raise _MadeFromData
    return create(**options)


class Steps:
    """Stands for Keras's function of an iterator, and takes a Run too.

    The same code takes any number of steps, so results do not depend on how long a run is.
    """

    def __init__(self, model: Any, phase: str, usual: Callable[[Any], Any]) -> None:
        self._model, self._phase, self._usual = model, phase, usual
        self._loops: dict[str, Any] = {}
        # So many steps fit in a run, to judge by the latest.
        self._length = 1

    def next_length(self) -> int:
        """Keras looks at the flag that stops it only between runs."""
        flag = "stop_training" if self._phase == "train" else "stop_evaluating"
        is_stepwise = self._one_by_one in self._loops.values()  # Then a step may set the flag.
        return 1 if is_stepwise or getattr(self._model, flag, False) else self._length

    def __call__(self, given: Any) -> Any:
        if not isinstance(given, Run):
            return self._usual(given)
        batch = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), given.batches)
        if (key := repr(batch)) not in self._loops:
            self._loops[key] = self._loop(batch)
        start = time.perf_counter()
        logs = self._loops[key](given.batches, tf.constant(given.start), tf.constant(given.stop))
        fitting = int((given.stop - given.start) * _SECONDS_A_RUN / (time.perf_counter() - start))
        if given.stop - given.start == self._length or fitting > self._length:
            self._length = min(max(fitting, 1), _MAX_GROWTH * self._length)
        return logs

    def _step(self, batch: Any) -> Any:
        step = getattr(self._model, f"{self._phase}_step")
        return self._model.distribute_strategy.run(step, args=(batch,))

    def _logs(self, batch: Any) -> Any:
        """The types of what a step returns, or None if it cannot be the body of a loop."""

        # This also makes the variables that a first step makes, which a loop could not.
        def step(batch: Any) -> Any:
            with tf.variable_creator_scope(_unless_from_data):
                return self._step(batch)

        try:
            with inlining.inlined():
                traced = tf.function(step, autograph=False).get_concrete_function(batch)
        except _MadeFromData:
            return None
        whole = traced.graph.as_graph_def()
        nodes = itertools.chain(whole.node, *(x.node_def for x in whole.library.function))
        logs = tf.nest.map_structure(tf.type_spec_from_value, traced.structured_outputs)
        is_fixed = all(
            type(x) is tf.TensorSpec and x.shape.is_fully_defined() for x in tf.nest.flatten(logs)
        )
        return logs if is_fixed and not any("PyFunc" in node.op for node in nodes) else None

    def _loop(self, batch: Any) -> Any:
        if not _has_usual_steps(self._model, self._phase) or (logs := self._logs(batch)) is None:
            return self._one_by_one

        def steps(batches: Any, start: tf.Tensor, stop: tf.Tensor) -> Any:
            def step(i: tf.Tensor, _: Any) -> Any:
                found = self._step(tf.nest.map_structure(lambda x: tf.gather(x, i), batches))
                return i + 1, tf.nest.map_structure(tf.convert_to_tensor, found)

            none = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), logs)
            return tf.while_loop(lambda i, _: i < stop, step, (start, none), parallel_iterations=1)[
                1
            ]

        rows = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape], x.dtype), batch)
        bound = tf.TensorSpec((), tf.int32)
        return self._model._compiler.function(
            steps, input_signature=[rows, bound, bound], autograph=False
        )

    def _one_by_one(self, batches: Any, start: tf.Tensor, stop: tf.Tensor) -> Any:
        for i in range(start, stop):
            logs = self._usual(epochs.iterator_of(batches, i))
        return logs


def _is_distributed(model: Any) -> bool:
    default = None if tf.distribute.has_strategy() else tf.distribute.get_strategy()
    return model.distribute_strategy is not default


def _has_usual_steps(model: Any, phase: str) -> bool:
    """Whether a model goes through an epoch as Keras's own class does, in a plain graph."""
    names = f"make_{phase}_function", "fit" if phase == "train" else "evaluate"
    return (
        all(getattr(model.__class__, name) is getattr(keras.Model, name) for name in names)
        and not (model.run_eagerly or model.jit_compile or _is_distributed(model))
        and isinstance(getattr(model, f"{phase}_function"), Steps | None)
    )


class CompiledSteps(views.ModelView):
    __slots__ = ()

    def make_train_function(self, *args: Any, **kwargs: Any) -> Any:
        return self._make("train", args, kwargs)

    def make_test_function(self, *args: Any, **kwargs: Any) -> Any:
        return self._make("test", args, kwargs)

    def make_predict_function(self, *args: Any, **kwargs: Any) -> Any:
        return self._make("predict", args, kwargs)

    def _make(self: Any, phase: str, args: Any, kwargs: Any) -> Any:
        make, name = getattr(self._of, f"make_{phase}_function"), f"{phase}_function"
        # Replicas are traced on threads of their own, where each compiles the model's `call`.
        if _is_distributed(self):
            return make(self, *args, **kwargs)
        before = getattr(self, name, None)
        with views.in_place_of_tf_function(self._compiler.function):
            result = make(self, *args, **kwargs)
        is_new = getattr(self, name) is not before
        if is_new and phase != "predict" and isinstance(self, keras.Model):
            setattr(self, name, Steps(self, phase, getattr(self, name)))
        return result

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        with self._at_work("train", keras.Model.fit, args, kwargs):
            return self._of.fit(self, *args, **kwargs)  # type: ignore[attr-defined]

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._at_work("test", keras.Model.evaluate, args, kwargs):
            return self._of.evaluate(self, *args, **kwargs)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _at_work(self, phase: str, method: Any, args: Any, kwargs: Any) -> Iterator[None]:
        given = (
            dict(zip(inspect.signature(method).parameters, (self, *args), strict=False)) | kwargs
        )
        takes_runs = _has_usual_steps(self, phase) and not epochs.needs_each_batch(
            given.get("callbacks"), phase
        )
        token = _AT_WORK.set((self, phase if takes_runs else None))
        try:
            yield
        finally:
            _AT_WORK.reset(token)

    def _maybe_symbolic_build(self: Any, iterator: Any = None, **kwargs: Any) -> None:
        """It is where Keras shows us the iterator that it has just made."""
        self._of._maybe_symbolic_build(self, iterator, **kwargs)
        model, phase = _AT_WORK.get()

        def run_length() -> int | None:
            steps = getattr(self, f"{phase}_function")  # A callback may have wrapped it.
            return steps.next_length() if isinstance(steps, Steps) else None

        if iterator is not None and model is self and phase:
            epochs.in_runs(iterator, run_length)
