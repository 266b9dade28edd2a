"""Each primitive: the shape that it gives, and that its gradient and its batch are sound graphs."""

import pytest
from text import assert_text, graph

from gradsmith._compiler import formats
from gradsmith._compiler.graph.autodiff import gradient, reused_outputs
from gradsmith._compiler.graph.batching import batched
from gradsmith._compiler.graph.ir import PRIMITIVES
from gradsmith._compiler.graph.printing import show
from gradsmith._compiler.schedule.pipeline import schedule

INPUTS = "x: float32[n, 4], row: float32[1, 4], i: int32[k]"
SHAPES = [(50, 4), (1, 4), (70,)]

SQUARE = "Reshape(x, start=1, count=1, lengths=(2, 2))"
STEP, IDLE = "Step(x, number=0, reverse=True)", "Step(number=0, reverse=False)"
TRIP = "Step(Trips(i, is_bound=True), number=0, reverse=False)"
STATE, KEPT, HELD = (
    f"State({step}, {x}, slot=0)" for step, x in [(STEP, "row[0, :]"), (IDLE, "x"), (TRIP, "x")]
)
SCAN = f"Scan({STEP}, {STATE}, Pow({STATE}, At(x, {STEP})), Exp({STATE}), states=1)"

# An expression in those inputs, and the type of its result.
CASES = {
    "float64(2.5)": "float64",
    "Length(x, axis=0)": "int64",
    "Range(length=5)": "int64[5]",
    "Iota(i, axis=0)": "int64[n2]",
    "BroadcastLike(row, x)": "float32[n0, 4]",
    "SumLike(x, row)": "float32[1, 4]",
    "x[:, None, ::-2]": "float32[n0, 1, 2]",
    "IndexAdjoint(x[:, 0], x, key=((None, None, None), 2))": "float32[n0, 4]",
    "x[1::3, -1]": "float32[n3]",
    "x[-3:, :]": "float32[3, 4]",
    "Reshape(x, start=0, count=2, lengths=(-1, 2))": "float32[n3, 2]",
    "Concat(x, row, axis=0)": "float32[n3, 4]",
    "Transpose(x, order=(1, 0))": "float32[4, n0]",
    "Reshape(x, start=1, count=1, lengths=(2, 2))": "float32[n0, 2, 2]",
    "ReshapeLike(x[:, None, :], x, start=1, count=2)": "float32[n0, 4]",
    "Stack(x, Exp(x), axis=1)": "float32[n0, 2, 4]",
    "Concat(x, x[:, :1], axis=1)": "float32[n0, 5]",
    "ConcatAdjoint(x, x[:, :1], x[:, 1:], axis=1, which=1)": "float32[n0, 3]",
    "Atan2(x, row)": "float32[n0, 4]",
    "FloorModulo(i, int32(3))": "int32[n2]",
    "ElementwiseGradient(x, x, row, op_type='Pow', operand=1)": "float32[n0, 4]",
    "Or(And(Less(x, row), Equal(x, x)), Not(Greater(x, row)))": "bool[n0, 4]",
    "Where(Less(x, row), x, row)": "float32[n0, 4]",
    "SparseWhere(Less(x, row), row)": "float32[n0, 4]",
    "Cast(x, dtype='float64')": "float64[n0, 4]",
    "RoundToType(Cast(x, dtype='bfloat16'))": "bfloat16[n0, 4]",
    "Check(x, Less(i, int32(3)), fault='misfit')": "float32[n0, 4]",
    "SpectralGradient(x, Exp(row), row)": "float32[n0, 4]",
    "StopGradient(x)": "float32[n0, 4]",
    "StraightThrough(Exp(x), x)": "float32[n0, 4]",
    "EnsureShape(x, row, last_only=True)": "float32[n0, 4]",
    "Gather(x, i, float32(0.0), axis=0, batch_dims=0)": "float32[n2, 4]",
    "ScatterAdd(Cast(i, dtype='float32'), i, x, axis=0, batch_dims=0, drop=False)": "float32[n0]",
    "ScatterReplace(x, Exp(x), Iota(x, axis=0))": "float32[n0, 4]",
    "ScatterInto(x, Exp(x), Iota(x, axis=0))": "float32[n0, 4]",
    "ScatterInto(x, x[:, 1], Iota(x, axis=0), Iota(x, axis=0))": "float32[n0, 4]",
    "SearchSorted(x[:, 0], row, right=True)": "int64[n1, 4]",
    "ReduceSum(x, axes=(0,))": "float32[1, 4]",
    "ReduceMax(x, axes=(0, 1))": "float32[1, 1]",
    "Recurrence(x, x, axis=0, reverse=True, start=1)": "float32[n0, 4]",
    "ReduceProd(x, axes=(0,))": "float32[1, 4]",
    "CustomGradient(x, Upstream(x, row), row, ReduceSum(Upstream(x, row), axes=(0,))[:1, :])": "float32[n0, 4]",
    "ReduceMin(x, axes=(1,))": "float32[n0, 1]",
    "ArgSort(x)": "int64[n0, 4]",
    "Extremum(x, ArgTopK(x, k=2, largest=True, min_length=0), largest=True)": "float32[n0, 1]",
    f"Final({SCAN}, slot=0)": "float32[4]",
    f"Stacked({SCAN}, slot=0)": "float32[n0, 4]",
    f"Total({SCAN}, slot=1)": "float32[4]",
    f"Final(While({IDLE}, {KEPT}, Sin({KEPT}), Less({KEPT}, row), states=1), slot=0)": "float32[n0, 4]",
    f"Final(Scan({TRIP}, {HELD}, Sin({HELD}), states=1), slot=0)": "float32[n0, 4]",
    "MatrixProduct(x, row, transpose_a=False, transpose_b=True)": "float32[n0, n1]",
    "MatrixProduct(x, Exp(x), transpose_a=True, transpose_b=False)": "float32[4, 4]",
    "TieFreeContraction(x, x, left=(0, 1), right=(0, 1), result=(0,))": "float32[n0]",
    "Contraction(x, Exp(x), left=(0, 1), right=(2, 1), result=(2, 0))": "float32[n0, n0]",
    "Windows(x, Range(length=3), axis=1, size=2, stride=2, dilation=1, before=1)": "float32[n0, 3, 2]",
    f"WindowsAdjoint({SQUARE}, Range(length=3), axis=1, size=2, stride=1, dilation=1, before=None)": "float32[n0, 3]",
    "PartialSumLike(x, x[:, :1])": "float32[n0, 1]",
    **{
        f"{name}({SQUARE})": "float32[n0]"
        for name in ["Determinant", "DeterminantSign", "LogAbsDeterminant"]
    },
    **{
        f"{name}({SQUARE})": "float32[n0, 2, 2]"
        for name in ["Cofactors", "Cholesky", "Eigenvectors"]
    },
    f"Eigenvalues({SQUARE})": "float32[n0, 2]",
    f"Solve({SQUARE}, row[0, :2, None], transposed=True)": "float32[n0, 2, 1]",
    f"TriangularSolve({SQUARE}, {SQUARE}, transposed=False, lower=False)": "float32[n0, 2, 2]",
    f"SingularValues({SQUARE}, square=True)": "float32[n0, 2]",
    "LeftSingularVectors(x[:, :, None], square=False)": "float32[n0, 4, 1]",
    f"RightSingularVectors({SQUARE}, square=True)": "float32[n0, 2, 2]",
}
# It has one derivative, and no batch.
DRAW = "Draw(x, Range(length=2), x, distribution='gamma', given_type='float32', dtype='float32')"
every_case = pytest.mark.parametrize("expression", CASES)


def of(expression):
    return graph(f"def kernel({INPUTS}): return {expression}")


def for_shapes(source, shapes):
    """By way of the stored form, as the op does it. It must lower for either device."""
    result = formats.read(formats.write_graph(source), shapes)
    for atomic in (False, True):
        schedule(result, [True] * len(result.outputs), atomic)
    return [tuple(axis.length for axis in node.shape) for node in result.outputs]


def test_every_primitive_has_a_case():
    met = {type(node.primitive) for expression in CASES for node in of(expression).nodes}
    met |= {type(node.primitive) for node in gradient(of(DRAW), [0], [0]).nodes}
    assert set(PRIMITIVES.values()) <= met


def test_a_draw_has_the_shape_of_its_frame():
    assert for_shapes(of(DRAW), SHAPES) == SHAPES[:1]


@every_case
def test_type(expression):
    *_, result, _ = show(of(expression)).splitlines()
    assert (
        CASES[expression] == of(expression).outputs[0].dtype or f": {CASES[expression]} =" in result
    )


@pytest.mark.parametrize("expression", [x for x in CASES if CASES[x].startswith("float")])
def test_two_orders_of_gradient_have_the_shapes_of_the_inputs(expression):
    source, shapes = of(expression), SHAPES
    for _ in range(2):
        results = for_shapes(source, shapes)
        shapes = [*shapes, *(results[i] for i in reused_outputs(source)), *results]
        source = gradient(source, [0, 1], range(len(source.outputs)))
        assert for_shapes(source, shapes) == SHAPES[:2]


@every_case
@pytest.mark.parametrize("inputs", [(True, True, True), (True, False, False), (False, True, True)])
def test_a_batch_is_one_more_axis(expression, inputs):
    (shape,) = for_shapes(of(expression), SHAPES)
    result, (is_batched,) = batched(of(expression), inputs)
    shapes = [(9,) * more + given for given, more in zip(SHAPES, inputs, strict=True)]
    assert for_shapes(result, shapes) == [(9,) * is_batched + shape]


@pytest.mark.parametrize(
    "expression, message",
    [
        ("Add(x, i)", "the types float32 and int32 meet"),
        ("Add(x, x[:, :3])", r"shapes \(None, 4\) and \(None, 3\) do not broadcast"),
        (f"Scan({STEP}, {STATE}, x, states=1)", "before and after a step, must be equal"),
        (f"Scan({STEP}, {STATE}, states=0)", "each of its States once"),
        (f"State({STEP}, {STATE}, slot=1)", "values that are there before it starts"),
        (f"Final({SCAN}, slot=1)", "the slot must be an integer from 0 to 0"),
        (f"At(x, {IDLE})", "a While has no axis of steps"),
        ("Cholesky(x[:, None, :])", "does not end in a square matrix"),
        ("Exp(i)", "the type must be one of"),
        ("Exp(x, x)", "1 operands are needed"),
        ("x[:, 4]", "index 4 is out of range"),
        ("Transpose(x, order=(0, 0))", "is no order of the axes"),
        ("Reshape(x, start=1, count=1, lengths=(3,))", "cannot reshape"),
        ("ReduceSum(x, axes=(2,))", "the axis must be an integer from 0 to 1"),
        ("ArgTopK(x, k=5, largest=True, min_length=5)", "does not hold 5 values"),
        ("ElementwiseGradient(x, x, x, op_type='Less', operand=0)", "has no gradient formula"),
    ],
)
def test_refusals(expression, message):
    with pytest.raises((TypeError, ValueError), match=message):
        of(expression)


def test_a_printed_graph_reads_back():
    source = of("Where(Less(x, float32(0.5)), x[:, ::-1], row[0, :])")
    expected = """
        def kernel(x0: float32[n0, 4], x1: float32[n1, 4], x2: int32[n2]):
            v0: bool[n0, 4] = Less(x0, float32(0.5))
            v1: float32[n0, 4] = x0[:, ::-1]
            v2: float32[4] = x1[0, :]
            v3: float32[n0, 4] = Where(v0, v1, v2)
            return v3
    """
    assert_text(show(source), expected)
    assert show(graph(show(source))) == show(source)
