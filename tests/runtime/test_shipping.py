"""Models that run from a folder of compiled kernels, in processes that can compile nothing."""

import json
import pathlib
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import run_python

import gradsmith as gs
from gradsmith import __main__ as command_line
from gradsmith import _native
from gradsmith._runtime import folder as kernel_folder
from gradsmith._runtime import jit
from gradsmith._tf.kernel_op import OP_TYPES
from gradsmith._tf.saved_graphs import graphs_of

BATCHES = [0, 1, 5, 300]
ISA = _native.current_backend()

cubed = gs.cuda_kernel("""__global__ void cubed(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * x[i] * x[i];
}""")


@gs.kernel
def energy(x, centres):
    return gs.reduce_logsumexp(-gs.reduce_sum(gs.square(x[:, None] - centres), -1), 1)


def batch(rows):
    return (np.arange(rows * 3, dtype=np.float32) % 7 / 8).reshape(rows, 3)


def compiled(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["gradsmith", "compile", *map(str, arguments)])
    return command_line._main()


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A folder with a model of forces and its kernels, and what the model gives."""
    home, module = tmp_path_factory.mktemp("shipped"), tf.Module()
    module.centres = tf.Variable(batch(20)[::-1] * 1.5)

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def forces(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            size = tf.size(x)
            total = energy(cubed(x, tf.zeros_like(x), size, (size + 63) // 64, 64), module.centres)
        return gs.tanh(tape.gradient(total, x))

    module.forces = forces
    tf.saved_model.save(module, home / "model", signatures=forces)
    printed = run_python("-m", "gradsmith", "compile", "model", "--out", "made", cwd=home).stdout
    assert "compiled energy for (None, 3), (20, 3)" in printed and "4 kernels" in printed
    shutil.move(home / "made", home / "kernels")
    subprocess.run(["chmod", "-R", "a-w", home / "kernels"], check=True)
    # XLA has all outputs of a kernel computed, which can change the last bits of each.
    under_xla = tf.function(forces, jit_compile=True)(batch(5)).numpy().ravel().tolist()
    yield home, [forces(batch(rows)).numpy().ravel().tolist() for rows in BATCHES], under_xla
    subprocess.run(["chmod", "-R", "u+w", home / "kernels"], check=True)


def bare(home, kernels="kernels"):
    """The settings of a server with no compiler."""
    empty = str(home / "nothing")
    return {"PATH": empty, "CXX": "", "GRADSMITH_CACHE": empty, "GRADSMITH_KERNELS": kernels}


SERVER = f"""
import json, os, shutil, sys, numpy as np, tensorflow as tf
tf.load_op_library({gs.library_path()!r})
model = tf.saved_model.load("model")
batch = lambda rows: (np.arange(rows * 3, dtype=np.float32) % 7 / 8).reshape(rows, 3)
refusals = {{}}
for name in sys.argv[1:]:
    os.environ["GRADSMITH_KERNELS"] = name
    try:
        model.forces(batch(2))
    except tf.errors.FailedPreconditionError as error:
        refusals[name] = error.message
os.environ["GRADSMITH_KERNELS"] = "kernels"
found = [model.forces(batch(rows)).numpy().ravel().tolist() for rows in {BATCHES}]
under_xla = tf.function(model.forces, jit_compile=True)(batch(5)).numpy().ravel().tolist()
assert "gradsmith" not in sys.modules
print(json.dumps([found, under_xla, refusals]))
"""


def test_python_serves_without_gradsmith_and_never_runs_a_wrong_folder(shipped):
    home, expected, expected_under_xla = shipped

    def changed(name, pattern, change):
        shutil.copytree(home / "kernels", home / name, copy_function=shutil.copyfile)
        subprocess.run(["chmod", "-R", "u+w", home / name], check=True)
        for path in list((home / name).glob(pattern)):
            change(path)

    changed("other_version", "*", lambda path: path.rename(path.with_name("x86_64-0")))
    changed("other_model", "*/*", lambda path: path.rename(f"{path}0"))
    changed("cut_short", "*/*/*.code", lambda path: path.write_bytes(path.read_bytes()[:5000]))
    changed("edited", "*/*/*.plan", lambda path: path.write_text(path.read_text() + "\n"))
    # Code for a GPU, under the names of code for this CPU.
    for name in ("other_card", "renamed"):
        for plan in (home / "kernels").glob("*/*/*.plan"):
            text = next(x for x in texts(home) if plan.parent.name in name_of(x))
            kernel_folder.add(home / name, text, "sm_90", plan.read_text(), b"cubin")
    for path in list((home / "renamed").glob("*/*/*")):
        path.rename(path.with_name(path.name.replace("sm_90", ISA)))
    causes = {
        "": "only in a process that has imported gradsmith",
        "missing": "is empty, or is no folder",
        "other_version": "has nothing for this version",
        "other_model": "which lacks this kernel. Run",
        "other_card": f"lacks this kernel for {ISA}, and has it only for sm_90",
        **dict.fromkeys(["cut_short", "edited", "renamed"], "damaged"),
    }
    result = run_python("-c", SERVER, *causes, cwd=home, fresh=True, **bare(home, ""))
    found, under_xla, refusals = json.loads(result.stdout)
    assert found == expected and under_xla == expected_under_xla
    for name, cause in causes.items():
        assert cause in refusals[name] and "cubed: " in refusals[name]
        assert "python -m gradsmith compile MODEL --out" in refusals[name]
    assert not (home / "nothing").exists()


def texts(home):
    (graph,) = graphs_of(home / "model")
    nodes = (node for function in graph.library.function for node in function.node_def)
    return [node.attr["graph"].s for node in nodes if node.op in OP_TYPES]


def name_of(text):
    return _native.name_in_folder(text, "", "", b"")


def test_a_c_program_serves_with_no_interpreter(shipped, tmp_path):
    home, expected, _ = shipped
    libraries, server = tf.sysconfig.get_lib(), tmp_path / "serve"
    link = ["-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
    link += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-Wl,--allow-shlib-undefined"]
    link += ["-fuse-ld=gold"] * bool(shutil.which("ld.gold"))  # Which is several times as fast.
    source, include = pathlib.Path(__file__).with_name("serve.c"), tf.sysconfig.get_include()
    subprocess.run(["cc", source, f"-I{include}", *link, "-o", server], check=True)
    ends = ["serving_default_x", "StatefulPartitionedCall"]
    command = [server, gs.library_path(), "model", *ends, *map(str, BATCHES)]
    result = subprocess.run(command, cwd=home, env=bare(home), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [list(map(float.fromhex, x.split())) for x in result.stdout.splitlines()] == expected


def test_a_keras_file_with_lengths_that_broadcast(tmp_path, monkeypatch):
    a, b = keras.Input((3,)), keras.Input((3,))
    keras.Model([a, b], gs.kernel(lambda a, b: a * 1.375 - b)(a, b)).save(tmp_path / "m.keras")
    assert compiled(monkeypatch, tmp_path / "m.keras", "--out", tmp_path / "kernels") == 0
    for name, value in bare(tmp_path, str(tmp_path / "kernels")).items():
        monkeypatch.setenv(name, value)
    model = keras.saving.load_model(tmp_path / "m.keras")
    for m, n in [(4, 4), (1, 4), (4, 1), (1, 1), (0, 1)]:
        np.testing.assert_array_equal(model([batch(m), batch(n)]), batch(m) * 1.375 - batch(n))
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"(?s)lacks this kernel.*Nor can"):
        gs.kernel(lambda x: x * 1.3751)(batch(2))


def test_other_machines_and_mistakes(tmp_path, monkeypatch, capsys):
    module, out = tf.Module(), ["--out", tmp_path / "kernels"]
    for name, function in {"open": lambda x: x[-5:9], "plain": lambda x: x * x}.items():
        module.f = tf.function(gs.kernel(function), [tf.TensorSpec([None])])
        tf.saved_model.save(module, tmp_path / name)
    assert (
        compiled(monkeypatch, tmp_path / "plain", *out, "--isa", "Baseline", "--arch", "8.0") == 0
    )
    assert sorted(x.name.split("-")[0] for x in out[1].glob("*/*/*.code")) == ["baseline", "sm_80"]
    for name, cause in [
        ("open", "the length of axis 0 of its input 0 is compiled in"),
        ("absent", "no such file"),
        ("kernels", "neither a SavedModel"),
    ]:
        assert compiled(monkeypatch, tmp_path / name, *out) == 1
        assert cause in capsys.readouterr().err
    with pytest.raises(SystemExit):
        compiled(monkeypatch, tmp_path / "plain", *out, "--arch", "sm_80 -G")


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("version=2", "version=3", "the plan has version 3"),
        ("kind=", "sort=", "plan lacks its kind"),
        ("type=float32", "type=float128", "the type of input cannot be 'float128'"),
        ("shape=n0", "shape=n7", "the shape of input cannot be '7'"),
        ("buffers=0", "buffers=9", "the buffers of nest cannot be '9'"),
        ("uses=plain", "uses=scatter", "the uses of nest cannot be 'scatter'"),
        ("sizes_input=3", "sizes_input=9", "the sizes_input of plan cannot be '9'"),
        ("source=0", "source=-2", "the source of buffer cannot be '-2'"),
        ("source=0", "source=2", "the source of buffer cannot be '2'"),
        ("flat=false,", "flat=", "the flat of plan cannot be"),
    ],
)
def test_a_bad_plan_is_refused(old, new, message, monkeypatch):
    plans, build = [], jit.build

    def forged(*arguments):
        plan, code = build(*arguments)
        plans.append(plan)
        return plan.replace(old, new, 1), code

    monkeypatch.setattr(jit, "build", forged)
    x = tf.ones(5)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        if old.startswith(("sizes", "source", "flat")):
            cubed(x, x, 5, 2, (4, 2))
        else:
            gs.kernel(lambda x: x * 0.4375)(x)
    assert old in plans[0]
