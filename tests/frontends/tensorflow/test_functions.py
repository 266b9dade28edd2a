"""`gs.accelerate` and `gs.explain` on functions."""

import collections
import functools
import gc
import io
import re
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_as_tensorflow,
    assert_close,
    gradients,
    op_types,
    ops_that_run,
    orders,
    run_python,
)

import gradsmith as gs
from gradsmith._compiler.frontends.tensorflow import rewriting
from gradsmith._runtime import ahead, cache, progress

X = tf.constant(np.random.default_rng(0).normal(size=(40, 3)))
ANY_ROWS = tf.TensorSpec([None, 3], tf.float64)


def energy(x):
    distances = tf.reduce_sum(tf.square(x[:, None] - x), -1)
    return tf.reduce_sum(tf.exp(-distances), 1)


def cut_in_two(x):
    total = tf.math.special.dawsn(tf.tanh(x) * x)
    return tf.sin(total) * x


def kernels_in(function, *args):
    return int(re.search(r": (\d+) kernel", gs.explain(function, *args))[1])


def test_it_is_a_decorator_too_and_keeps_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "first second")

    class Owner:
        scale = tf.Variable(2.0, dtype=tf.float64)

        @gs.accelerate(strict=True)
        def method(self, pair, *, options, power=2):
            y = tf.exp(pair.first * self.scale) ** power + options["shift"]
            return {"y": y, "others": [None, 3, tf.RaggedTensor.from_tensor(y * pair.second)]}

    owner = Owner()
    found = owner.method(Pair(X, X.numpy()), options={"shift": 0.5})
    expected = np.exp(2 * X) ** 2 + 0.5
    assert_close(found["y"], expected, 1e-14)
    assert found["others"][:2] == [None, 3]
    assert_close(found["others"][2].to_tensor(), expected * X, 1e-14)


def test_autograph_and_variables_made_in_the_first_call():
    made = []

    @gs.accelerate
    def function(x):
        if not made:
            made.append(tf.Variable(3.0, dtype=tf.float64))
        y = tf.sin(x) * made[0] + 1
        if tf.reduce_sum(x) > 0:
            y = -y
        return y

    assert_close(function(abs(X)), -(3 * np.sin(abs(X)) + 1), 1e-14)
    assert_close(function(-abs(X)), 1 - 3 * np.sin(abs(X)), 1e-14)


def test_calls_are_inlined_whatever_their_manners():
    class Module(tf.Module):
        @tf.function(input_signature=[ANY_ROWS, tf.TensorSpec([], tf.float64)])
        def scaled(self, x, factor=2):
            return tf.tanh(x) * factor

    module, inner = Module(), gs.accelerate(energy)

    def outer(x):
        return (
            inner(module.scaled(x) + module.scaled(x, factor=3))
            * tf.function(lambda: 2.0)().dtype.size
        )

    assert gs.explain(outer, X).count("Kernel") == 1 and "Left" not in gs.explain(outer, X)
    assert_close(gs.accelerate(outer)(X), outer(X), 1e-13)


def test_a_small_captured_tensor_keeps_its_gradient():
    scale = tf.constant(1.5, tf.float64)
    assert_as_tensorflow(
        orders(lambda _: gs.accelerate(lambda x: tf.sin(x * scale) * x)(X), [scale]),
        orders(lambda scale: tf.sin(X * scale) * X, [scale]),
        1e-13,
    )


def test_what_has_no_gradient_in_tensorflow_has_none():
    def function(x, y, z):
        return tf.floor(x) * tf.stop_gradient(y) + tf.sign(z) * tf.cast(y > 0, x.dtype)

    inputs = [X, X + 1, X + 2]
    for wrap in (gs.accelerate, tf.function):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = wrap(function)(*inputs)
        assert [x is None for x in tape.gradient(value, inputs)] == [True, True, False]


def test_a_custom_gradient_is_compiled_with_its_function():
    @tf.custom_gradient
    def log1pexp(x):
        grown = tf.exp(x)
        return tf.math.log(1 + grown), lambda upstream: upstream * (1 - 1 / (1 + grown))

    def function(x):
        return 2 * log1pexp(3 * x)

    x = tf.constant([0.0, 1.0, 1000.0], tf.float64)
    assert "Left" not in gs.explain(function, x)
    assert_close(gradients(gs.accelerate(function), [x])[0], 6 * tf.sigmoid(3 * x), 1e-14)


def test_a_custom_gradient_of_variables_or_several_results_is_honoured():
    weight = tf.Variable(2.0, dtype=tf.float64)

    @tf.custom_gradient
    def pair(x):
        def backward(a, b, variables):
            return a * 5 + b * x, [tf.reduce_sum(b)]

        return (tf.sin(x) * weight, tf.cos(x) + x), backward

    def function(x):
        return tf.add(*pair(x * x + 1)) * x + 1

    found = orders(gs.accelerate(function), [X], [weight])
    assert_as_tensorflow(found, orders(function, [X], [weight]), 1e-13)


def test_an_assertion_fails_before_what_waits_for_it():
    state = tf.Variable(0.0, dtype=tf.float64)

    @gs.accelerate(strict=True)
    def function(x):
        with tf.control_dependencies([tf.debugging.assert_positive(tf.exp(x) - 1, "too low")]):
            y = tf.reduce_sum(tf.sin(x) * x)
        return state.assign(y)

    with pytest.raises(tf.errors.InvalidArgumentError, match="too low"):
        function(X)
    assert state == 0
    assert_close(function(abs(X)), np.sum(np.sin(abs(X)) * abs(X)), 1e-14)


def test_random_draws_come_in_tensorflows_order():
    def function(x):
        first = tf.sin(x) * tf.random.normal(tf.shape(x), dtype=x.dtype)
        return tf.exp(first) + generator.uniform([3], dtype=x.dtype) * generator.normal(
            [], dtype=x.dtype
        )

    results = []
    for wrap in (gs.accelerate, tf.function):
        tf.random.set_seed(1)
        generator, wrapped = tf.random.Generator.from_seed(2), wrap(function)
        results.append([wrapped(X), wrapped(X)])
    tf.random.set_seed(None)
    assert_close(*results, 1e-14)


def test_a_whole_training_step():
    def make_step():
        keras.utils.set_random_seed(0)
        dense = functools.partial(keras.layers.Dense, dtype="float64")
        model = keras.Sequential([dense(20, "gelu"), dense(1)])
        model.build((None, 3))
        optimizer = keras.optimizers.SGD(0.125, momentum=0.5)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - tf.sin(x[:, :1])))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        return step

    ours, stock = gs.accelerate(tf.function(make_step(), [ANY_ROWS]), strict=True), make_step()
    batches = [X, X[:25], X, X[:30]]
    assert_close([ours(x) for x in batches], [stock(x) for x in batches], 1e-9)


def test_explain_tells_of_each_kernel_and_each_op_that_is_left():
    def function(x, w):
        return cut_in_two(energy(x)[:, None] * tf.ones(40, x.dtype)) @ w

    text = gs.explain(function, X, tf.ones([40, 400], tf.float64))
    assert text.startswith("function: 2 kernels in the place of")
    assert "spares a float64 tensor of shape (40, 40, 3) (38,400 bytes)" in text
    assert re.search(r"test_functions.py, line \d+: distances = tf.reduce_sum", text)
    assert re.search(r"Dawsn has no form in Gradsmith, at .*, line \d+: total = tf.math", text)
    assert (
        gs.explain(gs.accelerate(function), X, tf.ones([40, 400], tf.float64)).count("Kernel") == 2
    )


def test_explain_leads_with_what_costs_most_and_sums_up_the_rest():
    def function(x, w):
        def step(y, _):
            return tf.sin(y) * y + x

        y = tf.foldl(step, tf.range(500), x)
        special = tf.math.special
        for left in tf.unique, special.dawsn, special.expint, special.spence, special.bessel_j0:
            w = w + tf.cast(tf.nest.flatten(left(w[0, :2]))[0][0], w.dtype)
        return tf.linalg.qr(w), y

    small, large = (gs.explain(function, X, tf.eye(n, dtype="float64")) for n in (17, 900))
    assert re.search(r"\n\nKernel 1 does \d+ ops with a loop", small.split("Left")[0])
    assert re.search(r"test_functions.py, line \d+: return tf.sin\(y\) \* y \+ x", small)
    assert large.splitlines()[2] == "Left to TensorFlow:" and "Qr" in large.splitlines()[3]
    assert re.search(r"\d+ ops of little work: .*Unique", large)


def test_explain_quotes_the_users_line_for_an_op_of_a_library():
    tfp = pytest.importorskip("tensorflow_probability")

    def function(x):
        return tfp.distributions.Normal(x, 2).log_prob(x * x)

    text = gs.explain(function, X)
    assert "return tfp.distributions.Normal" in text and "site-packages" not in text


def test_strict_names_the_op_and_its_line():
    def function(x):
        return tf.math.zeta(2 + x * x, tf.exp(x))

    with pytest.raises(ValueError, match=r"(?s)Zeta has no form.*line \d+: return tf.math.zeta"):
        gs.accelerate(function, strict=True)(X)
    assert gs.accelerate(lambda x: tf.tanh(x @ tf.transpose(x)) @ x, strict=True)(X).shape == (
        40,
        3,
    )


def test_verbose_prints_at_each_trace(capsys):
    fast = gs.accelerate(energy, verbose=True)
    fast(X), fast(X)
    assert capsys.readouterr().out.count("energy: 1 kernel") == 1


@pytest.mark.parametrize("given", [3, "f", keras.layers.Dense, X])
def test_what_is_no_function_is_refused(given):
    with pytest.raises(TypeError, match="accelerate takes a function, or a Keras layer"):
        gs.accelerate(given)


def test_a_region_that_would_not_gain_is_left_alone():
    def function(x):
        return tf.reshape(tf.exp(x), [-1])

    assert "Exp has nothing to fuse with" in gs.explain(function, X)
    assert "GradsmithKernel" not in op_types(gs.accelerate(function).get_concrete_function(X))


def test_types_and_ranks_that_kernels_lack_stay_tensorflows():
    def function(x, image):
        wave = tf.math.real(tf.exp(tf.complex(x, x) * 2)) + tf.cast(image // 2 + 200, x.dtype)
        return tf.strings.length(tf.as_string(wave * wave + 1)), tf.cast(
            tf.cast(x, tf.float16), x.dtype
        ) * x + 1

    image = tf.fill([40, 3], tf.constant(255, tf.uint8))
    for signature in (None, [tf.TensorSpec(None, tf.float64), tf.TensorSpec(None, tf.uint8)]):
        found = gs.accelerate(tf.function(function, signature))(X, image)
        assert_as_tensorflow([found], [function(X, image)], 1e-15)


def test_a_large_graph_is_cut_and_a_huge_one_is_left(monkeypatch):
    def chain(x):
        for _ in range(250):
            x = tf.sin(x) + x
        return x

    assert kernels_in(chain, X) == 2
    monkeypatch.setattr(rewriting, "MAX_OPS", 400)
    assert re.match(r"chain is left to TensorFlow: it has 50\d ops", gs.explain(chain, X))
    assert_close(gs.accelerate(chain)(X), chain(X), 1e-12)
    with pytest.raises(ValueError, match="is left to TensorFlow"):
        gs.accelerate(chain, strict=True)(X)


def test_it_saves_loads_and_exports_without_our_ops(tmp_path):
    module = tf.Module()
    module.f = gs.accelerate(tf.function(cut_in_two, [ANY_ROWS]))
    tf.saved_model.save(module, tmp_path / "ours")
    with gs.portable():
        tf.saved_model.save(module, tmp_path / "stock")
    loaded = tf.saved_model.load(tmp_path / "ours").f
    assert_as_tensorflow(orders(loaded, [X]), orders(cut_in_two, [X]), 1e-13)
    assert b"GradsmithKernel" in (tmp_path / "ours/saved_model.pb").read_bytes()
    assert b"Gradsmith" not in (tmp_path / "stock/saved_model.pb").read_bytes()
    assert_close(gs.accelerate(loaded)(X), cut_in_two(X), 1e-13)


def test_a_formula_is_cut_where_it_reads_what_it_has_assigned():
    state = tf.Variable(tf.ones_like(X))

    @gs.accelerate
    def updated(x):
        change = tf.sin(x) * x
        state.assign_add(2 * change)
        return change * state + change

    change = tf.sin(X) * X
    assert_close(updated(X), change * (2 + 2 * change), 1e-14)


def test_under_xla_vectorised_and_in_forward_mode():
    fast = gs.accelerate(energy)
    slopes = tf.function(lambda x: gradients(fast, [x]), jit_compile=True)(X)
    assert_close(slopes, gradients(energy, [X]), 1e-13)
    batch = tf.stack([X, 2 * X])
    assert_close(tf.vectorized_map(fast, batch), tf.map_fn(energy, batch), 1e-13)
    tangents = []
    for function in (fast, energy):
        with tf.autodiff.ForwardAccumulator(X, X) as accumulator:
            tangents.append(accumulator.jvp(function(X)))
    assert_close(*tangents, 1e-13)


def loop_with_an_effect(x):
    return tf.map_fn(lambda row: tf.debugging.check_numerics(row, "row"), x)


@pytest.mark.parametrize("left", [tf.identity, loop_with_an_effect], ids=["ops", "loop"])
def test_under_xla_a_step_compiles_once(left):
    def trained(wrap):
        w, calls = tf.Variable(X), tf.Variable(0)

        @wrap
        def model(batch, scale=2.0):
            calls.assign_add(1)
            joined = tf.concat([tf.tanh(batch["x"] * w) * scale, w], 0)
            return {"y": tf.cumsum(tf.tile(left(joined), [20, 1]))}

        @tf.function(jit_compile=True)
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(model({"x": x}, scale=0.5)["y"] / 100))
            w.assign_sub(tape.gradient(loss, w))

        programs = []
        for _ in range(2):
            programs.append(step.experimental_get_compiler_ir(X)())
            step(X)
        assert programs[0] == programs[1] and calls == 2  # So no weight is compiled in.
        return w, programs[0]

    (ours, program), (stock, _) = trained(gs.accelerate), trained(lambda f: f)
    assert_close(ours, stock, 1e-12)
    assert ("gradsmith" in program.lower()) == (left is tf.identity)


def test_under_xla_in_a_loop_with_a_variable_as_an_argument():
    def trained(function):
        w = tf.Variable(X)

        @tf.function(jit_compile=True)
        def steps():
            for _ in tf.range(3):
                with tf.GradientTape() as tape:
                    loss = function(w)
                w.assign_sub(tape.gradient(loss, w) / 100)

        steps()
        return w

    assert_close(trained(gs.accelerate(energy)), trained(energy), 1e-12)


DISTRIBUTED = """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import gradsmith as gs
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    weight = tf.Variable([0.5, 2.0])
fast = gs.accelerate(lambda x: tf.reduce_sum(tf.square(x * weight)))
def slope(x):
    with tf.GradientTape() as tape:
        loss = fast(x)
    return tape.gradient(loss, weight)
x = strategy.experimental_distribute_values_from_function(
    lambda context: tf.fill([3, 2], context.replica_id_in_sync_group + 1.0)
)
print(strategy.reduce("sum", tf.function(lambda: strategy.run(slope, [x]))(), None).numpy())
"""


def test_under_a_strategy():
    assert run_python("-c", DISTRIBUTED).stdout.split() == ["[15.", "60.]"]


def test_kernels_from_the_same_lines_are_explained_once():
    def steps(x):
        for _ in range(4):
            x = tf.math.zeta(tf.sin(x) * x + 9, 1.0)
        return x

    text = gs.explain(steps, X)
    assert text.count("\nKernel ") == 1 and "These lines have 9 ops in 3 more kernels." in text


def test_a_functions_kernels_are_compiled_together_and_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(ahead, "_expected", collections.OrderedDict())
    build, builders = cache._build, []

    def spy(source, *args):
        if "GS_NEST" in source:
            builders.append(threading.current_thread().name)
        return build(source, *args)

    monkeypatch.setattr(cache, "_build", spy)
    gradients(gs.accelerate(lambda x: cut_in_two(1.25 * x)), [X])
    assert len(builders) == 4 and any("work" in name for name in builders)


def test_a_first_run_starts_its_own_new_kernels(monkeypatch):
    started, compiling = [], ahead.compiling
    monkeypatch.setattr(ahead, "compiling", lambda *x: started.append(len(x[0])) or compiling(*x))
    gs.accelerate(lambda x: cut_in_two(1.375 * x)).get_concrete_function(X)
    function = gs.accelerate(lambda x: tf.cos(cut_in_two(1.625 * x)))
    function(X)
    first = len(started)
    function(tf.concat([X, X], 0))
    assert started[0] == 2 and started[first] == 0


@pytest.mark.parametrize("place", ["file", "terminal", "notebook"])
def test_a_long_wait_is_told_on_a_terminal_and_in_a_notebook(monkeypatch, place):
    members = {"__module__": "ipykernel.iostream"} if place == "notebook" else {}
    stream = type("Stream", (io.StringIO,), members | {"isatty": lambda _: place == "terminal"})()
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_NOTICE", 0)
    monkeypatch.setattr(progress, "_SECONDS_A_TICK", 0.01)
    monkeypatch.setattr(progress, "_current", None)
    with progress.working():
        with progress.working():
            pass
        for _ in range(10 if place == "file" else 1000):
            time.sleep(0.01 * ("done: 1" not in stream.getvalue()))
    assert stream.getvalue().endswith("s so far, parts done: 1\n") == (place != "file")


def test_any_object_may_stand_for_stderr(monkeypatch):
    monkeypatch.setattr("sys.stderr", type("Log", (), {"write": len})())
    assert_close(gs.kernel(lambda x: x * 1.1875)(X), X * 1.1875, 1e-15)


def test_it_takes_the_keywords_of_tf_function():
    def signed(x):
        if x[0] > 0:
            return tf.sin(x) * x
        return -x

    for options in ({"input_signature": [tf.TensorSpec([None])]}, {"reduce_retracing": True}):
        fast = gs.accelerate(**options)(signed)
        for length in range(2, 7):
            np.testing.assert_allclose(fast(tf.ones(length)), np.sin([1] * length), rtol=1e-6)
        assert fast.experimental_get_tracing_count() <= 2
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        gs.accelerate(tf.function(signed), autograph=False)(tf.ones(2))
    with pytest.raises(TypeError, match="jit_compile for a function, and not for a Keras layer"):
        gs.accelerate(keras.layers.Dense(2), jit_compile=True)


def test_a_trace_that_makes_variables_is_not_rewritten(capsys):
    made, thresholds = [], gc.get_threshold()

    @gs.accelerate(verbose=True)
    def step(x):
        if not made:
            made.append(tf.Variable(tf.sin(x) * 2))
        return tf.exp(made[0] * x) + x

    x = tf.linspace(0.0, 1.0, 40)
    np.testing.assert_allclose(step(x), np.exp(np.sin(x) * 2 * x) + x, rtol=1e-5)
    assert capsys.readouterr().out.count("step:") == 1
    assert "GradsmithKernel" in ops_that_run(step.get_concrete_function(x))
    assert gc.get_threshold() == thresholds
