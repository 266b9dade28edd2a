"""Reads CUDA source, and turns one kernel of it into loops."""
