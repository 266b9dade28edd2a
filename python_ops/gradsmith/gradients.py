"""Importing this registers the gradient of every op, as importing `gradsmith` does."""
