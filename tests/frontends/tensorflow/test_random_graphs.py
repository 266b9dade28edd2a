import numpy as np
import pytest
import tensorflow as tf
from random_graphs import RandomGraph
from support import assert_as_tensorflow, orders

import gradsmith as gs


@pytest.mark.parametrize(
    "name", [f"{kind}{seed}" for kind in ("plain", "loops") for seed in range(80)]
)
@pytest.mark.quick_for(*(f"plain{seed}" for seed in range(6)), "loops1", "loops10")
def test_a_random_graph_means_what_it_meant(name):
    seed = int(name[5:])
    graph = RandomGraph(seed, with_loops=name.startswith("loops"))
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
