"""Gradients by a companion kernel, and that kernel's own gradients by the op's derivatives."""

import functools
from typing import Any

import tensorflow as tf

from gradsmith._compiler.elementwise import add
from gradsmith._tf.library import PREFIX
from gradsmith._tf.operations import attributes_of, is_wanted
from gradsmith._tf.records import RECORDS, Record, broadcast_like, differentiate

Gradients = list[tf.Tensor | None]


def register() -> None:
    for record in RECORDS.values():
        op_type = PREFIX + record.op_type
        if record.derivatives:
            tf.RegisterGradient(op_type)(functools.partial(_gradient, record))
            tf.RegisterGradient(op_type + "Grad")(functools.partial(_gradient_of_gradient, record))
        elif record.elementwise:
            tf.no_gradient(op_type)


def _float_positions(inputs: list[tf.Tensor]) -> list[int]:
    return [position for position, tensor in enumerate(inputs) if tensor.dtype.is_floating]


def _gradient(record: Record, op: tf.Operation, upstream: tf.Tensor, *_: tf.Tensor) -> Gradients:
    inputs = list(op.inputs)
    gradients: Gradients = [None] * len(inputs)
    if upstream is None:
        return gradients
    positions = _float_positions(inputs)
    skip = []
    for output, position in enumerate(positions):
        wanted = is_wanted(op, position)
        if wanted and not record.derivatives[output]:
            gradients[position] = tf.zeros_like(inputs[position])  # Which a graph folds away.
        if not (wanted and record.derivatives[output]):
            skip.append(output)
    if len(skip) < len(positions):
        outputs = op.outputs[: record.saved_outputs]
        attributes = attributes_of(op, record)
        results = record.gradient_kernel(upstream, *inputs, *outputs, skip=skip, **attributes)
        for output, position in enumerate(positions):
            if output not in skip:
                gradients[position] = results[output]
    return gradients


def _gradient_of_gradient(record: Record, op: tf.Operation, *upstreams: tf.Tensor) -> Gradients:
    # The op's own outputs, if the kernel takes them, only save it work. Derivatives do without.
    count = len(op.inputs) - record.saved_outputs
    seeds = {
        output: tf.convert_to_tensor(seed)
        for output, seed in enumerate(upstreams)
        if seed is not None and output not in op.get_attr("skip") and record.derivatives[output]
    }
    # One stays in any case, so that a gradient of zeros does not become None.
    seeds = {output: seed for output, seed in seeds.items() if not is_filler(seed)} or seeds
    wanted = [position for position in range(count) if is_wanted(op, position)]
    gradients: Gradients = [None] * len(op.inputs)
    if not seeds:
        return gradients
    tensors = list(op.inputs)[:count]
    if record.elementwise and 0 in wanted:
        wanted.remove(0)
        gradients[0] = _transpose_elementwise(record, seeds, tensors[0], tensors[1:])
    if wanted:
        found = _differentiate_kernel(record, seeds, tensors, wanted, attributes_of(op, record))
        for position, gradient in zip(wanted, found, strict=True):
            gradients[position] = gradient
    return gradients


def _transpose_elementwise(
    record: Record, seeds: dict[int, tf.Tensor], upstream: tf.Tensor, inputs: list[tf.Tensor]
) -> tf.Tensor:
    """The gradient with respect to the upstream gradient, which is also all of forward mode.

    An elementwise Jacobian is its own transpose, so the gradient kernel serves again.
    """
    if len(inputs) == 1:
        return record.gradient_kernel(seeds[0], *inputs)[0]
    positions = _float_positions(inputs)
    terms = []
    for output, seed in seeds.items():
        full = list(inputs)
        full[positions[output]] = broadcast_like(inputs[positions[output]], upstream)
        others = [other for other in range(len(positions)) if other != output]
        terms.append(
            record.gradient_kernel(broadcast_like(seed, upstream), *full, skip=others)[output]
        )
    return functools.reduce(add, terms)


def _differentiate_kernel(
    record: Record,
    seeds: dict[int, tf.Tensor],
    tensors: list[tf.Tensor],
    wanted: list[int],
    attributes: dict[str, Any],
) -> Gradients:
    def derivatives(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return record.by_derivatives(list(seeds), tensors, attributes)

    found = record.shortcut and record.shortcut(seeds, tensors, wanted, **attributes)
    return found or differentiate(derivatives, tensors, wanted, list(seeds.values()))


def is_filler(seed: Any) -> bool:
    """Whether these are the zeros that a graph supplies for an output that nothing has used."""
    if not tf.is_symbolic_tensor(seed) or seed.op.type not in ("ZerosLike", "Const", "Fill"):
        return False
    value = tf.get_static_value(seed.op.inputs[1] if seed.op.type == "Fill" else seed)
    return seed.op.type == "ZerosLike" or (value is not None and not value.any())
