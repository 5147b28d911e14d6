"""Variational families for a layer's weights."""

from bayesconv.weights.posteriors import LowRank, MeanField, Point, Posterior, RankOne
from bayesconv.weights.posteriors import Pruned as Pruned

__all__ = ["LowRank", "MeanField", "Point", "Posterior", "RankOne"]
