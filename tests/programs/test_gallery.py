"""The examples that write kernels."""

import inspect
import json
import re
import runpy
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from recipes import RECIPES, tensors
from support import ROOT, assert_close, gradients

import gradsmith as gs
from benchmarks import stock
from examples.bundle_adjustment import residuals
from examples.fit_formula import fit
from gradsmith._runtime import cache, toolchains

every_recipe = pytest.mark.parametrize("kernel", RECIPES, ids=lambda kernel: kernel.__name__)


@every_recipe
@pytest.mark.quick_on_this_cpu
@pytest.mark.quick_for("chamfer", "energy", "resample", "sinkhorn_step")
def test_recipes(kernel, device):
    assert len(inspect.getsourcelines(kernel.python)[0]) <= 25
    inputs = tensors(kernel)
    sources = [x for x in inputs if tf.is_tensor(x) and x.dtype.is_floating]

    def results(function):
        def reals(*_):
            return [tf.sin(y) for y in tf.nest.flatten(function(*inputs)) if y.dtype.is_floating]

        return [*tf.nest.flatten(function(*inputs)), *gradients(reals, sources)]

    for reference in (getattr(stock, kernel.__name__), kernel.python):
        for found, expected in zip(results(kernel), results(reference), strict=True):
            assert_close(found, expected, 1e-10)
    assert gs.check_gradients(kernel, *inputs, order=2) < 1e-7


@every_recipe
def test_nvrtc_compiles_the_recipes(kernel):
    kernel(*tensors(kernel))
    for gradient in (False, True):
        cubin = cache.compiled(kernel.source("cuda", gradient), toolchains.toolchain_for("sm_75"))
        assert b".text.nest_" in cubin.read_bytes()


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        names = runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        plt.close("all")
        assert (tmp_path / f"{name.split('/')[-1]}.png").read_bytes().startswith(b"\x89PNG")
        return names

    return run


@pytest.mark.parametrize(
    "name, holds",
    [
        ("gallery/chamfer", lambda v: v["nearest"][0, 0] == 0),
        ("gallery/three_interpolate", lambda v: 0 < v["image"].min() < v["image"].max() < 1),
        ("gallery/resample", lambda v: not v["swirled"][0, 0, 0].numpy().any()),
        ("gallery/bias_act", lambda v: v["name"] == "tanh"),
        ("gallery/spline_layer", lambda v: v["loss"] < 1e-4),
        ("gallery/lennard_jones", lambda v: np.allclose(v["parameters"], 1, atol=1e-3)),
        ("gallery/sinkhorn", lambda v: np.median(np.linalg.norm(v["moved"], axis=1)) > 0.95),
        ("bundle_adjustment", lambda v: v["rms"][-1] < v["rms"][0] / 100),
        ("align_clouds", lambda v: np.allclose(v["pose"], [0.6, 0.5, -0.3], atol=0.02)),
        ("fit_formula", lambda v: np.allclose(v["parameters"], [3, 4, 0.5**0.5, 1], atol=0.05)),
    ],
)
@pytest.mark.quick_for("gallery/chamfer", "gallery/resample", "gallery/bias_act", "align_clouds")
def test_examples_run(run, name, holds):
    assert holds(run(name))


def test_a_formula_is_fitted_to_a_file(run, tmp_path):
    rows = (f"{x};{5 - 2 * np.exp(-((x - 8) ** 2) / 18)}".replace(".", ",") for x in range(20))
    (tmp_path / "dip.csv").write_text("A dip\nx;$y{$\n" + "\n".join(rows))
    assert_close(run("fit_formula", "dip.csv")["parameters"], [-2, 8, 3, 5], 1e-9)


def test_the_guide_opens_with_lines_that_work():
    opening = re.search(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.S)[1]
    assert len(list(filter(None, opening.splitlines()))) <= 10
    exec(opening, names := {})
    assert_close(
        names["slopes"],
        gradients(lambda x: names["field"].python(x, names["y"]), [names["x"]])[0],
        1e-4,
    )


def nist_model(text):
    """The formula that a problem's file prints, as a kernel."""
    formula = re.search(r"^\s*(?:y|log\[y\])\s*=(.*?)\+\s*e\s*$", text, re.S | re.M)[1]
    formula = " ".join(formula.split()).translate(str.maketrans("[]", "()"))

    def model(x, b):
        names = {"exp": gs.exp, "sin": gs.sin, "cos": gs.cos, "arctan": gs.atan, "pi": np.pi}
        names |= {f"b{i + 1}": b[:, i] for i in range(b.shape[1])}
        return eval(formula, {**names, "x": x[:, 0], "x1": x[:, 0], "x2": x[:, -1]})

    return gs.kernel(model)


@pytest.mark.parametrize("number", range(27))
@pytest.mark.quick_for(*map(str, range(0, 27, 5)))
def test_nist_certified_parameters(data, number):
    text = sorted((data / "nist").glob("*.dat"))[number].read_text()
    _, start, certified, _ = np.array(
        [line.split() for line in re.findall(r"^\s*b\d+\s*=(.*)$", text, re.M)], float
    ).T
    table = np.loadtxt(text.splitlines()[60:])
    y = np.log(table[:, 0]) if "log[y]" in text else table[:, 0]
    np.testing.assert_allclose(fit(nist_model(text), table[:, 1:], y, start), certified, rtol=1e-6)


def test_adbench_bundle_adjustment(data):
    expected = json.loads((data / "adbench/ba_expected.json").read_text())
    numbers = np.array((data / "adbench/ba.txt").read_text().split()[3:], float)
    camera, point, weight, feature = np.split(numbers, [11, 14, 15])
    inputs = [tf.constant(x) for x in (camera[None], point[None], weight)]

    def errors(*x):
        return residuals(*x, feature[None], [0], [0])

    np.testing.assert_allclose(errors(*inputs)[0], expected["reproj_err"], 0, 1e-8)
    for upstream, row in zip(np.eye(2), expected["reproj_jacobian"], strict=True):
        found = gradients(errors, inputs, tf.constant(upstream[None]))
        np.testing.assert_allclose(np.concatenate([np.ravel(x) for x in found]), row, 0, 1e-8)


def test_adbench_gaussian_mixture(data):
    @gs.kernel
    def objective(a, means, factors, x, gamma, extra):
        (n, d), k = x.shape, a.shape[0]
        logs, lower = factors[:, :d], iter(gs.transpose(factors[:, d:]))
        columns = [
            [0 * a] * j + [gs.exp(logs[:, j])] + [next(lower) for _ in range(j + 1, d)]
            for j in range(d)
        ]
        q, log_det = gs.transpose(gs.stack(columns)), gs.reduce_sum(logs, 1)
        scores = gs.dot(q, (x[:, None, :] - means)[..., None, :])
        fits = gs.reduce_logsumexp(a + log_det - gs.reduce_sum(scores**2, -1) / 2, 1)
        prior = gs.reduce_sum(gamma**2 / 2 * gs.reduce_sum(q**2, [1, 2]) - extra * log_det)
        nu = d + extra + 1
        constant = nu * d * gs.log(gamma / 2**0.5) - scipy.special.multigammaln(nu / 2, d)
        total = gs.reduce_sum(fits) - n * gs.reduce_logsumexp(a) + prior
        return total - n * d / 2 * np.log(2 * np.pi) - k * constant

    expected = json.loads((data / "adbench/gmm_expected.json").read_text())
    d, k, n, *numbers, gamma, extra = map(float, (data / "adbench/gmm.txt").read_text().split())
    sizes = np.cumsum([k, k * d, k * d * (d + 1) / 2]).astype(int)
    a, means, factors, x = np.split(np.array(numbers), sizes)
    inputs = [tf.constant(p) for p in (a, means.reshape(int(k), -1), factors.reshape(int(k), -1))]

    def value(*p):
        return objective(*p, x.reshape(int(n), -1), gamma, int(extra))

    np.testing.assert_allclose(value(*inputs), expected["objective"], 0, 1e-8)
    found = np.concatenate([np.ravel(gradient) for gradient in gradients(value, inputs)])
    np.testing.assert_allclose(found, expected["gradient"], 0, 1e-8)
