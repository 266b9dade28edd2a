"""`gradsmith.compare`."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradsmith._accelerate import source_of
from gradsmith._compare import profile
from gradsmith._compare.figures import Comparison, Figures
from gradsmith._compare.state import State, require_reversible
from gradsmith._compiler.frontends.tensorflow.function import accelerated, label_of
from gradsmith._compiler.frontends.tensorflow.rewriting import Plan
from gradsmith._tf import graphs, inlining, runs, views
from gradsmith._tf.fallback import Net

_ROUNDS, _SECONDS_A_BURST = 5, 0.05
# A slow function gets fewer rounds.
_MAX_SECONDS = 10
_MAX_REASON = 300


@dataclasses.dataclass
class _Path:
    figures: Figures
    function: Any
    # What its first call has returned, and then what that has left in the variables.
    results: Sequence[Any] = ()
    seconds: list[float] = dataclasses.field(default_factory=list)


def compare(f: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Times a call under `tf.function`, XLA and `accelerate`, and tells where our time goes.

    `f` is whatever `accelerate` takes. For a compiled model the arguments are a batch, as for
    `train_on_batch`, and the call is a training step. Variables, optimizers and random generators
    are left as they were. Print the result, or read its `graph`, `xla` and `ours`.
    """
    label, plans = label_of(f), list[Plan]()
    function, options = source_of("compare", f)
    if _is_compiled_model(f):
        function, options, label = f.train_step, {}, f"a training step of {label}"
        args, kwargs = (keras.utils.pack_x_y_sample_weight(*args, **kwargs),), {}
    args, kwargs = tf.nest.map_structure(_as_tensor, (args, kwargs))
    options.pop("jit_compile", None)
    paths = graph, xla, ours = [
        _Path(Figures("tf.function"), tf.function(function, **options)),
        _Path(Figures("jit_compile=True"), tf.function(function, jit_compile=True, **options)),
        _Path(Figures("gs.accelerate"), accelerated(function, Net(label), plans.append, **options)),
    ]

    def call(function: Callable[..., Any], count: int = 1) -> Any:
        for _ in range(count):
            result = function(*args, **kwargs)
        tf.test.experimental.sync_devices()
        return result

    with views.as_its_original(f), State() as state:
        traced = tf.function(function, **options).get_concrete_function(*args, **kwargs)
        op_types = runs.op_types_in(traced.graph)
        require_reversible(op_types)
        state.watch(traced, (args, kwargs))
        for path in paths:
            _call_first(path, call, state)
        working = [path for path in paths if not path.figures.failure]
        _time(working, call, state)
        shares = []
        if not ours.figures.failure:
            state.restore()
            # By itself, a cheap call takes an executor that tells the profiler nothing.
            trace = ours.function.trace_of_eager_call(*args, **kwargs)
            outer = tf.function(lambda *x, **named: trace(*x, **named), autograph=False)
            burst = functools.partial(call, outer)
            shares = profile.shares(burst, _burst_length(ours), min(ours.seconds), plans[-1:])

    draws = any("Random" in x or "Rng" in x for x in op_types)
    for path, has_other_draws in (xla, draws), (ours, graphs.draws_by_seeds(traced.graph)):
        if not (graph.figures.failure or path.figures.failure):
            path.figures.has_other_draws = has_other_draws
            if not has_other_draws:
                path.figures.difference = max(
                    map(_difference, path.results, graph.results), default=0
                )
    return Comparison(label, graph.figures, xla.figures, ours.figures, shares)


def _is_compiled_model(f: Any) -> bool:
    return isinstance(f, views.keras_classes("models.Model")) and bool(
        getattr(f, "optimizer", None)
    )


def _as_tensor(x: Any) -> Any:
    """Each path would otherwise copy an array in each call."""
    return tf.constant(x) if isinstance(x, np.ndarray) else x


def _call_first(path: _Path, call: Callable[..., Any], state: State) -> None:
    state.restore()
    start = time.perf_counter()
    try:
        result = call(path.function)
    except Exception as error:
        lines = str(getattr(error, "message", error)).strip().splitlines()
        cause = next(
            (x for x in lines if "unsupported op" in x.lower()), lines[-1] if lines else ""
        )
        path.figures.failure = f"{type(error).__name__}: {cause.strip()[:_MAX_REASON]}"
        return
    path.figures.first_call = time.perf_counter() - start
    leaves = map(tf.convert_to_tensor, filter(tf.is_tensor, inlining.leaves_of(result)))
    path.results = [*(x for x in leaves if x.dtype.is_numpy_compatible), *state.values()]


def _burst_length(path: _Path) -> int:
    return math.ceil(_SECONDS_A_BURST / path.seconds[-1]) if path.seconds else 1


def _time(paths: Sequence[_Path], call: Callable[..., Any], state: State) -> None:
    """The paths take turns. The first round only finds how many calls make a burst."""
    end = time.perf_counter() + _MAX_SECONDS
    for _ in range(1 + _ROUNDS):
        for path in paths:
            state.restore()
            count, start = _burst_length(path), time.perf_counter()
            call(path.function, count)
            path.seconds.append((time.perf_counter() - start) / count)
        if time.perf_counter() > end:
            break
    for path in paths:
        path.figures.each_call = statistics.median(path.seconds[1:] or path.seconds)


def _difference(found: tf.Tensor, expected: tf.Tensor) -> float:
    """Relative to the largest element, if that is over 1."""
    a, b = np.asarray(found), np.asarray(expected)
    if a.shape != b.shape or found.dtype == tf.string:
        return 0 if np.array_equal(a, b) else math.inf
    a, b = a.astype(complex), b.astype(complex)
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    largest = np.nan_to_num(abs(a[differ] - b[differ]), nan=math.inf, posinf=math.inf).max(
        initial=0
    )
    return float(largest / abs(b[np.isfinite(b)]).max(initial=1))
