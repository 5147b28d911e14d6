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


def _mask_rank(x: np.ndarray, y: np.ndarray) -> int:
    """How many leading axes of positions the targets share with the inputs; 0 if no masks."""
    for rank in range(min(x.ndim, y.ndim, 4) - 1, 0, -1):
        is_shared = x.shape[: rank + 1] == y.shape[: rank + 1] and max(x.ndim, y.ndim) <= rank + 2
        if is_shared and (y.ndim > 2 or y.shape[1] >= _LEAST_LENGTH):
            # A short last axis that both have holds channels.
            return rank - (rank > 1 and x.ndim == y.ndim == rank + 1 and x.shape[-1] <= 4)
    if y.ndim > 2:
        rule = f"be `[n]`, `[n, outputs]`, or masks at the positions of {x.shape}, channels last"
        raise checks.refuse("y", rule, f"shape {y.shape}")
    return 0


def has_masks(x: np.ndarray, y: Any) -> bool:
    if not isinstance(y, np.ndarray):
        raise checks.refuse("y", "be one array unless a network is given", type(y))
    return _mask_rank(x, y) > 0


def network(x: np.ndarray, y: np.ndarray, likelihood: Likelihood, layout: str | None) -> Network:
    """For masks a U-Net. Else one for this layout of `x`, or by default for its likeliest."""
    likelihood, shape, rank = likelihood.for_labels(y), x.shape[1:], _mask_rank(x, y)
    outputs = targets.width(likelihood, likelihood.numbered(y), rank)
    if rank:
        return architectures.unet((*shape, 1)[: rank + 1], outputs)
    if (layout := layout or layouts.candidates(x[:: len(x) // 256 + 1])[0]) == "table":
        return architectures.mlp(shape or (1,), outputs)
    if layout == "no_channels":
        shape, layout = (*shape, 1), "channels_last"
    return architectures.convnet(shape, outputs, data_format=layout)
