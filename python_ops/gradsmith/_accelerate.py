"""`gradsmith.accelerate` and `gradsmith.explain`."""

import functools
from typing import Any

from gradsmith._compiler.frontends.tensorflow.function import (
    accelerated,
    explanation,
    label_of,
    printer,
)
from gradsmith._runtime import jit
from gradsmith._tf import inlining
from gradsmith._tf.fallback import Net
from gradsmith.layers._compiled import is_keras_object, view_of

_LEFT_OUT: Any = object()


def accelerate(
    model: Any = _LEFT_OUT,
    *,
    input_signature: Any = None,
    autograph: bool | None = None,
    jit_compile: bool | None = None,
    reduce_retracing: bool | None = None,
    verbose: bool = False,
    strict: bool = False,
) -> Any:
    """The same computation, with whatever gains by it compiled into fused kernels.

    Args:
        model: A function, which gives a `tf.function`. Or a Keras layer, loss or model, which gives
            a view of it: the same layers, weights and attributes. A compiled model gives a compiled
            view, with the same optimizer. If it is left out, the result is a decorator.
        input_signature: As for `tf.function`, and so are the next three. One that is None is taken
            from `model` if that is a `tf.function`.
        autograph: Whether Python's `if`, `for` and `while` may depend on tensors.
        jit_compile: Whether what we leave goes to XLA.
        reduce_retracing: Whether a new shape makes a trace that takes any length there.
        verbose: Whether to print what `explain` tells, at each trace.
        strict: Whether it is an error that the compiler lacks an op, fails, or compiles nothing.
            Otherwise that part stays TensorFlow's, after a `FallbackWarning` if it has failed.
    """
    keywords = {
        "input_signature": input_signature,
        "autograph": autograph,
        "jit_compile": jit_compile,
        "reduce_retracing": reduce_retracing,
    }
    given = {name: value for name, value in keywords.items() if value is not None}
    if model is _LEFT_OUT:
        return functools.partial(accelerate, verbose=verbose, strict=strict, **given)
    jit.warm_up()
    net = Net(label_of(model), strict)
    observer = printer(net.label) if verbose else None
    if not is_keras_object(model):
        function, options = source_of("accelerate", model)
        return accelerated(function, net, observer, **options | given)
    if given:
        raise TypeError(
            f"accelerate takes {' and '.join(given)} for a function, and not for a Keras layer, "
            "loss or model"
        )
    return view_of(model, net, observer)


def explain(f: Any, /, *args: Any, **kwargs: Any) -> str:
    """What `accelerate` makes of a call: each kernel with its source lines, and each op left.

    Nothing is run or compiled. `f` may be accelerated or not, and arguments may be `TensorSpec`s.
    """
    function, options = source_of("explain", f)
    return explanation(function, label_of(f), args, kwargs, **options)


def source_of(caller: str, f: Any) -> tuple[Any, dict[str, Any]]:
    """The Python code of `f`, and the options of `tf.function` that it has."""
    if isinstance(f, type) or not callable(f):
        raise TypeError(
            f"{caller} takes a function, or a Keras layer, loss or model, not {f!r:.60}"
        )
    return inlining.source_of(f) if inlining.has_source(f) else (f, {})
