"""The blocks of memory that are kept from one call for the next."""

import numpy as np
import pytest
import tensorflow as tf
from support import run_python

import gradsmith as gs

_START = """
import resource, tensorflow as tf, gradsmith as gs
x = tf.ones([10_000_000])
gs.negative(x)
"""
_RESIDENT_MEGABYTES = """
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
before = resident()
held = [gs.negative(x) for _ in range(12)]
del held
print(resident() - before)
"""


def test_a_result_keeps_its_memory_while_any_view_of_it_lives():
    x = tf.range(300_000.0)
    views = [gs.add(x, i)[1024:] for i in range(4)] + [memoryview(gs.add(x, 4))]
    for i in range(8):
        gs.multiply(x, i)
    for i, view in enumerate(views):
        np.testing.assert_array_equal(np.asarray(view)[-1000:], x[-1000:] + i)


def test_tensorflow_may_compute_in_the_place_of_a_result():
    x = tf.range(300_000.0)
    variable = tf.Variable(gs.negative(x))
    variable.assign_add(tf.function(lambda x: tf.abs(gs.negative(x)) * 3)(x))
    np.testing.assert_array_equal(variable, 2 * x)


def test_a_later_call_faults_in_no_pages():
    program = """
faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
before = faults()
for _ in range(50): gs.negative(x)
print(faults() - before)
"""
    kept, fresh = (
        int(run_python("-c", _START + program, GRADSMITH_SPARE_MB=size).stdout)
        for size in ("", "0")
    )
    assert kept < fresh / 4


def test_a_job_with_large_steps_comes_to_keep_what_they_take():
    program = """
def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [gs.negative(x) for _ in range(12)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print([faults_of_a_step() for _ in range(5)][-1])
"""
    usual, fixed = (
        int(run_python("-c", _START + program, GRADSMITH_SPARE_MB=size).stdout)
        for size in ("", "256")
    )
    assert usual < fixed / 4


@pytest.mark.parametrize("setting, limit", [("", 256), (" 100 ", 100), ("0", 0)])
def test_no_more_is_kept_than_the_limit(setting, limit):
    printed = run_python("-c", _START + _RESIDENT_MEGABYTES, GRADSMITH_SPARE_MB=setting).stdout
    assert int(printed) <= limit + 8


def test_a_limit_that_is_no_number_is_refused():
    message = run_python("-c", _START, check=False, GRADSMITH_SPARE_MB="1 GB").stderr
    assert "GRADSMITH_SPARE_MB must be a whole number of megabytes, not '1 GB'" in message
