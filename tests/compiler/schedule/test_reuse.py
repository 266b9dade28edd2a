import re

from text import graph

from gradsmith._compiler.schedule.pipeline import schedule
from gradsmith._compiler.schedule.printing import show


def loops_of(parameters, *lines):
    source = graph(f"def kernel({parameters}): {'; '.join(lines)}")
    return show(*schedule(source, [True] * len(source.outputs), gpu=False))


def temporaries(text):
    return re.findall(r"^tmp\d+: (.*)", text, re.M)


def test_a_costly_value_that_is_broadcast_is_stored():
    pairs = "x: float32[n], y: float32[m]", "return Multiply(x[:, None], {}(y))"
    assert temporaries(loops_of(pairs[0], pairs[1].format("Exp"))) == ["float32[n1]  # slot 0"]
    assert temporaries(loops_of(pairs[0], pairs[1].format("Square"))) == []


def test_a_costly_value_under_a_stencil_is_stored():
    costly = "y = Exp(Sin(Log(x)))"
    assert temporaries(loops_of("x: float32[n]", costly, "return Add(y[1:], y[:-1])")) == [
        "float32[n0]  # slot 0"
    ]
    assert temporaries(loops_of("x: float32[n]", costly, "return Add(y[::2], y[1::2])")) == []


def test_a_chain_of_normalisations_grows_in_step_with_its_length():
    def exponentials(count):
        steps = ["x = Exp(Sin(Divide(x, ReduceSum(x, axes=(1,)))))"] * count
        return loops_of("x: float32[n, m]", *steps, "return x").count("Exp(")

    assert exponentials(40) <= 4 * 40


def test_short_axes_are_unrolled_within_a_budget():
    def lines(shape):
        body = "y = Exp(Multiply(x[:, :, :, None], x[:, :, None, :]))"
        return loops_of(
            f"x: float32[{shape}]", body, "return ReduceSum(Sin(y[:, ::-1, ::-1, ::-1]), axes=(3,))"
        )

    assert lines("n, 2, 2").count("Exp(") == 8
    assert lines("n, 12, 12").count("Exp(") <= 12**2


def test_the_parts_of_a_concatenation_need_no_choice_at_each_step():
    text = loops_of(
        "x: float32[100], y: float32[100]",
        "a = Reshape(x, start=0, count=1, lengths=(100,))",
        "b = Reshape(y, start=0, count=1, lengths=(100,))",
        "z = Concat(a, b, axis=0)",
        "return Add(z[:100], z[100:])",
    )
    assert "Add(in0[i0], in1[i0])" in text


def test_concatenations_between_layers_grow_in_step_with_their_number():
    def loads(count):
        weights = ", ".join(f"w{i}: float32[k{i}, m]" for i in range(count))
        layer = "Contraction(Relu(x), w{}, left=(0, 1), right=(1, 2), result=(0, 2))"
        steps = (f"x = Concat(x, {layer.format(i)}, axis=1)" for i in range(count))
        text = loops_of(f"x: float32[n, m], {weights}", *steps, "return x")
        return len(re.findall(r"\b(?:in|tmp)\d+\[", text))

    assert loads(20) <= 2.2 * loads(10)


def test_a_table_that_is_picked_from_many_times_is_stored():
    def stored(picks):
        parameters = f"x: float32[50], y: float32[50], i: int32[{picks}]"
        source = graph(
            f"def kernel({parameters}): return Gather(Add(x, y), i, axis=0, batch_dims=0)"
        )
        for node in source.inputs:
            node.shape[0].fix()
        return temporaries(show(*schedule(source, [True], gpu=False)))

    assert stored(900) and not stored(40)


def test_the_stages_of_a_butterfly_grow_in_step_with_their_number():
    def products(stages):
        lines = [
            f"v = Reshape(x, start=0, count=1, lengths=({2 ** (5 + i)}, 2, -1));"
            "s = Stack(Sin(Multiply(v[:, 0, :], v[:, 1, :])), Cos(Subtract(v[:, 0, :], v[:, 1, :])), axis=1);"
            "x = Reshape(s, start=0, count=3, lengths=(-1,))"
            for i in range(stages)
        ]
        return loops_of("x: float32[65536]", *lines, "return x").count("Multiply(")

    assert products(5) == 5
