"""The evidence lower bound inside Keras's `fit`."""
