"""Moment propagation: the means and variances of all activations, in one pass.

`plan` turns a network into `nodes`, most with one of the `rules`. `corrections` fits them to real
draws, and `readout` turns the last moments into a few points for the likelihood.
"""

from bayesconv.inference.propagation.fitting import moments
from bayesconv.predictors.moments.predictor import MomentPredictor
from bayesconv.predictors.moments.rules import register_moments

__all__ = ["MomentPredictor", "moments", "register_moments"]
