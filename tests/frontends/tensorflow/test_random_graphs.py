import numpy as np
import pytest
import tensorflow as tf
from random_graphs import LEFT, RandomGraph, uneven_choice
from support import assert_as_tensorflow, ops_that_run, orders

import gradsmith as gs

NATIVE, ALL = 500, 3000


def assert_means_what_it_meant(seed, is_large=False):
    graph = RandomGraph(seed)
    stock = tf.function(graph.__call__, graph.signature, autograph=False)
    ours, inputs, outcomes = gs.accelerate(stock), graph.inputs(is_large), []
    count = 0 if graph.tape == "inside" else 2 if seed % 8 == 0 else 1
    # Where the branches of an If differ in shape, `tf.function` may have another gradient than
    # eager mode, which is right.
    for function in (ours, graph if uneven_choice in graph.steps else stock):
        graph.reset()
        outcomes.append((orders(function, inputs, [graph.weights], count), graph.state.numpy()))
    (found, our_state), (expected, state) = outcomes
    assert_as_tensorflow(found, expected, 1e-7 if is_large else 1e-9)
    np.testing.assert_array_equal(our_state, state)

    left = ops_that_run(ours.get_concrete_function(*inputs))
    assert "GradsmithKernel" in left and "Asinh" not in left
    assert graph.steps.intersection(LEFT) or not left.keys() & {"While", "StatelessWhile"}


@pytest.mark.parametrize("seed", range(NATIVE))
@pytest.mark.quick_for(*map(str, range(2, 8)))
def test_as_native_code(seed):
    assert_means_what_it_meant(seed)


@pytest.mark.parametrize("seed", range(ALL, ALL + 100))
@pytest.mark.full
def test_on_large_inputs(seed):
    assert_means_what_it_meant(seed, is_large=True)


@pytest.mark.parametrize("seed", range(NATIVE, ALL))
@pytest.mark.quick_for(*map(str, [*range(NATIVE, NATIVE + 15), 2792]))
def test_before_the_schedule(seed, without_compiler):
    assert_means_what_it_meant(seed)
