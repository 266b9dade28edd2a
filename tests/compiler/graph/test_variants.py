import functools

import pytest
from text import graph

from gradsmith._compiler import formats
from gradsmith._compiler.graph.variants import variants


def of(source, *shapes):
    return variants(functools.partial(formats.read, formats.write_graph(graph(source))), shapes)


ANY = (None,)


def test_lengths_that_never_meet_need_one_variant():
    source = "def kernel(x: float32[n], y: float32[m]): return Multiply(x[:, None], y[None, :])"
    assert of(source, ANY, ANY) == ([[ANY, ANY]], True)


def test_a_length_of_one_may_broadcast():
    source = "def kernel(x: float32[n], y: float32[n]): return Add(x, y)"
    assert of(source, ANY, ANY) == ([[ANY, ANY], [(1,), ANY], [ANY, (1,)]], True)
    assert of(source, ANY, (40,)) == ([[ANY, (40,)], [(1,), (40,)]], True)


def test_an_empty_table_has_code_of_its_own():
    source = "def kernel(t: float32[n], i: int32[m]): return Gather(t, i, axis=0, batch_dims=0)"
    assert of(source, ANY, ANY) == ([[ANY, ANY], [(0,), ANY]], True)


def test_an_axis_too_short_for_a_slice_has_code_of_its_own():
    source = "def kernel(x: float32[n]): return Subtract(x[1:], x[:-1])"
    assert of(source, ANY) == ([[ANY], [(0,)], [(1,)]], True)


def test_the_limit_is_told():
    names = "abcdefg"
    total = functools.reduce("Add({}, {})".format, names)
    source = f"def kernel({', '.join(f'{x}: float32[n]' for x in names)}): return {total}"
    found, are_all = of(source, *[ANY] * 7)
    assert (len(found), are_all) == (64, False)


def test_a_length_that_is_compiled_in_must_be_known():
    with pytest.raises(ValueError, match="axis 0 of its input 0 is compiled in"):
        of("def kernel(x: float32[n]): return x[-3:5]", ANY)
