"""What `inference.gaussian_process` returns."""

from collections.abc import Callable

import tensorflow as tf

from bayesconv.engine.runner import OneCall
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import structure
from bayesconv.predictors import points
from bayesconv.predictors.predictor import Predictor
from bayesconv.utils.types import Network, Tensors

# Each batch reads the features of all the inducing examples, so it holds at least so many.
_LEAST_BATCH = 8


def runner(network: Network, forward: Callable[[Network, Tensors], Tensors]) -> OneCall:
    """Of a function of ours. A network that holds no model of the user's needs fewer traces."""
    is_flat = not any(structure.children(layer) for layer in network.layers)
    is_ours = is_flat and not structure.custom_objects([network])
    return OneCall.of(network, forward, _LEAST_BATCH, is_ours)


class GaussianProcess(Predictor):
    """A posterior in closed form, on fixed features. `gaussian_process` makes these.

    It has the methods of `Draws`, but for `map` and `rollout`. Sixteen fixed points stand for each
    output's posterior. They do not say how outputs vary together, so joint probabilities are
    refused.

    Args:
        network: A Keras model that gives `[n, 2 * outputs]`: the means, and then their deviations.
        likelihood: The likelihood that reads the outputs.

    Attributes:
        diagnostics: Which `features` it reads, how many examples are `inducing`, and its settings.
        held_out: The prediction of each example from all but its own group. It is not saved or
            pickled, and `calibrate` drops it.
        held_out_targets: Its targets, in the order in which any dataset gave them.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(50, 3))
        >>> bc.inference.gaussian_process(None, x, x[:, 0], "gaussian").save("head.h5")
        >>> loaded = bc.inference.GaussianProcess.load("head.h5")
        >>> p = loaded.predict_distribution([[0, 0, 0], [9, 9, 9]])
        >>> bool(p.epistemic[1] > 10 * p.epistemic[0])
        True
    """

    is_joint = False

    def __init__(self, network: Network, likelihood: LikelihoodArgument) -> None:
        super().__init__(network, likelihood, runner(network, self.forward))

    def __len__(self) -> int:
        return points.COUNT

    def forward(self, network: Network, x: Tensors) -> Tensors:
        return points.spread(*tf.split(network(x, training=False), 2, 1))
