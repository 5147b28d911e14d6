"""Bayesian convolutions for Keras 3, with draws of the weights as a batch dimension."""

from bayesconv import backend as _backend  # noqa: F401 (checks the backend first)
from bayesconv import (
    calibration,
    callbacks,
    layers,
    likelihoods,
    metrics,
    ops,
    posteriors,
    priors,
)
from bayesconv.draws import Draws
from bayesconv.model import BayesianModel
from bayesconv.network import (
    apply,
    draw_weights,
    kl_divergence,
    mean_weights,
    sample_outputs,
    set_dataset_size,
)
from bayesconv.prediction import Prediction

__version__ = "0.1.0"

__all__ = [
    "BayesianModel",
    "Draws",
    "Prediction",
    "apply",
    "calibration",
    "callbacks",
    "draw_weights",
    "kl_divergence",
    "layers",
    "likelihoods",
    "mean_weights",
    "metrics",
    "ops",
    "posteriors",
    "priors",
    "sample_outputs",
    "set_dataset_size",
]
