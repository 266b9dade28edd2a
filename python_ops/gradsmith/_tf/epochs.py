"""Has Keras go through an epoch of arrays in runs of many steps, for one call each.

Keras's own loop, conversion and shuffling stay. Its dataset does not: one takes tens of
milliseconds to make, and longer to hand over a batch than a small step takes.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.src import tree
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from keras.src.trainers.epoch_iterator import EpochIterator

from gradsmith._tf.patches import Patches

# The batches of one block are gathered together.
_BLOCK_BYTES = 1 << 24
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


# Tells how many of a block's batches the next Run should take, or None for a plain batch.
RunLength: TypeAlias = Callable[[Any], int | None]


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


def _is_pure(dataset: Any) -> bool:
    graphs = (wrapper.function.graph for wrapper in dataset._functions())
    is_fed = (
        op._is_stateful and not op.type.endswith("Dataset")
        for graph in graphs
        for op in graph.get_operations()
    )
    return not any(is_fed) and all(map(_is_pure, dataset._inputs()))


def _order(count: int) -> Any:
    """Keras's own iterator, with one batch of the numbers of so many rows, shuffled."""
    rows, strategy = np.arange(count, dtype="int64"), tf.distribute.get_strategy()
    order = TFEpochIterator(strategy, x=rows, batch_size=count, shuffle=True)
    order.reset()
    return order


def _next_order(order: Any) -> tf.Tensor:
    (rows,) = (next(iterator) for *_, iterator in order)
    return rows


@functools.lru_cache(maxsize=2)
def _fixed_order(count: int) -> tf.Tensor | None:
    """Some releases of Keras shuffle so many rows in the same way every time."""
    return _next_order(order) if _is_pure((order := _order(count))._get_iterator()) else None


class _Arrays:
    def __init__(self, adapter: Any, tensors: Any, run_length: RunLength) -> None:
        self._tensors, self._run_length = tensors, run_length
        self._count, self._size = adapter._num_samples, adapter._batch_size
        self._order = _fixed_order(self._count) if adapter._shuffle else None
        self._orders = _order(self._count) if adapter._shuffle and self._order is None else None

    def _blocks(self) -> Iterator[Any]:
        """Each has a row for each of its batches. A short last batch is a block by itself."""
        order = _next_order(self._orders) if self._orders else self._order
        row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.size for x in tree.flatten(self._tensors))
        rows = self._size * max(_BLOCK_BYTES // max(self._size * row_bytes, 1), 1)
        whole = self._count - self._count % self._size
        ends = sorted({*range(0, whole, rows), whole, self._count})

        def block(start: int, stop: int, x: tf.Tensor) -> tf.Tensor:
            part = x if order is None else order
            part = part if stop - start == self._count else part[start:stop]
            size = min(self._size, stop - start)
            part = part if order is None else tf.gather(x, part)
            return tf.reshape(part, [(stop - start) // size, size, *x.shape[1:]])

        for start, stop in itertools.pairwise(ends):
            with tf.device("CPU"):
                batches = tree.map_structure(functools.partial(block, start, stop), self._tensors)
            yield batches

    def epoch(self) -> Iterator[Any]:
        """What Keras's iterator gives: the numbers of some steps, and an iterator of their data."""
        step = 0
        for batches in self._blocks():
            count, start = len(tree.flatten(batches)[0]), 0
            while start < count:
                length = self._run_length(batches) if count > 1 else None
                stop = min(start + (length or 1), count)
                given = Run(batches, start, stop) if length else batch_of(batches, start)
                numbers = step, step + stop - start - 1
                step, start = numbers[1] + 1, stop
                yield *numbers[_TAKES_ONE_NUMBER:], Single(given)


def batch_of(batches: Any, row: int) -> Any:
    return tree.map_structure(lambda x: tf.gather(x, row), batches)


class Single:
    """An iterator of one batch or one Run, which can be looked at."""

    def __init__(self, item: Any) -> None:
        self.item, self._rest = item, iter([item])

    def __iter__(self) -> "Single":
        return self

    def __next__(self) -> Any:
        return next(self._rest)


def in_runs(epochs: Any, run_length: RunLength) -> bool:
    """Changes Keras's iterator to give Runs, and tells whether its data allows that."""
    adapter = epochs.data_adapter
    if "_enumerate_iterator" in vars(epochs):
        return True
    if type(epochs) is not TFEpochIterator or epochs.steps_per_epoch:
        return False
    if type(adapter) is not array_data_adapter.ArrayDataAdapter or adapter._shuffle == "batch":
        return False
    arrays = tree.lists_to_tuples(array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"))
    are_dense = all(isinstance(x, np.ndarray | tf.Tensor) for x in tree.flatten(arrays))
    if not (are_dense and adapter._num_samples):
        return False
    with tf.device("CPU"):
        tensors = tree.map_structure(tf.convert_to_tensor, arrays)
    epochs._enumerate_iterator = _Arrays(adapter, tensors, run_length).epoch
    return True


# For the iterator that this thread is about to make.
_AWAITED: contextvars.ContextVar[RunLength | None] = contextvars.ContextVar("awaited", default=None)


def _sparing_the_dataset(initialize: Callable[..., None]) -> Callable[..., None]:
    def initialized(epochs: Any, *args: Any, **options: Any) -> None:
        run_length = _AWAITED.get()
        _AWAITED.set(None)
        data = [options.get(name) for name in ("x", "y", "sample_weight")]
        if run_length and not args and array_data_adapter.can_convert_arrays(data):
            own = {name: x for name, x in options.items() if name != "distribute_strategy"}
            EpochIterator.__init__(epochs, **own)
            if in_runs(epochs, run_length):
                return
        initialize(epochs, *args, **options)

    return initialized


_spared = Patches((TFEpochIterator, "__init__", _sparing_the_dataset))


@contextlib.contextmanager
def first_in_runs(run_length: RunLength) -> Iterator[None]:
    """The first iterator that Keras makes inside it gives Runs if it can, and has no dataset."""
    token = _AWAITED.set(run_length)
    try:
        with _spared():
            yield
    finally:
        _AWAITED.reset(token)
