"""Gaussian priors whose scales are sampled with the weights, one for each tensor."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.inference.mcmc.metric import times
from bayesconv.weights.spec import WeightSpec

# The logarithms of the priors' scales and of the noise's move at this share of the weights' pace,
# since each acts on many weights or targets, and so has far more curvature.
_PACE = 0.1
# The median scale of a bias's prior, which unlike a kernel's has no fan-in to go by.
_BIAS_SCALE = 0.3


def usual_scale(spec: WeightSpec) -> float:
    """The size of a weight in a network on standardised data (He et al. 2015)."""
    return _BIAS_SCALE if spec.is_bias else math.sqrt(2 / spec.fan_in)


class Coordinates:
    """A chain's coordinates: one for each entry of a state, then one for each learned scale.

    A tensor with a learned scale is `usual * exp(λ) * v`, where `v` and `λ` are standard normal.

    Args:
        target: The posterior.
        usual: The median scale of each weight whose scale is learned. The others keep their priors.
        centre: A state, and a `Metric.root` about it. With these the chain moves the weights
            themselves and not `v`, which suits a model whose posterior is nearly Gaussian.
    """

    def __init__(
        self,
        target: LogPosterior,
        usual: Mapping[str, float],
        centre: tuple[tf.Tensor, tf.Tensor] | None = None,
    ) -> None:
        self._target, self._usual, self._centre = target, usual, centre
        # A unit velocity cannot turn along a line, so a lone coordinate gets an idle companion.
        self.size = max(target.size + len(usual), 2)
        self.is_weight = np.arange(self.size) < target.size - target.noise.size
        # A weight that keeps its prior moves in units of that, where they are known.
        precisions = {key: prior.precision() for key, prior in target.priors.items()}
        self._units = {k: 1.0 if p is None else np.mean(p) ** -0.5 for k, p in precisions.items()}

    def of(self, states: tf.Tensor) -> tf.Tensor:
        """The coordinates of `[chains, size]`, with each learned scale at its weights' own size."""
        *parts, noise = self._target.split(states)
        moved, logs = [], []
        for key, part in zip(self._target.priors, parts, strict=True):
            unit = self._units[key]
            if key in self._usual:
                size = tf.sqrt(tf.reduce_mean(tf.square(part), 1, keepdims=True))
                unit = tf.maximum(size, self._usual[key] / 3)
                logs.append(tf.math.log(unit / self._usual[key]) / _PACE)
            moved.append(part / unit)
        logs += [tf.zeros_like(states)] * (self.size - self._target.size - len(logs))
        if self._centre is None:
            return tf.concat([*moved, noise / _PACE, *logs], 1)
        origin, root = self._centre
        inverse = 1 / root if root.shape.rank == 1 else tf.linalg.inv(root)
        return tf.concat([times(states - origin, inverse), *logs], 1)

    def __call__(self, coordinates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The states at `[chains, self.size]`, and the log of the prior's density there."""
        target, is_centred = self._target, self._centre is not None
        own, logs = tf.split(coordinates, [target.size, -1], 1)
        if self._centre is not None:
            own = self._centre[0] + times(own, self._centre[1])
        *parts, noise = target.split(own)
        noise, logs = noise if is_centred else _PACE * noise, _PACE * logs
        total = target.noise.log_prior(noise) - tf.reduce_sum(tf.square(logs), 1) / 2
        each_log, weights = iter(tf.unstack(logs, axis=1)), []
        for (key, prior), part in zip(target.priors.items(), parts, strict=True):
            if key not in self._usual:
                weights.append(part if is_centred else self._units[key] * part)
                total += prior.total_log_prob(tf.reshape(weights[-1], [-1, *prior.spec.shape]))
                continue
            scale = self._usual[key] * tf.exp(log := next(each_log))[:, None]
            weights.append(part if is_centred else scale * part)
            total -= tf.reduce_sum(tf.square(part / scale if is_centred else part), 1) / 2
            # The density of the weights themselves has a factor of 1 / scale for each.
            total -= part.shape[1] * log if is_centred else 0
        return tf.concat([*weights, noise], 1), total
