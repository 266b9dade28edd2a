"""The cost model: what an operation costs, and each threshold by which a schedule is chosen.

The unit is one operation on one vector. The front ends ask this model too. How the work is shared
among threads depends on the lengths of a call, and so is left to ops_cc/cpu/nests.cc.
"""

import math
from collections.abc import Iterable

from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.scalars import ACCESSES, Expr, Extent
from gradsmith._compiler.schedule.strides import NEXT, SAME, Stride, is_record_stride

_CHEAP = {"Add", "Subtract", "Negative", "Abs", "Maximum", "Minimum", "Relu", "Sign", "Floor"}
_CHEAP |= {"Multiply", "Square", "Up", "Both", "MultiplyAdd"}
_CHEAP |= {"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"}
_CHEAP |= {"WrappingAdd", "WrappingSubtract", "WrappingMultiply", "WrapToInt32"}
_CHEAP |= {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"}
_CHEAP |= {"RoundToFloat32", "RoundToFloat16", "RoundToBFloat16"}
# Any other formula, a block of random bits, and a routine for a small matrix.
COSTLY, PHILOX, ROUTINE = 16, 100, 160
# An access whose lanes lie apart.
GATHER = 10
# Each part of a concatenation is tested for, and loaded, at every place.
JOINED = 6
# Guesses at what is known only at run time: the lanes of a vector, and the steps of loops.
LANES, STEPS, STEPS_OF_A_WHILE = 8, 256, 16
# A task takes whole vectors of any instruction set.
MOST_LANES = 16

# Storing. The work that an element must take before a buffer pays. A value that is broadcast is
# small, so little is enough. The others cost a trip through memory.
STORE_IF_BROADCAST, STORE_IF_SHIFTED, STORE_FOR_LATER_PASSES = 6, 48, 160

# Between layers of images, so much work takes less time than a trip through memory.
RECOMPUTED = 64
# Within a strip, so much takes less time than a store and a load.
INLINED = 24
# A reader with so many steps for each element counts as reading it once, with some padding.
MOST_PADDED = 1.5

# Unrolling. Short axes multiply, and the compiler's time with them. So ever fewer elements of a
# tensor are unrolled, until the expressions stay within a budget.
UNROLLED_ELEMENTS, ALWAYS_UNROLLED = (256, 16), 4
BUDGET, BUDGET_FOR_EACH_NODE = 1000, 8
# In a loop, or around a small matrix, unrolling keeps the items along the lanes and in registers.
BUDGET_FOR_ITEMS = 5000

# The size of the code. So many gated products repay a second copy of a nest.
MANY_GATED = 12
# A longer body is not worth peeling, nor a tile with more costly formulas worth unrolling.
MAX_COPIED, MAX_COPIED_COSTLY = 400, 4
# A nest calls what it has more of than this: costly formulas, and elements of routines' matrices.
MAX_INLINED, MAX_INLINED_ELEMENTS = 48, 150
# So many expressions are always optimised, and up to so many until they do this share of the work.
ALWAYS_HOT, MOST_HOT, HOT_SHARE = 600, 2000, 0.97
# A known length from these on is passed at run time, so that more nests share their code.
LEAST_PASSED, LEAST_PASSED_IF_COLD = 64, 5

# Fusion. A nest with more buffers is split, into parts that each go through at least so many.
STREAMS, LEAST_STREAMS = 12, 5

# Scatters. A table so many times as large as its updates is better updated than summed into.
SPARSE = 8
# So is any with rows that fill a vector, up to so many updates for each. Threads share longer rows.
UPDATES_OF_A_ROW, LEAST_SHARED_ROW = 4, 1024

# To copy so many elements takes no longer than a step of TensorFlow's loop does.
COPIED_IN_A_STEP = 1 << 16

# Draws. A row of so many fills vectors with whole blocks, which are then stored up to a limit.
LEAST_DRAWN_ROW, MAX_STORED_DRAW = 32, 1 << 22

# Selections. A new best moves all that is kept. Past so many for each lane, a heap is faster.
MAX_SELECTED = 16
# To sort so many elements takes no longer than a heap takes for each that it keeps.
SORTED_FOR_EACH_PICK = 16

# Products. One with a matrix of at most so many weights is faster as a sum that is fused.
FUSED_WEIGHTS = 48
# The same in a loop, where each item then totals the gradient of the matrix for itself.
SMALL_CELL = 256
# Up to the first width, layers gain by going through the cache together. Past the second, a
# product is one of pairs, which must not be stored.
NARROW_LAYER, WIDEST_LAYER = 128, 512
# One over so few terms is no more work than writing its result.
FEW_TERMS = 8
# So many multiplications take no longer as a sum than TensorFlow takes to start a step of a loop.
SMALL_PRODUCT = 2**17
# A recurrent layer has the columns of all its gates in one matrix.
WIDEST_CELL = 2048
# A step with deep products is costly to take again, so its tape may be so many times the cache.
TAPE_OF_PRODUCTS = 32
# Attention takes a whole item at a time, or past so many tokens a few of its queries.
LONG_SEQUENCE = 512
# In each step of a loop, fewer rows do not repay laying out their strips.
ROWS_OF_STRIPS_IN_A_STEP = 128

# On a GPU, a loop gains more by being one kernel than by cuSOLVER, up to matrices of this size.
FACTORED_IN_LOOPS = 32

# Branches. Any formula on so few elements takes about as long as TensorFlow's If.
FEW_ELEMENTS = 4096
# A choice hands on all the variables that it may assign, which repays for so many elements.
MAX_CHOSEN_STATE = 64 * FEW_ELEMENTS
# In a loop, a jump ties all items together at each step, which is worth so many costly formulas.
COSTLY_IN_LOOPS = 4

# Segments. If it takes more than this to begin and end one, it does so many times that work.
FELT_OVERHEAD, WORK_FOR_OVERHEAD = 300, 50

# The cache. A block of so many expressions takes about as long as a miss.
CACHE_MISS = 150
# So many rows of a matrix stay in cache, and so many repay the work on each column of some pairs.
ROWS_IN_CACHE, ROWS_IN_BLOCK = 64, 256


def formula_cost(name: str) -> int:
    """`name` may be that of its gradient, as in `Gradient<Exp, 0>`."""
    if name == "Philox":
        return PHILOX
    return 1 if name.removeprefix("Gradient<").split(",")[0] in _CHEAP else COSTLY


def work_of(expressions: Iterable[Expr]) -> int:
    return sum(formula_cost(x.data) for x in expressions if x.op == "formula")


def guessed_size(extents: Iterable[Extent]) -> int:
    return math.prod(n if isinstance(n, int) else STEPS for n in extents)


def is_costly(expr: Expr) -> bool:
    return expr.op == "formula" and formula_cost(expr.data) == COSTLY


def code_length(expr: Expr) -> int:
    """0 unless calling it is shorter than inlining it. A division is slow, but one instruction."""
    if not is_costly(expr) or expr.data in ("Divide", "Sqrt"):
        return 0
    return 2 if expr.data in ("Sin", "Cos", "Tan") else 1  # Those also reduce a large angle.


def is_cell(inputs: float, outputs: float) -> bool:
    """Whether weights of this shape are at most those of a wide recurrent layer."""
    return min(inputs, outputs) <= WIDEST_LAYER and max(inputs, outputs) <= WIDEST_CELL


def is_layer(inputs: float, outputs: float) -> bool:
    """Whether a product with weights of this shape is for the engine, and not a fused sum."""
    is_large = min(inputs, outputs) > 4 and inputs * outputs > FUSED_WEIGHTS
    return is_large and max(inputs, outputs) <= WIDEST_LAYER


def is_layer_in_loop(rows: float, inputs: float, outputs: float) -> bool:
    if rows == 1 and inputs * outputs > SMALL_PRODUCT:
        return False  # Packing would take longer than the product, and threads can share a sum.
    # A loop's product may have its long axis anywhere, as when a few samples meet much data.
    if min(rows, inputs, outputs) > FEW_TERMS:
        return True
    # One column would leave all other lanes of a tile idle.
    return outputs > 1 and inputs * outputs > SMALL_CELL and is_cell(inputs, outputs)


def is_better_updated(table: int, updates: int, row: int) -> bool:
    """Whether a scatter of so many elements should add in place, and not in copies of the table."""
    return table > SPARSE * updates or (row >= LANES and UPDATES_OF_A_ROW * table > updates)


def is_large_product(rows: float, terms: float, columns: float) -> bool:
    """Whether it needs tiles, and would be slow as a plain sum."""
    narrow = min(rows, columns)
    return terms > FEW_TERMS and narrow > 1 and max(terms, narrow) > SHORT


def cpu_cost(expr: Expr, stride: Stride) -> int:
    """Lanes that read neighbouring elements take one load, and others take one each."""
    if expr.op in ACCESSES:
        adds = expr.op in ("accumulate", "update")
        if not adds and is_record_stride(stride):
            return 3
        apart = 3 * GATHER if _is_far(stride) else GATHER
        return (1 if stride in (SAME, NEXT) else apart) + LANES * adds
    if expr.op in ("constant", "variable", "length", "plus", "times") and stride:
        return 0
    if is_costly(expr):
        return COSTLY
    if (expr.op, expr.data) == ("integer", "Philox"):
        return PHILOX
    if expr.op in ("matrix", "routine", "member"):
        return ROUTINE * (expr.op == "routine")
    lane_by_lane = stride is None and expr.kind != "bool" and expr.op not in ("formula", "where")
    return LANES if lane_by_lane else 1


def gpu_cost(expr: Expr, stride: Stride) -> int:
    """An access costs by the pieces of memory that a warp touches."""
    if expr.op not in ACCESSES:
        return 8 if is_costly(expr) else 1
    return 4 if stride in (SAME, NEXT) else 64 if stride is None or _is_far(stride) else 8


def _is_far(stride: Stride) -> bool:
    return stride is not None and (bool(stride[1]) or abs(stride[0]) > SHORT)
