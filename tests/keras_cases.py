"""Every layer, activation, loss and metric of the installed Keras, with inputs that it takes."""

import inspect

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

BATCH = 5
_random = np.random.default_rng(0)


def reals(*shape):
    return _random.uniform(0.05, 0.95, (BATCH, *shape)).astype("float32")


def signed(*shape):
    return 4 * reals(*shape) - 2


def labels(below, *shape):
    return _random.integers(0, below, (BATCH, *shape)).astype("int32")


def bits(*shape):
    return labels(2, *shape).astype("float32")


def _public(module, base):
    """By name, each once."""
    found = {}
    for name, x in sorted(vars(module).items()):
        is_class = inspect.isclass(x) and base and issubclass(x, base) and x is not base
        is_function = inspect.isfunction(x) and name not in ("get", "serialize", "deserialize")
        if is_class or (is_function and module is not L):
            found.setdefault(x, name)
    return {name: x for x, name in found.items()}


# For the parameters that have no default.
_REQUIRED = {
    **dict.fromkeys(["units", "filters", "output_dim", "key_dim", "head_dim", "num_bins"], 4),
    **dict.fromkeys(["kernel_size", "pool_size", "num_heads", "n", "output_size"], 2),
    **dict.fromkeys(["rate", "stddev", "factor", "scale", "height_factor", "width_factor"], 0.25),
    **dict.fromkeys(["precision", "recall", "sensitivity", "specificity", "q"], 0.5),
    **dict.fromkeys(["height", "width", "num_query_heads"], 4),
    **{"num_key_value_heads": 2, "input_dim": 6, "num_classes": 6, "target_class_ids": [0, 1]},
    **{"activation": "gelu", "target_shape": (-1, 2), "dims": (2, 1), "value_range": (0, 1)},
    **{"axis": -1, "normalizer": 2.0, "threshold": 0.5, "default_value": 0.25},
}
_GIVEN = {
    "AugMix": lambda: {"num_chains": 1, "chain_depth": 1, "all_ops": False},
    "RandAugment": lambda: {"num_ops": 1},
    "Bidirectional": lambda: {"layer": L.GRU(3)},
    "Discretization": lambda: {"bin_boundaries": [-1.0, 0.0, 1.0]},
    "CategoryEncoding": lambda: {"num_tokens": 6},
    "Cropping3D": lambda: {"cropping": 1},
    "Dot": lambda: {"axes": -1},
    "EinsumDense": lambda: {"equation": "abc,cd->abd", "output_shape": (6, 4), "bias_axes": "d"},
    "GroupNormalization": lambda: {"groups": 2},
    "IntegerLookup": lambda: {"vocabulary": [1, 2, 3]},
    "Lambda": lambda: {"function": keras.ops.tanh},
    "MeanMetricWrapper": lambda: {"fn": keras.losses.huber},
    "MelSpectrogram": lambda: {"fft_length": 16, "sequence_stride": 8, "num_mel_bins": 4},
    "Normalization": lambda: {"mean": 0.5, "variance": 2.0},
    "Pipeline": lambda: {"layers": [L.Rescaling(2.0), L.Activation("tanh")]},
    "RNN": lambda: {"cell": L.LSTMCell(3)},
    "RandomPosterization": lambda: {"factor": 4},
    "STFTSpectrogram": lambda: {"frame_length": 4, "frame_step": 2},
    "SpectralNormalization": lambda: {"layer": L.Dense(3)},
    "StackedRNNCells": lambda: {"cells": [L.GRUCell(3), L.SimpleRNNCell(2)]},
    "StringLookup": lambda: {"vocabulary": ["a", "b"]},
    "TextVectorization": lambda: {"vocabulary": ["a", "b"]},
    "TimeDistributed": lambda: {"layer": L.Dense(3)},
    "F1Score": lambda: {"threshold": 0.5},
}
_WORDS = np.array([["a"], ["b"], ["c"], ["a b"], ["b"]])
_INPUTS = {
    "Embedding CategoryEncoding IntegerLookup Hashing ReversibleEmbedding": lambda: [labels(6, 3)],
    "HashedCrossing": lambda: [[labels(6, 1), labels(6, 1)]],
    "StringLookup TextVectorization": lambda: [_WORDS],
    "Add Average Concatenate Maximum Minimum Multiply Subtract": lambda: [[signed(6), signed(6)]],
    "Attention AdditiveAttention": lambda: [[signed(6, 4), signed(7, 4)]],
    "MultiHeadAttention GroupQueryAttention": lambda: [signed(6, 4), signed(7, 4)],
    "Dot": lambda: [[signed(4), signed(4)]],
    "RepeatVector": lambda: [signed(4)],
    "MelSpectrogram": lambda: [signed(64)],
    "STFTSpectrogram": lambda: [signed(16, 1)],
}
SKIPPED = {
    "InputLayer": "has no computation",
    "Wrapper": "is abstract",
    "FlaxLayer": "needs JAX",
    "JaxLayer": "needs JAX",
    "TorchModuleWrapper": "needs the PyTorch back end",
    "TFSMLayer": "only calls a SavedModel",
    "MaxNumBoundingBoxes": "only pads bounding boxes",
}


def _arguments(name, target, start=0):
    parameters = list(inspect.signature(target).parameters.values())[start:]
    required = (x for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD)
    given = _GIVEN.get(name, dict)()
    return {x.name: _REQUIRED[x.name] for x in required if x.name not in given} | given


def _layer(name, kind):
    layer = kind(**_arguments(name, kind))
    if name.endswith(("Cell", "Cells")):
        layer = L.RNN(layer)
    for names, inputs in _INPUTS.items():
        if name in names.split():
            return layer, inputs()
    if name[-2:] in ("1D", "2D", "3D") or "DTranspose" in name:
        rank = int(name[name.rindex("D") - 1]) + name.startswith("ConvLSTM")
        return layer, [signed(*[4] * rank, 2)]
    is_for_images = "image_preprocessing" in kind.__module__
    return layer, [reals(8, 8, 3) if is_for_images else signed(6, 4)]


def _truths_and_predictions(name):
    name = name.lower().replace("_", "")
    if name == "ctc":
        return [labels(4, 2) + 1, signed(7, 6)]
    if "sparse" in name or name in ("circle", "categoricalgeneralizedcrossentropy"):
        return [labels(2 if name == "circle" else 6), reals(6)]
    if name in ("iou", "meaniou", "accuracy"):
        return [labels(6, 4), labels(6, 4)]
    return [bits(6), reals(6)]


def _metric(name, kind):
    metric = kind(**_arguments(name, kind))
    takes_one = name in ("Mean", "Sum")
    return metric, _truths_and_predictions(name)[takes_one:]


def _function(name, function, inputs):
    given = _arguments(name, function, len(inputs))
    return lambda *x: function(*x, **given), inputs


def _of_pairs(name, target):
    if not inspect.isclass(target):
        return _function(name, target, _truths_and_predictions(name))
    return _metric(name, target)


def _cases(module, base, make):
    prefix = module.__name__.rpartition(".")[2]
    return {
        f"{prefix}.{name}": lambda name=name, x=x: make(name, x)
        for name, x in _public(module, base).items()
        if name not in SKIPPED
    }


# Each makes a new object to call, and its arguments.
CASES = {
    **_cases(L, keras.Layer, _layer),
    **_cases(keras.activations, None, lambda name, f: _function(name, f, [signed(6)])),
    **_cases(keras.losses, keras.Loss, _of_pairs),
    **_cases(keras.metrics, keras.Metric, _of_pairs),
}


def unknown_batch(inputs):
    return tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), inputs)
