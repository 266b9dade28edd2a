"""Writes C++ and CUDA, and the plan by which the native op runs that code."""
