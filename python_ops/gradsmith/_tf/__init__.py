"""The binding to TensorFlow. No other package uses a private name of TensorFlow or Keras."""
