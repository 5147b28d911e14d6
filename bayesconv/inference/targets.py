"""What targets say of the outputs that suit them, where no network says."""

import numpy as np

from bayesconv.likelihoods import Likelihood
from bayesconv.utils import checks


def width(likelihood: Likelihood, y: np.ndarray, rank: int = 0) -> int:
    """The output channels for numbered targets `y`, which have so many axes of positions."""
    channels = y.shape[-1] if y.ndim > 1 + rank else 1
    if not likelihood.joins_channels or likelihood.has_one_scale:
        return channels
    if not likelihood.has_classes:
        return 2 * channels
    if channels > 1 or likelihood.class_names:
        return channels if channels > 1 else len(likelihood.class_names or [])
    labels = y[np.isfinite(y) & (y != likelihood.ignore_label)]
    if (count := int(labels.max(initial=1)) + 1) > max(y.size, 2):
        rule = "hold class indices from 0 on, or text. For values, choose another `likelihood`"
        raise checks.refuse("y", rule, f"{labels.max()} among {y.size} labels")
    return count
