"""Writes nests as C++ or CUDA, on top of the headers in ops_cc/loops."""
