"""Has Keras go through an epoch of arrays in runs of many steps, for one call each.

Keras's own loop, shuffling and slicing stay. It is only told to slice blocks of many batches.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

_BLOCK_BYTES = 1 << 24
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


def iterator_of(batches: Any, row: int) -> Iterator[Any]:
    """What Keras's own function takes for one step."""
    return iter([tf.nest.map_structure(lambda x: x[row], batches)])


def needs_each_batch(callbacks: Any, phase: str) -> bool:
    """`phase` is "train" or "test"."""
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


def in_runs(epochs: Any, run_length: Callable[[], int | None]) -> None:
    """Changes Keras's iterator to give Runs of about that length, if its data allows that.

    While the length is None, it gives an iterator of one batch for each step.
    """
    adapter = epochs.data_adapter
    if type(epochs) is not trainer.TFEpochIterator or type(adapter) is not ArrayDataAdapter:
        return
    if (
        "_enumerate_iterator" in vars(epochs)
        or epochs.steps_per_epoch
        or adapter._shuffle == "batch"
    ):
        return
    specs, size = tf.nest.flatten(epochs._distributed_dataset.element_spec), adapter._batch_size
    if not all(type(x) is tf.TensorSpec and x.shape[1:].is_fully_defined() for x in specs):
        return
    batch_bytes = size * sum(math.prod(x.shape[1:]) * x.dtype.size for x in specs)
    if (count := min(_BLOCK_BYTES // max(batch_bytes, 1), adapter.num_batches)) < 2:
        return
    adapter._batch_size = min(count * size, adapter._num_samples)
    adapter._partial_batch_size = adapter._num_samples % adapter._batch_size
    epochs._distributed_dataset, epochs.steps_per_execution = adapter.get_tf_dataset(), count
    if count == adapter.num_batches:
        epochs._get_iterator = functools.partial(_kept, epochs._get_iterator, {})
    blocks = epochs._enumerate_iterator
    epochs._enumerate_iterator = functools.partial(_runs, blocks, size, run_length)


def _is_pure(dataset: Any) -> bool:
    graphs = (wrapper.function.graph for wrapper in dataset._functions())
    is_fed = (
        op._is_stateful and not op.type.endswith("Dataset")
        for graph in graphs
        for op in graph.get_operations()
    )
    return not any(is_fed) and all(map(_is_pure, dataset._inputs()))


def _kept(get_dataset: Callable[[], Any], blocks: dict[Any, Any]) -> Any:
    """A dataset takes milliseconds to start, so one that always gives the same is read once."""
    if (dataset := get_dataset()) not in blocks:
        blocks.clear()
        blocks[dataset] = list(dataset) if _is_pure(dataset) else dataset
    return blocks[dataset]


def _batches(block: Any, size: int) -> Iterator[tuple[Any, int]]:
    """Its whole batches and their number, and then the same for a short last one."""
    count, rest = divmod(len(tf.nest.flatten(block)[0]), size)

    def part(rows: slice, *lengths: int) -> Any:
        def reshaped(x: tf.Tensor) -> tf.Tensor:
            return tf.reshape(x[rows] if rest else x, [*lengths, *x.shape[1:]])

        return tf.nest.map_structure(reshaped, block), lengths[0]

    if count:
        yield part(slice(count * size), count, size)
    if rest:
        yield part(slice(count * size, None), 1, rest)


def _runs(
    blocks: Callable[[], Any], size: int, run_length: Callable[[], int | None]
) -> Iterator[Any]:
    for step, *last, iterator in blocks():
        for batches, count in _batches(next(iterator), size):
            run = Run(batches, 0, 0)
            while run.stop < count:
                length = run_length()
                run = Run(batches, run.stop, min(run.stop + (length or 1), count))
                first, step = step, step + run.stop - run.start
                given = run if length else iterator_of(batches, run.start)
                # Before 3.11, Keras takes one number for a run.
                yield (first, step - 1, given) if last else (step - 1, given)
