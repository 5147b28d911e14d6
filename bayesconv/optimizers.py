"""Optimisers for `BayesianModel`."""

from bayesconv.training.ivon import IVON

__all__ = ["IVON"]
