"""Inference methods other than variational training. Most are sources of weights."""

from bayesconv.inference.distillation.distill import distill
from bayesconv.inference.ensemble import stack
from bayesconv.inference.input_views import views
from bayesconv.inference.laplace_approximation import laplace
from bayesconv.inference.mcmc.hamiltonian import hmc, nuts
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.inference.mcmc.microcanonical import mclmc
from bayesconv.inference.mcmc.sgmcmc import sghmc, sgld
from bayesconv.inference.monte_carlo_dropout import dropout
from bayesconv.inference.process.fitting import gaussian_process
from bayesconv.inference.propagation.fitting import moments
from bayesconv.inference.swag import SWAG
from bayesconv.predictors.gaussian_process import GaussianProcess
from bayesconv.predictors.moments.predictor import MomentPredictor
from bayesconv.predictors.moments.rules import register_moments
from bayesconv.predictors.student import Student

__all__ = [
    "SWAG",
    "GaussianProcess",
    "LogPosterior",
    "MomentPredictor",
    "Student",
    "distill",
    "dropout",
    "gaussian_process",
    "hmc",
    "laplace",
    "mclmc",
    "moments",
    "nuts",
    "register_moments",
    "sghmc",
    "sgld",
    "stack",
    "views",
]
