"""The stored loops. Later versions only add statements, operators and one field to version 1.

It may come from any file. Reading checks every name, type and limit, and generated code checks
every index, so the worst that a forged program can do is to give nonsense or never to end.
"""

import json
from collections.abc import Mapping
from typing import Any

from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import (
    BUILT_INS,
    Constant,
    Expression,
    Variable,
    apply,
    cast,
    constant,
)
from gradsmith._compiler.loops.names import Names
from gradsmith._compiler.loops.operators import BOOL, C_TYPES, INT, UNSIGNED, Type
from gradsmith._compiler.loops.statements import (
    ATOMICS,
    Accumulate,
    Array,
    Assign,
    Atomic,
    Ballot,
    Barrier,
    Body,
    Declare,
    If,
    Load,
    Loop,
    Program,
    Require,
    Shuffle,
    Statement,
    Store,
    Vote,
)

VERSIONS = ("loops 1", "loops 2", "loops 3")

# Each order of derivative doubles a program, so these are well above what a user may write.
MAX_PARAMETERS, MAX_NESTING, MAX_ELEMENTS = 200, 100, 1 << 18
MAX_TEXT = 300

_TYPES = {type.name: type for type in C_TYPES}
_STATEMENTS: dict[str, tuple[type[Statement], tuple[str, ...]]] = {
    "assign": (Assign, ("target", "value")),
    "load": (Load, ("target", "source", "index", "site")),
    "store": (Store, ("array", "index", "value", "site")),
    "atomic_add": (Accumulate, ("array", "index", "value", "site")),
    "declare": (Declare, ("array",)),
    "require": (Require, ("condition", "complaint")),
    "barrier": (Barrier, ()),
    "vote": (Vote, ("target", "value")),
    "ballot": (Ballot, ("target", "value")),
    "shuffle": (Shuffle, ("target", "value", "distance")),
    "atomic": (Atomic, ("target", "operation", "array", "index", "value", "expected", "site")),
    "if": (If, ("condition", "then", "otherwise")),
    "while": (Loop, ("condition", "body")),
}
_TAGS = {kind: tag for tag, (kind, _) in _STATEMENTS.items()}
# From this version's names of operators to the compiler's, where they differ.
_CURRENT_NAMES = {"invert": "bit_not"}
_STORED_NAMES = {current: stored for stored, current in _CURRENT_NAMES.items()}
_CALL_FIELDS = ("flat", "results", "sources", "check_races", "checks_gradients")
# The types of the target and the value, where they differ.
_COUNTS = {"vote": (INT, BOOL), "ballot": (UNSIGNED, BOOL)}


def write(call: Call, retyped: Mapping[Type, Type] | None = None) -> bytes:
    document = {
        "version": VERSIONS[-1],
        **to_document(call.program, retyped or {}),
        **{name: getattr(call, name) for name in _CALL_FIELDS},
    }
    return json.dumps(document, separators=(",", ":")).encode()


def read(document: Any) -> Call:
    document = {"checks_gradients": False} | document
    call = Call(from_document(document), **{name: document[name] for name in _CALL_FIELDS})
    flags = [*call.flat, call.check_races, call.checks_gradients]
    _expect(list(map(type, flags)) == [bool] * 8, "true or false")
    parameters = call.program.parameters
    for positions in (call.results, call.sources):
        valid = {i for i in positions if type(i) is int and 0 <= i < len(parameters)}
        _expect(type(positions) is list and len(valid) == len(positions), "distinct parameters")
    _expect(all(isinstance(parameters[i], Array) for i in call.results), "arrays as results")
    if call.sources:
        reals = all(parameters[i].type.kind == "f" for i in [*call.results, *call.sources])
        _expect(reals, "a gradient of real numbers")
    return call


def to_document(
    program: Program, retyped: Mapping[Type, Type], keep_names: bool = False
) -> dict[str, Any]:
    """Things of one name get a number after it, unless they are to `keep_names`."""
    numbers: dict[Any, int] = {x: i for i, x in enumerate(BUILT_INS)}
    declarations: list[list[Any]] = []
    names = Names()

    def type_name(type: Type) -> str:
        return retyped.get(type, type).name

    def encoded(x: Any) -> Any:
        if isinstance(x, Variable | Array):
            if x not in numbers:
                numbers[x] = len(numbers)
                declarations.append([x.name if keep_names else names[x], type_name(x.type)])
                if isinstance(x, Array):
                    declarations[-1] += [x.space, x.length, x.unit, list(map(repr, x.values))]
            return numbers[x]
        if isinstance(x, str):
            return x
        if isinstance(x, list | tuple):
            return list(map(encoded, x))
        if isinstance(x, Statement):
            tag = _TAGS[type(x)]
            return [tag, *(encoded(getattr(x, field)) for field in _STATEMENTS[tag][1])]
        if isinstance(x, Constant):
            return ["constant", type_name(x.type), x.text]
        op = _STORED_NAMES.get(x.op, x.op)
        entry = [op, *[type_name(x.type)] * (x.op == "cast"), *map(encoded, x.operands)]
        return ["cast", type_name(x.type), entry] if x.op == "as_float" else entry

    parameters, body = encoded(program.parameters), encoded(program.body)
    return {"declarations": declarations, "parameters": parameters, "body": body}


def from_document(document: Any) -> Program:
    """Raises some exception, not always a ValueError, unless it holds a sound program."""
    return _Reader(document).program


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"the loops are damaged (expected {what})")


def _text(text: Any) -> str:
    _expect(type(text) is str and text.isprintable() and len(text) <= MAX_TEXT, "a line of text")
    return text


def _number(text: str, type: Type) -> Constant:
    if type == BOOL:
        return constant({"False": False, "True": True}[text], type)
    return constant(float(text) if type.kind == "f" else int(text), type)


def _declared(name: Any, type_name: Any, *facts: Any) -> Variable | Array:
    _expect(_text(name).isidentifier(), "a name")
    element = _TYPES[type_name]
    if not facts:
        return Variable(name, element)
    space, length, unit, texts = facts
    values = tuple(_number(text, element).value for text in texts)
    _expect(space in ("global", "shared", "local", "constant"), "a kind of memory")
    if length is None:
        units = {"global": [0], "shared": [1, 2, 4, 8]}.get(space, [])
        _expect(type(unit) is int and unit in units, "an array of a length that a call can tell")
    else:
        _expect(space != "global" and unit == 0, "an array of a fixed length")
        _expect(type(length) is int and 0 <= length <= MAX_ELEMENTS, "a length")
    _expect(len(values) == (length if space == "constant" else 0), "a value for each constant")
    return Array(name, element, space, length, unit, values)


class _Reader:
    def __init__(self, document: Any) -> None:
        declared = [_declared(*entry) for entry in document["declarations"]]
        self._things = dict(enumerate([*BUILT_INS, *declared]))
        parameters = [self._things[number] for number in document["parameters"]]
        self._fixed = {*BUILT_INS, *parameters}
        _expect(len(self._fixed) == len(BUILT_INS) + len(parameters), "distinct parameters")
        if len(parameters) > MAX_PARAMETERS:
            raise ValueError(f"a derivative may have at most {MAX_PARAMETERS} parameters")
        arrays = [x for x in declared if isinstance(x, Array)]
        _expect(
            all((x.space == "global") == (x in self._fixed) for x in arrays), "global parameters"
        )
        if sum(x.length or 0 for x in arrays) > MAX_ELEMENTS:
            raise ValueError(
                f"the arrays of a derivative may have {MAX_ELEMENTS:,} elements in all"
            )
        self.program = Program(parameters, self._body(document["body"], 0))

    def _thing(self, number: Any, kind: type) -> Any:
        _expect(isinstance(self._things[number], kind), f"a {kind.__name__.lower()}")
        return self._things[number]

    def _expression(self, x: Any, depth: int = 0) -> Expression:
        _expect(depth < MAX_NESTING, "a shallower expression")
        if not isinstance(x, list):
            return self._thing(x, Variable)
        op, *rest = x
        if op == "constant":
            return _number(rest[1], _TYPES[rest[0]])
        if op == "cast":
            return cast(self._expression(rest[1], depth + 1), _TYPES[rest[0]])
        operands = (self._expression(operand, depth + 1) for operand in rest)
        return apply(_CURRENT_NAMES.get(op) or op, *operands)

    def _field(self, field: str, value: Any, depth: int) -> Any:
        if field in ("then", "otherwise", "body"):
            return self._body(value, depth + 1)
        if field in ("site", "complaint"):
            return _text(value)
        if field == "operation":
            _expect(value in ATOMICS, "an atomic operation")
            return value
        if field in ("target", "array", "source"):
            return self._thing(value, Variable if field == "target" else Array)
        return self._expression(value)

    def _body(self, entries: Any, depth: int) -> Body:
        _expect(depth <= MAX_NESTING, "less nesting")
        body = []
        for tag, *values in entries:
            kind, fields = _STATEMENTS[tag]
            parts = {f: self._field(f, x, depth) for f, x in zip(fields, values, strict=True)}
            self._check(tag, **parts)
            body.append(kind(**parts))
        return body

    def _check(self, tag: str, **parts: Any) -> None:
        typed = ("target", "value", "array", "source", "expected")
        types = tuple(parts[field].type for field in typed if field in parts)
        is_typed = types == _COUNTS[tag] if tag in _COUNTS else len(set(types)) <= 1
        _expect(is_typed, "one type on both sides")
        if tag in ("atomic_add", "atomic", "shuffle"):
            is_whole = tag != "atomic" or types[0].kind in "iu"
            _expect(types[0].itemsize >= 4 and is_whole, "a type that threads can share")
        _expect("distance" not in parts or parts["distance"].type == INT, "a distance")
        _expect(parts.get("target") not in self._fixed, "a variable that may change")
        _expect("index" not in parts or parts["index"].type.kind in "iu", "a whole index")
        _expect("condition" not in parts or parts["condition"].type == BOOL, "a condition")
        if array := parts.get("array"):
            spaces = ["local"] * (tag != "atomic") + ["global", "shared"] * (tag != "declare")
            _expect(array.space in spaces, "an array that may change")
