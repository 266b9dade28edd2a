"""`python -m gradsmith compile`: builds a model's kernels ahead of time."""

import concurrent.futures
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from gradsmith._compiler.graph.variants import MAX_VARIANTS
from gradsmith._compiler.kernels import Kernel, Shapes, load
from gradsmith._runtime import folder, jit
from gradsmith._tf.saved_graphs import KernelUse, graphs_of, kernel_uses

_Job = tuple[Kernel, Shapes, tuple[bool, ...]]


def compile_model(model: pathlib.Path, out: pathlib.Path, targets: Sequence[str]) -> None:
    """Raises ValueError or OSError, with a message for the user."""
    uses = dict.fromkeys(use for graph in _graphs(model) for use in kernel_uses(graph))
    jobs = {job: use.label for use in uses for job in _jobs(use)}
    out.mkdir(parents=True, exist_ok=True)

    def build(job: _Job, target: str) -> None:
        plan, code = jit.build(*job, target)
        folder.add(out, job[0].text, target, plan, code.read_bytes())

    pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
    try:
        builds = {job: [pool.submit(build, job, target) for target in targets] for job in jobs}
        for job, futures in builds.items():
            for future in futures:
                future.result()
            print(f"compiled {jobs[job]} for {', '.join(map(_shown, job[1]))}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    count = len({use.text for use in uses})
    print(f"{out} has the model's {count} kernel{'s' * (count != 1)}, for {', '.join(targets)}")


def _shown(shape: Any) -> str:
    return "any shape" if shape is None else str(tuple(shape))


def _jobs(use: KernelUse) -> Iterator[_Job]:
    try:
        kernel = load(use.text)
        variants, are_all = kernel.variants(use.shapes)
    except ValueError as error:
        raise ValueError(f"{use.label}: {error}") from None
    if not are_all:
        print(
            f"{use.label} has too many unknown lengths to try each way in which lengths of 1 could "
            f"broadcast. Up to {MAX_VARIANTS} of the simplest are compiled.",
            file=sys.stderr,
        )
    for shapes in variants:
        # Computing all outputs serves any call, and XLA needs that.
        yield kernel, tuple(shapes), (True,) * len(use.read)
    if any(use.read):
        yield kernel, tuple(variants[0]), use.read


def _graphs(model: pathlib.Path) -> list[Any]:
    if (model / "saved_model.pb").is_file() or (model / "saved_model.pbtxt").is_file():
        return graphs_of(model)
    if model.name == "saved_model.pb" and model.is_file():
        return graphs_of(model.parent)
    if model.suffix.lower() == ".keras" and model.exists():
        return [_traced(model)]
    if not model.exists():
        raise FileNotFoundError("there is no such file or folder")
    raise ValueError("it is neither a SavedModel's folder, with saved_model.pb, nor a .keras file")


def _traced(path: pathlib.Path) -> Any:
    """The GraphDef of the model's prediction."""
    instead = "export it with model.export(), and compile that SavedModel"
    try:
        model = keras.saving.load_model(path, compile=False)
    except (TypeError, LookupError) as error:
        raise ValueError(f"Keras cannot load it here ({error!s:.200}); {instead}") from None
    if not getattr(model, "inputs", None):
        raise ValueError(f"the model does not tell its inputs; {instead}")
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
    predict = tf.function(lambda x: model(x, training=False))
    return predict.get_concrete_function(specs).graph.as_graph_def(add_shapes=True)
