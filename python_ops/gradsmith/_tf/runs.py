"""Runs of many steps for one call, as Keras's loop over an epoch hands them on."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

# The batches that are put together at a time.
BLOCK_BYTES = 1 << 24
# Before 3.11, Keras takes just the last step of a run, and not its first too.
_TAKES_ONE_NUMBER = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 11)
# These hear of each batch, but do nothing then unless they are told to save by batches.
_BY_EPOCH = (
    keras.callbacks.ProgbarLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.BackupAndRestore,
)


@dataclasses.dataclass
class Run:
    """The steps from `start` up to `stop`. Each tensor of `batches` has a row for each step."""

    batches: Any
    start: int
    stop: int

    @property
    def bounds(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.constant(self.start), tf.constant(self.stop)

    @property
    def own_batches(self) -> Any:
        return tf.nest.map_structure(lambda x: x[self.start : self.stop], self.batches)


# Tells how many batches like this one the next Run should have, or None if it should go alone.
RunLength: TypeAlias = Callable[[Any], int | None]


class Single:
    """An iterator of one batch or one Run, which can be looked at. It is fetched only then."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch, self._is_taken = fetch, False

    @functools.cached_property
    def item(self) -> Any:
        return self._fetch()

    def __iter__(self) -> "Single":
        return self

    def __next__(self) -> Any:
        if self._is_taken:
            raise StopIteration
        self._is_taken = True
        return self.item


def steps_of(item: Any, first: int, count: int) -> tuple[Any, ...]:
    """What Keras's iterator gives: the numbers of some steps, and an iterator of their data."""
    return *(first, first + count - 1)[_TAKES_ONE_NUMBER:], Single(lambda: item)


def batch_of(batches: Any, row: int) -> Any:
    return tf.nest.map_structure(lambda x: tf.gather(x, row), batches)


def needs_each_batch(callbacks: Any, phase: str) -> bool:
    """`phase` is "train", "test" or "predict"."""
    hooks = [f"on_{phase}_batch_{end}" for end in ("begin", "end")]
    hooks += ["on_batch_begin", "on_batch_end"] * (phase == "train")

    def listens(callback: Any) -> bool:
        if isinstance(callback, keras.callbacks.CallbackList):
            return any(map(listens, callback.callbacks))
        idle = [keras.callbacks.Callback]
        idle += _BY_EPOCH if getattr(callback, "save_freq", "epoch") == "epoch" else ()
        own = {hook: getattr(getattr(callback, hook), "__func__", None) for hook in hooks}
        return any(all(x is not getattr(kind, hook) for kind in idle) for hook, x in own.items())

    return any(map(listens, tf.nest.flatten(callbacks or [])))


def op_types_in(graph: tf.Graph) -> set[str]:
    """With those of all functions that it calls or names."""
    whole = graph.as_graph_def()
    functions = (x.node_def for x in whole.library.function)
    return {node.op for node in itertools.chain(whole.node, *functions)}


def is_pure(dataset: Any) -> bool:
    """Whether none of its functions reads or changes any state, or calls Python."""

    def has_state(op_type: str) -> bool:
        is_stateful = getattr(op_def_registry.get(op_type), "is_stateful", False)
        return is_stateful and (op_type == "GeneratorDataset" or not op_type.endswith("Dataset"))

    found = (x for wrapper in dataset._functions() for x in op_types_in(wrapper.function.graph))
    return not any(map(has_state, found)) and all(map(is_pure, dataset._inputs()))


class Batches:
    """Keras's own steps through a dataset. Those with the shapes of the first may be a loop's."""

    def __init__(self, steps: Callable[[], Iterator[Any]], run_length: RunLength) -> None:
        # Keras's iterator holds this, and must let go of the dataset as soon as it is done.
        self._steps: Any = weakref.WeakMethod(steps)
        self._run_length = run_length
        self._usual: list[tf.TensorShape] | None = None

    def _is_usual(self, batch: Any) -> bool:
        shapes = [x.shape for x in tf.nest.flatten(batch)]
        self._usual = self._usual or shapes
        return shapes == self._usual

    def one_by_one(self) -> Iterator[Any]:
        """For a dataset with state, which may depend on all that has been done before a step."""

        def fetch(iterator: Any) -> Any:
            if self._is_usual(batch := next(iterator)):
                self._run_length(batch)  # Which prepares for its shapes.
            return batch

        for *numbers, iterator in self._steps()():
            yield *numbers, Single(functools.partial(fetch, iterator))

    def in_runs(self) -> Iterator[Any]:
        held: list[Any] = []
        first, most = 0, None

        def flushed() -> Iterator[Any]:
            if held:
                run = Run(tf.nest.map_structure(lambda *x: tf.stack(x), *held), 0, len(held))
                held.clear()
                yield steps_of(run, first, run.stop)

        for *numbers, iterator in self._steps()():
            try:
                batch = next(iterator)
            except StopIteration:
                yield from flushed()
                yield *numbers, iterator  # Keras must find the end for itself.
                continue
            except tf.errors.OpError:
                yield from flushed()
                raise
            if not self._is_usual(batch):
                yield from flushed()
                most = None
            elif not held:
                size = sum(x.shape.num_elements() * x.dtype.size for x in tf.nest.flatten(batch))
                first, most = numbers[-1], self._run_length(batch)
                most = most and min(most, BLOCK_BYTES // max(size, 1))
            if not most:
                yield steps_of(batch, numbers[-1], 1)
                continue
            held.append(batch)
            yield from flushed() if len(held) == most else ()
        yield from flushed()
