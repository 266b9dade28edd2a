"""What can be told without a card: that each kernel compiles, what it spills, and its launches.

The emulator poses as a card of 132 multiprocessors, and runs no kernel.
"""

import argparse
import concurrent.futures
import ctypes
import os
import re
import sys
from collections.abc import Iterator

from gpu_kit import native
from gpu_kit.kit import Case, Kit
from gpu_kit.native import HEADERS, nvrtc
from gpu_kit.report import Report

CAPABILITIES, MULTIPROCESSORS = (80, 90), 132


def _abridged(blocks: list[str], most: int = 16) -> str:
    """A loop may have a launch for each step."""
    return ", ".join(blocks[:most]) + f", and {len(blocks) - most} more" * (len(blocks) > most)


def spills(source: str, capability: int) -> dict[str, int]:
    """The bytes that each function stores for lack of registers, by `ptxas`."""
    log = nvrtc.compiled(source.encode(), capability, HEADERS, "--ptxas-options=-v")[1]
    found = re.findall(r"Function properties for (\w+)\s.*?(\d+) bytes spill stores", log, re.S)
    if not found:
        raise OSError("ptxas has told nothing of the registers")
    return {name: int(amount) for name, amount in found}


def launches(card: native.Card, kit: Kit, case: Case) -> Iterator[tuple[str, list[str], int]]:
    """For each step: its name, the blocks of each launch, and how often it waits."""
    take_log = card.library.gs_emulator_take_log
    take_log.restype = ctypes.c_char_p
    with card.loaded(kit, case) as program:
        for i, step in enumerate(case.steps):
            take_log()
            program.runner(i, i + 1)()
            events = [line.split() for line in take_log().decode().splitlines()]
            blocks = [
                n if event == "launch" else "cuBLAS"
                for event, n in events
                if event in ("launch", "blas")
            ]
            yield step.name, blocks, sum(event == "wait" for event, _ in events)


def audit(arguments: argparse.Namespace) -> bool:
    kit, card = Kit.load(arguments.kit), native.Card(arguments.library, arguments.kit)
    cases = [case for case in kit.cases if arguments.only in case.name]
    settings = {"multiprocessors": MULTIPROCESSORS, "max_blocks": 2**20, "memory_bytes": 80 * 10**9}
    for name, value in (settings | {"runs_kernels": 0, "keeps_log": 1}).items():
        card.library.gs_emulator_set(name.encode(), ctypes.c_int64(value))
    card.compiler, card.runs_kernels = nvrtc.name(), False
    report, passed = Report(arguments.report, "Registers and launches", card), True

    sources = {s.source: (case, s) for case in cases for s in case.steps if s.source}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {(x, c): pool.submit(spills, x, c) for x in sources for c in CAPABILITIES}
        report.line(f"{len(sources)} kernels, for compute capabilities {CAPABILITIES}:\n")
        for (source, capability), job in jobs.items():
            case, step = sources[source]
            where = f"{step.name} in {case.name}, for sm_{capability}"
            if error := job.exception():
                report.line(f"- FAILED {where}: {error}")
                passed = False
            elif spilled := {name: amount for name, amount in job.result().items() if amount}:
                report.line(f"- {where}{' (a benchmark)' * case.is_large} spills {spilled}")

    report.line("")
    report.header("Work", "Blocks of each launch", "Most waits in a call")
    for case in (case for case in cases if case.is_large):
        steps = list(launches(card, kit, case))
        listed = "; ".join(f"{name}: {_abridged(blocks)}" for name, blocks, _ in steps if blocks)
        report.row(case.name, listed, max(waits for *_, waits in steps))
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_kit.audit", description=__doc__)
    native.add_arguments(parser)
    sys.exit(not audit(parser.parse_args()))


if __name__ == "__main__":
    main()
