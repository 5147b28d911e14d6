"""The likelihoods of a student, whose outputs also say how much of their entropy is epistemic.

The last channels hold the logit of that share: one for each element of a position.
"""

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods.classification import Bernoulli, Categorical, Classification
from bayesconv.utils import config


class _WithShare(Classification):
    def _parts(self, outputs: tf.Tensor, leading: int) -> tuple[list[tf.Tensor], int]:
        """The logits and the shares' logits, of outputs with so many axes before an example's."""
        axis = leading if self.axis == 1 else -1
        channels = outputs.shape[axis]
        shares = 1 if self.joins_channels else channels // 2
        return tf.split(outputs, [channels - shares, shares], axis), axis

    def parameters(self, outputs: tf.Tensor) -> tf.Tensor:
        return super().parameters(self._parts(outputs, 1)[0][0])

    def epistemic_share(self, outputs: tf.Tensor) -> tf.Tensor:
        (_, logits), axis = self._parts(outputs, 2)
        return tf.sigmoid(tf.squeeze(logits, axis) if self.joins_channels else logits)[0]

    def training_bias(self, channels: int) -> np.ndarray:
        """Zeros: a student learns its teacher's answers, and no weighted labels."""
        return np.zeros(channels)

    def tempered(self, outputs: tf.Tensor, factor: float) -> tf.Tensor:
        (logits, shares), axis = self._parts(outputs, 2)
        return tf.concat([logits / factor, shares], axis)


@config.register
class DistilledCategorical(_WithShare, Categorical):
    """`Categorical`, with one more channel."""


@config.register
class DistilledBernoulli(_WithShare, Bernoulli):
    """`Bernoulli`, with twice the channels."""


def for_student(likelihood: Classification) -> Classification:
    kind = DistilledCategorical if likelihood.joins_channels else DistilledBernoulli
    return kind.from_config(Classification.get_config(likelihood))
