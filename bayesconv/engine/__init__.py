"""Runs any Keras network under a batch of weights."""
