"""A Keras model as data: its layers, its table of variables and its steps."""
