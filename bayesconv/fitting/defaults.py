"""The network that `fit` trains where it is given none."""

from typing import Any

import numpy as np

from bayesconv.inference import layouts, targets
from bayesconv.likelihoods import Likelihood
from bayesconv.network import architectures
from bayesconv.utils import checks
from bayesconv.utils.types import Network

# Rows of targets as long as the rows of inputs are a signal's from so many columns on.
_LEAST_LENGTH = 16
# So many examples show whether neighbouring columns go together.
_SAMPLE = 256


def _are_steps(x: np.ndarray, y: np.ndarray, likelihood: Likelihood) -> bool:
    """Whether `y`, of two axes and as long as `x`, labels a signal's steps, or else has outputs."""
    if y.shape[1] < _LEAST_LENGTH:
        return False
    if likelihood.has_classes and likelihood.joins_channels:
        return y.dtype.kind not in "biuf" or not np.allclose(y.sum(1), 1, atol=1e-3)
    return x.ndim > 2 or layouts.is_smooth(x[:_SAMPLE], 1)


def _mask_rank(x: np.ndarray, y: np.ndarray, likelihood: Likelihood) -> int:
    """How many leading axes of positions the targets share with the inputs; 0 if no masks."""
    for rank in range(min(x.ndim, y.ndim, 4) - 1, 0, -1):
        is_shared = x.shape[: rank + 1] == y.shape[: rank + 1] and max(x.ndim, y.ndim) <= rank + 2
        if is_shared and (y.ndim > 2 or _are_steps(x, y, likelihood)):
            # A short last axis that both have holds channels.
            return rank - (rank > 1 and x.ndim == y.ndim == rank + 1 and x.shape[-1] <= 4)
    if y.ndim > 2:
        rule = f"be `[n]`, `[n, outputs]`, or masks at the positions of {x.shape}, channels last"
        raise checks.refuse("y", rule, f"shape {y.shape}")
    return 0


def has_masks(x: np.ndarray, y: Any, likelihood: Likelihood) -> bool:
    if not isinstance(y, np.ndarray):
        raise checks.refuse("y", "be one array unless a network is given", type(y))
    return _mask_rank(x, y, likelihood) > 0


def network(x: np.ndarray, y: np.ndarray, likelihood: Likelihood, layout: str | None) -> Network:
    """For masks a U-Net. Else one for this layout of `x`, or by default for its likeliest."""
    likelihood, shape, rank = likelihood.for_labels(y), x.shape[1:], _mask_rank(x, y, likelihood)
    outputs = targets.width(likelihood, likelihood.numbered(y), rank)
    if rank:
        return architectures.unet((*shape, 1)[: rank + 1], outputs)
    layout = layout or layouts.candidates(x[:: len(x) // _SAMPLE + 1])[0]
    return layouts.network(layout, shape, outputs)
