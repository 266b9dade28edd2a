import contextlib
import dataclasses
import functools
import inspect
import itertools
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from gradsmith._compiler.frontends.cuda.cuda_kernel import CudaKernel
from gradsmith._compiler.frontends.formula.formula_kernel import FormulaKernel
from gradsmith._compiler.frontends.saving import Frozen, Spec, most_general, spec_of
from gradsmith._public import KERAS_PACKAGE
from gradsmith.layers._weights import Weight


@dataclasses.dataclass
class _Formula:
    """What a layer was made of. In here it is out of sight of Keras's tracking."""

    kernel: FormulaKernel | CudaKernel | Frozen
    weights: list[Weight]
    arguments: dict[str, Any]
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        if isinstance(self.kernel, Frozen):
            return
        parameters = inspect.signature(self.kernel).parameters
        named = [*(weight.name for weight in self.weights), *self.arguments]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if unknown := [name for name in named if name not in parameters and not takes_any]:
            raise ValueError(f"Kernel: {unknown[0]!r} is not among the parameters {[*parameters]}")
        self.free = [name for name in parameters if name not in named]

    def __call__(self, inputs: Sequence[Any], weights: Sequence[Any], via: Any = None) -> Any:
        """Calls the kernel, or passes `via` the same arguments."""
        if isinstance(self.kernel, Frozen):
            return self.kernel(*inputs, *weights)
        if len(inputs) > len(self.free):
            raise ValueError(f"the layer got {len(inputs)} inputs, for the parameters {self.free}")
        names = [*self.free[: len(inputs)], *(weight.name for weight in self.weights)]
        tensors = dict(zip(names, [*inputs, *weights], strict=True))
        return (via or self.kernel)(**{**tensors, **self.arguments})


# By token: those of layers whose configs were taken before their first calls.
_UNTRACED: dict[str, _Formula] = {}


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class Kernel(keras.layers.Layer):
    """A kernel as a layer with trainable weights. It loads from `.keras` without its source.

    A mask goes on to each output that keeps the input's steps.

    Args:
        kernel: A `gs.kernel` or `gs.cuda_kernel`, or a function to make a `gs.kernel` of. The
            layer's inputs go, in order, to the parameters not named in `weights` or `arguments`.
        weights: By the name of a parameter: a shape, a shape and an initializer, an initial value,
            or a dict of arguments for `add_weight`. A shape is a tuple, in which None stands for
            the width of the first input, or a function from the input's shape to a tuple.
        arguments: Fixed values for other parameters.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        weights: Mapping[str, Any] | None = None,
        arguments: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._formula = (
            kernel if isinstance(kernel, _Formula) else _formula(kernel, weights, arguments)
        )
        self._values: list[keras.Variable] = []
        self._calls = _Calls()
        if not any(weight.depends_on_input for weight in self._formula.weights):
            self._add_weights(None)
            self.built = True

    def build(self, input_shape: Any) -> None:
        if not self._values:
            self._add_weights(input_shape)

    def _add_weights(self, input_shape: Any) -> None:
        weights = self._formula.weights
        shapes = [weight.shape_for(input_shape) for weight in weights]
        for weight, shape in zip(weights, shapes, strict=True):
            self._values.append(self.add_weight(name=weight.name, shape=shape, **weight.options))

    def call(self, inputs: Any, *more: Any) -> Any:
        tensors = tf.nest.flatten([inputs, more])
        weights = [keras.ops.convert_to_tensor(variable) for variable in self._values]
        if self.autocast:  # Keras has done this, except in a bare `compute_output_spec`.
            weights = list(map(tf.cast, weights, (dtype for dtype, _ in self._weight_specs())))
        self._calls.latest = list(map(spec_of, tensors)), list(map(spec_of, weights))
        return self._formula(tensors, weights)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # From `call`, since Keras would give every output of `compute_output_shape` one type.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        if not self.built:
            self.build(input_shape)
        inputs = keras.tree.flatten(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))
        shapes = [x.shape for x in inputs]
        weights = self._calls.latest[1] if self._calls.latest else self._weight_specs()
        # Shapes do not tell types. So those of the latest call come first, and then the usual ones.
        known = [[dtype for dtype, _ in self._calls.latest[0]]] if self._calls.latest else []
        usual = itertools.product([self.compute_dtype, "int32"], repeat=min(len(shapes), 4))
        errors = []
        for dtypes in [*known, *usual]:
            specs = list(zip(itertools.cycle(dtypes), shapes))
            try:
                outputs = self._traced(specs, weights)
            except TypeError as error:
                errors.append(error)
                continue
            self._calls.latest = self._calls.latest or (specs, weights)
            return tf.nest.map_structure(lambda y: tuple(y.shape), outputs)
        raise errors[0]

    def _weight_specs(self) -> list[Spec]:
        """As `call` would see them, under mixed precision too."""
        is_mixed = self.compute_dtype != self.variable_dtype
        return [
            (self.compute_dtype if is_cast and "float" in x.dtype else x.dtype, tuple(x.shape))
            for x, weight in zip(self._values, self._formula.weights, strict=True)
            for is_cast in [is_mixed and weight.options.get("autocast", True)]
        ]

    def _traced(self, inputs: Sequence[Spec], weights: Sequence[Spec]) -> Any:
        """The outputs, as tensors that have only shapes and types."""
        with tf.Graph().as_default():
            given = ([tf.compat.v1.placeholder(*spec) for spec in x] for x in (inputs, weights))
            return self._formula(*given)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        mask = next((x for x in keras.tree.flatten(previous_mask) if x is not None), None)
        if mask is None:
            return None
        if not self._calls.latest:
            self.compute_output_shape(keras.tree.map_structure(lambda x: x.shape, inputs))
        key = repr((self._calls.latest, tuple(mask.shape)))
        if key not in self._calls.steps_kept:
            self._calls.steps_kept = {key: self._steps_kept(tuple(mask.shape))}
        kept = self._calls.steps_kept[key]
        if not any(tf.nest.flatten(kept)):
            warnings.warn(
                f"The layer {self.name} does not keep the steps of its input, so its mask is lost, "
                "and the masked steps count like the others. Pass the mask as one more input.",
                stacklevel=1,
            )
        return tf.nest.map_structure(lambda is_kept: mask if is_kept else None, kept)

    def _steps_kept(self, steps: tuple[int | None, ...]) -> Any:
        """For each output, whether its first axes are the input's. Their lengths may be unknown,
        or agree by chance, so it tries lengths that nothing else has, as far as the kernel can."""
        assert self._calls.latest
        inputs, weights = self._calls.latest
        taken = {length for _, shape in [*inputs, *weights] for length in shape}
        unusual = (length for length in itertools.count(19, 4) if length not in taken)
        marks, rank = tuple(itertools.islice(unusual, len(steps))), len(steps)

        def kept_with(marked: int) -> Any:
            tried = marks[:marked] + steps[marked:]
            specs = [(t, tried + s[rank:] if s[:rank] == steps else s) for t, s in inputs]
            outputs = self._traced(specs, weights)
            return tf.nest.map_structure(lambda y: tuple(y.shape)[:rank] == tried, outputs)

        for marked in range(rank, 0, -1):
            with contextlib.suppress(ValueError):
                return kept_with(marked)
        return kept_with(0)

    def _frozen(self) -> Frozen | None:
        kernel = self._formula.kernel
        if isinstance(kernel, Frozen):
            return kernel
        if not self._calls.latest and (built_for := self.get_build_config()):
            self.compute_output_shape(built_for["input_shape"])
        if not self._calls.latest:
            return None
        specs, weight_specs = self._calls.latest
        weights = [keras.KerasTensor(shape, dtype) for dtype, shape in weight_specs]

        def freeze(inputs: list[keras.KerasTensor]) -> Frozen:
            via = functools.partial(kernel._freeze, [*inputs, *weights])
            return self._formula(inputs, weights, via)

        return most_general(freeze, specs)

    def save_assets(self, _: str) -> None:
        """Keras calls this for a whole model's file, and not for a file of weights."""
        if not (self._calls.latest or isinstance(self._formula.kernel, Frozen)):
            raise ValueError(f"the layer {self.name} must be called before it is saved")

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "autocast": self.autocast}
        if not (frozen := self._frozen()):
            _UNTRACED[self._formula.token] = self._formula
            return {**config, "untraced": self._formula.token}
        pairs = zip(self._formula.weights, self._values, strict=True)
        weights = [weight.get_config(variable, self) for weight, variable in pairs]
        return {**config, "kernel": frozen.get_config(), "weights": weights}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Kernel":
        config = dict(config)
        if token := config.pop("untraced", None):
            if token not in _UNTRACED:
                raise ValueError(f"the layer {config['name']} was saved before it had been called")
            return cls(_UNTRACED[token], **config)
        weights = {weight["name"]: dict(weight) for weight in config.pop("weights")}
        frozen = [
            (weight.pop("name"), weight.pop("frozen", False))[1] for weight in weights.values()
        ]
        layer = cls(Frozen(**config.pop("kernel")), weights, **config)
        for variable in itertools.compress(layer._values, frozen):
            variable.trainable = False
        return layer


class _Calls:
    """What a layer has learned from being called."""

    def __init__(self) -> None:
        # The inputs and the weights.
        self.latest: tuple[list[Spec], list[Spec]] | None = None
        self.steps_kept: dict[str, Any] = {}


def _formula(kernel: Any, weights: Any, arguments: Any) -> _Formula:
    for what, given in {"weights": weights, "arguments": arguments}.items():
        if not isinstance(given, Mapping | None):
            raise TypeError(f"Kernel: {what} must be a dict by parameter, not {given!r:.60}")
    if not isinstance(kernel, FormulaKernel | CudaKernel | Frozen):
        kernel = FormulaKernel(kernel)
    described = [Weight.described(name, value) for name, value in (weights or {}).items()]
    return _Formula(kernel, described, dict(arguments or {}))
