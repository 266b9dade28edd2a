"""Keras layers that run on Gradsmith's ops."""

from gradsmith.layers._activation import Activation
from gradsmith.layers._dense import Dense
from gradsmith.layers._fused import MLP
from gradsmith.layers._kernel import Kernel

__all__ = ["MLP", "Activation", "Dense", "Kernel"]
