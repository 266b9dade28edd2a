from text import assert_text, graph

from gradsmith._compiler.schedule import printing
from gradsmith._compiler.schedule.pipeline import schedule


def loops_of(source):
    text = printing.show(*schedule(graph(source), [True], gpu=True))
    return text.partition("\n\n")[2]


def test_a_team_shares_a_row():
    expected = """
        parallel for i0 in n0, segment:
            for i1 in n1[segment]:  # shared by a team
                v0 = sum(v0, in0[i0 * n1 + i1])
            out0[segment * n0 + i0] = v0
    """
    assert_text(loops_of("def kernel(x: float32[n, m]): return ReduceSum(x, axes=(1,))"), expected)


def test_neighbouring_threads_take_neighbouring_columns():
    expected = """
        parallel for i0 in n1, segment:  # i0 along the lanes
            for i1 in n0[segment]:  # shared by a team
                v0 = sum(v0, in0[i1 * n1 + i0])
            out0[segment * n1 + i0] = v0
    """
    assert_text(loops_of("def kernel(x: float32[n, m]): return ReduceSum(x, axes=(0,))"), expected)


def test_the_side_that_pairs_share_comes_from_a_tile():
    source = """
        def kernel(x: float32[n], y: float32[m]):
            return ReduceSum(Exp(Multiply(x[:, None], y)), axes=(1,))
    """
    expected = """
        parallel for i0 in n0, segment:  # i0 along the lanes
            v0 = in0[i0]
            for i1 in n1[segment]:  # shared by a team, with 1 from a tile
                v1 = in1[i1]
                v2 = sum(v2, Exp(Multiply(v0, v1)))
            out0[segment * n0 + i0] = v2
    """
    assert_text(loops_of(source), expected)
