"""Packages built from this checkout train a model and fit a file outside it. These are slow."""

import shutil
import subprocess
import sys
import venv

import pytest
from support import ROOT

pytestmark = pytest.mark.full

TRAINING = """
import keras, numpy as np, gradsmith as gs
assert "site-packages" in gs.__file__
assert gs.kernel(lambda x: x * x)(3.0) == 9
keras.utils.set_random_seed(0)
x = np.linspace(-1, 1, 256)[:, None]
model = keras.Sequential([gs.layers.Dense(16, "tanh"), gs.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.03), gs.losses.MeanSquaredError())
model = gs.accelerate(model, strict=True)
assert model.fit(x, x * x, epochs=100, verbose=0).history["loss"][-1] < 2e-3
"""


def install_and_train(requirement, folder):
    """In a new environment. Returns what `info` says there."""
    venv.create(folder / "venv", with_pip=True)

    def python(*arguments):
        command = [folder / "venv/bin/python", *arguments]
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)

    python("-m", "pip", "install", requirement)
    python("-c", TRAINING)
    rows = (f"2031-03-{day:02},{day * day}" for day in range(1, 32))
    (folder / "level.csv").write_text("\n".join(["day,level", *rows]))
    assert float(python("-m", "curvefit", "level.csv").stdout.removeprefix("rmse: ")) < 2
    python(ROOT / "examples/fit_formula.py", "level.csv")
    assert (folder / "fit.png").exists() and (folder / "fit_formula.png").exists()
    return python("-m", "gradsmith", "info").stdout


def test_a_wheel_without_cuda(tmp_path, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DGRADSMITH_CUDA=OFF")
    # By way of the source archive, which so must be whole.
    subprocess.run(["make", "wheel", f"WHEELS={tmp_path}"], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*manylinux*.whl")
    assert "not built" in install_and_train(f"{wheel}[examples]", tmp_path)


def test_the_git_url(tmp_path):
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # An older pip needs a host.
    assert "site-packages" in install_and_train(f"gradsmith[examples] @ {url}", tmp_path)


@pytest.mark.skipif(not shutil.which("clang++"), reason="there is no clang++")
def test_kernels_under_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    tests = ["tests/programs/test_gallery.py", "tests/ops/test_windows.py"]
    tests += [
        "tests/frontends/cuda/test_cuda_kernels.py",
        "tests/frontends/tensorflow/test_attention.py",
    ]
    subprocess.run([sys.executable, "-m", "pytest", "--quiet", *tests], cwd=ROOT, check=True)
