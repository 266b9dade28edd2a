"""Runs of many steps for one call, as Keras's loop over an epoch hands them on."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
import tensorflow as tf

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


# Tells how many batches like this one the next Run should have, or None if it should go alone.
RunLength: TypeAlias = Callable[[Any], int | None]


class Single:
    """An iterator of one batch or one Run, which can be looked at."""

    def __init__(self, item: Any) -> None:
        self.item, self._rest = item, iter([item])

    def __iter__(self) -> "Single":
        return self

    def __next__(self) -> Any:
        return next(self._rest)


def steps_of(item: Any, first: int, count: int) -> tuple[Any, ...]:
    """What Keras's iterator gives: the numbers of some steps, and an iterator of their data."""
    return *(first, first + count - 1)[_TAKES_ONE_NUMBER:], Single(item)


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


def is_pure(dataset: Any) -> bool:
    """Whether none of its functions reads or changes any state, or calls Python."""
    graphs = (wrapper.function.graph for wrapper in dataset._functions())
    is_fed = (
        op._is_stateful and not op.type.endswith("Dataset")
        for graph in graphs
        for op in graph.get_operations()
    )
    return not any(is_fed) and all(map(is_pure, dataset._inputs()))


def from_dataset(
    steps: Callable[[], Iterator[Any]], reads_ahead: bool, run_length: RunLength
) -> Iterator[Any]:
    """Keras's own `steps`, put together as long as their batches are like the epoch's first."""
    held: list[Any] = []
    first, most, usual = 0, None, None

    def flushed() -> Iterator[Any]:
        if held:
            run = Run(tf.nest.map_structure(lambda *x: tf.stack(x), *held), 0, len(held))
            held.clear()
            yield steps_of(run, first, run.stop)

    for *numbers, iterator in steps():
        try:
            batch = next(iterator)
        except StopIteration:
            yield from flushed()
            yield *numbers, iterator  # Keras must find the end for itself.
            continue
        except tf.errors.OpError:
            yield from flushed()
            raise
        shapes = [x.shape for x in tf.nest.flatten(batch)]
        if shapes != (usual := usual or shapes):
            yield from flushed()
            most = None
        elif not held:
            size = sum(x.shape.num_elements() * x.dtype.size for x in tf.nest.flatten(batch))
            first, most = numbers[-1], run_length(batch)
            most = min(most, BLOCK_BYTES // max(size, 1)) if most and reads_ahead else None
        if not most:
            yield steps_of(batch, numbers[-1], 1)
            continue
        held.append(batch)
        yield from flushed() if len(held) == most else ()
    yield from flushed()
