"""Reads the operation that TensorFlow hands to a gradient function."""

from typing import Any

import tensorflow as tf

from gradsmith._tf.records import Record


def attributes_of(op: tf.Operation, record: Record) -> dict[str, Any]:
    values = {name: op.get_attr(name) for name in record.attributes}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def is_wanted(op: tf.Operation, position: int) -> bool:
    """False if a tape knows that it needs no gradient for this input.

    A graph makes no such promise, and tells the kernel at run time instead.
    """
    skipped = getattr(op, "skip_input_indices", None) or ()
    return op.inputs[position].dtype.is_floating and position not in skipped
