"""The kit: recorded on the CPU, and replayed in the emulator by a process without TensorFlow."""

import copy
import importlib.util
import os
import re
import subprocess
import sys

import pytest
from mock_gpu import EMULATOR
from recipes import RECIPES
from support import ROOT

from gpu_kit import cases, record
from gpu_kit.kit import Kit


@pytest.fixture
def replay(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('the card has no TensorFlow')")

    def replay(kit, command, *options):
        kit.save(tmp_path / "kit.npz")
        words = [
            f"gpu_kit.{command}",
            tmp_path / "kit.npz",
            EMULATOR,
            "--report",
            tmp_path / "report",
        ]
        settings = {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        result = subprocess.run(
            [sys.executable, "-m", *words, *options],
            cwd=ROOT,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert (tmp_path / "report").exists(), result.stderr
        return result.returncode, (tmp_path / "report").read_text()

    return replay


def kit_of(*names):
    return record.record(work for work in cases.small(["float64"]) if work.name in names)


@pytest.mark.parametrize("family", ["ops", "gallery", "CUDA source", "loops"])
@pytest.mark.quick_for("ops")
@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.full)])
def test_the_replay_passes(replay, family, dtype):
    kit = record.record(work for work in cases.small([dtype]) if work.family == family)
    assert all(case.steps for case in kit.cases)
    status, report = replay(kit, "check", "--small", "--seconds", "900")
    assert (status, f"| small | {len(kit.cases)} | 0 | 0 |" in report) == (0, True), report


def test_the_whole_gallery_has_recipes():
    sources = "".join(path.read_text() for path in (ROOT / "examples/gallery").glob("*.py"))
    kernels = re.findall(r"@gs\.kernel\ndef (\w+)", sources)
    assert kernels and set(kernels) <= {kernel.__name__ for kernel in RECIPES}


def test_it_goes_on_past_each_kind_of_failure(replay):
    kit = kit_of("square_in_place")
    good = kit.cases[0]

    def changed(name, statement):
        case = copy.deepcopy(good)
        case.name, step = name, case.steps[0]
        step.source = step.source.replace("return true;", f"{statement}; return true;")
        return case

    failures = {
        "wrong": ("v_a[0] += 1e-6", "output 0 of square_in_place has"),
        "crash": ("__builtin_trap()", "status -"),
        "hang": ("for (volatile int i = 0;; i = i) {}", "no end after 4 s"),
        "broken": ("no such thing", "error"),
    }
    kit = Kit([*(changed(name, x) for name, (x, _) in failures.items()), good], kit.arrays)
    status, report = replay(kit, "check", "--small", "--patience", "4")
    assert status == 1 and "| small | 1 | 4 | 0 |" in report
    for name, (_, cause) in failures.items():
        assert re.search(rf"FAILED {name} \(small\): .*{cause}", report), report


SANITIZER = """#!/bin/sh
echo '========= COMPUTE-SANITIZER'
if [ "$2" = racecheck ]; then echo '========= Error: Race reported'; fi
shift 6
"$@"
echo '========= ERROR SUMMARY: 0 errors'
"""


def test_findings_of_the_sanitizer_are_failures(replay, tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    status, report = replay(kit_of("Sin"), "check", "--small")
    assert status == 1 and "| small, under memcheck | 4 | 0 | 0 |" in report
    assert "FAILED Sin, float16 (small, under racecheck): Error: Race reported" in report


def test_the_audit_compiles_for_both_cards_and_counts_blocks(replay):
    (work,) = (work for work in cases.large() if work.name == "field")
    work.dtypes = ["float32"]
    status, report = replay(record.record([work]), "audit")
    assert status == 0 and "2 kernels" in report and "spills" not in report
    assert int(re.search(r"\| field: (\d+)", report)[1]) >= 132


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="pip install --group torch")
@pytest.mark.parametrize(
    "names, is_eager",
    [
        (["field", "chamfer", "resample", "energy"], True),
        pytest.param([kernel.__name__ for kernel in RECIPES], False, marks=pytest.mark.full),
    ],
    ids=["eager", "compiled"],
)
def test_pytorch_computes_the_same_and_is_timed(replay, names, is_eager):
    options = ["--small", "--seconds", "1000", *["--eager"] * is_eager]
    status, report = replay(kit_of(*names), "bench", *options)
    assert status == 0 and "PyTorch's result" not in report and "PyTorch failed" not in report, (
        report
    )
    cells = 2 if is_eager else 3
    for name in names:
        assert re.search(rf"\| {name}, float64 (\| [\d,.]+ ){{{cells}}}\|", report), report
