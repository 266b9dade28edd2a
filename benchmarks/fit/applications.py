"""Six of `keras.applications`, with random weights, beside graph mode."""

import functools
import statistics
from collections.abc import Sequence

import keras
import numpy as np

import gradsmith as gs
from benchmarks.timing import Timing, in_turn, print_header, print_row

# Of different families, and chosen before any was timed.
MODELS = ["MobileNetV2", "ResNet50", "EfficientNetB0", "DenseNet121", "VGG16", "Xception"]
_SIDES, _BATCH, _CLASSES, _ROUNDS = [96, 224], 8, 10, 7
# Of the loss, and of the predictions.
_AGREEMENT = 1e-3


def _measure(name: str, side: int) -> tuple[Timing, Timing, np.ndarray]:
    """Training, prediction, and the seconds of the first step."""
    x = np.random.default_rng(0).uniform(size=(_BATCH, side, side, 3)).astype("float32")
    y, models = np.arange(_BATCH), []
    for wrap in gs.accelerate, lambda model: model:
        keras.utils.set_random_seed(0)
        make = getattr(keras.applications, name)
        models.append(wrap(make(weights=None, input_shape=x.shape[1:], classes=_CLASSES)))
        models[-1].compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
    predictions = [functools.partial(model.predict_on_batch, x) for model in models]
    ours, stock = (predict() for predict in predictions)
    np.testing.assert_allclose(ours, stock, _AGREEMENT)
    losses: list[float] = []
    steps = [lambda model=model: losses.append(model.train_on_batch(x, y)) for model in models]
    first, *later = in_turn(steps, 1 + _ROUNDS)
    np.testing.assert_allclose(losses[0], losses[1], _AGREEMENT)
    return Timing(np.array(later)), Timing(in_turn(predictions, _ROUNDS)), first


def run(only: Sequence[str] = ()) -> None:
    """`only` has names of models, and sides."""
    title = f"keras.applications at a batch of {_BATCH} (milliseconds: ours / graph mode)"
    print_header(title, "Model", "Side", "Training", "Prediction", "The first step, s")
    speedups = []
    for name in [x for x in MODELS if x in only] or MODELS:
        for side in [x for x in _SIDES if str(x) in only] or _SIDES:
            training, prediction, first = _measure(name, side)
            speedups.append((training.speedup, prediction.speedup))
            print_row(name, str(side), training, prediction, " / ".join(f"{x:.1f}" for x in first))
    means = map(statistics.geometric_mean, zip(*speedups, strict=True))
    print("\n{:.2f}x in training and {:.2f}x in prediction, in the geometric mean.".format(*means))
