"""Removes the weights that the posterior cannot tell from zero."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.conversion import rebuild
from bayesconv.conversion.random_variables import RandomVariables
from bayesconv.conversion.to_keras import require_replaceable
from bayesconv.interop.copying import Copier
from bayesconv.network import structure, table
from bayesconv.utils import checks
from bayesconv.utils.types import Network, Params
from bayesconv.weights.posteriors import MeanField, Pruned

# Ratios within this relative distance count as equal: float32 scales are stored as logarithms.
_TIE = 1e-4


def signal_to_noise(net: Network) -> dict[str, np.ndarray]:
    """`|mean| / standard deviation` of each kernel that is not a point, by key."""
    ratios = {}
    for key, weight in table.entries(table.require_owners(net)).items():
        params = weight.params()
        variance = weight.posterior.variance(params)
        if weight.spec.name.endswith("kernel") and np.any(variance):
            signal = tf.abs(weight.posterior.mean(params))
            ratios[key] = np.asarray(tf.math.divide_no_nan(signal, tf.sqrt(variance)))
    return ratios


def _kept(ratios: dict[str, np.ndarray], means: Params, fraction: float) -> dict[str, np.ndarray]:
    """Which entries stay. Ratios that only rounding tells apart, as after `convert`, go by size."""
    ratio, size = (np.concatenate([np.ravel(a) for a in each.values()]) for each in (ratios, means))
    threshold = np.quantile(ratio, fraction, method="lower")
    ratio[np.isclose(ratio, threshold, _TIE, 0)] = threshold
    kept = np.ones(len(ratio), bool)
    kept[np.lexsort([np.abs(size), ratio])[: round(fraction * len(ratio))]] = False
    parts = np.split(kept, np.cumsum([each.size for each in ratios.values()])[:-1])
    return {key: part.reshape(ratios[key].shape) for key, part in zip(ratios, parts, strict=True)}


def prune(net: Network, fraction: float) -> Network:
    """Sets the kernel entries of lowest signal-to-noise ratio to zero, in a copy of the network.

    Of entries with equal ratios the smallest go. They stay zero in every draw and in further
    training, and add no KL. Biases are kept.

    Args:
        net: A Sequential or Functional network, or a `BayesianModel` of one.
        fraction: The share of all the mean-field kernels' entries to remove.

    Returns:
        The pruned network.

    Raises:
        ValueError: If a random kernel is not mean-field, or not in one of our layers.

    References:
        Graves (2011). Practical variational inference for neural networks.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> int(np.count_nonzero(bc.mean_weights(bc.prune(net, 0.5))["0/kernel"]))  # Of six.
        3
    """
    net, fraction = structure.unwrap(net), checks.fraction(fraction, "fraction")
    owners = table.require_owners(net)
    if any(isinstance(owner, RandomVariables) for _, owner in owners):
        raise ValueError(
            "`net` must have all its random weights in `bayesconv.layers`. Received: "
            f"'{net.name}', which `convert` made with `include=\"all\"` or from a subclass"
        )
    weights, ratios = table.entries(owners), signal_to_noise(net)
    others = {k: weights[k].posterior for k in ratios}
    others = {k: p for k, p in others.items() if type(p) not in (MeanField, Pruned)}
    if others or not ratios:
        raise checks.refuse("net", "have MeanField kernels, and no other random ones", others)
    places = {x: p for p, x in owners if any(p + name in ratios for name in x.random_weights)}
    require_replaceable(net, places)
    masks = _kept(ratios, table.means({key: weights[key] for key in ratios}), fraction)

    def replace(old: Any) -> Network | None:
        if old not in places:
            return None
        before = old.random_weights[old.kernel_names[0]].posterior
        pruned = Pruned(bound=before.bound, gain=before.gain)
        return type(old).from_config(old.get_config() | {"posterior": pruned})

    result = rebuild.rebuild(net, copier := Copier(), replace)
    for old, place in places.items():
        variables = copier(old).variables_by_name()
        for name, variable in old.variables_by_name().items():
            variables[name].assign(variable)
        for name in copier(old).kernel_names:
            mask = variables[f"{name}_mask"]
            mask.assign(mask.numpy() * masks[place + name])
    return result
