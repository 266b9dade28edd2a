"""Prints docs/ops.md, from the ops' signatures and docstrings and the kernels that they run."""

import inspect
from collections.abc import Callable
from typing import Any

from gradsmith import _loops, linalg
from gradsmith._compiler.frontends.tracing.tracer import FORMS
from gradsmith._convert import FLOAT_TYPES
from gradsmith._integers import ON_INTEGERS
from gradsmith._public import PUBLIC_OPS
from gradsmith.ops import _arrays, _searching, _shape

FAMILIES = {
    "_elementwise": "Arithmetic, functions and comparisons",
    "_activations": "Activations",
    "_softmax": "Softmax",
    "_reductions": "Reductions",
    "_products": "Products",
    "_einsum": "Contractions",
    "_mlp": "Networks",
    "_indexing": "Indexing",
    "_arrays": "Repeating and picking",
    "_shape": "Shape",
    "_searching": "Types, ranges and searches",
    "_loops": "Loops and running totals",
    "linalg": "Small matrices",
}


def signature(op: Callable[..., Any]) -> str:
    parameters = inspect.signature(op).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "name"]
    prefix = "linalg." * (op.__name__ in linalg.__all__)
    return f"{prefix}{op.__name__}{inspect.Signature(plain)}"


def row(op: Callable[..., Any], module: str) -> str:
    # One table of kernels in the core serves all four types on both devices.
    types, kernels = ", ".join(dtype.name for dtype in FLOAT_TYPES), "CPU, CUDA"
    if module in (_shape.__name__, _searching.__name__):
        types, kernels = "any", "TensorFlow's"
    if module in (_loops.__name__, linalg.__name__):
        kernels += "; compiled at the first call"
    if op.__name__ in ON_INTEGERS or module == _arrays.__name__:
        kernels += "; TensorFlow's for integers"
    cells = [
        f"`{signature(op)}`",
        " ".join((op.__doc__ or "").split()),
        types,
        kernels,
        "yes" if op.__name__ in FORMS else "no",
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def main() -> None:
    print("# Ops\n\n<!-- `make docs` writes this page. -->\n")
    print("Each is `gs.<name>`, takes a keyword `name`, and follows the [rules](rules.md).")
    for family, title in FAMILIES.items():
        print(f"\n## {title}\n")
        print("| Op | Gives | Types | Kernels | In `gs.kernel` |\n|---|---|---|---|---|")
        for _, op in sorted(PUBLIC_OPS.items()):
            module = getattr(op, "_defined_in", op.__module__)
            if module.endswith(family):
                print(row(op, module))


if __name__ == "__main__":
    main()
