"""A failure of ours, at any stage, gives TensorFlow's result after one warning."""

import itertools
import warnings

import numpy as np
import pytest
import tensorflow as tf
from support import assert_as_tensorflow, gradients, ops_that_run, orders

import gradsmith as gs
from gradsmith._compiler import formats
from gradsmith._compiler.codegen import nest_plan
from gradsmith._compiler.frontends.tensorflow import control_flow, importer, partition, rewriting
from gradsmith._compiler.graph import autodiff, batching
from gradsmith._runtime import cache, jit, toolchains

X = tf.constant(np.random.default_rng(0).normal(size=(20, 3)))
_SCALES = itertools.count(1.0625, 0.0625)


def program():
    """One with a loop and two regions, of which none has been compiled in this process."""
    scale = next(_SCALES)

    def function(x):
        rolled = tf.foldl(lambda h, row: tf.sin(h * row * scale), x)
        return tf.sin(scale * tf.math.special.dawsn(tf.tanh(x * rolled))) * x

    return function


def broken(*args, **kwargs):
    raise KeyError("the injected failure")


def not_a_library(tmp_path):
    (path := tmp_path / "kernel.so").write_text("the injected failure")
    return lambda *_: path


STAGES = {
    "import": lambda _: (importer.Importer, "_decompose", broken),
    "loop": lambda _: (control_flow.whiles, "finals_of", broken),
    "partition": lambda _: (partition.Partition, "_sink", broken),
    "rewrite": lambda _: (rewriting, "graph_of", broken),
    "store": lambda _: (formats, "write_graph", broken),
    "gradient": lambda _: (autodiff, "gradient", broken),
    "schedule": lambda _: (nest_plan, "schedule", broken),
    "emit": lambda _: (nest_plan, "emit", broken),
    "compile": lambda _: (nest_plan, "emit", lambda _, nests, __: ("injected", [0] * len(nests))),
    "plan": lambda _: (jit, "build", lambda *_: ("the injected failure", toolchains.INCLUDE)),
    "load": lambda tmp_path: (cache, "compiled", not_a_library(tmp_path)),
}


def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [str(x.message) for x in caught if x.category is gs.FallbackWarning]


def assert_right_after_one_warning(cause):
    function = program()
    fast = gs.accelerate(function)
    found, messages = warned(lambda: [orders(fast, [x]) for x in (X, X[:7])])
    for results, x in zip(found, (X, X[:7]), strict=True):
        assert_as_tensorflow(results, orders(function, [x]), 1e-12)
    assert len(messages) == 1 and cause in messages[0]
    return fast


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.quick_for("store", "schedule", "import", "plan")
def test_a_failure_at_each_stage(stage, monkeypatch, tmp_path):
    monkeypatch.setattr(*STAGES[stage](tmp_path))
    assert_right_after_one_warning({"plan": "plan", "load": "cannot load"}.get(stage, "injected"))


@pytest.mark.parametrize("stage", ["import", "loop", "gradient", "schedule", "load"])
def test_under_strict_it_is_an_error(stage, monkeypatch, tmp_path):
    monkeypatch.setattr(*STAGES[stage](tmp_path))
    with pytest.raises((KeyError, tf.errors.OpError), match=r"injected|cannot load"):
        gradients(
            gs.accelerate(lambda x: tf.foldl(tf.add, x) * x * next(_SCALES), strict=True), [X]
        )


def test_under_strict_so_is_a_function_of_which_nothing_is_compiled():
    with pytest.raises(ValueError, match=r"(?s)nothing was compiled.*Exp has nothing to fuse"):
        gs.accelerate(tf.exp, strict=True)(X)


@pytest.mark.parametrize("has_other_kernels", [False, True])
def test_no_compiler(has_other_kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    if has_other_kernels:
        (cache.folder() / "another.so").touch()
    fast = assert_right_after_one_warning("a C++17 compiler is needed")
    assert ("GradsmithKernel" in ops_that_run(fast.get_concrete_function(X))) == has_other_kernels


def test_no_room_for_the_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path / "file/cache"))
    assert_right_after_one_warning("cannot keep compiled code")


@pytest.mark.parametrize("around", ["xla", "vectorized_map", "emulator"])
def test_wherever_a_kernel_runs(around, monkeypatch, request):
    scale = next(_SCALES)
    function = lambda x: tf.sin(x * scale) * x  # noqa: E731
    fast = gs.accelerate(function)
    if around == "vectorized_map":
        monkeypatch.setattr(batching, "batched", broken)
        call = lambda: tf.vectorized_map(fast, X)  # noqa: E731
    else:
        monkeypatch.setattr(nest_plan, "schedule", broken)
        request.getfixturevalue("gpu") if around == "emulator" else None
        call = tf.function(lambda: fast(X), jit_compile=around == "xla")
    found, messages = warned(call)
    np.testing.assert_allclose(found, function(X), rtol=1e-14)
    assert len(messages) == 1


def test_a_mistake_of_the_callers_stays_an_error(monkeypatch):
    monkeypatch.setattr(nest_plan, "schedule", broken)
    signature = [tf.TensorSpec([None], tf.float64), tf.TensorSpec([None], tf.int32)]
    pick = tf.function(lambda x, i: tf.gather(tf.sin(x) * 1.4375, i) * x, signature)
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not broadcast"):
        gs.accelerate(pick)(X[0], [0, 1])
    with pytest.warns(gs.FallbackWarning), pytest.raises(tf.errors.InvalidArgumentError):
        gs.accelerate(pick)(X[0], [0, 1, 7])


def test_a_kernel_of_ones_own_has_no_net(monkeypatch):
    monkeypatch.setattr(nest_plan, "schedule", broken)
    with pytest.raises(tf.errors.OpError, match="injected"):
        gs.kernel(lambda x: gs.sin(x) * 1.5625)(X)
