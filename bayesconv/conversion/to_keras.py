"""From a Bayesian network back to an ordinary Keras model."""

from collections.abc import Collection

import tensorflow as tf

from bayesconv.conversion import rebuild
from bayesconv.conversion.random_variables import RandomVariables
from bayesconv.engine.functions import mean_weights, program_for
from bayesconv.interop.copying import Copier
from bayesconv.layers import namesakes
from bayesconv.layers.base import RandomLayer
from bayesconv.layers.owner import Penalty
from bayesconv.network import structure, table
from bayesconv.utils.types import Network, Params
from bayesconv.weights.random_weight import check_weights


def to_keras(net: Network, weights: Params | None = None) -> Network:
    """Makes an ordinary Keras model from one set of a Bayesian network's weights.

    Args:
        net: The network, or a `BayesianModel`.
        weights: A single draw, with no batch shape; by default the posterior means.

    Returns:
        A model without random weights, which needs nothing of this library.

    Raises:
        ValueError: If `weights` has a batch shape, or is missing for an ensemble.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> type(bc.to_keras(net).layers[0]) is keras.layers.Dense
        True
    """
    net = structure.unwrap(net)
    weights = mean_weights(net) if weights is None else weights
    entries = program_for(net, weights)[1]
    weights, shape = check_weights(weights, entries)
    if shape:
        raise ValueError(f"`weights` must be a single draw. Received: a batch of shape {shape}")
    values = {weight: weights[key] for key, weight in entries.items()}
    targets = [(w.target, value) for w, value in values.items() if w.target is not None]
    copier, ours = Copier(values=targets), []
    for target, _ in targets:
        # The variable goes back to the regulariser that it had before its KL was added.
        if isinstance(penalty := target.regularizer, Penalty):
            copier.register(penalty, penalty.regularizer)

    def replace(old: Network) -> Network | None:
        if isinstance(old, RandomVariables):
            return rebuild.rebuild(old.base, copier, replace)
        if type(old) not in namesakes.ORDINARY:
            return None
        ours.append(old)
        return namesakes.ordinary(old)

    require_replaceable(net, [x for _, x in table.owners(net) if isinstance(x, RandomLayer)])
    result = rebuild.rebuild(net, copier, replace)
    require_replaceable(result, [owner for _, owner in table.owners(result)])
    for old in ours:
        for name, weight in old.random_weights.items():
            variable = getattr(copier(old), name)
            variable.assign(tf.cast(values[weight], variable.dtype))
    return result


def require_replaceable(net: Network, wanted: Collection[Network]) -> None:
    """Refuses layers that a rebuild would leave as they are."""
    reachable = rebuild.replaceable(net) if wanted else []
    if hidden := [
        x.name for x in wanted if x not in reachable or type(x) not in namesakes.ORDINARY
    ]:
        raise ValueError(
            "`network` must hold its Bayesian layers outside custom or subclassed ones, or else "
            f"come from `convert`. Received: {hidden}, which cannot be replaced"
        )
