"""A plan, in words for a person."""

import collections
import functools
import linecache
import math
from collections.abc import Iterable

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.costs import VIEWS
from gradsmith._compiler.frontends.tensorflow.folding import READ_SHAPES
from gradsmith._compiler.frontends.tensorflow.partition import MAX_OPS
from gradsmith._compiler.frontends.tensorflow.rewriting import Plan, Region
from gradsmith._frames import authors_frame

# More lines of one file than this are given by their numbers alone.
_MAX_QUOTED = 12
_UNREMARKABLE = {"Const", "NoOp", "ReadVariableOp", *READ_SHAPES, *VIEWS} - {"IdentityN"}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _place(op: tf.Operation) -> tuple[str, int]:
    frame = authors_frame(op.traceback or ())
    return (frame.filename, frame.lineno or 0) if frame else ("", 0)


def _quoted(file: str, line: int) -> str:
    return f"{file}, line {line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def _lines(ops: Iterable[tf.Operation]) -> Iterable[str]:
    files = collections.defaultdict(set)
    for file, line in map(_place, ops):
        if line:  # We make some ops ourselves.
            files[file].add(line)
    for file, lines in files.items():
        if len(lines) > _MAX_QUOTED:
            yield f"{file}, lines {', '.join(map(str, sorted(lines)))}"
        else:
            yield from map(functools.partial(_quoted, file), sorted(lines))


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


def _reported(plan: Plan) -> list[Plan]:
    """The ops of a body or a branch without a kernel are told of as one While or If."""
    return [one for one in plan.with_inner() if one is plan or one.regions]


def left_ops(plan: Plan, only_lacks: bool = False) -> list[str]:
    """A line for each, where those that are alike share one."""
    counts = collections.Counter(
        (op.type, why.reason, _place(op))
        for one in _reported(plan)
        for op, why in one.left.items()
        if why.is_lack or not (only_lacks or op.type in _UNREMARKABLE)
    )
    return [
        f"{op_type}{f' (x{count})' * (count > 1)} {reason}"
        + (f", at {_quoted(*place)}" if any(place) else "")
        for (op_type, reason, place), count in counts.items()
    ]


def describe(plan: Plan, label: str) -> str:
    if plan.is_too_large:
        size = f"it has {len(plan.ops):,} ops, and the limit is {MAX_OPS:,}"
        return f"{label} is left to TensorFlow: {size}."
    regions = [region for one in plan.with_inner() for region in one.regions]
    fused = sum(len(region.ops) for region in regions)
    lines = [f"{label}: {_count(len(regions), 'kernel')} in the place of {_count(fused, 'op')}."]
    for number, region in enumerate(regions, 1):
        lines += [
            "",
            f"Kernel {number} does {_count(len(region.ops), 'op')}, and {_spared(region)}:",
        ]
        lines += [f"  {line}" for line in _lines(region.ops)]
    if left := left_ops(plan):
        lines += ["", "Left to TensorFlow:", *(f"  {line}" for line in left)]
    return "\n".join(lines)
