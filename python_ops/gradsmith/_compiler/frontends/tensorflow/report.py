"""A plan, in words for a person."""

import collections
import dataclasses
import functools
import linecache
import math
import pathlib
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow import estimates
from gradsmith._compiler.frontends.tensorflow.costs import VIEWS
from gradsmith._compiler.frontends.tensorflow.folding import READ_SHAPES
from gradsmith._compiler.frontends.tensorflow.partition import MAX_OPS, Left
from gradsmith._compiler.frontends.tensorflow.rewriting import Plan, Region
from gradsmith._frames import authors_frame, is_keras_file
from gradsmith._tf.control_flow import originals_of

# More lines of one file than this are given by their numbers alone, and of Keras by their modules.
_MAX_QUOTED = 12
_UNREMARKABLE = {"Const", "NoOp", "ReadVariableOp", *READ_SHAPES, *VIEWS} - {"IdentityN"}
# A part with less than this share of the work is trivial, unless there are only so few of those.
_TRIVIAL_SHARE, _MAX_TRIVIAL_SHOWN = 0.01, 3


@dataclasses.dataclass
class Part:
    """A kernel, or ops that are left for one reason at one line."""

    ops: list[tf.Operation]
    work: float = 0
    region: Region | None = None
    why: Left | None = None


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _place(op: tf.Operation) -> tuple[str, int]:
    frame = authors_frame(op.traceback or ())
    return (frame.filename, frame.lineno or 0) if frame else ("", 0)


def _quoted(file: str, line: int) -> str:
    return f"{file}, line {line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def _lines_by_file(ops: Iterable[tf.Operation]) -> dict[str, list[int]]:
    files = collections.defaultdict(set)
    for file, line in map(_place, ops):
        if line:  # We make some ops ourselves.
            files[file].add(line)
    return {file: sorted(lines) for file, lines in files.items()}


def span_of(ops: Iterable[tf.Operation]) -> str:
    """In the file that has the most of their lines."""
    files = _lines_by_file(ops)
    if not files:
        return ""
    lines = files[file := max(files, key=lambda x: len(files[x]))]
    return f"{file}, " + (f"lines {lines[0]} to {lines[-1]}" if lines[1:] else f"line {lines[0]}")


def _lines(ops: Iterable[tf.Operation]) -> Iterable[str]:
    files = _lines_by_file(ops)
    of_keras = list(filter(is_keras_file, files))
    named = of_keras if sum(len(files[x]) for x in of_keras) > _MAX_QUOTED else []
    for file in (x for x in files if x not in named):
        if len(lines := files[file]) > _MAX_QUOTED:
            yield f"{file}, lines {', '.join(map(str, lines))}"
        else:
            yield from map(functools.partial(_quoted, file), lines)
    if named:
        yield f"Keras's {', '.join(dict.fromkeys(pathlib.Path(x).stem for x in named))}"


def _spared(region: Region) -> str:
    def size(tensor: tf.Tensor) -> tuple[int, int]:
        lengths = list(tensor.shape) if tensor.shape.rank else []
        return lengths.count(None), math.prod(
            n for n in lengths if n is not None
        ) * tensor.dtype.size

    made = (y for op in region.ops if op.type not in VIEWS for y in op.outputs)
    largest = max((y for y in made if y.ref() not in region.outputs), key=size, default=None)
    if largest is None:
        return "spares no tensor"
    unknown, bytes_ = size(largest)
    amount = (
        "" if unknown else f" ({bytes_ / 1e6:,.1f} MB)" if bytes_ >= 1e5 else f" ({bytes_:,} bytes)"
    )
    return f"spares a {largest.dtype.name} tensor of shape {largest.shape}{amount}"


def _parts(plan: Plan, calls: float) -> Iterator[Part]:
    for region in plan.regions:
        ops = [y for x in region.ops for y in originals_of(x)]
        yield Part(ops, calls * estimates.work_of_region(region), region)
    alike: dict[object, Part] = {}
    for op, why in plan.left.items():
        if why.is_lack or op.type not in _UNREMARKABLE:
            part = alike.setdefault((op.type, why.reason, _place(op)), Part([], why=why))
            part.ops.append(op)
            part.work += calls * estimates.work_of_op(op)
            for inner in why.inside:
                steps = estimates.GUESSED_LENGTH if "While" in op.type else 1
                inside = list(_parts(inner, calls * steps))
                part.work += sum(x.work for x in inside)
                # The ops of a body or a branch without a kernel are told of as one While or If.
                yield from inside * any(x.region for x in inside)
    yield from alike.values()


def parts_of(plan: Plan) -> list[Part]:
    """From the one that is likely to cost most."""
    return sorted(_parts(plan, 1), key=lambda part: -part.work)


def _left(part: Part) -> str:
    assert part.why
    count, place = len(part.ops), _place(part.ops[0])
    text = f"{part.ops[0].type}{f' (x{count})' * (count > 1)} {part.why.reason}"
    return f"{text}, at {_quoted(*place)}" if place[1] else text


def lacks(plan: Plan) -> list[str]:
    return [_left(part) for part in parts_of(plan) if part.why and part.why.is_lack]


def _without_trivial(parts: Sequence[Part], total: float) -> tuple[Sequence[Part], Sequence[Part]]:
    count = sum(part.work >= _TRIVIAL_SHARE * total for part in parts)
    return (parts[:count], parts[count:]) if parts[count + _MAX_TRIVIAL_SHOWN :] else (parts, [])


def _of_kernels(parts: Sequence[Part], total: float) -> Iterator[str]:
    shown, trivial = _without_trivial(parts, total)
    # The steps of an unrolled loop, or the blocks of a deep model, come from the same lines.
    by_lines = collections.defaultdict(list)
    for part in shown:
        by_lines[tuple(_lines(part.ops))].append(part)
    for number, (lines, (part, *others)) in enumerate(by_lines.items(), 1):
        assert part.region
        size = _count(len(part.ops), "op")
        kind = " with a loop or a choice" * (part.ops != part.region.ops)
        yield f"\nKernel {number} does {size}{kind}, and {_spared(part.region)}:"
        yield from (f"  {line}" for line in lines)
        if others:
            size = _count(sum(len(x.ops) for x in others), "op")
            yield f"  These lines have {size} in {_count(len(others), 'more kernel')}."
    if trivial:
        ops = sum(len(part.ops) for part in trivial)
        yield f"\n{len(trivial)} small kernels do {_count(ops, 'op')}."


def _of_left(parts: Sequence[Part], total: float) -> Iterator[str]:
    shown, trivial = _without_trivial(parts, total)
    yield from ["\nLeft to TensorFlow:"] * bool(parts)
    yield from (f"  {_left(part)}" for part in shown)
    if types := collections.Counter(op.type for part in trivial for op in part.ops):
        named = ", ".join(f"{name}{f' (x{n})' * (n > 1)}" for name, n in types.most_common())
        yield f"  {types.total():,} ops of little work: {named}"


def describe(plan: Plan, label: str) -> str:
    if plan.is_too_large:
        size = f"it has {len(plan.ops):,} ops, and the limit is {MAX_OPS:,}"
        return f"{label} is left to TensorFlow: {size}."
    parts = parts_of(plan)
    kernels, left = [x for x in parts if x.region], [x for x in parts if not x.region]
    fused = _count(sum(len(part.ops) for part in kernels), "op")
    total = sum(part.work for part in parts if not (part.why and part.why.inside))
    sections = [_of_kernels(kernels, total), _of_left(left, total)]
    if left and parts[0] is left[0]:
        sections.reverse()
    head = f"{label}: {_count(len(kernels), 'kernel')} in the place of {fused}."
    return "\n".join([head, *sections[0], *sections[1]])
