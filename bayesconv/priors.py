"""Priors over a layer's weights. Any TFP distribution can stand in for one."""

from bayesconv.weights.priors import EmpiricalBayes, Horseshoe, Laplace, Normal, Prior, ScaleMixture

__all__ = ["EmpiricalBayes", "Horseshoe", "Laplace", "Normal", "Prior", "ScaleMixture"]
