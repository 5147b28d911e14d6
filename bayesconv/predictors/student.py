"""What `inference.distill` returns."""

import keras
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.likelihoods import LikelihoodArgument, get
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure
from bayesconv.predictors import points
from bayesconv.predictors.predictor import Predictor
from bayesconv.utils.types import Network, Tensors


class Student(Predictor):
    """Predicts with uncertainty in one pass of one network. `distill` makes these.

    It has the methods of `Draws`, but for `map` and `rollout`. For classes, its network gives the
    logits and the share of their entropy that is epistemic. For a regression it gives each output's
    mean and the log of its deviation, which fixed points stand for. Neither says how elements vary
    together, so joint probabilities are refused.

    Args:
        network: A Keras model whose outputs have those further channels.
        likelihood: The likelihood that reads them.

    Attributes:
        diagnostics: How far it is from its teacher, on inputs that it did not train on: see
            `distill`.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        >>> bc.inference.Student(net, bc.likelihoods.Gaussian(0.1)).save("student.h5")
        >>> student = bc.inference.Student.load("student.h5")
        >>> student.predict_distribution(np.ones((4, 3))).epistemic.shape
        (4, 1)
    """

    is_joint = False

    def __init__(self, network: Network, likelihood: LikelihoodArgument) -> None:
        self._pairing = Outputs(network, get(likelihood))
        self._pairing.check(Program(network).trace(structure.input_specs(network)).heads)
        super().__init__(network, likelihood)

    def forward(self, network: Network, x: Tensors) -> Tensors:
        y, each = network(x, training=False), self._pairing.likelihoods
        count = 1 if all(one.has_classes for one in each) else points.COUNT
        leaves = zip(keras.tree.flatten(y), self._pairing.like_leaves(each, y), strict=True)
        outputs = [
            points.repeated(a, count) if one.has_classes else _spread(a, one.axis)
            for a, one in leaves
        ]
        return keras.tree.pack_sequence_as(y, outputs)


def _spread(y: tf.Tensor, axis: int) -> tf.Tensor:
    mean, log_deviation = tf.split(y, 2, axis)
    return points.spread(mean, tf.exp(log_deviation), axis)
