"""The KL of all of a network's mean-field weights from their normal priors, in one formula.

It needs only three sums of each weight. Taking the weights one by one would put three times as
many ops into a training step, which then takes seconds more to trace, and more memory.

For one entry, KL(N(m, s²) || N(c, p²)) = ((m - c)² + s²) / (2 p²) - log s + log p - 1/2, and
log s = gain * raw_scale. The prior's scale p is the same for all the entries of a weight.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesconv.weights.posteriors import MeanField
from bayesconv.weights.priors import Normal
from bayesconv.weights.random_weight import RandomWeight


def covers(weight: RandomWeight) -> bool:
    """Whether `total` can give this weight's KL. A subclass may compute something else."""
    kinds = type(weight.posterior), type(weight.prior)
    return kinds == (MeanField, Normal) and weight.spec.dtype == "float32"


def _sums(weight: Any) -> tuple[tf.Tensor, ...]:
    """The sums of (m - c)² / 2, of s² / 2 and of the raw scales; and the prior's scale."""
    params, prior = weight.params(), weight.prior
    loc, prior_scale = prior.loc_and_scale()
    offsets = params["mean"] if prior.is_centred else params["mean"] - loc
    scales = tf.exp(weight.posterior.gain * (raw := params["raw_scale"]))
    return tf.nn.l2_loss(offsets), tf.nn.l2_loss(scales), tf.reduce_sum(raw), prior_scale


def total(weights: Sequence[Any], pull: tf.Tensor | None) -> tf.Tensor:
    """The sum of `RandomWeight.kl`, for weights that pass `covers`."""
    offsets, scales, raw, prior_scales = map(tf.stack, zip(*map(_sums, weights), strict=True))
    if pull is not None:
        held = tf.stop_gradient(offsets)
        is_pulled = [weight.posterior.bound is not None for weight in weights]
        offsets = held + tf.where(is_pulled, pull, 1.0) * (offsets - held)
    gains = [weight.posterior.gain for weight in weights]
    members = [float(weight.members or 1) for weight in weights]
    sizes = [float(math.prod(weight.spec.shape)) for weight in weights]
    of_members = (offsets + scales) / tf.square(prior_scales) - raw * gains
    return tf.reduce_sum(of_members / members + (tf.math.log(prior_scales) - 0.5) * sizes)
