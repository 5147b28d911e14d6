"""Chooses the blocks' weights, the length scale and the ridge, by the leave-one-out error."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.inference.process import covariance
from bayesconv.inference.process.covariance import PRIOR_VARIANCE, Blocks, Units
from bayesconv.inference.process.observations import Observations
from bayesconv.inference.process.regression import Regression

# A block's weight falls with this power of its own squared error. On the `design` sets of the UCR
# archive, any power from 1 to 4 does about as well.
_POWER = 3
# The factors on a squared distance, whose mean is 2. Blocks are compared under the first. Only a
# regression tries the smooth ones, under which a classifier would stay sure far from its data.
_SHARPNESSES, _SMOOTH = (1 / 4, 1, 2), (1 / 16, 1 / 64)
# The noise variances. A smaller one would magnify the rounding of float32's covariances.
_RIDGES = np.geomspace(1e-3, 3, 8)


def best_ridge(regression: Regression) -> tuple[float, np.ndarray]:
    """The ridge under which the squared error is least, and each example's share in that error."""
    errors = {ridge: regression.errors(ridge) for ridge in _RIDGES.tolist()}
    return min(errors.items(), key=lambda pair: pair[1].sum())


class Settings(NamedTuple):
    """What makes a covariance of the blocks, and each scored example's squared error under it."""

    units: Units
    weights: np.ndarray
    sharpness: float
    errors: np.ndarray

    @classmethod
    def chosen(cls, blocks: Blocks, seen: Observations, has_classes: bool) -> "Settings":
        """For a few hundred examples, of which all that are learned from are inducing."""
        inducing = np.flatnonzero(seen.weights)
        units = Units.of([np.asarray(block)[inducing] for block in blocks])
        distances = covariance.squared_distances(*units(blocks) * 2)

        def errors(distances: tf.Tensor, weights: np.ndarray, sharpness: float) -> np.ndarray:
            among = covariance.covariance(distances, weights, sharpness).numpy()[:, inducing]
            return best_ridge(Regression(among, inducing, PRIOR_VARIANCE, seen))[1]

        alone = np.array(
            [errors(each[None], np.ones(1), _SHARPNESSES[0]).sum() for each in distances]
        )
        weights = ((alone.min() + 1e-12) / (alone + 1e-12)) ** _POWER
        weights /= weights.sum()
        tried = _SHARPNESSES if has_classes else _SHARPNESSES + _SMOOTH
        each = (cls(units, weights, s, errors(distances, weights, s)) for s in tried)
        return min(each, key=lambda settings: settings.errors.sum())
