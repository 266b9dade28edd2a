"""Reads a graph that TensorFlow has traced, and puts kernels in the place of its ops.

`decompositions` is the table of ops, `folding` works out constants and shapes, and `importer` joins
the two. `partition` cuts a graph into regions, by the rules in `costs`. `rewriting` replaces those,
and `report` tells of it.
"""
