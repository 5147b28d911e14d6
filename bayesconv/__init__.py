"""Bayesian convolutions for Keras 3, with draws of the weights as a batch dimension."""

from bayesconv import backend as _backend  # noqa: F401 (checks the backend first)
from bayesconv import (
    calibration,
    callbacks,
    inference,
    layers,
    likelihoods,
    metrics,
    ops,
    plots,
    posteriors,
    priors,
)
from bayesconv.conversion import convert, to_keras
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
from bayesconv.pruning import prune

__version__ = "0.1.0"

__all__ = [
    "BayesianModel",
    "Draws",
    "Prediction",
    "apply",
    "calibration",
    "callbacks",
    "convert",
    "draw_weights",
    "inference",
    "kl_divergence",
    "layers",
    "likelihoods",
    "mean_weights",
    "metrics",
    "ops",
    "plots",
    "posteriors",
    "priors",
    "prune",
    "sample_outputs",
    "set_dataset_size",
    "to_keras",
]
