"""Has Keras go through an epoch in runs of many steps, for one call each.

Keras's own loop, conversion and shuffling stay. Its dataset of arrays does not: one takes tens of
milliseconds to make, and longer to hand over a batch than a small step takes.
"""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src import tree
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from keras.src.trainers.epoch_iterator import EpochIterator

from gradsmith._tf import runs
from gradsmith._tf.patches import Patches, setting
from gradsmith._tf.runs import Run, RunLength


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
    return _next_order(order) if runs.is_pure((order := _order(count))._get_iterator()) else None


class _Arrays:
    def __init__(self, adapter: Any, tensors: Any, run_length: RunLength) -> None:
        self._tensors, self._run_length = tensors, run_length
        self._count, self._size = adapter._num_samples, adapter._batch_size
        self._order = _fixed_order(self._count) if adapter._shuffle else None
        self._orders = _order(self._count) if adapter._shuffle and self._order is None else None
        self._row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.size for x in tree.flatten(tensors))
        self._kept: list[tuple[Any, Any]] = []

    def _blocks(self) -> Iterator[Any]:
        """Each has a row for each of its batches. A short last batch is a block by itself."""
        order = _next_order(self._orders) if self._orders else self._order
        rows = self._size * max(runs.BLOCK_BYTES // max(self._size * self._row_bytes, 1), 1)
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

    def _blocks_of_an_epoch(self) -> Iterable[tuple[Any, Any]]:
        """Each with its first batch. A few that every epoch has alike are made only once."""
        blocks = ((x, runs.batch_of(x, 0)) for x in self._blocks())
        if self._orders or self._count * self._row_bytes > runs.BLOCK_BYTES:
            return blocks
        self._kept = self._kept or list(blocks)
        return self._kept

    def epoch(self) -> Iterator[Any]:
        step = 0
        for batches, first in self._blocks_of_an_epoch():
            count, start = len(tree.flatten(batches)[0]), 0
            while start < count:
                length = self._run_length(first) if count > 1 else None
                stop = min(start + (length or 1), count)
                given = Run(batches, start, stop) if length else runs.batch_of(batches, start)
                yield runs.steps_of(given, step, stop - start)
                step, start = step + stop - start, stop


def _arrays_in_runs(epochs: Any, run_length: RunLength) -> bool:
    """Tells whether its data allows that."""
    adapter = epochs.data_adapter
    if type(adapter) is not array_data_adapter.ArrayDataAdapter or adapter._shuffle == "batch":
        return False
    size = adapter._batch_size
    if epochs.steps_per_epoch or not (isinstance(size, int | np.integer) and size > 0):
        return False
    arrays = tree.lists_to_tuples(array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"))
    are_dense = all(isinstance(x, np.ndarray | tf.Tensor) for x in tree.flatten(arrays))
    if not (are_dense and adapter._num_samples):
        return False
    with tf.device("CPU"):
        tensors = tree.map_structure(tf.convert_to_tensor, arrays)
    epochs._enumerate_iterator = _Arrays(adapter, tensors, run_length).epoch
    return True


def in_runs(epochs: Any, run_length: RunLength) -> None:
    """Changes Keras's iterator to give Runs, if its data allows that."""
    if type(epochs) is not TFEpochIterator or "_enumerate_iterator" in vars(epochs):
        return
    if _arrays_in_runs(epochs, run_length) or epochs.steps_per_execution > 1:
        return
    if not isinstance(dataset := epochs._get_iterator(), tf.data.Dataset):
        return
    specs = tf.nest.flatten(dataset.element_spec)
    if all(type(x) is tf.TensorSpec and x.shape[1:].is_fully_defined() for x in specs):
        batches = runs.Batches(epochs._enumerate_iterator, run_length)
        epochs._enumerate_iterator = (
            batches.in_runs if runs.is_pure(dataset) else batches.one_by_one
        )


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
            if _arrays_in_runs(epochs, run_length):
                return
        initialize(epochs, *args, **options)
        if run_length:
            in_runs(epochs, run_length)

    return initialized


_spared = Patches((TFEpochIterator, "__init__", _sparing_the_dataset))


@contextlib.contextmanager
def first_in_runs(run_length: RunLength) -> Iterator[None]:
    """The first iterator that Keras makes inside it gives Runs, if it can."""
    with setting(_AWAITED, run_length), _spared():
        yield
