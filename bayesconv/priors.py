"""Priors over a layer's weights. Any TFP distribution can stand in for one."""

from bayesconv.weights.priors import (
    EmpiricalBayes,
    Horseshoe,
    Laplace,
    Normal,
    Prior,
    ScaleMixture,
)
from bayesconv.weights.priors import FromTFP as FromTFP
from bayesconv.weights.priors import get as get

__all__ = ["EmpiricalBayes", "Horseshoe", "Laplace", "Normal", "Prior", "ScaleMixture"]
