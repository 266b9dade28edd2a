"""Changes to TensorFlow that last only while some thread needs them."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.python.eager.polymorphic_function import function_context

# An object, the name of one of its functions, and what makes the replacement from the original.
Patch = tuple[Any, str, Callable[[Any], Any]]


class Patches:
    """Calling this gives a context in which the patches are in force, for all threads."""

    def __init__(self, *patches: Patch) -> None:
        self._patches = patches
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def _apply(self) -> None:
        for owner, name, replacing in self._patches:
            if name in vars(owner):
                self._undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                self._undo.callback(delattr, owner, name)
            setattr(owner, name, replacing(getattr(owner, name)))

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._apply()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


# The names of the modes that this thread is in.
MODES: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("modes", default=frozenset())


def _with_modes(make_context: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        made = make_context(*args, **kwargs)
        return made._replace(context=(made.context, MODES.get())) if MODES.get() else made

    return make


_traces_by_mode = Patches((function_context, "make_function_context", _with_modes))


@contextlib.contextmanager
def mode(name: str) -> Iterator[None]:
    """A state of this thread that changes what is traced, so a `tf.function` traces anew."""
    with setting(MODES, MODES.get() | {name}), _traces_by_mode():
        yield
