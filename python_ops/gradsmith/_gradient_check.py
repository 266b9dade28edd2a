"""Checks gradients against finite differences."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gradsmith._convert import as_array

TOLERANCE = 1e-7
# Central differences of the fourth order, as (multiple of the step, weight).
_STENCIL = ((1, 8 / 12), (2, -1 / 12))

# Takes the floating-point inputs, and gives a flat vector.
Function = Callable[[list[tf.Tensor]], tf.Tensor]


def check_gradients(f: Callable[..., Any], *inputs: Any, order: int = 1) -> float:
    """Checks the gradients of `f` at `inputs`, in float64, against finite differences.

    Floating-point inputs are converted to float64, and the others reach `f` as they are. Every
    element costs a few calls of `f`, so keep the inputs small, and away from kinks.

    Args:
        f: Any function of tensors. It may return several.
        *inputs: Its arguments.
        order: The highest order to check. The lower ones are checked too.

    Returns:
        The largest error, relative to the largest element of the same input's gradient.

    Raises:
        AssertionError: If that is above 1e-7. The message names the input and the element.
    """
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"check_gradients: order must be 1 or more, not {order!r}")
    if not callable(f):
        raise TypeError(f"check_gradients: f must be a function, not {f!r:.60}")
    positions = [i for i, value in enumerate(inputs) if _is_floating(i, value)]
    if not positions:
        raise ValueError("check_gradients: none of the inputs is floating-point")
    point = [np.asarray(inputs[position]).astype(np.float64) for position in positions]

    def flattened(tensors: list[tf.Tensor]) -> tf.Tensor:
        given = dict(zip(positions, tensors, strict=True))
        results = tf.nest.flatten(f(*(given.get(i, value) for i, value in enumerate(inputs))))
        outputs = [tf.convert_to_tensor(result) for result in results if result is not None]
        outputs = [output for output in outputs if output.dtype.is_floating]
        if not outputs or any(output.dtype != tf.float64 for output in outputs):
            raise TypeError("check_gradients: f must return float64 when it is given float64")
        return _concatenate(outputs)

    function: Function = flattened
    random = np.random.default_rng(0)
    worst = magnitude = 0.0
    for current in range(1, order + 1):
        value = _evaluate(function, point)
        weights = random.uniform(0.5, 1.5, value.size) * random.choice([-1, 1], value.size)
        # A derivative that cancels to 0 carries the rounding of the terms that it came from.
        magnitude = max(magnitude, np.abs(value[np.isfinite(value)]).max(initial=0))
        gradient = _gradient_of(function, weights)
        sizes = np.cumsum([array.size for array in point])[:-1]
        for index, claimed in enumerate(np.split(_evaluate(gradient, point), sizes)):
            scale = np.abs(claimed[np.isfinite(claimed)]).max(initial=0)
            for element, analytic in enumerate(claimed):
                estimates = _estimates(function, weights, point, index, element, magnitude)
                error, numeric = _best_match(analytic, estimates, scale)
                if error > TOLERANCE:
                    where = tuple(map(int, np.unravel_index(element, point[index].shape)))
                    raise AssertionError(
                        f"the gradient of order {current} is wrong for input {positions[index]}, "
                        f"element {where}: it is {analytic:.10g}, but finite differences give "
                        f"{numeric:.10g} (relative error {error:.2g}, tolerance {TOLERANCE:g})"
                    )
                worst = max(worst, error)
        function = gradient
    return float(worst)


def _is_floating(position: int, value: Any) -> bool:
    try:
        dtype = as_array(f"check_gradients: input {position}", value).dtype
    except TypeError:  # Such as a name, which `f` may well take.
        return False
    return dtype.kind == "f" or dtype.name == "bfloat16"


def _concatenate(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def _evaluate(function: Function, point: list[np.ndarray]) -> np.ndarray:
    return function([tf.constant(array) for array in point]).numpy()


def _gradient_of(function: Function, weights: np.ndarray) -> Function:
    def gradient(tensors: list[tf.Tensor]) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(tensors)
            value = function(tensors)
        return _concatenate(tape.gradient(value, tensors, tf.constant(weights), "zero"))

    return gradient


def _estimates(
    function: Function,
    weights: np.ndarray,
    point: list[np.ndarray],
    index: int,
    element: int,
    magnitude: float,
) -> Iterator[tuple[float, float]]:
    """One partial derivative at ever smaller steps, each with its allowance for rounding.

    Only the first has any: the allowance of a tiny step would let everything pass.
    """

    def at(offset: float) -> np.ndarray:
        moved = point[index].copy()
        moved.flat[element] += offset
        return _evaluate(function, [*point[:index], moved, *point[index + 1 :]])

    size = abs(float(point[index].flat[element]))
    steps = [
        1e-3 * max(size, 1),
        1e-4 * max(size, 1),
        1e-5 * max(size, 1),
        1e-4 * size,
        1e-7 * size,
    ]
    allowance = 100 * sys.float_info.epsilon * magnitude / steps[0]
    for step in filter(None, steps):
        step = 2.0 ** round(math.log2(step))  # So that adding it is exact.
        with np.errstate(invalid="ignore"):
            change = sum(weight * (at(k * step) - at(-k * step)) for k, weight in _STENCIL)
        yield float(np.dot(weights, change)) / step, allowance
        allowance = 0.0


def _best_match(
    analytic: float, estimates: Iterator[tuple[float, float]], scale: float
) -> tuple[float, float]:
    best = (np.inf, np.nan)
    for numeric, allowance in estimates:
        reference = max(scale, abs(numeric), allowance / TOLERANCE)
        error = 0.0 if analytic == numeric else abs(analytic - numeric) / (reference or 1)
        if error < best[0] or np.isnan(best[1]):
            best = (error if np.isfinite(error) else np.inf, numeric)
        if error < TOLERANCE / 100:
            break
    return best
