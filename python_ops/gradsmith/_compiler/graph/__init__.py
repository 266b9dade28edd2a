"""The graph form: primitives on whole tensors, and the passes from one graph to another."""
