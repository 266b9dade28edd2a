"""A mistake gets a message that names its cause, and not one of NumPy's or Python's."""

import inspect
import re

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close

import gradsmith as gs
from gradsmith._compiler.frontends.tracing.tracer import FORMS
from gradsmith._public import PUBLIC_OPS

M = tf.ones((3, 3))
GOOD = {"indices": [0, 1, 2], "size": 3, "axis": 0, "n": 1, "copies": 2, "mask": [True] * 3}
GOOD |= {"condition": M > 0, "weights": [M], "biases": None, "activation": "relu", "shape": [9]}
GOOD |= {"dtype": "float32", "start": 3, "paddings": [[1, 1]] * 2, "multiples": [1, 2]}
GOOD |= {"equation": "ij", "num_lower": 0, "num_upper": 0}
BAD = [[[1.0], [1.0, 2.0]], {"a": 1}, object(), [None], [10**30], len]


# Loops take nests of any form, and test_loops.py has their messages.
@pytest.mark.parametrize("name", sorted(set(PUBLIC_OPS) - {"scan", "foldl", "while_loop"}))
def test_every_argument_of_every_op(name):
    op, parameters = PUBLIC_OPS[name], inspect.signature(PUBLIC_OPS[name]).parameters
    good = {k: GOOD.get(k, M) for k, p in parameters.items() if p.default is p.empty}
    good |= {"x": M, "y": M} if name == "where" else {}
    if name in ("conv", "max_pool", "avg_pool"):
        fitting = {
            "input": M[None],
            "filters": M[None],
            "ksize": 2,
            "strides": 1,
            "padding": "SAME",
        }
        good = {k: fitting[k] for k in good}
    if name == "einsum":

        def op(equation, inputs):
            return gs.einsum(equation, inputs)

    def traced(**arguments):
        def formula(m):
            return m, op(**{k: m if v is M else v for k, v in arguments.items()})

        return tf.function(gs.kernel(formula), autograph=False).get_concrete_function(M)

    for key, parameter in parameters.items():
        if key == "name" or parameter.annotation is bool:
            continue
        for bad in (x for x in BAD if x != [None] or key not in ("biases", "activation")):
            if name == "mlp" and "activation" in key and callable(bad):
                continue
            is_ragged = bad is BAD[0]
            bad = [bad] if is_ragged and key in ("values", "weights", "biases") else bad
            for call in [op, traced] if name in FORMS and is_ragged else [op]:
                with pytest.raises((TypeError, ValueError), match=rf"{name}: ({key}|there is no)"):
                    call(**{**good, key: bad})


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: gs.reduce_sum(M, dim=0), r"reduce_sum: .*'dim'; it takes \(input_tensor, axis"),
        (lambda: gs.reduce_sum(M, 0, np.ones(2)), "keepdims must be True or False"),
        (lambda: gs.argmax(M, 0, 10**30), "output_type must be a type"),
        (lambda: gs.mlp(M, [M] * 3, None, ["relu"]), "activation must list 2.* it lists 1"),
        (lambda: gs.mlp(M, [M] * 2, None, ["rleu"]), "no activation 'rleu'"),
        (lambda: gs.layers.Kernel(lambda x, w: x, {"v": (3,)}), "'v' is not among the param"),
        (lambda: gs.layers.Kernel(lambda x, w: x, [(3,)]), "weights must be a dict"),
        (lambda: gs.layers.Kernel(lambda x, w: x, {"w": "ones"}), "the weight w needs a shape"),
        (lambda: gs.layers.Kernel(lambda x, w: x, {"w": [[1], []]}), "weight w takes rows of eq"),
        (lambda: gs.cuda_kernel("", defines=["N"]), "defines a dict"),
        (lambda: gs.check_gradients(gs.sin, [[1.0], []]), "input 0 takes rows of equal"),
        (lambda: gs.check_gradients(M, M), "f must be a function"),
    ],
)
def test_other_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: gs.kernel(lambda x: x.sum())(M), r"no `\.sum`; use gs\.reduce_sum"),
        (lambda: gs.kernel(lambda x: x << 1)(M), "<< and >> are not supported"),
        (lambda: gs.kernel(lambda x: round(x))(M), "has no value yet"),
        (lambda: gs.kernel(lambda x: x * x.shape[2])(M), "out of range"),
        (lambda: gs.kernel(lambda x: x)([[1.0], []]), "argument x takes rows of equal lengths"),
        (lambda: gs.kernel(lambda x, y: x)(M), "missing a required argument: 'y'"),
    ],
)
def test_a_mistake_in_a_kernel_has_its_line(mistake, message):
    line = re.escape(f"(at {__file__}, line {mistake.__code__.co_firstlineno}: ")
    with pytest.raises(Exception, match=f"{message}.*{line}"):
        mistake()


def test_mlp_takes_an_activation_for_each_layer():
    x, *weights = tf.unstack(tf.random.stateless_normal((5, 3, 3), (0, 0)))
    expected = x
    for w, name in zip(weights, ["tanh", "tanh", "relu", "sigmoid"], strict=True):
        expected = gs.dense(expected, w, None, name)
    assert_close(gs.mlp(x, weights, None, ["tanh", gs.tanh, "relu"], "sigmoid"), expected, 1e-6)
    assert_close(gs.mlp(x, weights, None, ("tanh", "tanh", "relu", "sigmoid")), expected, 1e-6)
