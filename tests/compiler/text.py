"""Reads the compiler's forms from text, and compares what a pass prints with what it should."""

import ast
import difflib
import functools
import textwrap

from gradsmith._compiler.elementwise import FORMULAS
from gradsmith._compiler.frontends.cuda.lowering import read
from gradsmith._compiler.graph import primitives as primitives
from gradsmith._compiler.graph.ir import DTYPES, PRIMITIVES, Graph
from gradsmith._compiler.graph.primitives.movement import Index
from gradsmith._compiler.graph.primitives.pointwise import Elementwise
from gradsmith._compiler.graph.primitives.sources import Constant
from gradsmith._compiler.loops.call import Call
from gradsmith._compiler.loops.expressions import TRUE
from gradsmith._compiler.loops.simplify import simplified
from gradsmith._compiler.loops.statements import Assign, Program


def assert_text(found, expected):
    lines = (text.strip().splitlines() for text in (textwrap.dedent(expected), found))
    difference = "\n".join(difflib.unified_diff(*lines, "expected", "found", lineterm=""))
    assert not difference, difference


def graph(text):
    """From the text that `graph.printing` gives. The types of results may be left out."""
    (function,) = ast.parse(textwrap.dedent(text)).body
    result, values = Graph(), {}

    def items(x):
        return x.elts if isinstance(x, ast.Tuple) else [x]

    def key_entry(x):
        if not isinstance(x, ast.Slice):
            return ast.literal_eval(x)
        return tuple(bound and ast.literal_eval(bound) for bound in (x.lower, x.upper, x.step))

    def node(x):
        if isinstance(x, ast.Name):
            return values[x.id]
        if isinstance(x, ast.Subscript):
            return Index(tuple(map(key_entry, items(x.slice))))(node(x.value))
        name, attributes = x.func.id, {k.arg: ast.literal_eval(k.value) for k in x.keywords}
        if name in DTYPES:
            return result.add(Constant.of(ast.literal_eval(x.args[0]), name))
        is_formula = name in FORMULAS and name not in PRIMITIVES
        primitive = Elementwise(name) if is_formula else PRIMITIVES[name](**attributes)
        return result.add(primitive, *map(node, x.args))

    for parameter in function.args.args:
        type, lengths = parameter.annotation, []
        if isinstance(type, ast.Subscript):
            type, lengths = type.value, [getattr(x, "value", None) for x in items(type.slice)]
        values[parameter.arg] = result.input(type.id, lengths)
    *assignments, last = function.body
    for line in assignments:
        values[(line.target if isinstance(line, ast.AnnAssign) else line.targets[0]).id] = node(
            line.value
        )
    result.outputs = list(map(node, items(last.value)))
    return result


@functools.cache
def program(parameters, body):
    """The loops of a CUDA kernel, none of whose pointers is null."""
    source = f"__global__ void k({parameters}) {{ {body} }}"
    lowered = read("k.cu", source.encode(), {}, None, [])
    facts = [Assign(flag, TRUE) for flag in lowered.is_given.values()]
    body = simplified([*facts, *lowered.program.body], [], keep_accesses=True)
    return Program(lowered.program.parameters, body)


def call(parameters, body, results=(1,)):
    """In a launch whose grid and block have one axis."""
    return Call(program(parameters, body), [False, True, True] * 2, list(results))
