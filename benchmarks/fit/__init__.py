"""A step of `model.fit` with Adam, beside graph mode, XLA, Keras on JAX and PyTorch."""
