"""What is better left to TensorFlow, though nothing is wrong with it.

A kernel gains by the memory that it does not write and the launches that it saves. It cannot gain
on one op alone, or on a GPU on a large product, which cuBLAS runs at the machine's peak.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._compiler.frontends.tensorflow.decompositions.matrices import ELIMINATING, FACTORING
from gradsmith._compiler.graph.axes import SHORT
from gradsmith._compiler.graph.ir import Node
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.control import Loop
from gradsmith._compiler.graph.primitives.matrices import MAX_SIZE, MatrixFunction
from gradsmith._compiler.graph.primitives.pointwise import Elementwise
from gradsmith._compiler.graph.primitives.products import MatrixProduct
from gradsmith._compiler.graph.primitives.reductions import MAX_K
from gradsmith._compiler.schedule.costs import (
    COSTLY,
    COSTLY_IN_LOOPS,
    FACTORED_IN_LOOPS,
    FEW_ELEMENTS,
    FEW_TERMS,
    LANES,
    MAX_SELECTED,
    NARROW_LAYER,
    SMALL_CELL,
    SMALL_PRODUCT,
    SORTED_FOR_EACH_PICK,
    WIDEST_LAYER,
    formula_cost,
    is_cell,
    is_large_product,
)
from gradsmith._tf import graphs
from gradsmith._tf.control_flow import is_assertion
from gradsmith._tf.kernel_op import GRADIENT_LABEL
from gradsmith._tf.library import PREFIX
from gradsmith.ops import _einsum

# TensorFlow does these without touching the elements.
VIEWS = {"Reshape", "ExpandDims", "Squeeze", "Identity", "IdentityN", "StopGradient", "EnsureShape"}

# The labels of the kernels that stand for a While and for an If.
LOOP, CHOICE = "a loop", "a choice"
_CONTROL = (LOOP.encode(), CHOICE.encode())

MATMULS = ("MatMul", PREFIX + "Matmul")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "ArgMax", "ArgMin", "TopKV2")
# On complex numbers, TensorFlow takes as long for one of these as for several passes.
_SLOW_IF_COMPLEX = ("ComplexAbs", "Angle", "RealDiv", "Exp", "Log", "Sqrt", "Pow")

# Parts of the names of ops that are bound by arithmetic, and have tuned kernels.
_AT_PEAK = ("Conv", "FFT", "Pool", "FusedBatchNorm", "CudnnRNN", "Dilation2D", "LRN")


def product_sizes(op: tf.Operation) -> tuple[float, float, float] | None:
    """The rows, terms and columns of a matrix product. An unknown length counts as large."""
    if op.type == "Einsum" and len(op.inputs) == 2:
        equation = op.get_attr("equation").decode()
    elif op.type in MATMULS or op.type.startswith("BatchMatMul"):
        names = ("transpose_a", "transpose_b") if op.type in MATMULS else ("adj_x", "adj_y")
        flips = [op.get_attr(name) for name in names]
        equation = f"...{'ki' if flips[0] else 'ik'},...{'jk' if flips[1] else 'kj'}->...ij"
    else:
        return None
    if any(x.shape.rank is None for x in op.inputs):
        return math.inf, math.inf, math.inf
    (left, right), result = _einsum.parse(equation, [x.shape.rank for x in op.inputs])
    lengths = {
        label: length
        for labels, x in zip((left, right), op.inputs, strict=True)
        for label, length in zip(labels, x.shape, strict=True)
        if length not in (None, 1) or (isinstance(label, str) and length == 1)
    }

    def size(labels: set[_einsum.Label]) -> float:
        return math.prod(
            lengths.get(label, math.inf if isinstance(label, str) else 1) for label in labels
        )

    a, b = set(left), set(right)
    return size(a - b), size(a & b - set(result)), size(b - a)


def _is_convolution(op: tf.Operation) -> bool:
    if op.type == PREFIX + "Kernel":
        return op.get_attr("label").decode().removeprefix(GRADIENT_LABEL) == "conv"
    return "Conv" in op.type and op.type in TABLE


def is_product(op: tf.Operation) -> bool:
    return _is_convolution(op) or bool(product_sizes(op))


def _is_tuned_in_tensorflow(op: tf.Operation) -> bool:
    """On a GPU, cuDNN and cuBLAS keep their work until a card has shown ours to be faster."""
    if not any(part in op.type for part in _AT_PEAK):
        return False
    return op.type not in TABLE or bool(tf.config.get_visible_devices("GPU"))


def _gains_by_itself(op: tf.Operation) -> bool:
    """TensorFlow's products and factorings are made for large matrices."""
    if op.type in FACTORING or (op.type == PREFIX + "Kernel" and op.get_attr("label") in _CONTROL):
        return True
    if _is_convolution(op) or _is_sort(op):
        return True
    sizes = product_sizes(op)
    return sizes is not None and sorted(sizes)[1] <= FEW_TERMS


def _is_sort(op: tf.Operation) -> bool:
    """Whether it is a `top_k` that a kernel takes by sorting whole rows."""
    shape = op.outputs[0].shape if op.type == "TopKV2" else None
    return bool(shape and shape.rank and (shape[-1] or 0) > MAX_K)


def _is_for_a_heap(top_k: tf.Operation) -> bool:
    if not top_k.outputs[0].shape.rank or (k := top_k.outputs[0].shape[-1]) is None:
        return False
    length, rows = top_k.inputs[0].shape[-1], top_k.outputs[0].shape[:-1].num_elements()
    if k > MAX_K:
        return (length or 0) > k * SORTED_FOR_EACH_PICK
    return k > MAX_SELECTED * min(rows or LANES, LANES) and length != k


def _is_for_cusolver(op: tf.Operation, in_loop: bool) -> bool:
    if op.type not in ELIMINATING or not tf.config.get_visible_devices("GPU"):
        return False
    size = op.inputs[0].shape[-1] if op.inputs[0].shape.rank else None
    return (size or 0) > (FACTORED_IN_LOOPS if in_loop else MAX_SIZE)


def would_copy(scatter: tf.Operation) -> bool:
    """Whether a kernel would make a copy that TensorFlow spares, since it scatters in place."""
    if scatter.type not in ("TensorScatterUpdate", "TensorScatterSub"):
        return False
    x, indices, _ = scatter.inputs
    maker = graphs.before_identities(x).op.type
    is_computed = maker in TABLE and maker not in (*VIEWS, scatter.type)
    is_fused = is_computed and (indices.shape[:-1].num_elements() or math.inf) <= SHORT
    is_large = (x.shape.num_elements() or math.inf) > FEW_ELEMENTS
    return is_large and not is_fused


def _is_left_product(op: tf.Operation, sizes: tuple[float, float, float], in_loop: bool) -> bool:
    rows, terms, columns = sizes
    if in_loop and rows * terms * columns <= SMALL_PRODUCT:
        return False
    is_of_matrices = op.type in MATMULS and op.outputs[0].shape.rank == 2
    if is_of_matrices:
        inputs = rows if op.get_attr("transpose_a") else terms
        if is_cell(inputs, columns) if in_loop else max(inputs, columns) <= NARROW_LAYER:
            return False
    if not is_large_product(*sizes):
        return in_loop and not is_of_matrices and terms > FEW_TERMS and terms * columns > SMALL_CELL
    # The engine of a CPU is as fast as TensorFlow's, and cuts no kernel in two.
    is_batch_of_wide = any(x.shape.rank != 2 for x in op.inputs) and min(sizes) > WIDEST_LAYER
    return is_batch_of_wide or bool(tf.config.get_visible_devices("GPU"))


def reason_to_leave(op: tf.Operation, in_loop: bool = False, may_edit: bool = False) -> str | None:
    """Such an op is no lack, so `strict` lets it pass. A loop of ours `may_edit` its states."""
    if is_assertion(op):
        return "is an assertion"
    if graphs.has_effects(op) and not graphs.calls_functions(op):
        return "reads or changes state"
    if op.type.startswith("Stateless") and not graphs.calls_functions(op):
        if op.type not in TABLE:
            return "draws random numbers"
        if graphs.is_under_xla(op.graph):
            return "draws random numbers, which XLA does in a way of its own"
    if _is_tuned_in_tensorflow(op):
        return "runs at the machine's peak"
    if _is_for_cusolver(op, in_loop):
        return "has large matrices, for which a GPU has tuned kernels"
    if _is_sort(op) and tf.config.get_visible_devices("GPU"):
        return "sorts, for which a GPU has tuned kernels"
    if op.type == "TopKV2" and _is_for_a_heap(op):
        return "picks many values from few rows, for which a heap is faster"
    if would_copy(op) and not may_edit:
        return "changes a part of a large tensor, which a kernel would copy"
    if (sizes := product_sizes(op)) and _is_left_product(op, sizes, in_loop):
        return "is a large product, which runs at the machine's peak"
    return None


def may_run_in_vain(branch: Sequence[Node], in_loop: bool) -> bool:
    """Whether the nodes of a branch cost less than it would to jump over them."""

    def size(node: Node) -> float:
        return math.prod(math.inf if x.length is None else max(x.length, 1) for x in node.shape)

    def is_heavy(node: Node) -> bool:
        return isinstance(
            node.primitive, MatrixProduct | Contraction | MatrixFunction
        ) or node.graph.is_broadcast(node.shape)

    if any(isinstance(node.primitive, Loop) for node in branch):
        return False
    most = COSTLY * (COSTLY_IN_LOOPS if in_loop else 1)
    large = [node for node in branch if size(node) > FEW_ELEMENTS]
    formulas = (x.primitive.op_type for x in large if isinstance(x.primitive, Elementwise))
    return sum(map(formula_cost, formulas)) + COSTLY * sum(map(is_heavy, large)) < most


def is_ours(op: tf.Operation) -> bool:
    return op.type.startswith(PREFIX)


def is_worth_keeping(op: tf.Operation) -> bool:
    """Whether a gradient in another kernel should be handed its result, and not compute it."""
    return op.type in (*FACTORING, *_REDUCTIONS) or is_product(op)


def has_own_gradient(op: tf.Operation) -> bool:
    """Whether a tape gets a gradient of ours for it as it is."""
    return is_ours(op) and op.type.endswith(("Kernel", "Grad"))


def reason_to_leave_region(
    ops: Sequence[tf.Operation], inputs: Sequence[tf.Tensor], conversions: int
) -> str | None:
    """Each of its `conversions` is a pass that TensorFlow would not have needed."""

    def passes(op: tf.Operation) -> int:
        if op.type in VIEWS or all(x.shape.rank == 0 for x in (*op.inputs, *op.outputs)):
            return 0
        return 3 if op.type in _SLOW_IF_COMPLEX and op.inputs[0].dtype.is_complex else 1

    if not inputs:
        return "is a constant, which TensorFlow computes once"
    if sum(map(passes, ops)) < 2 + conversions and not any(map(_gains_by_itself, ops)):
        return "has nothing to fuse with"
    return None
