"""Reads the raw outputs of a model that this library did not run."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Bernoulli, Categorical, Likelihood
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.likelihoods.regression import lacks_scale
from bayesconv.utils import checks

# So many logits would hardly all lie between 0 and 1.
_MANY = 50


def parameters(outputs: Any, likelihood: Likelihood) -> tf.Tensor:
    """The likelihood's parameters for `[draws, n, ...]`, after the checks that need no network."""
    y = np.asarray(outputs)
    least = 3 if likelihood.joins_channels else 2
    if y.dtype.kind in "OSUc" or y.ndim < least or not y.size:
        raise ValueError(
            "`outputs` must be numbers of the shape [draws, n, ...]; for one plain model, "
            f"`outputs[None]`. Received: {y.dtype} of shape {y.shape}"
        )
    if not np.isfinite(y).all():
        raise checks.refuse("outputs", "be finite", y[~np.isfinite(y)][0].item())
    in_unit_interval = y.min() >= 0 and y.max() <= 1
    axis = 2 if likelihood.axis == 1 else -1
    if isinstance(likelihood, Categorical) and in_unit_interval:
        if np.allclose(y.sum(axis), 1, atol=1e-2):
            raise ValueError(
                "`outputs` must be logits; of probabilities, pass `np.log(outputs + 1e-30)`. "
                "Received: values that sum to 1 over the classes"
            )
    elif isinstance(likelihood, Bernoulli) and in_unit_interval and y.size >= _MANY and y.any():
        warnings.warn(
            "`outputs` must be logits, but all lie between 0 and 1. Of probabilities, pass "
            "`scipy.special.logit(outputs.clip(1e-7, 1 - 1e-7))`.",
            stacklevel=3,
        )
    if lacks_scale(likelihood):
        warnings.warn(
            "The likelihood has no noise scale, so it stands at 1, and intervals and scores will "
            "be wrong. Give one, as in `Gaussian(0.1)`.",
            stacklevel=3,
        )
    return Outputs(None, likelihood).parameters(tf.constant(y))[0]
