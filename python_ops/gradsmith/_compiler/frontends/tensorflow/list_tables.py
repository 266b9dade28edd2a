"""A TensorArray that a loop reads and writes anywhere, as one tensor that its steps edit.

    while i < n:                                      table = stack(rows)
        rows = rows.write(j, f(rows.read(k)))   ->    while i < n: table[j] = f(table[k])
                                                      rows = unstack(table)

An element that has not been set is zeros, as it is when TensorFlow reads it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gradsmith._compiler.frontends.tensorflow.decompositions import TABLE
from gradsmith._compiler.frontends.tensorflow.decompositions.table import Unsupported, gs
from gradsmith._compiler.frontends.tensorflow.importer import Importer
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.graph.ir import DTYPES
from gradsmith._tf import control_flow
from gradsmith._tf.control_flow import Function, maker_of

UNFIT = "needs a TensorArray of a fixed size and shape, or one that each step appends to"

_SET, _READS = "TensorListSetItem", ("TensorListGetItem", "TensorListGather")
_STACK, _UNSTACK, _RESERVE = "TensorListStack", "TensorListFromTensor", "TensorListReserve"


def _elements_in(tensor_list: tf.Tensor) -> Iterator[tf.TensorSpec]:
    """What the ops of its graph tell of its elements."""
    lists = [tensor_list]
    for op in (op for one in lists for op in one.consumers()):
        if op.type in (_SET, "Identity"):
            lists.append(op.outputs[0])
        if op.type in (_SET, _READS[0]):
            item = op.inputs[2] if op.type == _SET else op.outputs[0]
            yield tf.TensorSpec(item.shape, item.dtype)
        elif op.type in (_STACK, _READS[1]):
            yield tf.TensorSpec(op.outputs[0].shape[1:], op.outputs[0].dtype)


def _origin(tensor_list: tf.Tensor) -> tuple[tf.Operation | None, list[tf.Operation]]:
    """The op that has made it, and those that have set elements since."""
    op, writes = maker_of(tensor_list), []
    while op and op.type == _SET and not op.get_attr("resize_if_index_out_of_bounds"):
        writes.append(op)
        op = maker_of(op.inputs[0])
    return op if op and op.type in (_RESERVE, _UNSTACK) else None, writes[::-1]


def is_borrowed(tensor_list: tf.Tensor) -> bool:
    """Whether it belongs to a loop around, so that stacking it would cost each step of that."""
    graph = tf.compat.v1.get_default_graph()
    return control_flow.is_in_loop(graph) and _origin(tensor_list)[0] is None


def _table_of(tensor_list: tf.Tensor, elements: list[tf.TensorSpec]) -> tf.Tensor:
    maker, writes = _origin(tensor_list)
    table = maker.inputs[0] if maker and maker.type == _UNSTACK else None
    if table is not None and not writes:
        return table
    given = [op.inputs[2].shape for op in writes] + ([] if table is None else [table.shape[1:]])
    shapes = [*given, *(x.shape for x in elements)]
    shape = functools.reduce(tf.TensorShape.merge_with, shapes, tf.TensorShape(None))
    if not (elements and shape.rank is not None and (dtype := elements[0].dtype).name in DTYPES):
        raise Unsupported("has a TensorArray of whose elements too little is known")
    if is_borrowed(tensor_list):
        lengths = tf.constant([-1 if n is None else n for n in shape], tf.int32)
        return tf.raw_ops.TensorListStack(
            input_handle=tensor_list, element_shape=lengths, element_dtype=dtype
        )
    if not (maker and (len(given) == 1 or all(x.is_fully_defined() for x in given or [shape]))):
        raise Unsupported("has a TensorArray whose elements may differ in shape")
    if table is None:
        row = (
            shape.as_list()
            if shape.is_fully_defined()
            else tf.unstack(tf.shape(writes[0].inputs[2]))
        )
        table = tf.zeros([maker.inputs[1], *row], dtype)
    for _, index, item in (op.inputs for op in writes):
        table = tf.tensor_scatter_nd_update(table, [[index]], item[None])
    return table


def with_tables(*functions: Function) -> list[Function]:
    """The same graphs, which are given a tensor in the place of each list."""
    inner: dict[Any, list[tf.Tensor]] = {}
    for function in functions:
        for x, outer in zip(function.graph.inputs, function.arguments, strict=True):
            if x.dtype == tf.variant:
                inner.setdefault(outer.ref(), []).append(x)
    tables = {
        outer: _table_of(outer.deref(), [x for one in lists for x in _elements_in(one)])
        for outer, lists in inner.items()
    }
    return [Function(f.graph, [tables.get(x.ref(), x) for x in f.arguments]) for f in functions]


def is_maker(op: tf.Operation) -> bool:
    return op.type in (_UNSTACK, _RESERVE)


def _reserved(op: tf.Operation, importer: Importer) -> Traced:
    row, dtype = importer.in_form(op.inputs[0], "ints"), op.get_attr("element_dtype").name
    if row == -1 or -1 in row or dtype not in DTYPES:
        raise Unsupported(UNFIT)
    t, size = importer.tracer, importer.in_form(op.inputs[1], "ints")
    return gs.broadcast_to(t.constant(0, dtype), [size, *row])


def result_of(op: tf.Operation, importer: Importer) -> Traced:
    """Of an op that makes a list, or takes one for which the importer has a table."""
    if op.type == _RESERVE:
        return _reserved(op, importer)
    table = importer.lift(op.inputs[0])
    if op.type in (_STACK, _UNSTACK, "Identity"):
        return table
    if op.type == "TensorListLength":
        return gs.cast(importer.tracer.lift(table.shape[0], "int64"), "int32")
    if op.type in _READS:
        return gs.gather(table, importer.lift(op.inputs[1]), axis=0)
    if op.type != _SET or op.get_attr("resize_if_index_out_of_bounds"):
        raise Unsupported(UNFIT)
    index, item = map(importer.lift, op.inputs[1:])
    return TABLE["TensorScatterUpdate"].function(table, index[None, None], item[None])
