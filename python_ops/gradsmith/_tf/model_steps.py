"""Compiles the steps of a model, and takes many in one loop, which may be one kernel."""

import contextlib
import contextvars
import functools
import inspect
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from gradsmith._runtime.collector import few_collections
from gradsmith._tf import epochs, inlining, runs, views
from gradsmith._tf.patches import Patches, setting
from gradsmith._tf.runs import Run

# The progress bar moves about so often, and Ctrl-C waits no longer. A run copies all variables.
_SECONDS_A_RUN = 0.2
_MAX_GROWTH = 16
# A run of `predict` has at most so many steps, and so many meetings of a weight with an input.
_MAX_PREDICTED, _WORK_OF_PREDICTING = 64, 1 << 36

# The methods that go through an epoch, by their phases.
_METHODS = {"train": "fit", "test": "evaluate", "predict": "predict"}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}

# The view whose method is the innermost at work, and the lengths of its Runs if it may take any.
_AT_WORK: contextvars.ContextVar[tuple[Any, runs.RunLength | None]] = contextvars.ContextVar(
    "at_work", default=(None, None)
)


# The graph of a step that is traced only to see what it makes and returns.
_PROBE: contextvars.ContextVar[tf.Graph | None] = contextvars.ContextVar("probe", default=None)


def _unless_probed(update: Callable[..., None]) -> Callable[..., None]:
    """Keras's own updates make no variable and call no Python, but take longest to trace."""

    def updated(optimizer: Any, *args: Any) -> None:
        parts = optimizer, optimizer._learning_rate
        is_stock = all(type(x).__module__.startswith("keras.") for x in parts)
        if not (is_stock and _PROBE.get() is tf.compat.v1.get_default_graph()):
            update(optimizer, *args)

    return updated


_updates_spared = Patches((keras.Optimizer, "_backend_apply_gradients", _unless_probed))


class _Loop(NamedTuple):
    """The functions for batches of one shape."""

    many: Callable[[Run], Any]
    # In a loop of one step, all of a step becomes one kernel, with even its sparse updates.
    one: Callable[[Any], Any]


def _key(batches: Any, axis: int = 0) -> str:
    return repr(tf.nest.map_structure(lambda x: (x._shape_tuple()[axis:], x.dtype), batches))


class Steps:
    """Stands for Keras's function of an iterator, and takes a Run too.

    The same code takes any number of steps, so results do not depend on how long a run is.
    """

    def __init__(self, model: Any, phase: str, usual: Callable[[Any], Any]) -> None:
        self._model, self._phase, self._usual = model, phase, usual
        self._loops: dict[str, _Loop | None] = {}
        # So many steps fit in a run, to judge by the latest.
        self._length = 1

    def next_length(self, batch: Any) -> int | None:
        """None if the step cannot be the body of a loop."""
        if (key := _key(batch)) not in self._loops:
            self._loops[key] = self._loop(batch)
        if not self._loops[key]:
            return None
        if getattr(self._model, _STOP_FLAGS[self._phase], False):  # Keras looks after a run.
            return 1
        if self._phase != "predict":
            return self._length
        # Steps that hand nothing on become one batch, whose sums may round by its size.
        elements = sum(math.prod(x.shape) for x in tf.nest.flatten(batch))
        work = elements * sum(math.prod(x.shape) for x in self._model.weights)
        return min(max(_WORK_OF_PREDICTING // max(work, 1), 1), _MAX_PREDICTED)

    def __call__(self, given: Any) -> Any:
        """`predict` gives a list of what an iterator has given."""
        run = given[0] if isinstance(given, list) else getattr(given, "item", None)
        if isinstance(run, Run):
            return self._take(run)
        is_training = self._phase == "train" and isinstance(given, runs.Single)
        loop = self._loops.get(_key(run)) if is_training else None
        return loop.one(run) if loop else self._usual(given)

    def _take(self, run: Run) -> Any:
        loop: Any = self._loops[_key(run.batches, axis=1)]
        count, start = run.stop - run.start, time.perf_counter()
        results = loop.many(run)
        fitting = int(count * _SECONDS_A_RUN / (time.perf_counter() - start))
        if count == self._length or fitting > self._length:
            self._length = min(max(fitting, 1), _MAX_GROWTH * self._length)
        return results

    def _step(self, batch: Any) -> Any:
        step = getattr(self._model, f"{self._phase}_step")
        return self._model.distribute_strategy.run(step, args=(batch,))

    def _logs(self, batch: Any) -> Any:
        """The types of what a step returns, or None if it cannot be the body of a loop."""

        traces: list[tf.Graph] = []

        # This also makes the variables that a first step makes, which a loop could not. They may
        # start from its data, which is therefore no argument. TensorFlow then traces once more.
        def step() -> Any:
            traces.append(tf.compat.v1.get_default_graph())
            with setting(_PROBE, traces[0]), _updates_spared():
                return None if traces[1:] else self._step(tf.nest.map_structure(tf.identity, batch))

        with inlining.inlined(), few_collections():
            tf.function(step, autograph=False).get_concrete_function()
        logs = tf.nest.map_structure(tf.type_spec_from_value, traces[0].structured_outputs)
        is_fixed = all(
            type(x) is tf.TensorSpec and x.shape.is_fully_defined() for x in tf.nest.flatten(logs)
        )
        calls_python = any("PyFunc" in name for name in runs.op_types_in(traces[0]))
        return logs if is_fixed and not calls_python else None

    def _loop(self, batch: Any) -> _Loop | None:
        if not _has_usual_steps(self._model, self._phase) or (logs := self._logs(batch)) is None:
            return None
        if self._phase == "predict" and not all(x.shape.rank for x in tf.nest.flatten(logs)):
            return None

        compiled = functools.partial(
            self._model._compiler.function, is_whole_step=True, autograph=False
        )

        @compiled
        def step(batch: Any) -> Any:
            return tf.nest.map_structure(tf.convert_to_tensor, self._step(batch))

        def last_logs(batch_at: Callable[[tf.Tensor], Any], start: Any, stop: Any) -> Any:
            none = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), logs)
            body = lambda i, _: (i + 1, step(batch_at(i)))  # noqa: E731
            return tf.while_loop(lambda i, _: i < stop, body, (start, none), parallel_iterations=1)[
                1
            ]

        def many(batches: Any, start: tf.Tensor, stop: tf.Tensor) -> Any:
            return last_logs(functools.partial(runs.batch_of, batches), start, stop)

        def predictions(batches: Any) -> Any:
            def joined(x: tf.Tensor, one: tf.TensorSpec) -> tf.Tensor:
                return tf.reshape(x, [tf.shape(x)[0] * one.shape[0], *one.shape[1:]])

            found = tf.map_fn(step, batches, fn_output_signature=logs, parallel_iterations=1)
            return tf.nest.map_structure(joined, found, logs)

        def one(batch: Any) -> Any:
            return last_logs(lambda _: batch, 0, 1)

        rows = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape], x.dtype), batch)
        if self._phase == "predict":
            of_all = compiled(predictions, input_signature=[rows])
            return _Loop(lambda run: of_all(run.own_batches), compiled(one))
        bound = tf.TensorSpec((), tf.int32)
        of_some = compiled(many, input_signature=[rows, bound, bound])
        return _Loop(lambda run: of_some(run.batches, *run.bounds), compiled(one))


def _is_distributed(model: Any) -> bool:
    default = None if tf.distribute.has_strategy() else tf.distribute.get_strategy()
    return model.distribute_strategy is not default


def _has_usual_steps(model: Any, phase: str) -> bool:
    """Whether a model goes through an epoch as Keras's own class does, in a plain graph."""
    names = f"make_{phase}_function", _METHODS[phase]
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
        as_step = functools.partial(self._compiler.function, is_whole_step=True)
        with views.in_place_of_tf_function(as_step):
            result = make(self, *args, **kwargs)
        is_new = getattr(self, name) is not before
        if is_new and isinstance(self, keras.Model):
            setattr(self, name, Steps(self, phase, getattr(self, name)))
        return result

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_epochs("train", args, kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_epochs("test", args, kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_epochs("predict", args, kwargs)

    def _through_epochs(self: Any, phase: str, args: Any, kwargs: Any) -> Any:
        names = inspect.signature(getattr(keras.Model, _METHODS[phase])).parameters
        given = dict(zip(names, (self, *args), strict=False)) | kwargs
        is_watched = runs.needs_each_batch(given.get("callbacks"), phase)

        def run_length(batch: Any) -> int | None:
            steps = getattr(self, f"{phase}_function")  # A callback may have wrapped it.
            length = steps.next_length(batch) if isinstance(steps, Steps) else None
            return None if is_watched else length

        # With several steps to an execution, Keras tells its callbacks of every so many.
        takes_runs = _has_usual_steps(self, phase) and not (
            is_watched and getattr(self, "steps_per_execution", 1) > 1
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(_AT_WORK, (self, run_length if takes_runs else None)))
            if takes_runs and not given.get("_use_cached_eval_dataset"):
                stack.enter_context(epochs.first_in_runs(run_length))
            return getattr(self._of, _METHODS[phase])(self, *args, **kwargs)

    def _maybe_symbolic_build(self: Any, iterator: Any = None, **kwargs: Any) -> None:
        """It is where Keras shows us the iterator that `fit` has made for `evaluate`."""
        self._of._maybe_symbolic_build(self, iterator, **kwargs)
        model, run_length = _AT_WORK.get()
        if iterator is not None and model is self and run_length:
            epochs.in_runs(iterator, run_length)
