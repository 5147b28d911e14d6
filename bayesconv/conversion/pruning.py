"""Removes the weights that the posterior cannot tell from zero."""

import numpy as np
import tensorflow as tf

from bayesconv.conversion import convert as conversion
from bayesconv.conversion import rebuild
from bayesconv.layers.linear import LinearLayer
from bayesconv.runtime import structure
from bayesconv.runtime.structure import Layer
from bayesconv.utils import checks
from bayesconv.weights.posteriors import MeanField, Pruned


def signal_to_noise(net: Layer) -> dict[str, np.ndarray]:
    """`|mean| / standard deviation` of each kernel that is not a point, by key."""
    ratios = {}
    for key, weight in structure.random_weights(structure.random_layers(net)).items():
        params = weight.params()
        variance = weight.posterior.variance(params)
        if weight.spec.name.endswith("kernel") and np.any(variance):
            signal = tf.abs(weight.posterior.mean(params))
            ratios[key] = np.asarray(tf.math.divide_no_nan(signal, tf.sqrt(variance)))
    return ratios


def prune(net: Layer, fraction: float) -> Layer:
    """A copy of the network in which the kernel entries of lowest signal-to-noise are zero.

    They stay zero in every draw and in further training, and add no KL. Biases are kept.

    Args:
        net: A Sequential or Functional network, or a `BayesianModel` of one.
        fraction: The share of all the mean-field kernels' entries to remove.
    """
    net, fraction = structure.unwrap(net), checks.fraction(fraction, "fraction")
    rebuild.require_graph(net)
    found = structure.random_layers(net)
    weights = structure.random_weights(found)
    ratios = signal_to_noise(net)
    others = {k: weights[k].posterior for k in ratios}
    others = {k: p for k, p in others.items() if type(p) not in (MeanField, Pruned)}
    if others or not ratios:
        raise checks.refuse("net", "have MeanField kernels, and no other random ones", others)
    places = {found[k.removesuffix(weights[k].spec.name)] for k in ratios}
    conversion.require_reachable(net, places)
    threshold = np.quantile(np.concatenate([r.ravel() for r in ratios.values()]), fraction)
    made: dict[Layer, Layer] = {}

    def replace(old: Layer) -> Layer | None:
        if isinstance(old, LinearLayer) and old in places:
            made[old] = type(old).from_config(old.get_config() | {"posterior": Pruned()})
        return made.get(old)

    result = rebuild.rebuild(net, replace)
    for place, old in found.items():
        if old in made:
            variables = made[old].variables_by_name()
            for name, variable in old.variables_by_name().items():
                variables[name].assign(variable)
            for name in old.kernel_names:  # type: ignore[attr-defined]
                variables[f"{name}_mask"].assign(np.float32(ratios[place + name] > threshold))
    return result
