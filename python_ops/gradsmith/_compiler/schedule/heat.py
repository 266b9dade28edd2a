"""Marks the nests of a long program that are too seldom run to repay the optimizer's time.

Compiling costs by the length of a nest, and gains by its work. So those with most work for their
length are hot, until they hold nearly all the work or are too long together.

A long length gains little by being compiled in, and in a cold nest hardly any does. Those are
passed at run time, so that layers which differ only in their sizes share one function.
"""

from collections.abc import Iterator

from gradsmith._compiler.schedule import costs
from gradsmith._compiler.schedule.outlining import outline
from gradsmith._compiler.schedule.program import Nest, Program
from gradsmith._compiler.schedule.statements import Lowered, Repeat, Strips


def _steps_of(repeat: Repeat) -> float:
    length, stride = repeat.span.length, repeat.stride
    if isinstance(length, int) and isinstance(stride, int) and not repeat.is_while:
        return length / stride
    return costs.STEPS_OF_A_WHILE


def _runs(program: Program, times: float = 1) -> Iterator[tuple[Nest, float]]:
    for item in program:
        if isinstance(item, Nest):
            yield item, times
        elif isinstance(item, Strips):
            yield from _runs(item.body, times)
        elif isinstance(item, Repeat):
            yield from _runs(item.body, times * _steps_of(item))


def _length_and_work(nest: Nest) -> tuple[int, float]:
    length, work = 1, 0.0
    for part, runs in _runs([nest.repeat or nest]):
        steps, items = (
            list(part.lanes.steps()),
            costs.guessed_size(n for x in part.grid for n in x.extents),
        )
        length += len(part.prologue) + len(steps)
        each = sum(times * costs.cpu_cost(x, stride) for x, stride, times in steps)
        work += runs * (len(part.prologue) + items * each)
    return length, work


def mark_cold(lowered: Lowered, program: Program) -> None:
    measured = [(nest, times, *_length_and_work(nest)) for nest, times in _runs(program)]
    total = sum(times * work for _, times, _, work in measured)
    hot_length, hot_work = 0, 0.0
    for nest, times, length, work in sorted(measured, key=lambda x: -x[1] * x[3] / x[2]):
        is_needless = hot_length > costs.ALWAYS_HOT and hot_work >= costs.HOT_SHARE * total
        nest.is_cold = is_needless or hot_length > costs.MOST_HOT
        hot_length, hot_work = hot_length + length, hot_work + times * work
        if not nest.tile_rows:
            nest.least_passed = costs.LEAST_PASSED_IF_COLD if nest.is_cold else costs.LEAST_PASSED
        if nest.is_cold:
            outline(lowered, nest)
