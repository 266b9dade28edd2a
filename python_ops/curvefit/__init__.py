"""The parts of main.py: reading a file, training a model on it, and plotting the result."""
