import re
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, op_types, ops_that_run, run_python

import gradsmith as gs
from examples.burgers import draw_points, exact, first_parameters, loss_and_gradient


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def test_gradients():
    names = run("gradients")
    assert [float(names["dx"]), float(names["dy"])] == pytest.approx([12, 4 + np.cos(3)])


def test_layer():
    names = run("layer")
    slopes = 1 - np.tanh(names["x"] @ names["w"]) ** 2
    np.testing.assert_allclose(names["dw"], names["x"].numpy().T @ slopes, atol=1e-5)


def test_training(capsys):
    run("training")
    assert "slope: 3.0000\nintercept: -1.0000" in capsys.readouterr().out


def test_accumulation(capsys):
    run("accumulation")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5


def test_inference():
    names = run("inference")
    assert names["d_body"] is None
    assert np.abs(names["d_head"]).max() > 0


def test_hessian(capsys):
    run("hessian")
    printed = capsys.readouterr().out
    assert "[[802.0, -400.0], [-400.0, 200.0]]" in printed
    assert "[2.0, 0.0]" in printed


def last_figure(name, *arguments, folder):
    printed = run_python(ROOT / f"examples/{name}.py", *arguments, cwd=folder).stdout
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    label, figure = printed.splitlines()[-1].split(": ")
    return label, float(figure.rstrip("%"))


@pytest.mark.full
def test_homography(tmp_path):
    assert last_figure("homography", folder=tmp_path)[1] < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("name, percent", [("predator_prey", 1), ("kalman", 3), ("cloth", 5)])
def test_the_examples_of_loops(name, percent, tmp_path):
    assert last_figure(name, folder=tmp_path)[1] < percent


def test_posterior(tmp_path, monkeypatch):
    """Beside the means by quadrature, with each school's own effect integrated out."""
    monkeypatch.chdir(tmp_path)
    names = run("posterior")
    mean, spread = np.meshgrid(np.linspace(-25, 35, 300), np.arange(0.05, 80, 0.1))
    variances = spread[..., None] ** 2 + names["ERRORS"].numpy() ** 2
    misfits = (names["EFFECTS"].numpy() - mean[..., None]) ** 2 / variances + np.log(variances)
    density = np.exp(-(misfits.sum(-1) + (mean / 5) ** 2) / 2) / (1 + (spread / 5) ** 2)
    for name, values in {"mean": mean, "spread": spread}.items():
        assert names[name].mean() == pytest.approx(np.average(values, weights=density), abs=0.05)
    traced = names["advance"].get_concrete_function(tf.zeros((64, 10)), tf.constant(0))
    assert "While" not in " ".join(ops_that_run(traced)) and (tmp_path / "posterior.png").exists()


@pytest.mark.full
def test_mnist(data, tmp_path):
    label, percent = last_figure("mnist", "--data", data / "mnist.npz", folder=tmp_path)
    assert label == "test accuracy" and percent >= 96


@pytest.mark.full
def test_mnist_with_convolutions(data, tmp_path):
    options = "--data", data / "mnist.npz", "--convolutional", "--epochs", 4
    assert last_figure("mnist", *options, folder=tmp_path)[1] >= 98.5


def test_mnist_names_a_bad_file(tmp_path):
    np.savez(tmp_path / "other.npz", x_train=np.zeros(3))
    result = run_python("examples/mnist.py", "--data", tmp_path / "other.npz", check=False)
    assert "other.npz: 'y_train is not" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "arguments, bound",
    [(["--points", 500, "--steps", 300], 0.4), ([], 1e-2)],
)
@pytest.mark.full
def test_burgers(arguments, bound, tmp_path):
    assert last_figure("burgers", *arguments, folder=tmp_path)[1] < bound


def test_all_of_a_burgers_step_stays_fused():
    inputs = first_parameters(tf.float32), draw_points(5, tf.float32)
    types = op_types(tf.function(loss_and_gradient).get_concrete_function(*inputs))
    assert {name for name in types if "Gradsmith" in name} == {"GradsmithKernel"}
    assert "MatMul" not in types


def test_the_exact_solution_of_burgers():
    """Basdevant and others (1986) give the steepest slope, and its time."""
    slope = exact(np.array(1e-6), np.array(1.6037 / np.pi)) / 1e-6
    assert slope == pytest.approx(-152.00516, abs=1e-3)


def run_block(page, number, folder):
    (folder / "block.py").write_text(
        (ROOT / page).read_text().split("```python")[number].split("```")[0]
    )
    keras.utils.set_random_seed(0)
    return runpy.run_path(str(folder / "block.py"))


def test_the_readme_fits_a_model(tmp_path):
    assert run_block("README.md", 1, tmp_path)["history"].history["loss"][-1] < 1e-2


def test_the_readme_samples_in_one_kernel(tmp_path):
    pytest.importorskip("tensorflow_probability", reason="`make libraries` installs it")
    names = run_block("README.md", 2, tmp_path)
    assert np.std(names["draws"]) == pytest.approx(1, abs=0.05)
    assert ": 1 kernel in" in gs.explain(names["sample"], tf.constant([1, 2]))


def test_the_manual_aligns_two_clouds(tmp_path):
    pytest.importorskip("tensorflow_graphics", reason="`make libraries` installs it")
    names = run_block("docs/accelerate.md", 2, tmp_path)
    np.testing.assert_allclose(names["pose"], [0.2, -0.1, 0.3, 0.5, 0, -0.4], atol=1e-3)
    left = ops_that_run(names["step"].get_concrete_function())
    assert "GradsmithKernel" in left and "Min" not in left


def test_the_tutorials_change_makes_one_kernel_with_the_same_loss():
    blocks = (ROOT / "docs/tutorial.md").read_text().split("```python\n")[1:]
    script, line = (block.split("```")[0] for block in blocks)
    slow, fast = {}, {}
    script = script[: script.index("print(")].replace("3000", "300")
    exec(script, slow)
    exec(re.sub(r"nearest = .*", line.strip(), script), fast)
    before, after = (gs.accelerate(x["step"], autograph=False) for x in (slow, fast))
    assert "TopKV2" in gs.explain(before) and "TopKV2" not in gs.explain(after)
    assert float(after()) == pytest.approx(float(slow["step"]()), 1e-5)
