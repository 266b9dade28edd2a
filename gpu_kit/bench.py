"""Times the kit's large cases beside PyTorch, eager and compiled, and beside a plain copy."""

import argparse
import collections
import dataclasses
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpu_kit import native, torch_forms
from gpu_kit.kit import DTYPES, Case, Kit, as_numbers
from gpu_kit.report import Report

_ROUNDS, _BURST_SECONDS = 7, 0.01
# PyTorch's forms round otherwise than ours, and must only be seen to be the same mathematics.
_SLACK = 30
_METHOD = (
    "Microseconds for the value and all gradients: the median of {rounds} bursts, which take turns "
    "with the other paths and end by waiting for the card. PyTorch {version} is called from "
    "Python, and our ops from C++. Neither uses TF32. The last column is for the value alone: the "
    "time of a copy that moves as many bytes as its inputs and outputs have, over ours.\n"
)

Call = Callable[[], Any]


def _time(calls: dict[str, Call], wait: Call) -> dict[str, float]:
    def burst(call: Call, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    for call in calls.values():
        burst(call, 2)
    counts = {name: math.ceil(_BURST_SECONDS / burst(call, 2)) for name, call in calls.items()}
    rounds = [{name: burst(calls[name], counts[name]) for name in calls} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


@dataclasses.dataclass
class Bench:
    kit: Kit
    card: native.Card
    device: str
    # Past this, `torch.compile` is no longer waited for.
    compile_until: float
    remarks: list[str] = dataclasses.field(default_factory=list)

    def wait(self) -> None:
        self.card.call("wait")
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _torch_step(
        self, form: Callable[..., Any], case: Case, arrays: Sequence[np.ndarray]
    ) -> Call:
        *arguments, upstream = (
            torch.tensor(as_numbers(array)).to(self.device, getattr(torch, given.dtype))
            for array, given in zip(arrays[: case.argument_count + 1], case.inputs, strict=False)
        )
        reals = [x.requires_grad_() for x in arguments if x.is_floating_point()]

        def step() -> list[torch.Tensor]:
            value = form(*arguments)
            value = value[0] if isinstance(value, tuple) else value
            return [value, *torch.autograd.grad(value, reals, upstream, materialize_grads=True)]

        for i, (found, answer) in enumerate(zip(step(), case.answers, strict=True)):
            numbers = found.detach().double().cpu().contiguous().numpy()
            if flaw := self.kit.flaw(numbers, answer, case.is_large, _SLACK):
                self.remarks.append(f"{case.name}: PyTorch's result {i} {flaw}")
        return step

    def _rivals(self, case: Case, arrays: Sequence[np.ndarray]) -> dict[str, Call]:
        if not (form := torch_forms.find(case.torch_form)):
            return {}
        forms = {"eager": form}
        if time.monotonic() < self.compile_until:
            torch.compiler.reset()
            forms["compiled"] = torch.compile(lambda *tensors: form(*tensors), dynamic=False)
        steps = {}
        for name, function in forms.items():
            try:
                steps[name] = self._torch_step(function, case, arrays)
            except Exception as error:
                self.remarks.append(f"{case.name}: PyTorch failed ({name}): {error!s:.200}")
        return steps

    def _copy(self, case: Case, arrays: Sequence[np.ndarray]) -> Call:
        value = case.answers[0]
        moved = sum(array.nbytes for array in arrays[: case.argument_count])
        moved += value.size * np.dtype(DTYPES[value.dtype]).itemsize
        source, target = (torch.zeros(moved // 8 + 1, device=self.device) for _ in range(2))
        return lambda: target.copy_(source)

    def time(self, case: Case) -> dict[str, float]:
        with self.card.loaded(self.kit, case) as program:
            calls = {"ours": program.runner(), "value": program.runner(end=case.value_steps)}
            calls["ours"]()
            if flaws := list(program.flaws(self.kit, case)):
                raise RuntimeError(flaws[0])
            calls["copy"] = self._copy(case, program.inputs)
            return _time(calls | self._rivals(case, program.inputs), self.wait)


def bench(arguments: argparse.Namespace) -> bool:
    start = time.monotonic()
    kit, card = (
        Kit.load(arguments.kit),
        native.Card(arguments.library, arguments.kit, poisons=False),
    )
    cases = [x for x in kit.cases if x.is_large != arguments.small and arguments.only in x.name]
    # If time runs out, it is float64 that goes without `torch.compile`.
    cases.sort(key=lambda case: case.answers[0].dtype == "float64")
    card.compile_ahead(cases)
    runner = Bench(
        kit, card, "cpu" if card.is_emulated else "cuda", start + arguments.compile_seconds
    )

    report = Report(arguments.report, "Timings", card)
    report.line(_METHOD.format(rounds=_ROUNDS, version=torch.__version__))
    report.header("Work", "Ours", "Eager", "`torch.compile`", "Speed-up", "Share of a copy's speed")
    speedups, passed = collections.defaultdict(list), True
    for case in cases:
        try:
            if time.monotonic() > start + arguments.seconds:
                raise TimeoutError("there was no time left")
            times = runner.time(case)
        except (OSError, RuntimeError) as error:
            runner.remarks.append(f"FAILED {case.name}: {error!s:.300}")
            passed = False
            continue
        cells = [
            f"{1e6 * times[x]:,.1f}" if x in times else "" for x in ("ours", "eager", "compiled")
        ]
        rivals = [times[name] / times["ours"] for name in ("eager", "compiled") if name in times]
        if len(rivals) == 2:
            speedups[f"{case.family}, {case.answers[0].dtype}"].append(min(rivals))
        speedup = f"{min(rivals):.2f}x" if rivals else ""
        report.row(case.name, *cells, speedup, f"{times['copy'] / times['value']:.0%}")

    report.line("\nThe geometric mean of the speed-up, over the cases that ran on both paths:\n")
    for group, ratios in speedups.items():
        report.line(f"- {group}: {statistics.geometric_mean(ratios):.2f}x over {len(ratios)}")
    for remark in runner.remarks:
        report.line(f"\n{remark}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_kit.bench", description=__doc__)
    native.add_arguments(parser)
    parser.add_argument("--small", action="store_true", help="time the small cases, as a trial")
    parser.add_argument("--seconds", type=float, default=330, help="when to stop, and report")
    parser.add_argument("--compile-seconds", type=float, default=270, help="when to stop compiling")
    sys.exit(not bench(parser.parse_args()))


if __name__ == "__main__":
    main()
