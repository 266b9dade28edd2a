"""The stored forms are frozen, and a reader refuses whatever it could not compile safely."""

import json

import pytest
from documents import changed_json, json_paths
from text import assert_text, call, graph

from gradsmith._compiler import formats
from gradsmith._compiler.graph import printing as graph_printing
from gradsmith._compiler.kernels import load
from gradsmith._compiler.loops import printing as loop_printing

INJECTION = '0); system("touch owned"); //'
ODD_VALUES = [None, True, 0, 1, 13, -1, 2**63, 0.5, [], [0], {}, INJECTION, "Sin", "int64"]


def test_graph_version_1():
    text = (
        b'{"inputs":[["float32",2]],"nodes":[["Best",[0],{"k":2,"largest":true,"needs":1}],'
        b'["Gradient",[0,0],{"input":0,"of":"Tanh"}]],"outputs":[1,2],"saved":[],"version":1}'
    )
    expected = """
        def kernel(x0: float32[n0, n1]):
            v0: int64[n0, 2] = ArgTopK(x0, k=2, largest=True, min_length=1)
            v1: float32[n0, n1] = ElementwiseGradient(x0, x0, op_type='Tanh', operand=0)
            return v0, v1
    """
    assert_text(graph_printing.show(formats.read(text)), expected)
    assert formats.write_graph(formats.read(text)) == text.replace(b'"version":1', b'"version":11')


def test_loops_version_1():
    text = (
        b'{"version":"loops 1","declarations":[["a","int32","global",null,0,[]],["b","int32"]],'
        b'"parameters":[12],"body":[["load",13,12,0,"line 1"],["store",12,0,["invert",13],'
        b'"line 1"]],"flat":[true,true,true,true,true,true],"results":[0],"sources":[],'
        b'"check_races":false}'
    )
    program = formats.read(text).program
    expected = """
        def kernel(a: int32[]):
            b = a[threadIdx.x]
            a[threadIdx.x] = ~b
    """
    assert_text(loop_printing.show(program.parameters, program.body), expected)
    later = {"version": "loops 3", "checks_gradients": False}
    assert json.loads(formats.write_loops(formats.read(text))) == json.loads(text) | later


@pytest.mark.parametrize(
    "text, message",
    [(b'{"version": 99}', "format version 99"), (b"[" * 100_000, "damaged"), (b"\xff", "damaged")],
    ids=range(3),
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        formats.read(text)


def assert_refused_or_sound(text, shapes):
    document, refused = json.loads(text), 0
    changes = [(path, value) for path in json_paths(document) for value in ODD_VALUES][::3]
    for change in changes:
        try:
            kernel = load(changed_json(document, *change).encode())
            source = kernel.executable(shapes, [True] * len(kernel.output_types), False).source
        except ValueError:
            refused += 1
            continue
        assert not any(word in source for word in ("owned", "None", "True")), change
    assert 0 < refused < len(changes)


def test_a_change_to_a_graph_is_refused_or_sound():
    source = graph("""
        def kernel(x: float32[n, 4], i: int32[k]):
            picks = Gather(x, i, float32(1.0), axis=0, batch_dims=0)
            grid = Reshape(Concat(picks[:, 1:3], picks, axis=1), start=1, count=1, lengths=(2, 3))
            rows = ReduceMin(Transpose(grid, order=(0, 2, 1)), axes=(1,))
            total = ScatterAdd(rows, i, x, axis=0, batch_dims=0, drop=True)
            best = ArgTopK(Stack(x, x, axis=0), k=2, largest=True, min_length=1)
            return total, best, SearchSorted(x[:, 0], x, right=False)
    """)
    assert_refused_or_sound(formats.write_graph(source), [(12, 4), (3,)])


def test_a_change_to_loops_is_refused_or_sound():
    body = """__shared__ float s[4]; s[threadIdx.x] = x[n]; __syncthreads();
        for (int j = 0; j < n; ++j) if (s[j] > 0) atomicAdd(y, expf(s[j]));"""
    source = call("const float* x, float* y, int n", body)
    assert_refused_or_sound(formats.write_loops(source.gradient([0], [0])), [])


def test_a_change_to_loops_with_warps_is_refused_or_sound():
    body = """int all = __syncthreads_count(*x > 0) + __gs_ballot(0, true);
        y[atomicMax(n, all)] = __gs_shuffle(0, *x, 1);"""
    source = call("const float* x, float* y, int* n", body)
    assert_refused_or_sound(formats.write_loops(source), [])
