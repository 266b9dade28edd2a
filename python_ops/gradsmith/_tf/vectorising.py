"""Teaches `tf.vectorized_map` and `GradientTape.jacobian` every op.

A converter makes the op's outputs for the whole batch, the first axis of its stacked inputs.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.ops.parallel_for import control_flow_ops, pfor

from gradsmith._compiler.kernels import load
from gradsmith._tf import fallback
from gradsmith._tf.kernel_op import OP_TYPES, run_with_saved
from gradsmith._tf.library import PREFIX
from gradsmith._tf.operations import attributes_of
from gradsmith._tf.records import RECORDS, Record

# TensorFlow's view of one op in the mapped function, and of its inputs.
Call: TypeAlias = Any


def _tensors(call: Call) -> list[tf.Tensor]:
    return [given.t for given in call.inputs]


def _shifted(axis: int) -> int:
    return axis + (axis >= 0)


def _unused(call: Call) -> tf.Tensor:
    return tf.zeros([call.pfor.loop_len_vector[0], 0], call.output(0).dtype)


def _in_other_ops(call: Call, function: Callable[..., list[tf.Tensor]]) -> list[tf.Tensor]:
    """Vectorises what the op does for one item, so that work that all items share is done once."""

    @tf.autograph.experimental.do_not_convert
    def item(i: tf.Tensor) -> list[tf.Tensor]:
        return function(*(tf.gather(x.t, i) if x.is_stacked else x.t for x in call.inputs))

    count = call.pfor.loop_len_vector[0]
    return control_flow_ops.pfor(item, count, fallback_to_while_loop=False)


def _in_steps(record: Record, call: Call, **attributes: Any) -> list[tf.Tensor]:
    steps: Any = record.in_steps
    return _in_other_ops(call, lambda *tensors: [steps(*tensors, **attributes)])


def _gradient(record: Record, call: Call, **attributes: Any) -> list[tf.Tensor]:
    count, skip = call.num_inputs - record.saved_outputs, call.get_attr("skip")
    numbers = range(len(call.outputs))
    outputs = [i for i in numbers if i not in skip]
    found = _in_other_ops(call, lambda *x: record.by_derivatives(outputs, x[:count], attributes))
    return [found.pop(0) if i in outputs else _unused(call) for i in numbers]


def _broadcasting(record: Record, call: Call, **attributes: Any) -> tf.Tensor:
    call.expanddim_inputs_for_broadcast()
    return record.kernel(*_tensors(call), **attributes)


def _row_by_row(record: Record, call: Call, **attributes: Any) -> tf.Tensor:
    call.stack_inputs()
    return record.kernel(*_tensors(call), **attributes)


def _along_axis(record: Record, call: Call, axis: int) -> tf.Tensor:
    return _row_by_row(record, call, axis=_shifted(axis))


def _reduction(
    record: Record, call: Call, axes: list[int], all_axes: bool, keepdims: bool
) -> tf.Tensor:
    if not all_axes:
        return _row_by_row(record, call, axes=list(map(_shifted, axes)), keepdims=keepdims)
    call.stack_inputs()
    shape = tf.shape(call.stacked_input(0), tf.int64)
    rows = (tf.reshape(x, [shape[0], tf.reduce_prod(shape[1:])]) for x in _tensors(call))
    result = record.kernel(*rows, axes=[1])
    if keepdims:
        return tf.reshape(result, tf.concat([shape[:1], tf.ones_like(shape[1:])], 0))
    return result


def _sum_like(record: Record, call: Call) -> tf.Tensor:
    call.stack_inputs()
    shape = tf.shape(call.stacked_input(1), tf.int64)
    return tf.reshape(_broadcasting(record, call), shape)


def _dense(record: Record, call: Call, activation: str) -> list[tf.Tensor]:
    if any(given.is_stacked for given in call.inputs[1:]):
        (result,) = _in_steps(record, call, activation=activation)
    else:
        result, _ = record.kernel(*_tensors(call), activation)
    # Only the gradient kernel would read the second output, and derivatives take its place.
    return [result, _unused(call) if call.output(1).shape == [0] else result]


def _network(record: Record, call: Call, activations: str, saves: bool) -> list[tf.Tensor]:
    if any(given.is_stacked for given in call.inputs[1:]):
        (result,) = _in_steps(record, call, activations=activations, saves=False)
    else:
        result, _ = record.kernel(*_tensors(call), activations=activations)
    # As for Dense, nothing will read the second output. It must still have its shape.
    shape = [call.pfor.loop_len_vector[0], call.output(1).shape[0] or 0]
    return [result, tf.zeros(shape, result.dtype)]


def _mlp(record: Record, call: Call, **attributes: Any) -> Any:
    if call.input(1).is_stacked or attributes["parts"] > 1:
        return _in_steps(record, call, **attributes)
    return record.kernel(*_tensors(call), **attributes)


def _batch_axes(axis: int, batch_dims: int) -> dict[str, int]:
    return {"axis": _shifted(axis), "batch_dims": _shifted(batch_dims)}


def _gather(record: Record, call: Call, axis: int, batch_dims: int, **flags: bool) -> tf.Tensor:
    if call.input(2).is_stacked:

        def filled(params: tf.Tensor, indices: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
            def gather(table: tf.Tensor, fill_value: int) -> tf.Tensor:
                fill_value = tf.constant(fill_value, table.dtype)
                return record.kernel(table, indices, fill_value, axis, batch_dims, **flags)

            missing = tf.cast(gather(tf.zeros_like(params), 1), tf.bool)
            return [RECORDS["Where"].kernel(missing, value, gather(params, 0))]

        return _in_other_ops(call, filled)[0]
    if not call.input(0).is_stacked and axis == batch_dims == 0:
        return record.kernel(*_tensors(call), **flags)  # One table serves all, and is not copied.
    call.stack_inputs([0, 1])
    return record.kernel(*_tensors(call), **_batch_axes(axis, batch_dims), fill=flags["fill"])


def _scatter_add(record: Record, call: Call, axis: int, batch_dims: int, drop: bool) -> tf.Tensor:
    call.stack_inputs([0, 1])
    size = call.unstacked_input(2)
    return record.kernel(*_tensors(call)[:2], size, **_batch_axes(axis, batch_dims), drop=drop)


_CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["BroadcastLike", "Matmul", "Dot", "Outer"], _broadcasting),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _along_axis),
    **dict.fromkeys(["SoftmaxCrossEntropy", "SparseSoftmaxCrossEntropy"], _row_by_row),
    "SumLike": _sum_like,
    "Dense": _dense,
    "Network": _network,
    "Mlp": _mlp,
    "Gather": _gather,
    "ScatterAdd": _scatter_add,
}


def _converter_of(record: Record) -> Callable[..., Any]:
    if record.elementwise:
        return _broadcasting
    return _reduction if "keepdims" in record.attributes else _CONVERTERS[record.op_type]


def _convert(converter: Callable[..., Any], record: Record, call: Call) -> list[Any]:
    outputs = converter(record, call, **attributes_of(call.op, record))
    return [pfor.wrap(output, is_stacked=True) for output in tf.nest.flatten(outputs)]


def _kernel(call: Call) -> list[Any]:
    stacked = tuple(given.is_stacked for given in call.inputs)
    net = fallback.net_under(text := call.get_attr("graph"))
    try:
        kernel, outputs_stacked = load(text).batched(stacked)
    except Exception as error:
        if not isinstance(error, NotImplementedError):
            if not net:
                raise
            net.catch(error)
        raise pfor.ConversionNotImplementedError(str(error)) from None
    kernel = net.cover(kernel) if net else kernel
    outputs = run_with_saved(kernel, _tensors(call), call.get_attr("label").decode())
    return list(map(pfor.wrap, outputs, outputs_stacked))


def register() -> None:
    for op_type in OP_TYPES:
        pfor.RegisterPFor(op_type)(_kernel)
    for record in RECORDS.values():
        op_type = PREFIX + record.op_type
        pfor.RegisterPFor(op_type)(functools.partial(_convert, _converter_of(record), record))
        if record.derivatives:
            pfor.RegisterPFor(op_type + "Grad")(functools.partial(_convert, _gradient, record))
