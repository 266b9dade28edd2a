"""What the check for races need not look at, and what is left of the kernel in it."""

import dataclasses

import pytest
import random_races
from text import assert_text, call

from gradsmith._compiler.loops import printing
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.loops.races import deciding

PARAMETERS = "const float* x, float* y, const int* index, int n"
FRAME = "__shared__ float s[64]; const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;"


def check_of(body, parameters=PARAMETERS):
    source = dataclasses.replace(call(parameters, body), check_races=True)
    return Launch.of(source, [True]).check


@pytest.mark.parametrize(
    "body",
    [
        "if (x[i] > 0) y[i] += x[i];",
        "for (int j = i; j < n; j += gridDim.x * blockDim.x) y[j] = x[j];",
        "if (t == 0) y[blockIdx.x] = x[i];",
        "if (x[i] > 0) y[index[i]] = 1;",
        "atomicAdd(y + index[i], x[i]);",
        "for (int j = 0; j < index[0]; ++j) { s[t] = x[j]; __syncthreads(); y[i] += s[index[j]]; __syncthreads(); }",
    ],
)
def test_indices_and_barriers_prove_that_there_is_no_race(body):
    assert check_of(FRAME + body) is None


@pytest.mark.parametrize(
    "body, names",
    [
        ("y[i % n] = x[i];", {"n"}),
        ("y[index[i]] = x[i];", {"index"}),
        ("if (x[i] > 0) y[0] = i;", {"x"}),
        ("s[t] = x[i]; if (__syncthreads_or(index[i])) s[t / 2] = t; y[i] = s[t];", {"index"}),
        ("s[t] = x[i]; y[i] = s[index[i]];", {"index"}),
        ("for (int j = 0; j < n; ++j) { s[t] = x[j]; __syncthreads(); y[i] += s[j]; }", {"n"}),
    ],
)
def test_what_decides_a_verdict(body, names):
    assert {x.name for x in deciding(check_of(FRAME + body).body)} & {"x", "index", "n"} == names


def test_a_check_computes_only_what_its_claims_need():
    check = check_of(FRAME + "s[t] = sinf(x[i]); y[i] = s[n];")
    expected = """
        def kernel():
            shared s_notes: int64[64]
            t = int32(threadIdx.x)
            claim(s[t], store, interval)
            claim(s[n], load, interval)
    """
    assert_text(printing.show([], check.body), expected)


def test_no_random_race_is_proved_away():
    kernels = list(map(random_races.random_steps, range(40)))
    proved = [x for x in kernels if not check_of(random_races.body_of(x), random_races.PARAMETERS)]
    assert len(proved) > 6 and not list(filter(random_races.has_race, proved))
