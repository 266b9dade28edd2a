"""`gradsmith.portable`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.python.saved_model import save

from gradsmith._tf.library import PREFIX
from gradsmith._tf.patches import MODES, Patches, mode


def is_portable() -> bool:
    return "portable" in MODES.get()


def _refusing_our_ops(verify: Callable[..., None]) -> Callable[..., None]:
    def verified(graph: Any, *args: Any, **kwargs: Any) -> None:
        nodes = itertools.chain(graph.node, *(f.node_def for f in graph.library.function))
        if is_portable() and (ours := {node.op for node in nodes if node.op.startswith(PREFIX)}):
            raise ValueError(
                f"portable: this export would still hold {', '.join(sorted(ours))}. A concrete "
                "function or a loaded SavedModel keeps the ops that it was traced with; export "
                "from the Python function or the Keras model"
            )
        verify(graph, *args, **kwargs)

    return verified


_checked_exports = Patches((save, "_verify_ops", _refusing_our_ops))


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """In this context, ops and kernels call stock TensorFlow ops only, for export.

    A `tf.function` is traced anew here. Saving a model that would still hold one of our ops raises
    a ValueError.
    """
    with mode("portable"), _checked_exports():
        yield
