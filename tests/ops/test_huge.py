"""More elements than a 32-bit index can count. This needs about 9 GB."""

import pytest
import tensorflow as tf

import gradsmith as gs

ROWS, COLUMNS = 2**16 + 2, 2**15


@pytest.mark.full
def test_more_than_two_to_the_31_elements():
    # Only the last row, which lies wholly past 2**31, differs from the others.
    column = tf.one_hot(ROWS - 1, ROWS, dtype=tf.bfloat16)[:, None]
    huge = gs.negative(gs.add(column, tf.ones(COLUMNS, tf.bfloat16)))
    assert tf.size(huge, tf.int64) > 2**31
    sums = gs.reduce_sum(huge, 1)
    assert (sums[0], sums[-2], sums[-1]) == (-COLUMNS, -COLUMNS, -2 * COLUMNS)
    assert gs.reduce_min(huge) == -2
    assert gs.reduce_min(huge, 0)[-1] == -2
    assert gs.reduce_sum(huge) == -(2.0**31)
    assert gs.gather(huge, ROWS - 1)[-1] == -2
