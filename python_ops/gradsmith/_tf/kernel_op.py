"""The ops that carry a kernel: their call, their gradient, and their compiler.

GradsmithLaunch differs from GradsmithKernel only in that one of its inputs stays on the host.
"""

import atexit
import functools
from collections.abc import Sequence

import tensorflow as tf

from gradsmith import _native
from gradsmith._compiler.kernels import Backward, Kernel, load
from gradsmith._runtime import jit
from gradsmith._tf import fallback
from gradsmith._tf.gradients import is_filler
from gradsmith._tf.library import PREFIX, raw_op
from gradsmith._tf.operations import is_wanted
from gradsmith._tf.portable import is_portable, portable
from gradsmith._tf.records import differentiate
from gradsmith._tf.replay import replay

OP_TYPES = (PREFIX + "Kernel", PREFIX + "Launch")

GRADIENT_LABEL = "the gradient of "
_raw_kernel, _raw_launch = raw_op("Kernel"), raw_op("Launch")


@functools.cache
def _dtypes(names: tuple[str, ...]) -> tuple[tf.DType, ...]:
    return tuple(map(tf.as_dtype, names))


def run(
    kernel: Kernel, inputs: Sequence[tf.Tensor], label: str, name: str | None = None
) -> list[tf.Tensor]:
    """Its results. `label` is what messages call it."""
    if not is_portable():
        return run_with_saved(kernel, inputs, label, name)[: kernel.result_count]
    try:
        graph = kernel.graph([x.shape.as_list() for x in inputs])
    except NotImplementedError as reason:
        raise ValueError(f"portable: {label} {reason}") from None
    return replay(graph, inputs)


def run_with_saved(
    kernel: Kernel, inputs: Sequence[tf.Tensor], label: str, name: str | None = None
) -> list[tf.Tensor]:
    if not tf.executing_eagerly() and kernel.is_region:
        _expect(kernel, inputs, with_saved=False)
    attributes = _dtypes(kernel.output_types), kernel.text, label
    if (sizes := kernel.sizes_input) is None:
        return _raw_kernel(inputs, *attributes, name=name)
    return _raw_launch(inputs[:sizes], inputs[sizes], inputs[sizes + 1 :], *attributes, name)


def _expect(kernel: Kernel, inputs: Sequence[tf.Tensor], with_saved: bool) -> None:
    jit.expect(
        kernel, [None if x.shape.rank is None else x.shape.as_list() for x in inputs], with_saved
    )


def expect_with_saved(op: tf.Operation) -> None:
    """For any op. If it is a region's kernel, that is to be compiled with all its outputs."""
    if op.type in OP_TYPES and (kernel := load(op.get_attr("graph"))).is_region:
        _expect(kernel, op.inputs, with_saved=True)


def _gradient(op: tf.Operation, *upstreams: tf.Tensor | None) -> list[tf.Tensor | None]:
    kernel, label = load(op.get_attr("graph")), op.get_attr("label").decode()
    inputs = tuple(i for i in range(len(op.inputs)) if is_wanted(op, i))
    outputs = [
        i
        for i in kernel.differentiable_outputs
        if upstreams[i] is not None and op.outputs[i].dtype.is_floating
    ]
    if not (inputs and outputs):
        return [None] * len(op.inputs)
    if label.startswith(GRADIENT_LABEL) and kernel.has_first_order_only:
        raise ValueError(
            f"{label} has no gradient, since a loop in it holds a custom gradient that may not be "
            "linear; use gs.accelerate in place of gs.kernel"
        )
    net = fallback.net_under(kernel.text)
    if kernel.is_region:
        _expect(kernel, op.inputs, with_saved=True)
    if net:
        # TensorFlow would not have called a custom gradient that leads only to an unused output.
        outputs = [i for i in outputs if not is_filler(upstreams[i])] or outputs
    label = label if label.startswith(GRADIENT_LABEL) else GRADIENT_LABEL + label

    def run_derived(derived: Kernel, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return run_with_saved(net.cover(derived) if net else derived, tensors, label)

    seeds = {i: tf.convert_to_tensor(upstreams[i]) for i in outputs}
    cuts = kernel.differentiable_outputs[kernel.result_count :]
    try:
        saved = [
            op.outputs[i] if i in cuts else tf.stop_gradient(op.outputs[i])
            for i in kernel.kept_outputs
        ]
        given = Backward(list(op.inputs), saved, seeds, run_derived, tf.zeros_like)
        gradients = kernel.backward(inputs, given)
    except Exception as error:
        if not net or isinstance(error, tf.errors.OpError):
            raise
        net.catch(error)
        seeds = {i: seed for i, seed in seeds.items() if i not in cuts}
        gradients = _stock_gradients(kernel, op.inputs, inputs, seeds)
    return [gradients.get(i) for i in range(len(op.inputs))]


def _stock_gradients(
    kernel: Kernel, tensors: Sequence[tf.Tensor], wanted: Sequence[int], seeds: dict[int, tf.Tensor]
) -> dict[int, tf.Tensor]:
    def seeded_outputs(*inputs: tf.Tensor) -> list[tf.Tensor]:
        outputs = run(kernel, inputs, "a kernel")
        return [outputs[i] for i in seeds]

    with portable():
        found = differentiate(seeded_outputs, tensors, wanted, list(seeds.values()))
    return dict(zip(wanted, found, strict=True))


for _op_type in OP_TYPES:
    tf.RegisterGradient(_op_type)(_gradient)
_native.offer_compiler(fallback.Compiler)
atexit.register(_native.offer_compiler, None)
