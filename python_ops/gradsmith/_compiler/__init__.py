"""The compiler. docs/compiler.md follows one kernel through it.

Below `frontends`, nothing imports TensorFlow or the native library.
"""
