"""Reads weights that lie under `Fused` layers, as in the files of releases before 0.12.

Such a file does not tell in what order its layers come. So the model that wrote it is put together
again, around the same layers, with each run of dense ones as one.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from gradsmith._tf import internals
from gradsmith._tf.internals import Functional, layer_calls
from gradsmith.layers import _models
from gradsmith.layers._fused import FUSIBLE, Fused, obstacle

# Not users' subclasses, which may compute or train in ways of their own.
_GRAPHS = (keras.Sequential, Functional, _models.Sequential, _models.Functional)


def _callees(model: keras.Model) -> list[Any]:
    if isinstance(model, keras.Sequential):
        return model.layers
    return [node.operation for node in layer_calls(model)]


def _all_callees(model: keras.Model) -> Iterator[Any]:
    for callee in _callees(model):
        yield callee
        if callee.__class__ in _GRAPHS:
            yield from _all_callees(callee)


def wrote(model: keras.Model, path: str) -> bool:
    """Whether the file is of this model's rebuilt form."""
    is_stock = model.__class__ in (keras.Sequential, Functional)
    return is_stock and _models.holds_fused_layers(path) and not _has_fused_layers(model)


def _has_fused_layers(model: keras.Model) -> bool:
    return any(type(callee) is Fused for callee in _all_callees(model))


def rebuilt(model: keras.Model) -> keras.Model:
    result = _Rebuilder(model).replacement([model])
    if model.compiled:
        result.compile(model.optimizer)
    return result


class _Rebuilder:
    def __init__(self, model: keras.Model) -> None:
        self._replacements: dict[int, Any] = {}
        models = {id(m): m for m in [model, *_all_callees(model)] if m.__class__ in _GRAPHS}
        self._uses = collections.Counter(id(c) for m in models.values() for c in _callees(m))

    def _continues(self, before: Any, layer: Any) -> bool:
        """A layer that is called twice stays alone, so that it is still one layer."""
        return (
            all(isinstance(one, FUSIBLE) and not obstacle(one) for one in (before, layer))
            and self._uses[id(before)] == self._uses[id(layer)] == 1
            and before.dtype_policy == layer.dtype_policy
        )

    def replacement(self, run: Sequence[Any]) -> Any:
        if id(run[-1]) not in self._replacements:
            self._replacements[id(run[-1])] = self._replace(run)
        return self._replacements[id(run[-1])]

    def _replace(self, run: Sequence[Any]) -> Any:
        last = run[-1]
        if last.__class__ in _GRAPHS:
            is_sequence = isinstance(last, keras.Sequential)
            model = self._sequential(last) if is_sequence else self._functional(last)
            internals.set_own_trainable(model, last.trainable)
            return model
        if not isinstance(last, FUSIBLE) or obstacle(last):
            return last
        return Fused(run, name=last.name, dtype=last.dtype_policy)

    def _sequential(self, model: keras.Sequential) -> keras.Sequential:
        runs: list[list[Any]] = []
        for layer in model.layers:
            if not (runs and self._continues(runs[-1][-1], layer)):
                runs.append([])
            runs[-1].append(layer)
        first = internals.tracked_layers(model)[:1]
        inputs = [x for x in first if isinstance(x, keras.layers.InputLayer)]
        return _models.Sequential([*inputs, *map(self.replacement, runs)], name=model.name)

    def _functional(self, model: Functional) -> Functional:
        nodes = layer_calls(model)
        read = [*model.outputs, *(tensor for node in nodes for tensor in node.input_tensors)]
        readers = collections.Counter(map(id, read))
        # By the id of its result: the nodes of each run that nothing has continued so far.
        runs: dict[int, list[Any]] = {}
        for node in nodes:
            given = id(node.input_tensors[0]) if len(node.input_tensors) == 1 else 0
            joins = given in runs and readers[given] == 1
            joins = joins and self._continues(runs[given][-1].operation, node.operation)
            runs[id(node.outputs[0])] = [*(runs.pop(given) if joins else []), node]

        tensors = {id(tensor): tensor for tensor in model.inputs}
        for run in runs.values():
            operation = self.replacement([node.operation for node in run])
            args, kwargs = run[0].arguments.fill_in(tensors)
            if isinstance(operation, Fused):
                args, kwargs = [tensors[id(run[0].input_tensors[0])]], {}
            outputs = keras.tree.flatten(operation(*args, **kwargs))
            tensors.update(zip(map(id, run[-1].outputs), outputs, strict=True))
        inputs, outputs = internals.nested_inputs_and_outputs(model)
        outputs = keras.tree.map_structure(lambda tensor: tensors[id(tensor)], outputs)
        result = _models.Functional(inputs, outputs, name=model.name)
        return result.keep_order(_models.original_order(model))
