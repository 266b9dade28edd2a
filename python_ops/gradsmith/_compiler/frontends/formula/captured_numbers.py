"""Holds the Python numbers that a function captures at the values that they once had.

A kernel is traced anew for each shape. Calls of different lengths would otherwise see different
values of a number that has changed in between.
"""

import contextlib
import dis
import numbers
import types
from collections.abc import Callable, Iterator
from typing import Any


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield from _instructions(inner)


def _captured(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the closure that it reads. One that assigns any such name is left alone."""
    steps, code = list(_instructions(function.__code__)), function.__code__
    assigned = (x for x in steps if x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
    if any(assigned) or any(x.opname == "STORE_GLOBAL" for x in steps):
        return {}
    names = {x.argval for x in steps if x.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
    found = {name: function.__globals__[name] for name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found


class CapturedNumbers:
    """The numbers that a function and the helpers in its module read, as they are now."""

    def __init__(self, function: Callable[..., Any], callers: tuple[Any, ...] = ()) -> None:
        self._function: Any = function
        found = _captured(function) if isinstance(function, types.FunctionType) else {}
        self._numbers = {name: x for name, x in found.items() if isinstance(x, numbers.Real)}
        self._helpers = {
            name: CapturedNumbers(x, (*callers, function))
            for name, x in found.items()
            if isinstance(x, types.FunctionType)
            if x.__globals__ is function.__globals__ and x not in (*callers, function)
        }

    def function(self) -> Callable[..., Any]:
        """The function itself if no number has changed, and otherwise a copy that has the old."""
        original = self._function
        helpers = {name: helper.function() for name, helper in self._helpers.items()}
        now = _captured(original) if helpers or self._numbers else {}
        held = {name: x for name, x in (self._numbers | helpers).items() if now.get(name) is not x}
        if not held:
            return original
        cells = zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)
        closure = tuple(types.CellType(held[name]) if name in held else x for name, x in cells)
        copy = types.FunctionType(
            original.__code__, original.__globals__ | held, None, original.__defaults__, closure
        )
        copy.__kwdefaults__ = original.__kwdefaults__
        return copy
