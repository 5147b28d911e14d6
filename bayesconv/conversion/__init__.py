"""From a stock Keras model to a Bayesian one, and back."""
