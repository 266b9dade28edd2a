"""Proves and times the CUDA side on a machine that has a card, but no TensorFlow or network.

Only `cases` and `record` import TensorFlow, and only `bench` and `torch_forms` import PyTorch.
docs/gpu.md tells how to use it.
"""
