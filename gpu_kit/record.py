"""Writes the kit: traces each piece of work with its gradients, and runs that on the CPU."""

import argparse
import dataclasses
import pathlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_kit import cases
from gpu_kit.kit import MAX_BYTES, Case, Input, Kit, Step, as_numbers, stored_as
from gradsmith._compiler.kernels import load
from gradsmith._tf.kernel_op import OP_TYPES
from gradsmith._tf.library import PREFIX


def _stored(tensor: tf.Tensor) -> np.ndarray:
    array = np.asarray(tensor.numpy())
    return array.view(np.uint16) if tensor.dtype == tf.bfloat16 else array


def _input(kit: Kit, argument: Any, dtype: str) -> Input:
    if isinstance(argument, Input):
        return dataclasses.replace(argument, dtype=dtype)
    own = dtype if argument.dtype.kind == "f" else argument.dtype.name
    return Input(own, list(argument.shape), kit.keep(stored_as(argument, own)))


def _tensor(kit: Kit, given: Input) -> tf.Tensor:
    return tf.cast(as_numbers(kit.values_of(given)), given.dtype)


def _original(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in ("Identity", "StopGradient"):
        tensor = tensor.op.inputs[0]
    return tensor


def _own_ops() -> list[tf.Operation]:
    operations = tf.compat.v1.get_default_graph().get_operations()
    return [op for op in operations if op.type.startswith(PREFIX)]


def _step(op: tf.Operation) -> tuple[Step, int | None]:
    """Without its inputs and outputs, and the number of the input that must be on the host."""
    if op.type in OP_TYPES:
        kernel, shapes = load(op.get_attr("graph")), [x.shape.as_list() for x in op.inputs]
        code = kernel.executable(shapes, [True] * len(op.outputs), cuda=True)
        return Step(
            op.get_attr("label").decode(), [], [], {}, code.plan, code.source
        ), kernel.sizes_input
    names = (one.name for one in op.op_def.attr if one.type != "type" and one.name != "N")
    values = {name: op.get_attr(name) for name in names}
    attributes = {name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()}
    ports = [port.name for port in op.op_def.input_arg]
    on_host = ports.index("size") if "size" in ports else None
    return Step(op.type.removeprefix(PREFIX), [], [], attributes), on_host


def _record(kit: Kit, work: cases.Work, dtype: str) -> Case:
    inputs = [_input(kit, argument, dtype) for argument in work.arguments]
    case = Case(f"{work.name}, {dtype}", work.family, work.is_large, inputs, len(inputs), [], 0, [])
    case.torch_form = work.torch_form
    specs = [tf.TensorSpec(given.shape, given.dtype) for given in inputs]
    value = tf.function(work.function, autograph=False).get_concrete_function(*specs).outputs[0]
    if not value.shape.is_fully_defined():  # It depends on the value of an argument.
        value = work.function(*(_tensor(kit, given) for given in inputs))
    if value.dtype.is_floating:
        inputs.append(Input(value.dtype.name, value.shape.as_list(), low=0.5, high=1.5))
    placeholders: list[tf.Tensor] = []
    operations: list[tf.Operation] = []

    @tf.function(autograph=False)
    def run(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """The answers, and all that our ops take and give."""
        arguments = tensors[: case.argument_count]
        reals = [x for x in arguments if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(reals)
            answers = tf.nest.flatten(work.function(*arguments))[:1]
        case.value_steps = len(_own_ops())
        if value.dtype.is_floating:
            answers += map(
                tf.convert_to_tensor, tape.gradient(answers[0], reals, tensors[-1], "zero")
            )
        placeholders[:], operations[:] = tensors, _own_ops()
        seen = [x for op in operations for x in (*map(_original, op.inputs), *op.outputs)]
        return answers, {x.name: x for x in seen}

    answers, values = run(*(_tensor(kit, given) for given in inputs))
    case.answers = [kit.expect(_stored(x), x.dtype.name) for x in answers]

    # What TensorFlow's own ops give to ours is stored, like an input.
    names = [x.name for x in placeholders]
    outputs = [x.name for op in operations for x in op.outputs]
    for name in (name for name in values if name not in [*names, *outputs]):
        stored = _stored(values[name])
        inputs.append(Input(values[name].dtype.name, list(stored.shape), kit.keep(stored)))
        names.append(name)
    names += outputs
    for op in operations:
        step, on_host = _step(op)
        step.inputs = [names.index(_original(x).name) for x in op.inputs]
        step.outputs = [kit.expect(_stored(values[x.name]), x.dtype.name) for x in op.outputs]
        if on_host is not None:
            inputs[step.inputs[on_host]].is_on_host = True
        case.steps.append(step)
    return case


def record(works: Iterable[cases.Work]) -> Kit:
    kit = Kit([], {})
    with tf.device("CPU"):
        kit.cases += (_record(kit, work, dtype) for work in works for dtype in work.dtypes)
    return kit


def _features(case: Case) -> set[tuple[str, ...]]:
    """Its built-in ops, and what the plans of its kernels ask of the runtime."""
    words = (word for step in case.steps for word in re.findall(r"[a-z_=]{3,}", step.plan))
    ops = (step.name for step in case.steps if not step.source)
    return {(case.family, name) for name in (*ops, *words)}


def by_novelty(found: list[Case]) -> list[Case]:
    """First the cases that show something new, so a run that is cut short has seen all once."""
    seen: set[tuple[str, ...]] = set()
    first, later = list[Case](), list[Case]()
    for case in sorted(found, key=lambda case: (case.is_large, "float32" not in case.name)):
        (later if (features := _features(case)) <= seen else first).append(case)
        seen |= features
    return first + later


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_kit.record", description=__doc__)
    parser.add_argument("kit", type=pathlib.Path)
    path = parser.parse_args().kit
    kit = record([*cases.small(), *cases.large()])
    kit.cases = by_novelty(kit.cases)
    kit.save(path)
    print(f"{path} has {len(kit.cases)} cases in {path.stat().st_size / 1e6:.1f} MB")
    if path.stat().st_size > MAX_BYTES:
        raise SystemExit(f"That is more than the {MAX_BYTES // 10**6} MB that a kit may have.")


if __name__ == "__main__":
    main()
