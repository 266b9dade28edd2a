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
from gradsmith._tf.library import PREFIX, raw_op
from gradsmith._tf.operations import is_wanted
from gradsmith._tf.portable import is_portable
from gradsmith._tf.replay import replay

OP_TYPES = (PREFIX + "Kernel", PREFIX + "Launch")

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
    attributes = _dtypes(kernel.output_types), kernel.text, label, name
    if (sizes := kernel.sizes_input) is None:
        return _raw_kernel(inputs, *attributes)
    return _raw_launch(inputs[:sizes], inputs[sizes], inputs[sizes + 1 :], *attributes)


def _expect(kernel: Kernel, inputs: Sequence[tf.Tensor], with_saved: bool) -> None:
    jit.expect(
        kernel, [None if x.shape.rank is None else x.shape.as_list() for x in inputs], with_saved
    )


def _gradient(op: tf.Operation, *upstreams: tf.Tensor | None) -> list[tf.Tensor | None]:
    kernel, label = load(op.get_attr("graph")), op.get_attr("label").decode()
    inputs = tuple(i for i in range(len(op.inputs)) if is_wanted(op, i))
    # A saved value is only a copy. What depends on it is differentiated through its original.
    outputs = [
        i
        for i in range(kernel.result_count)
        if upstreams[i] is not None and op.outputs[i].dtype.is_floating
    ]
    gradients: dict[int, tf.Tensor] = {}
    if inputs and outputs:
        if kernel.is_region:
            _expect(kernel, op.inputs, with_saved=True)
        label = label if label.startswith("the gradient") else f"the gradient of {label}"
        given = Backward(
            inputs=list(op.inputs),
            saved=[tf.stop_gradient(op.outputs[i]) for i in kernel.kept_outputs],
            upstreams={i: tf.convert_to_tensor(upstreams[i]) for i in outputs},
            run=functools.partial(run_with_saved, label=label),
            zeros_like=tf.zeros_like,
        )
        gradients = kernel.backward(inputs, given)
    return [gradients.get(i) for i in range(len(op.inputs))]


for _op_type in OP_TYPES:
    tf.RegisterGradient(_op_type)(_gradient)
_native.offer_compiler(jit.Compiler)
atexit.register(_native.offer_compiler, None)
