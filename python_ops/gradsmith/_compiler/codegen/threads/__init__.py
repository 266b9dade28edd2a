"""Code for the loop form, which tells what one thread of a CUDA kernel does."""
