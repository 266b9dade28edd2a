"""The public interface as data. At a release, write its output to tests/interface.json."""

import inspect
import json

import keras

import gradsmith as gs


def parameters(function):
    """A name, a kind and a default for each."""
    found = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in found]


def describe():
    callables = {name: getattr(gs, name) for name in gs.__all__ if callable(getattr(gs, name))}
    del callables["FallbackWarning"]  # Its constructor is Python's.
    for module in (gs.layers, gs.losses):
        prefix = module.__name__.removeprefix("gradsmith.")
        for name in module.__all__:  # An inherited constructor is Keras's to change.
            callables[f"{prefix}.{name}"] = vars(getattr(module, name)).get("__init__", lambda: 0)
    kernels = {
        "kernel": gs.kernel(lambda x: x),
        "cuda_kernel": gs.cuda_kernel("__global__ void k(float* x) { *x = 0; }"),
    }
    for kind, kernel in kernels.items():
        members = inspect.getmembers(kernel, callable)
        callables |= {f"{kind}().{name}": x for name, x in members if not name.startswith("_")}
    registered = keras.saving.get_custom_objects().items()
    return {
        "signatures": {name: parameters(function) for name, function in callables.items()},
        "keras": {
            name: f"{x.__module__}:{x.__name__}" for name, x in registered if "Gradsmith>" in name
        },
    }


if __name__ == "__main__":
    sections = (
        f'"{title}": {{\n' + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in sorted(items.items()))
        for title, items in describe().items()
    )
    print("{" + "\n},\n".join(sections) + "\n}}")
