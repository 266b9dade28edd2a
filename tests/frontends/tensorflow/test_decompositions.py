"""Each entry of the table, against the op that it stands for."""

import pytest
import tensorflow as tf
from support import assert_as_tensorflow, orders, together
from tensorflow_cases import FAMILIES, FIRST_ORDER, OURS

import gradsmith as gs
from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._compiler.frontends.tensorflow.partition import Survey

# TensorFlow holds some constants, such as SELU's and a leak, in float32.
TOLERANCE = 1e-7


def on_tensorflows_tensors(function):
    """A kernel is one op or an error, so nothing can be left to TensorFlow."""
    return gs.kernel(lambda *inputs: function(*map(tf.identity, inputs)))


def test_every_entry_has_a_case():
    groups = OURS, FIRST_ORDER, *FAMILIES.values()
    function, inputs = together([case for cases in groups for case in cases])
    graph = tf.function(function, autograph=False).get_concrete_function(*inputs).graph
    assert set(TABLE) - {op.type for op in Survey(graph, weighs_costs=False).needs} == set()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick_for("tapes", "kinks", "picks", "networks", "integers", "complex")
def test_values_and_two_orders_of_gradients(family):
    function, inputs = together(FAMILIES[family])
    found = orders(on_tensorflows_tensors(function), inputs)
    assert_as_tensorflow(found, orders(function, inputs), TOLERANCE)


def test_values_and_gradients_in_float32():
    function, inputs = together(FIRST_ORDER)
    found = on_tensorflows_tensors(function)(*inputs)
    assert_as_tensorflow([tf.nest.flatten(found)], [tf.nest.flatten(function(*inputs))], 1e-5)


@pytest.mark.full
def test_our_own_ops_are_fused_with_tensorflows():
    def total(*inputs):
        results = tf.nest.flatten(function(*inputs))
        return results, tf.add_n([tf.reduce_sum(tf.cast(x, tf.float64)) for x in results])

    function, inputs = together(OURS)
    assert "Gradsmith" not in gs.explain(total, *inputs)
    found = gs.accelerate(total)(*inputs)
    assert_as_tensorflow([tf.nest.flatten(found)], [tf.nest.flatten(total(*inputs))], 1e-12)
