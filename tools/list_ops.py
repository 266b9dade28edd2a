"""Prints docs/ops.md, from the ops' signatures, docstrings and registered kernels."""

import inspect
from collections.abc import Callable
from typing import Any

FAMILIES = {
    "_elementwise": "Arithmetic, functions and comparisons",
    "_activations": "Activations",
    "_softmax": "Softmax",
    "_reductions": "Reductions",
    "_products": "Products",
    "_indexing": "Indexing",
    "_shape": "Shape",
}
TYPE_NAMES = {19: "f16", 14: "bf16", 1: "f32", 2: "f64"}


def signature(op: Callable[..., Any]) -> str:
    parameters = inspect.signature(op).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "name"]
    return f"{op.__name__}{inspect.Signature(plain)}"
