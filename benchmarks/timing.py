"""Times value plus gradients, side by side."""

import concurrent.futures
import functools
import gc
import itertools
import multiprocessing
import random
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

ROUNDS = 24
BURST_SECONDS = 0.01
# Paths that together take longer than this get half the rounds.
SLOW_SECONDS = 0.3
# The results must agree this well, relative to their norm. It is wide because stock float64 ops
# hold float32 constants, and stock float32 sums drift.
_AGREEMENT = {tf.float32: 1e-3, tf.float64: 1e-6}

Function = Callable[..., Any]
# A function with its arguments.
Call = functools.partial[list[tf.Tensor]]


def interleaved(calls: Sequence[Callable[[], Any]], rounds: int = ROUNDS) -> np.ndarray:
    """Seconds a call, by round and callable. They take turns, so that all see the same machine.

    A path is slowed for some milliseconds by the threads and the cache that another leaves behind.
    So the rounds go through the orders, and each burst follows an untimed one.
    """

    def burst(call: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    for call in calls:
        burst(call, 3)
    costs = [burst(call, 2) for call in calls]
    counts = [max(1, round(BURST_SECONDS / cost)) for cost in costs]
    seconds = np.zeros((rounds if sum(costs) < SLOW_SECONDS else max(rounds // 2, 6), len(calls)))
    orders = list(itertools.permutations(range(len(calls))))
    random.Random(0).shuffle(orders)
    for times, order in zip(seconds, itertools.cycle(orders), strict=False):
        for i in order:
            burst(calls[i], counts[i])
            times[i] = burst(calls[i], counts[i])
    return seconds


def in_turn(jobs: Sequence[Callable[[], Any]], rounds: int) -> np.ndarray:
    """The seconds of each job in each round, for jobs that are long enough to be timed once."""
    return np.array(
        [[timeit.timeit(job, gc.enable, number=1) for job in jobs] for _ in range(rounds)]
    )


def in_new_process(function: Function, *args: Any, **kwargs: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


@dataclass
class Timing:
    rounds: np.ndarray  # Ours, and then the paths that it is held against.

    @property
    def speedup(self) -> float:
        """The median over the rounds, against whichever stock path makes it lower."""
        return float(np.median(self.rounds[:, 1:] / self.rounds[:, :1], axis=0).min())

    @property
    def seconds(self) -> float:
        """Ours."""
        return float(np.median(self.rounds[:, 0]))

    def __str__(self) -> str:
        times = " / ".join(
            f"{1e3 * time:.{2 if time >= 1e-4 else 4}f}" for time in np.median(self.rounds, axis=0)
        )
        return f"{self.speedup:.2f}x ({times})"


def with_gradients(
    function: Function,
    inputs: list[tf.Tensor],
    jit_compile: bool = False,
    around: Callable[[Function], Any] | None = None,
) -> Call:
    """A call of one `tf.function` for the results, and the gradients of the first of them.

    `around` is applied to that function, with the tape inside, and the result is called as a user
    would call it. Any other is called as a concrete function, which is TensorFlow's cheapest way.
    """

    @tf.function(jit_compile=jit_compile, autograph=False)
    def step(upstream: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        sources = [tensor for tensor in inputs if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value, *others = tf.nest.flatten(function(*inputs))
        gradients = tape.gradient(value, sources, upstream, "zero")
        return [value, *others, *map(tf.convert_to_tensor, gradients)]

    value = tf.function(function, autograph=False).get_concrete_function(*inputs).outputs[0]
    # An argument, so that no compiler can fold it away.
    upstream = tf.random.stateless_uniform(value.shape, (0, 0), 0.5, 1.5, value.dtype)
    called = around(step) if around else step.get_concrete_function(upstream, *inputs)
    return functools.partial(called, upstream, *inputs)


def calls_of(
    ours: Function, stock: Function | Sequence[Function], inputs: list[tf.Tensor]
) -> list[Call]:
    """Ours, and then each stock form in graph mode and under XLA."""
    forms = itertools.product([stock] if callable(stock) else stock, (False, True))
    return [with_gradients(function, inputs, jit) for function, jit in [(ours, False), *forms]]


def empty_call(like: Call) -> Call:
    """Of a graph with as many arguments and results, and no work."""
    count = len(like())
    function = tf.function(lambda *tensors: [tensors[0]] * count, autograph=False)
    return functools.partial(function.get_concrete_function(*like.args), *like.args)


def compare(
    ours: Function, stock: Function | Sequence[Function], inputs: list[tf.Tensor]
) -> Timing:
    """Times the value and all gradients of ours and of each stock form, once they agree."""
    return time_agreeing(calls_of(ours, stock, inputs))


def time_agreeing(calls: Sequence[Callable[[], list[tf.Tensor]]]) -> Timing:
    """The first is ours."""
    check_agreement(calls)
    return Timing(interleaved(calls))


def check_agreement(calls: Sequence[Callable[[], list[tf.Tensor]]]) -> None:
    results = [call() for call in calls]
    for others in results[1:]:
        for found, expected in zip(results[0], others, strict=True):
            # An unused branch can make TensorFlow's gradient NaN, where ours is the number.
            expected = np.where(np.isnan(expected), found, expected)
            error = np.linalg.norm(found - expected)
            if not error <= _AGREEMENT[tf.as_dtype(results[0][0].dtype)] * np.linalg.norm(expected):
                raise AssertionError(f"the results differ from TensorFlow's, by {error:.3g}")


# All the rows so far, for the chart.
PRINTED: list[tuple[object, ...]] = []


def print_row(*cells: object) -> None:
    PRINTED.append(cells)
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))
