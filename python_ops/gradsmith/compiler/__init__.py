"""Holds only a path that `.keras` files name. The compiler is in `gradsmith._compiler`."""
