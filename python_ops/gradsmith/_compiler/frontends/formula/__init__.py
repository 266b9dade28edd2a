"""Traces a Python function of `gs` ops into a graph."""
