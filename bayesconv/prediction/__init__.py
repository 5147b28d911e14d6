"""From a network's outputs to answers."""

# Pickles name the class by this module.
from bayesconv.prediction.prediction import Prediction

__all__ = ["Prediction"]
