"""Replays the kit on a card, plainly and under each tool of compute-sanitizer.

A bad access ruins a process's context on the card, so cases run in a worker, and a new one goes on
from wherever the last has died.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from gpu_kit import native
from gpu_kit.kit import ROOT, Case, Kit
from gpu_kit.report import Report

_SANITIZERS = ("memcheck", "racecheck", "synccheck")
# How a worker marks its own lines, and how compute-sanitizer marks what it finds.
_DONE, _FLAW, _FINDING = "@done", "@flaw ", "========= "
_NO_FINDINGS = ("COMPUTE-SANITIZER", "ERROR SUMMARY", "RACECHECK SUMMARY")


def work(arguments: argparse.Namespace) -> None:
    kit, card = Kit.load(arguments.kit), native.Card(arguments.library, arguments.kit)
    for case in (kit.cases[number] for number in arguments.work):
        with card.loaded(kit, case) as program:
            program.runner()()
            for flaw in program.flaws(kit, case):
                print(_FLAW + flaw)
        print(_DONE, flush=True)


@dataclasses.dataclass
class Replay:
    """One pass over some cases, by their numbers."""

    name: str
    command: Sequence[str]
    numbers: Sequence[int]
    # Of each case that has run: what went wrong, or nothing.
    verdicts: dict[int, str] = dataclasses.field(default_factory=dict)

    def run(self, deadline: float, patience: float) -> None:
        while len(self.verdicts) < len(self.numbers) and time.monotonic() < deadline:
            self._run_worker(deadline, patience)

    def _run_worker(self, deadline: float, patience: float) -> None:
        pending = collections.deque(self.numbers[len(self.verdicts) :])
        worker = subprocess.Popen(
            [*self.command, "--work", *map(str, pending)],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)

        def watch() -> threading.Timer:
            timer = threading.Timer(min(patience, deadline - time.monotonic()), kill)
            timer.start()
            return timer

        timer, last_words = watch(), ""
        findings: list[str] = []
        try:
            for line in map(str.strip, worker.stdout or ()):
                last_words = "" if line == _DONE else line or last_words
                if line == _DONE:
                    self.verdicts[pending.popleft()], findings = "; ".join(findings[:4]), []
                    timer.cancel()
                    timer = watch()
                elif line.startswith((_FLAW, _FINDING)) and not any(
                    x in line for x in _NO_FINDINGS
                ):
                    findings.append(line.split(maxsplit=1)[1])
            status = worker.wait()
        finally:
            timer.cancel()
            kill()
        if pending and time.monotonic() < deadline:
            cause = f"no end after {patience:.0f} s" if status == -signal.SIGKILL else last_words
            self.verdicts[pending[0]] = "; ".join([*findings[:4], cause or f"status {status}"])
        elif not pending and (findings or status):
            self.verdicts[self.numbers[-1]] += (
                "; ".join(findings[:4]) or f"status {status} at the end"
            )


def _replays(
    arguments: argparse.Namespace, cases: dict[int, Case], sanitizer: str | None
) -> list[Replay]:
    command = [sys.executable, "-m", "gpu_kit.check"]
    command += [str(arguments.kit.resolve()), str(arguments.library.resolve())]
    small = [number for number, case in cases.items() if not case.is_large]
    replays = [Replay("small", command, small)]
    replays += [Replay("large", command, [n for n in cases if n not in small])] * (
        not arguments.small
    )
    for tool in _SANITIZERS if sanitizer else ():
        # Our own checks see the errors of the API, some of which are expected.
        options = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", "9"]
        replays.append(Replay(f"small, under {tool}", [str(sanitizer), *options, *command], small))
    return replays


def check(arguments: argparse.Namespace) -> bool:
    deadline = time.monotonic() + arguments.seconds
    kit, card = Kit.load(arguments.kit), native.Card(arguments.library, arguments.kit)
    cases = {i: case for i, case in enumerate(kit.cases) if arguments.only in case.name}
    if not cases:
        raise SystemExit(f"No case has {arguments.only!r} in its name.")
    card.compile_ahead(case for case in cases.values() if not (case.is_large and arguments.small))
    sanitizer = shutil.which("compute-sanitizer")
    replays = _replays(arguments, cases, sanitizer)
    with concurrent.futures.ThreadPoolExecutor(len(replays)) as pool:
        list(pool.map(lambda replay: replay.run(deadline, arguments.patience), replays))

    report = Report(arguments.report, "Checks", card)
    if not sanitizer:
        report.line("compute-sanitizer is not on the path, so nothing ran under it.\n")
    report.header("Cases", "Passed", "Failed", "Not run in time")
    failures = [(r, n, verdict) for r in replays for n, verdict in r.verdicts.items() if verdict]
    for replay in replays:
        failed, run = sum(map(bool, replay.verdicts.values())), len(replay.verdicts)
        report.row(replay.name, run - failed, failed, len(replay.numbers) - run)
    report.line("")
    for replay, number, verdict in failures:
        report.line(f"- FAILED {kit.cases[number].name} ({replay.name}): {verdict}")
    return not failures and all(len(r.verdicts) == len(r.numbers) for r in replays)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_kit.check", description=__doc__)
    native.add_arguments(parser)
    parser.add_argument("--small", action="store_true", help="leave out the large cases")
    parser.add_argument("--seconds", type=float, default=330, help="when to stop, and report")
    parser.add_argument("--patience", type=float, default=60, help="the seconds for one case")
    parser.add_argument("--work", type=int, nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work(arguments) if arguments.work else sys.exit(not check(arguments))


if __name__ == "__main__":
    main()
