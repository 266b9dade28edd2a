"""Views of Keras's objects: the very same state, under a class with other methods.

A view gives the original's class as its own, so it is saved, pickled and cloned as the original is.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from gradsmith._tf.patches import Patches, setting

# What `compile` and `fit` leave in a model of Keras or of `tf_keras`.
_FUNCTIONS = ("train_function", "test_function", "predict_function", "train_tf_function")
_COMPILE_STATE = frozenset(
    [
        *_FUNCTIONS,
        *("optimizer", "loss", "compiled", "steps_per_execution", "history", "stop_training"),
        *("_compile_config", "_compile_loss", "_compile_metrics", "_loss_tracker"),
        *("_jit_compile", "_run_eagerly", "_initial_epoch", "_eval_epoch_iterator"),
        *("compiled_loss", "compiled_metrics", "_is_compiled", "_steps_per_execution"),
    ]
)

_CLASSES: weakref.WeakValueDictionary[tuple[type, type], type] = weakref.WeakValueDictionary()


def keras_classes(*names: str) -> tuple[type, ...]:
    """Such as "layers.Layer", of Keras and, if the program has imported it, of `tf_keras`."""
    libraries = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    paths = [name.split(".") for name in names]
    return tuple(getattr(getattr(x, module), name) for x in libraries for module, name in paths)


class View:
    """Its slots are all that it does not share."""

    __slots__ = ()
    _of: type
    _compiler: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._of

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._of(*args, **kwargs)

    @classmethod
    def members(cls, base: type) -> dict[str, Any]:
        """What the class of a view of a `base` has, besides the methods of the two."""
        return {"_of": base, "__slots__": ("_compiler", "_own", "_is_compiling")}

    @classmethod
    def of(cls, original: Any, compiler: Any) -> Any:
        base = original.__class__
        if (kind := _CLASSES.get((cls, base))) is None:
            members = {"__module__": base.__module__, **cls.members(base)}
            kind = _CLASSES[cls, base] = type(base)(base.__name__, (cls, base), members)
        view: Any = object.__new__(kind)
        object.__setattr__(view, "__dict__", vars(original))
        object.__setattr__(view, "_compiler", compiler)
        return view

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = object.__new__(self._of)
        object.__setattr__(plain, "__dict__", vars(self))
        return plain.__reduce_ex__(protocol)


class ModelView(View):
    """It also has a compile state of its own, which begins as the original's."""

    __slots__ = ()
    _own: dict[str, Any]
    _is_compiling: bool

    @classmethod
    def of(cls, original: Any, compiler: Any) -> Any:
        own = {name: x for name, x in vars(original).items() if name in _COMPILE_STATE}
        own = dict(original._own) if isinstance(original, ModelView) else own
        view = super().of(original, compiler)
        object.__setattr__(view, "_own", own | dict.fromkeys(own.keys() & _FUNCTIONS))
        object.__setattr__(view, "_is_compiling", False)
        if "_checkpoint" in vars(original):  # By which `tf_keras` saves weights.
            view._own["_checkpoint"] = tf.train.Checkpoint(root=weakref.ref(view))
        return view

    def __getattribute__(self, name: str) -> Any:
        if name in (own := object.__getattribute__(self, "_own")):
            return own[name]
        if name not in _COMPILE_STATE:
            return super().__getattribute__(name)
        member = inspect.getattr_static(type(self), name)
        return member.__get__(self) if hasattr(member, "__get__") else member

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_own(name, value):
            return super().__setattr__(name, value)
        self._own[name] = value
        if _is_checkpointed(name, value):  # Which a checkpoint that was read may be waiting for.
            self._handle_deferred_dependencies(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._own:
            del self._own[name]
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *self._own}]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__reduce__()

    def _is_own(self, name: str, value: Any) -> bool:
        """What a subclass sets in `compile` is too, unless the model must list it as a part."""
        if inspect.isdatadescriptor(inspect.getattr_static(type(self), name, None)):
            return False
        if name in self._own or name in _COMPILE_STATE:
            return True
        return self._is_compiling and not _is_part(value)

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        object.__setattr__(self, "_is_compiling", True)
        try:
            return super().compile(*args, **kwargs)  # type: ignore[misc]
        finally:
            object.__setattr__(self, "_is_compiling", False)

    @contextlib.contextmanager
    def _lending(self) -> Iterator[None]:
        """A step may call a method that was bound to the original, which must see this state."""
        shared = vars(self)
        own = ((name, x) for name, x in self._own.items() if name not in _FUNCTIONS)
        lent = {name: x for name, x in own if name not in shared or shared[name] is not x}
        kept = {name: shared[name] for name in lent.keys() & shared.keys()}
        shared.update(lent)
        try:
            yield
        finally:
            for name in lent:
                del shared[name]
            shared.update(kept)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._lending():
            return super().train_step(*args, **kwargs)  # type: ignore[misc]

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._lending():
            return super().test_step(*args, **kwargs)  # type: ignore[misc]

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._lending():
            return super().predict_step(*args, **kwargs)  # type: ignore[misc]

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        shared = super()._trackable_children(*args, **kwargs)  # type: ignore[misc]
        children = {name: x for name, x in shared.items() if not self._is_own(name, x)}
        return children | {name: x for name, x in self._own.items() if _is_checkpointed(name, x)}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if not self._is_own(name, None):
            return super()._lookup_dependency(name, *args, **kwargs)  # type: ignore[misc]
        return x if _is_checkpointed(name, x := self._own.get(name)) else None


@contextlib.contextmanager
def as_its_original(x: Any) -> Iterator[None]:
    """For any object. If it is a view, its calls are not compiled meanwhile."""
    with contextlib.ExitStack() as stack:
        if isinstance(x, View):
            x._compiler.is_paused = True
            stack.callback(setattr, x._compiler, "is_paused", False)
        yield


def _is_part(value: Any) -> bool:
    """Whether it is a layer, a metric or a variable, or holds one."""
    if isinstance(value, list | tuple | dict):
        return any(map(_is_part, value.values() if isinstance(value, dict) else value))
    parts = keras_classes("layers.Layer", "metrics.Metric")
    return isinstance(value, parts) or hasattr(value, "assign")


def _is_checkpointed(name: str, value: Any) -> bool:
    is_trackable = isinstance(value, tf.__internal__.tracking.Trackable)
    return is_trackable and name not in (*_FUNCTIONS, "_checkpoint")


_decorator: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar(
    "decorator", default=None
)


def _replaced(stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (_decorator.get() or stock)(*args, **kwargs)


@functools.cache
def _patches_of(module: Any) -> Patches:
    return Patches((module, "function", _replaced))


@contextlib.contextmanager
def in_place_of_tf_function(decorator: Callable[..., Any]) -> Iterator[None]:
    """Keras builds its steps in a way of its own in each release, but always with that."""
    with (
        setting(_decorator, decorator),
        _patches_of(tf)(),
        _patches_of(sys.modules.get("tensorflow.compat.v2", tf))(),
    ):
        yield
