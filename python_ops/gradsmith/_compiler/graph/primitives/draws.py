"""Random draws that take any number of tries. Any other is a formula of Philox's bits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradsmith._compiler.graph.axes import Axis, join
from gradsmith._compiler.graph.ir import INTEGERS, Batch, Node, TensorType
from gradsmith._compiler.graph.primitives.common import ByRoutine, common_type, equal_shape, one_of
from gradsmith._compiler.graph.primitives.movement import BroadcastLike, SumLike
from gradsmith._compiler.graph.primitives.pointwise import Elementwise

_REALS = ("float32", "float64")
_PARAMETERS = {"gamma": ["alpha"], "poisson": ["lam"], "binomial": ["counts", "probs"]}


@dataclass(frozen=True)
class Draw(ByRoutine):
    """As TensorFlow's stateless op. It takes a frame for its shape, a seed and the parameters.

    The frame ends in the shape of each parameter.
    """

    distribution: str
    # Of the parameters, and of the result.
    given_type: str
    dtype: str

    since, is_inexact = 10, True
    reads = slice(1, None)

    @property
    def routine(self) -> str:  # type: ignore[override]
        return self.distribution + self.given_type[-2:] * (self.distribution == "binomial")

    def infer(self, frame: Node, seed: Node, *parameters: Node) -> TensorType:
        names = _PARAMETERS[one_of(self.distribution, "the distribution", list(_PARAMETERS))]
        common_type([seed], ("int64",))
        if len(parameters) != len(names) or not join(seed.shape, (Axis(2, fixed=True),)):
            raise ValueError(f"a draw takes a seed of two integers, and {' and '.join(names)}")
        common_type(parameters, (one_of(self.given_type, "the type of a parameter", _REALS),))
        items = frame.shape[max(frame.rank - parameters[0].rank, 0) :]
        for x in parameters:
            equal_shape(items, x.shape, frame, x, "of a draw and its parameter must end alike")
        frame.graph.note_stored(frame.shape, items)
        types = (self.given_type,) if self.distribution == "gamma" else _REALS + INTEGERS
        return one_of(self.dtype, "the type of a draw", types), frame.shape

    def decides_on(self, node: Node) -> Iterable[Node]:
        return node.operands[2:]

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [2] if self.distribution == "gamma" else []

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        alpha = node.operands[operand]
        slope = GammaSlope()(BroadcastLike()(alpha, node), node)
        return SumLike()(Elementwise("Up")(upstream, slope), alpha)

    def batch(self, batch: Batch, node: Node) -> Node:
        raise NotImplementedError("each item of a batch would need a draw of its own")

    def in_stock_ops(self, tf: Any, frame: Any, seed: Any, *parameters: Any) -> Any:
        given = dict(zip(_PARAMETERS[self.distribution], parameters, strict=True))
        if self.distribution == "gamma":
            return tf.raw_ops.StatelessRandomGammaV2(shape=tf.shape(frame), seed=seed, **given)
        op = getattr(tf.raw_ops, f"StatelessRandom{self.distribution.title()}")
        return tf.stop_gradient(op(shape=tf.shape(frame), seed=seed, dtype=self.dtype, **given))


@dataclass(frozen=True)
class GammaSlope(ByRoutine):
    """The derivative of a gamma draw, its second operand, by its parameter."""

    since, is_inexact, routine = 10, True, "gamma_slope"

    def infer(self, alpha: Node, x: Node) -> TensorType:
        x.graph.note_stored(x.shape)
        return common_type([alpha, x], _REALS), equal_shape(x.shape, alpha.shape, x, alpha)

    def differentiable_operands(self, node: Node) -> Iterable[int]:
        return [0, 1]

    def gradient(self, node: Node, upstream: Node, operand: int) -> Node:
        raise LookupError("a gamma draw has no second derivative, and nor has it in TensorFlow")

    def in_stock_ops(self, tf: Any, alpha: Any, x: Any) -> Any:
        return tf.raw_ops.RandomGammaGrad(alpha=alpha, sample=x)
