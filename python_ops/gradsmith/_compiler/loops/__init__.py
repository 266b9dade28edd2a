"""The loop form: what one thread of a CUDA kernel does, and the passes that differentiate that."""
