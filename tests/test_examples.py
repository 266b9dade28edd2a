import runpy

import numpy as np
import pytest
from support import ROOT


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
