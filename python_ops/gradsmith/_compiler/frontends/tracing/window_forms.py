"""The forms of convolutions and poolings. See `forms`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradsmith._compiler.frontends.tracing.array_forms import compiled_in
from gradsmith._compiler.frontends.tracing.forms import form, full_like, indexed, reals
from gradsmith._compiler.frontends.tracing.index_forms import fixed, iota
from gradsmith._compiler.frontends.tracing.traced import Traced
from gradsmith._compiler.frontends.tracing.tracer import Tracer
from gradsmith._compiler.graph.axes import lengths_of
from gradsmith._compiler.graph.primitives.contraction import Contraction
from gradsmith._compiler.graph.primitives.movement import ALL, Concat, Reshape, Transpose
from gradsmith._compiler.graph.primitives.pointwise import StraightThrough
from gradsmith._compiler.graph.primitives.sources import Iota
from gradsmith._compiler.graph.primitives.windows import Windows
from gradsmith._compiler.schedule.costs import LANES
from gradsmith._public import PUBLIC_OPS

_FORMATS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}
_LOWEST = {"float16": -65504.0, "bfloat16": -3.3895313892515355e38}
_LOWEST |= {"float32": -3.4028234663852886e38, "float64": -1.7976931348623157e308}


class _Slide(NamedTuple):
    """How windows move along one axis of an image."""

    size: int
    stride: int
    dilation: int
    # The zeros before and after, or None for "SAME".
    margins: tuple[int, int] | None


class _Layout:
    """Reads `tf.nn`'s arguments for a batch of images, whose channels it puts last."""

    def __init__(self, x: Traced, data_format: str | None) -> None:
        self.rank = x.ndim - 2
        if self.rank not in _FORMATS:
            raise ValueError(
                f"shape {lengths_of(x.node.shape)} must have a batch, 1 to 3 axes and channels"
            )
        if data_format not in (None, *_FORMATS[self.rank]):
            names = " or ".join(map(repr, _FORMATS[self.rank]))
            raise ValueError(f"data_format must be {names}, not {data_format!r:.40}")
        self._channels_first = data_format == _FORMATS[self.rank][1]
        self.images = _channels_last(x) if self._channels_first else x

    def restored(self, y: Traced) -> Traced:
        return _channels_first(y) if self._channels_first else y

    def _spatial(self, values: list[Any], what: str, neutral: Any) -> list[Any]:
        if len(values) == self.rank + 2:
            others = [values.pop(1 if self._channels_first else -1), values.pop(0)]
            if others != [neutral, neutral]:
                raise ValueError(f"{what} must be {neutral} for the batch and the channels")
        if len(values) not in (1, self.rank):
            raise ValueError(f"{what} must have 1, {self.rank} or {self.rank + 2} entries")
        return values * (self.rank // len(values))

    def numbers(self, given: Any, what: str) -> list[int]:
        listed = given if isinstance(given, Iterable) else [1 if given is None else given]
        numbers = self._spatial([fixed(n, what) for n in listed], what, 1)
        if min(numbers) < 1:
            raise ValueError(f"{what} must be positive, not {numbers}")
        return numbers

    def slides(
        self, sizes: Sequence[int], strides: Any, dilations: Any, padding: Any
    ) -> list[_Slide]:
        steps = self.numbers(strides, "strides"), self.numbers(dilations, "dilations")
        if not isinstance(padding, str):
            pairs = [tuple(fixed(n, "padding") for n in pair) for pair in padding]
            margins = self._spatial(pairs, "padding", (0, 0))
            if any(len(pair) != 2 or min(pair) < 0 for pair in margins):
                raise ValueError(f"padding must be pairs of 0 or more, not {margins}")
        elif padding.upper() == "CAUSAL":
            margins = [((k - 1) * d, 0) for k, d in zip(sizes, steps[1], strict=True)]
        elif padding.upper() in ("SAME", "VALID"):
            margins = [None if padding.upper() == "SAME" else (0, 0)] * self.rank
        else:
            raise ValueError(
                f"padding must be 'VALID', 'SAME', 'CAUSAL' or pairs, not {padding!r:.40}"
            )
        return list(map(_Slide, sizes, *steps, margins))


def _channels_last(x: Traced) -> Traced:
    return x.tracer.add(Transpose((0, *range(2, x.ndim), 1)), x)


def _channels_first(x: Traced) -> Traced:
    return x.tracer.add(Transpose((0, x.ndim - 1, *range(1, x.ndim - 1))), x)


def _windows_along(x: Traced, axis: int, slide: _Slide) -> Traced:
    t, (size, stride, dilation, margins) = x.tracer, slide
    span, length = (size - 1) * dilation + 1, x.node.shape[axis].known
    if margins is None and (length is not None or stride == 1):
        total = max(span - 1 - ((length or 0) - 1) % stride, 0)
        margins = total // 2, total - total // 2
    # So many places could start a window, beyond the length of the axis.
    more = sum(margins) - span + 1 if margins else 0
    if length is not None:
        if length + more <= -stride:
            raise ValueError(
                f"a window of {span} does not fit axis {axis} of {lengths_of(x.node.shape)}"
            )
        positions = iota(t, max(-(-(length + more) // stride), 0))
    else:
        places = t.add(Iota(axis), x)
        places = t.add(Concat(0), places, iota(t, more)) if more > 0 else places
        positions = places[: min(more, 0) or None : stride]
    return t.add(Windows(axis, size, stride, dilation, margins and margins[0]), x, positions)


def _windows(x: Traced, first: int, slides: Sequence[_Slide]) -> Traced:
    """Each axis from the `first` on is followed by one through its windows."""
    for i, slide in enumerate(slides):
        x = _windows_along(x, first + 2 * i, slide)
    return x


@form("conv")
def convolution(
    t: Tracer, x: Any, filters: Any, strides: Any, padding: Any, data_format: Any, dilations: Any
) -> Traced:
    x, filters = reals(t, x, filters)
    layout, shapes = _Layout(x, data_format), [lengths_of(y.node.shape) for y in (x, filters)]
    x, rank = layout.images, layout.rank
    if None in shapes[1] or x.node.shape[-1].length is None:
        raise ValueError("the channels, and the shape of the filters, must be known")
    *sizes, inputs, outputs = map(int, filters.shape)
    groups, rest = divmod(int(x.shape[-1]), inputs or 1)
    if len(sizes) != rank or rest or not groups or outputs % groups or 0 in shapes[1]:
        raise ValueError("an input of shape {} does not fit filters of shape {}".format(*shapes))
    slides = layout.slides(sizes, strides, dilations, padding)

    # The labels of the contraction.
    item, group, source, target, *spatial = range(4 + 2 * rank)
    places, taps = tuple(spatial[::2]), tuple(spatial[1::2])
    x, filters = compiled_in(x, rank + 1), compiled_in(filters, rank)
    if groups == 1:
        product = Contraction(
            (item, *spatial, source), (*taps, source, target), (item, *places, target)
        )
        return layout.restored(t.add(product, _windows(x, 1, slides), filters))
    filters = t.add(Reshape(rank + 1, 1, (groups, outputs // groups)), filters)
    if inputs == 1 and groups < LANES and slides[-1].stride == 1:
        # So few channels would leave most lanes idle, so those run along the rows of each.
        product = Contraction(
            (item, group, *spatial), (*taps, group, target), (item, group, target, *places)
        )
        y = t.add(product, _windows(_channels_first(x), 2, slides), filters[..., 0, :, :])
        return layout.restored(_channels_last(t.add(Reshape(1, 2, (outputs,)), y)))
    windows = _windows(t.add(Reshape(rank + 1, 1, (groups, inputs)), x), 1, slides)
    product = Contraction(
        (item, *spatial, group, source),
        (*taps, source, group, target),
        (item, *places, group, target),
    )
    return layout.restored(
        t.add(Reshape(rank + 1, 2, (outputs,)), t.add(product, windows, filters))
    )


def _is_inside(x: Traced, slides: Sequence[_Slide]) -> Traced:
    """For each tap of each window, whether it lies in the image and not in the padding."""
    t = x.tracer
    found = t.constant(True, "bool")
    for axis, slide in enumerate(slides, 1):
        ones = full_like(t.cast(t.add(Iota(axis), x), x.node.dtype), 1)
        key = [*[None] * (2 * axis - 1), ALL, ALL, *[None] * (2 * (len(slides) - axis) + 1)]
        if slide.margins != (0, 0):
            found &= indexed(t, _windows_along(ones, 0, slide) > 0, key)
    return found


def _taps(windows: Traced, axes: list[int]) -> Traced:
    """The number of each tap in its window."""
    t, dtype = windows.tracer, windows.node.dtype
    number, count = t.constant(0, dtype), 1
    for axis in reversed(axes):
        key = [ALL if i == axis else None for i in range(windows.ndim)]
        number = number + count * indexed(t, t.cast(t.add(Iota(axis), windows), dtype), key)
        count *= int(windows.shape[axis])
    return number


def _pooling(op: str) -> Callable[[Any], Any]:
    """For a function of windows, of which of their taps lie in the image, and of their axes."""

    def register(function: Callable[[Traced, Traced, list[int]], Traced]) -> Callable[..., Traced]:
        @form(op)
        def pool(
            t: Tracer, x: Any, ksize: Any, strides: Any, padding: Any, data_format: Any
        ) -> Traced:
            layout = _Layout(reals(t, x)[0], data_format)
            slides = layout.slides(layout.numbers(ksize, "ksize"), strides, 1, padding)
            if any(max(x.margins or [0]) >= x.size for x in slides):
                raise ValueError("the padding must be smaller than the window")
            x, axes = layout.images, [2 + 2 * i for i in range(layout.rank)]
            pooled = function(_windows(x, 1, slides), _is_inside(x, slides), axes)
            return layout.restored(
                indexed(t, pooled, [0 if i in axes else ALL for i in range(pooled.ndim)])
            )

        return pool

    return register


@_pooling("max_pool")
def max_pool(windows: Traced, is_inside: Traced, axes: list[int]) -> Traced:
    """As TensorFlow's, it passes over a NaN, and the first of the largest gets the gradient.

    A NaN that comes first in its window takes the gradient all the same.
    """
    t, where, dtype = windows.tracer, PUBLIC_OPS["where"], windows.node.dtype
    tap, count = _taps(windows, axes), math.prod(int(windows.shape[axis]) for axis in axes)

    def first(is_candidate: Traced) -> Traced:
        return PUBLIC_OPS["reduce_min"](where(is_inside & is_candidate, tap, count), axes, True)

    x = PUBLIC_OPS["stop_gradient"](windows)
    lowest, start = _LOWEST[dtype], first(t.constant(True, "bool"))
    peak = PUBLIC_OPS["reduce_max"](where(is_inside & (x > lowest), x, lowest), axes, True)
    best = first((x == peak) | ((tap == start) & (x != x)))
    best = where(best < count, best, start)  # Where all are -inf or NaN, none equals the peak.
    picked = PUBLIC_OPS["reduce_sum"](where(tap == best, windows, 0), axes, True)
    return t.add(StraightThrough(), picked, peak)


@_pooling("avg_pool")
def avg_pool(windows: Traced, is_inside: Traced, axes: list[int]) -> Traced:
    """The padding does not count."""
    counted = PUBLIC_OPS["where"](is_inside, full_like(_taps(windows, axes), 1), 0)
    total, count = (PUBLIC_OPS["reduce_sum"](x, axes, True) for x in (windows, counted))
    return total / count
