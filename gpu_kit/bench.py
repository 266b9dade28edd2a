"""Times the kit's large cases beside PyTorch, eager and compiled, and beside a plain copy."""

import argparse
import collections
import concurrent.futures
import dataclasses
import math
import multiprocessing
import os
import pathlib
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

_ROUNDS, _BURST_SECONDS, _PROFILED_CALLS = 7, 0.01, 3
# PyTorch's forms round otherwise than ours, and must only be seen to be the same mathematics.
_SLACK = 30
_METHOD = (
    "Microseconds for the value and all gradients: the median of {rounds} bursts, which take turns "
    "with the other paths and end by waiting for the card. PyTorch {version} is called from "
    "Python, and our ops from C++, so the speed-up is also given for the time that the card "
    "itself is busy. Neither uses TF32. The last column is for the value alone: the "
    "time of a copy that moves as many bytes as its inputs and outputs have, over ours.\n"
)

Call = Callable[[], Any]
# By the name of a kernel or a copy, the share of each of its launches in the seconds of one call.
Launches = dict[str, list[float]]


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


def _launches(call: Call, wait: Call) -> Launches:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALLS):
            call()
        wait()
    on_card = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    launches = collections.defaultdict(list)
    for event in sorted(on_card, key=lambda event: event.time_range.start):
        launches[event.name].append(1e-6 * event.device_time / _PROFILED_CALLS)
    return launches


def _busy_seconds(launches: Launches) -> float:
    return sum(map(sum, launches.values()))


def _torch_step(
    form: Callable[..., Any], case: Case, arrays: Sequence[np.ndarray], device: str
) -> Call:
    *arguments, upstream = (
        torch.tensor(as_numbers(array)).to(device, getattr(torch, given.dtype))
        for array, given in zip(arrays[: case.argument_count + 1], case.inputs, strict=False)
    )
    reals = [x.requires_grad_() for x in arguments if x.is_floating_point()]

    def step() -> list[torch.Tensor]:
        value = form(*arguments)
        value = value[0] if isinstance(value, tuple) else value
        return [value, *torch.autograd.grad(value, reals, upstream, materialize_grads=True)]

    return step


def _compiled(form: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(lambda *tensors: form(*tensors), dynamic=False)


def _fill_torch_cache(path: pathlib.Path, case: Case, device: str) -> None:
    kit, form = Kit.load(path), torch_forms.find(case.torch_form)
    if form:
        _torch_step(_compiled(form), case, list(map(kit.values_of, case.inputs)), device)()


def _compile_rivals_ahead(path: pathlib.Path, cases: Sequence[Case], device: str) -> None:
    """On all cores. A form that fails is left for its own case to report."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        for case in (case for case in cases if case.torch_form):
            pool.submit(_fill_torch_cache, path, case, device)


@dataclasses.dataclass
class Bench:
    kit: Kit
    card: native.Card
    device: str
    compiles_rivals: bool
    remarks: list[str] = dataclasses.field(default_factory=list)

    def wait(self) -> None:
        self.card.call("wait")
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _rivals(self, case: Case, arrays: Sequence[np.ndarray]) -> dict[str, Call]:
        if not (form := torch_forms.find(case.torch_form)):
            return {}
        forms = {"eager": form} | ({"compiled": _compiled(form)} if self.compiles_rivals else {})
        steps = {}
        for name, function in forms.items():
            try:
                step = _torch_step(function, case, arrays, self.device)
                self._compare(case, step())
                steps[name] = step
            except Exception as error:
                self.remarks.append(f"{case.name}: PyTorch failed ({name}): {error!s:.200}")
        return steps

    def _compare(self, case: Case, results: Sequence[torch.Tensor]) -> None:
        for i, (found, answer) in enumerate(zip(results, case.answers, strict=True)):
            numbers = found.detach().double().cpu().contiguous().numpy()
            if flaw := self.kit.flaw(numbers, answer, case.is_large, _SLACK):
                self.remarks.append(f"{case.name}: PyTorch's result {i} {flaw}")

    def _copy(self, case: Case, arrays: Sequence[np.ndarray]) -> Call:
        value = case.answers[0]
        moved = sum(array.nbytes for array in arrays[: case.argument_count])
        moved += value.size * np.dtype(DTYPES[value.dtype]).itemsize
        source, target = (torch.zeros(moved // 8 + 1, device=self.device) for _ in range(2))
        return lambda: target.copy_(source)

    def time(self, case: Case) -> tuple[dict[str, float], dict[str, Launches]]:
        """The seconds of each path, and on a real card its launches."""
        with self.card.loaded(self.kit, case) as program:
            ours = program.runner()
            ours()
            if flaws := list(program.flaws(self.kit, case)):
                raise RuntimeError(flaws[0])
            paths = {"ours": ours} | self._rivals(case, program.inputs)
            others = {
                "value": program.runner(end=case.value_steps),
                "copy": self._copy(case, program.inputs),
            }
            profiled = {} if self.card.is_emulated else paths
            times = _time(paths | others, self.wait)
            return times, {name: _launches(call, self.wait) for name, call in profiled.items()}


def _speedup(seconds: dict[str, float]) -> float | None:
    """Over the faster of PyTorch's paths."""
    rivals = [seconds[name] for name in ("eager", "compiled") if name in seconds]
    return min(rivals) / seconds["ours"] if rivals and seconds["ours"] else None


def _listed(case: Case, launches: dict[str, Launches]) -> str:
    lines = [f"{case.name}:", ""]
    for path, kernels in launches.items():
        for name, shares in kernels.items():
            count = len(shares) / _PROFILED_CALLS
            lines.append(f"- {path}: {1e6 * sum(shares):,.1f} in {count:g} of `{name:.90}`")
    return "\n".join(lines)


def bench(arguments: argparse.Namespace) -> bool:
    deadline = time.monotonic() + arguments.seconds
    kit = Kit.load(arguments.kit)
    card = native.Card(arguments.library, arguments.kit, poisons=False)
    runner = Bench(kit, card, "cpu" if card.is_emulated else "cuda", not arguments.eager)
    cases = [x for x in kit.cases if x.is_large != arguments.small and arguments.only in x.name]
    card.compile_ahead(cases)
    if runner.compiles_rivals:
        _compile_rivals_ahead(arguments.kit, cases, runner.device)

    report = Report(arguments.report, "Timings", card)
    report.line(_METHOD.format(rounds=_ROUNDS, version=torch.__version__))
    report.header(
        "Work", "Ours", "Eager", "`torch.compile`", "Speed-up", "On the card", "Of a copy's speed"
    )
    speedups, passed = collections.defaultdict(list), True
    for case in cases:
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("there was no time left")
            times, launches = runner.time(case)
        except (OSError, RuntimeError) as error:
            runner.remarks.append(f"FAILED {case.name}: {error!s:.300}")
            passed = False
            continue
        cells = [
            f"{1e6 * times[x]:,.1f}" if x in times else "" for x in ("ours", "eager", "compiled")
        ]
        ratios = _speedup(times), _speedup({k: _busy_seconds(x) for k, x in launches.items()})
        if "compiled" in times and all(ratios):
            speedups[f"{case.family}, {case.answers[0].dtype}"].append(ratios)
        cells += [f"{ratio:.2f}x" if ratio else "" for ratio in ratios]
        report.row(case.name, *cells, f"{times['copy'] / times['value']:.0%}")
        if arguments.launches:
            runner.remarks.append(_listed(case, launches))

    report.line("\nThe geometric means of both speed-ups, over the cases that ran on all paths:\n")
    for group, pairs in speedups.items():
        whole, busy = map(statistics.geometric_mean, zip(*pairs, strict=True))
        report.line(f"- {group}: {whole:.2f}x and {busy:.2f}x over {len(pairs)}")
    for remark in runner.remarks:
        report.line(f"\n{remark}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_kit.bench", description=__doc__)
    native.add_arguments(parser)
    parser.add_argument("--small", action="store_true", help="time the small cases, as a trial")
    parser.add_argument("--seconds", type=float, default=330, help="when to stop, and report")
    parser.add_argument("--eager", action="store_true", help="do not wait for torch.compile")
    parser.add_argument("--launches", action="store_true", help="list the time of each kernel")
    sys.exit(not bench(parser.parse_args()))


if __name__ == "__main__":
    main()
