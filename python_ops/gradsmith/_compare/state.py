"""What the calls of a function may change, kept so that it can be put back."""

import random
import re
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._tf.internals import type_of_variable

# What these ops take or change cannot be put back.
_IRREVERSIBLE = re.compile(
    r"IteratorGetNext|Queue(En|De)queue|LookupTable(Insert|Remove|Import)|Write\w*Summary|WriteFile|SaveV2"
)


def require_reversible(op_types: set[str]) -> None:
    if found := sorted(filter(_IRREVERSIBLE.match, op_types)):
        raise ValueError(
            f"compare calls a function many times, and could not undo its {found[0]}. "
            "Move that out of the function, and pass a batch as an argument"
        )


class State:
    """Tracing may draw from the generators of Python and NumPy, and a call assigns variables."""

    def __init__(self) -> None:
        self._generators: Any = random.getstate(), np.random.get_state()
        # Each variable's handle, and its value.
        self._variables: list[tuple[tf.Tensor, tf.Tensor]] = []

    def __enter__(self) -> "State":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def watch(self, traced: Any, arguments: Any) -> None:
        """Keeps the variables that a concrete function captures, or is given."""
        given = (
            getattr(x, "handle", x) for x in tf.nest.flatten(arguments, expand_composites=True)
        )
        for handle in filter(tf.is_tensor, [*traced.captured_inputs, *given]):
            if handle.dtype == tf.resource and tf.raw_ops.VarIsInitializedOp(resource=handle):
                self._variables.append((handle, _read(handle, type_of_variable(handle))))

    def values(self) -> list[tf.Tensor]:
        return [_read(handle, value.dtype) for handle, value in self._variables]

    def restore(self) -> None:
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        for handle, value in self._variables:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _read(handle: tf.Tensor, dtype: Any) -> tf.Tensor:
    """A variable copies its memory before it changes what a reader still holds."""
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
