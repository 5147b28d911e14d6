"""The noise scales that are sampled with the weights."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.calibration.by_example import pick
from bayesconv.likelihoods import Likelihood, Likelihoods
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.utils.types import Arrays

# A scale's logarithm has a Gaussian prior of this deviation, about the logarithm of the targets'
# deviation. So a noise of 1/400 of that deviation is still within two standard deviations.
_PRIOR_WIDTH = 3.0


def _deviation(likelihood: Likelihood, y: Arrays) -> float:
    """The deviation of the targets that count; or their size, if all are equal."""
    values = np.asarray(y, float)
    values = values[np.isfinite(values) & ~np.asarray(likelihood.is_ignored(tf.constant(values)))]
    return (values.size and (values.std() or abs(values[0]))) or 1.0


class SampledNoise:
    """The logarithms of the scales that were not given, in one vector.

    Attributes:
        size: Its length.
        first: Its value under the likelihoods as they are.
        targets: For each entry, how many targets it serves.
    """

    def __init__(self, outputs: Outputs, y: Arrays) -> None:
        self._outputs, likelihoods = outputs, enumerate(outputs.likelihoods)
        self._own: dict[int, Any] = {i: one for i, one in likelihoods if one.learns_scale}
        self._sizes = np.array([math.prod(one.scale.shape) for one in self._own.values()], int)
        self.size, given = int(self._sizes.sum()), outputs.targets(y, None)[0]

        deviations = [_deviation(one, given[index]) for index, one in self._own.items()]
        self._centre = np.log(np.repeat(deviations, self._sizes))
        counts = [np.size(given[index]) for index in self._own]
        self.targets = np.repeat(np.divide(counts, self._sizes), self._sizes)
        self.first = np.log([s for one in self._own.values() for s in np.ravel(one.scale).tolist()])

    def _apart(self, values: tf.Tensor) -> dict[int, tf.Tensor]:
        """`[draws, size]` as `[draws] + scale.shape`, by the index of each likelihood."""
        parts = tf.split(values, self._sizes, -1) if self._own else []
        pairs = zip(self._own.items(), parts, strict=True)
        return {i: tf.reshape(part, [-1, *one.scale.shape]) for (i, one), part in pairs}

    def factors(self, values: tf.Tensor) -> dict[int, tf.Tensor]:
        """The scales of `[draws, size]` over the likelihoods' own, by the index of each."""
        return self._apart(tf.exp(values - self.first))

    def applied(self, params: list[tf.Tensor], values: tf.Tensor) -> list[tf.Tensor]:
        """The likelihoods' parameters, under each draw's own scales."""
        scaled = {
            i: self._own[i].with_factors(params[i], f) for i, f in self.factors(values).items()
        }
        return [scaled.get(index, p) for index, p in enumerate(params)]

    def log_prior(self, values: tf.Tensor) -> tf.Tensor:
        return -0.5 * tf.reduce_sum(tf.square((values - self._centre) / _PRIOR_WIDTH), -1)

    def likeliest(self, params: list[tf.Tensor], observed: list[Observed]) -> np.ndarray:
        """`[draws, size]`: the vector that suits each draw's errors best."""
        values, rows = np.tile(self._centre, [len(params[0]), 1]), np.arange(params[0].shape[1])
        params = self.applied(params, tf.constant(values))
        parts = np.split(values, np.cumsum(self._sizes)[:-1], 1)
        for (index, one), part in zip(self._own.items(), parts, strict=True):
            for log_scales, own in zip(part, params[index].numpy(), strict=True):
                picked = pick(one, own[None], observed[index], rows, len(rows))
                # An output that these examples have no target of stays at the prior's centre.
                if picked.weights.any((0, 1)).all():
                    log_scales += np.log(picked.fit(one).adjustment.temperature)
        return values

    def likelihoods(self, values: np.ndarray) -> Likelihoods:
        """The likelihoods of draws whose log noise scales are `values`, `[..., size]`."""
        rows = tf.constant(np.exp(values.reshape(math.prod(values.shape[:-1]), self.size)))
        sampled = {i: self._own[i].sampled(each.numpy()) for i, each in self._apart(rows).items()}
        return self._outputs.pack(
            [sampled.get(*pair) for pair in enumerate(self._outputs.likelihoods)]
        )
