"""Loading, the command line, and what the binaries hold."""

import pathlib
import re
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, gradients, run_python

import gradsmith as gs
from gradsmith import _native, _selftest
from gradsmith._tf.records import RECORDS

PACKAGE = pathlib.Path(gs.library_path()).parent


def symbols(*arguments):
    return subprocess.run(["nm", *arguments], check=True, capture_output=True, text=True).stdout


def test_a_bare_load_op_library_works():
    program = f"""
import sys, tensorflow as tf
ops = tf.load_op_library({gs.library_path()!r})
print(ops.GradsmithRelu(a=[-1.0, 2.0]).numpy(), "gradsmith" in sys.modules)
"""
    assert run_python("-c", program, fresh=True).stdout == "[0. 2.] False\n"


def test_raw_ops_have_their_gradients():
    ops = tf.load_op_library(gs.library_path())
    assert gradients(lambda x: ops.GradsmithSquare(a=x), [tf.constant(3.0)]) == [6]


ANOTHER_TENSORFLOW = """
import tensorflow as tf
tf.__version__ = "2.99.0"
import gradsmith as gs
print(tf.function(gs.square, jit_compile=True)(tf.constant(3.0)).numpy(), gs.library_path())
"""


@pytest.mark.full
def test_another_tensorflow_gets_an_adapter_once(tmp_path):
    first = run_python("-c", ANOTHER_TENSORFLOW, GRADSMITH_CACHE=str(tmp_path))
    assert first.stdout.startswith(f"9.0 {tmp_path}")
    assert re.search(rf"{tf.__version__}\. Adapting it to .* 2\.99\.0", first.stderr)
    second = run_python("-c", ANOTHER_TENSORFLOW, GRADSMITH_CACHE=str(tmp_path), CXX="missing")
    assert (second.stdout, "Adapting" in second.stderr) == (first.stdout, False)


@pytest.mark.parametrize("compiler, cause", [("missing", "apt install g"), ("false", "failed")])
def test_a_failed_adaptation_names_both_versions_and_the_cure(tmp_path, compiler, cause):
    settings = {"GRADSMITH_CACHE": str(tmp_path), "CXX": compiler}
    message = run_python("-c", ANOTHER_TENSORFLOW, check=False, **settings).stderr
    assert re.search(rf"ImportError: .*2\.99\.0.*tensorflow=={tf.__version__}.*{cause}", message)


def test_importing_prints_nothing():
    program = "import os, tensorflow; os.write(2, b'<start>'); import gradsmith"
    result = run_python("-W", "default", "-c", program, fresh=True, TF_CPP_MIN_LOG_LEVEL="0")
    assert result.stdout + result.stderr.partition("<start>")[2] == ""


def test_autograph_has_nothing_to_warn_of(tmp_path):
    program = """
import keras, tensorflow as tf, gradsmith as gs
own = gs.layers.Kernel(lambda x, k: x * k, {"k": 2.0})
layers = [gs.layers.MLP([3, 2], "tanh"), own, gs.layers.Activation("gelu"), gs.layers.Dense(2)]
model = keras.Sequential([keras.Input((2,)), *layers])
model.compile("sgd", gs.losses.SoftmaxCrossEntropy())
model.fit(tf.ones((2, 2)), tf.ones(2), verbose=0)
def function(x):
    with gs.detect_anomaly(), gs.portable():
        x = gs.sin(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = gs.on_gradient(model(x), abs)
        y += gs.losses.MeanSquaredError()(x, y) + gs.losses.SoftmaxCrossEntropy()(x, y)
    return tape.jacobian(y, x)
tf.function(function, autograph=True)(tf.ones((2, 2)))
"""
    (script := tmp_path / "script.py").write_text(program)
    assert "AutoGraph" not in run_python(script).stderr


def test_info_shows_the_forced_instruction_set():
    facts = run_python("-m", "gradsmith", "info", GRADSMITH_ISA="Baseline").stdout
    assert re.search(r"instruction set: +baseline", facts)
    assert re.search(f"cuda: +{'built with nvcc' if _native.cuda_version else 'not built'}", facts)


def test_an_unknown_instruction_set_is_refused():
    message = run_python("-c", "import gradsmith", check=False, GRADSMITH_ISA="avx9").stderr
    assert re.search("GRADSMITH_ISA: 'avx9' is not among .*baseline", message)


def test_check_passes():
    assert re.findall(r": (.*): right", run_python("-m", "gradsmith", "check").stdout) == [
        f"{len(RECORDS)} ops",
        "gs.kernel",
        "gs.cuda_kernel",
    ]


def test_check_fails_on_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(_selftest, "RECORDS", {"Sin": RECORDS["Sin"]})
    monkeypatch.setattr(RECORDS["Sin"], "kernel", RECORDS["Tanh"].kernel)
    assert not _selftest.run()
    assert "FAILED Sin" in capsys.readouterr().out


def test_the_engines_run_on_numpy_buffers():
    a, b = np.random.default_rng(0).normal(size=(2, 300, 300))
    (product,) = _native.run("Matmul", [a, b], {"transpose_b": True}, threads=3)
    np.testing.assert_allclose(product, a @ b.T, atol=1e-12)
    for inputs in ([a], [a, b.astype(np.float32)], [a, b.T], [a, b[:2]]):
        with pytest.raises(ValueError):
            _native.run("Matmul", inputs)


def test_no_cuda_symbol_is_left_for_tensorflow_to_supply():
    for library in PACKAGE.glob("*.so"):
        assert not re.findall(r" U _*cu(?:da)?[A-Z]\w+", symbols("-Du", library))


def test_instruction_sets_share_no_code():
    """The linker keeps one copy of a shared symbol, which an older CPU might not run."""
    objects = list((ROOT / "build/native").rglob("variant.cc.o"))
    assert objects
    for path in objects:
        namespace = re.search(r"(\w+)\.dir", str(path))[1]
        defined = symbols("--defined-only", "--extern-only", path).splitlines()
        assert [line for line in defined if f"2gs{len(namespace)}{namespace}" not in line] == []


def test_the_kernels_of_the_native_check_are_current(tmp_path):
    run_python("tools/emit_kernels.py", tmp_path)
    fresh, kept = (
        {p.name: p.read_text() for p in folder.iterdir()}
        for folder in (tmp_path, ROOT / "tests/native/kernels")
    )
    assert fresh == kept, "run `make docs`"


def test_the_list_of_ops_is_current():
    listing = run_python("tools/list_ops.py").stdout
    assert listing == (ROOT / "docs/ops.md").read_text(), "run `make docs`"
