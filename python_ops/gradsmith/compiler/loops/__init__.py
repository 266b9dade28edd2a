"""What one thread of a CUDA kernel does, as loops: their derivatives, and their native code."""
