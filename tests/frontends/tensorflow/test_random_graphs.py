import numpy as np
import pytest
import tensorflow as tf
from random_graphs import RandomGraph
from support import assert_as_tensorflow, orders

import gradsmith as gs

QUICK = range(6)


@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(i, marks=pytest.mark.full) for i in range(len(QUICK), 80))]
)
@pytest.mark.parametrize("kind", ["plain", "loops"])
def test_a_random_graph_means_what_it_meant(seed, kind):
    graph = RandomGraph(seed, with_loops=kind == "loops")
    stock = tf.function(graph.__call__, graph.signature if seed % 2 else None)
    ours = gs.accelerate(stock)
    for rows in [21, *[[40], [40, 0], [1], [1]][seed % 4]]:
        inputs, results = graph.inputs(rows), []
        for function in (ours, stock):
            graph.reset()
            results.append((orders(function, inputs, [graph.weights]), graph.state.numpy()))
        (found, our_state), (expected, state) = results
        assert_as_tensorflow(found, expected, 1e-9)
        np.testing.assert_array_equal(our_state, state)
        assert [x is None for x in found[1]] == [x is None for x in expected[1]]
