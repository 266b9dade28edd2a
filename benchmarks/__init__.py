"""Gradsmith beside stock TensorFlow. `python -m benchmarks` runs them."""
