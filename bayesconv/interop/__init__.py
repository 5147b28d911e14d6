"""Every use of a private name or behaviour of Keras, TensorFlow or TFP."""
