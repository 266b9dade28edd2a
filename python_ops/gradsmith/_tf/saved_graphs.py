"""Finds the kernels that a model's graphs hold."""

import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl

from gradsmith._tf.kernel_op import OP_TYPES

Shape: TypeAlias = tuple[int | None, ...] | None


class KernelUse(NamedTuple):
    text: bytes
    label: str
    # The shape of each input, as far as the graph knows.
    shapes: tuple[Shape, ...]
    # For each output, whether anything reads it.
    read: tuple[bool, ...]


def graphs_of(saved_model: pathlib.Path) -> list[Any]:
    """Its GraphDefs. Nothing in it is run."""
    return [meta.graph_def for meta in loader_impl.parse_saved_model(str(saved_model)).meta_graphs]


def kernel_uses(graph: Any) -> Iterator[KernelUse]:
    """In a GraphDef that has its shapes, and in the functions that it can call."""
    functions = {function.signature.name: function for function in graph.library.function}
    pending = [_Body(graph.node)]
    while pending:
        body = pending.pop()
        yield from body.kernel_uses()
        for name in body.callees():
            if function := functions.pop(name, None):
                pending.append(_Body(function.node_def, function))


class _Body:
    """The nodes of a graph or of a function."""

    def __init__(self, nodes: Any, function: Any = None) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._returned = list(function.ret.values()) if function else []
        # For each node and argument, the shapes of its outputs.
        self._shapes = {node.name: node.attr["_output_shapes"].list.shape for node in nodes}
        for i, argument in enumerate(function.signature.input_arg if function else []):
            own = function.arg_attr[i].attr["_output_shapes"].list.shape
            self._shapes[argument.name] = (
                own or function.attr["_input_shapes"].list.shape[i : i + 1]
            )

    def callees(self) -> Iterator[str]:
        for node in self._nodes.values():
            yield node.op
            for attribute in node.attr.values():
                yield from (function.name for function in [attribute.func, *attribute.list.func])

    def kernel_uses(self) -> Iterator[KernelUse]:
        inputs = (tensor for node in self._nodes.values() for tensor in _data_inputs(node))
        read = set(map(self._source, [*self._returned, *inputs]))
        for node in (node for node in self._nodes.values() if node.op in OP_TYPES):
            yield KernelUse(
                node.attr["graph"].s,
                node.attr["label"].s.decode(errors="replace") or "kernel",
                tuple(map(self._shape, _data_inputs(node))),
                tuple((node.name, i) in read for i in range(len(node.attr["Tout"].list.type))),
            )

    def _source(self, tensor: str) -> tuple[str, int | None]:
        """A node, and the number of its output if that can be told.

        A graph writes "node:1". A function writes "node:port:1", and counts within that port.
        """
        name, *place = tensor.split(":")
        number = int(place[-1]) if place else 0
        if len(place) < 2:
            return name, number
        node = self._nodes[name]
        for port in getattr(op_def_registry.get(node.op), "output_arg", []):
            if port.name == place[0]:
                return name, number
            if port.type_list_attr:
                number += len(node.attr[port.type_list_attr].list.type)
            else:
                number += node.attr[port.number_attr].i if port.number_attr else 1
        return name, None

    def _shape(self, tensor: str) -> Shape:
        name, number = self._source(tensor)
        if number is None or number >= len(self._shapes[name]):
            return None
        shape = tf.TensorShape(self._shapes[name][number])
        return None if shape.rank is None else tuple(shape)


def _data_inputs(node: Any) -> list[str]:
    return [tensor for tensor in node.input if not tensor.startswith("^")]
