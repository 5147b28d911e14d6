"""Bayesian convolutions for Keras 3, with draws of the weights as a batch dimension."""

from bayesconv.utils import backend as _backend  # noqa: F401 (checks the backend first)

# isort: split
from bayesconv import (
    active,
    calibration,
    callbacks,
    datasets,
    inference,
    layers,
    likelihoods,
    metrics,
    models,
    ops,
    optimizers,
    plots,
    posteriors,
    priors,
)
from bayesconv.conversion.convert import convert
from bayesconv.conversion.pruning import prune
from bayesconv.conversion.to_keras import to_keras
from bayesconv.engine.functions import (
    apply,
    draw_weights,
    kl_divergence,
    mean_weights,
    sample_outputs,
    set_dataset_size,
)
from bayesconv.fitting.fit import fit
from bayesconv.novelty.novelty import Novelty
from bayesconv.prediction.prediction import Prediction
from bayesconv.predictors.comparison import compare
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.mixture.predictor import Mixture, mix
from bayesconv.predictors.saliency import saliency
from bayesconv.training.model import BayesianModel
from bayesconv.weights.noise import Noise
from bayesconv.weights.spec import WeightSpec

__version__ = "0.2.0"

__all__ = [
    "BayesianModel",
    "Draws",
    "Mixture",
    "Noise",
    "Novelty",
    "Prediction",
    "WeightSpec",
    "active",
    "apply",
    "calibration",
    "callbacks",
    "compare",
    "convert",
    "datasets",
    "draw_weights",
    "fit",
    "inference",
    "kl_divergence",
    "layers",
    "likelihoods",
    "mean_weights",
    "metrics",
    "mix",
    "models",
    "ops",
    "optimizers",
    "plots",
    "posteriors",
    "priors",
    "prune",
    "saliency",
    "sample_outputs",
    "set_dataset_size",
    "to_keras",
]
