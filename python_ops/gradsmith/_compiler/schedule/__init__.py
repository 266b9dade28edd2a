"""Decides how a graph runs: what is stored, which loops are fused, and which one is vectorised."""
