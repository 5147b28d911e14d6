"""Functions over any Keras model that holds our layers."""

import math
import warnings
from typing import Any

import keras
import tensorflow as tf

from bayesconv.layers.base import batch_shape
from bayesconv.ops.axes import product, shape_of, static
from bayesconv.runtime import passes, structure
from bayesconv.runtime.executor import Engine
from bayesconv.runtime.snapshot import Snapshot
from bayesconv.runtime.structure import Layer
from bayesconv.runtime.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.utils import checks, data
from bayesconv.weights.noise import as_seed
from bayesconv.weights.random_weight import check_weights
from bayesconv.weights.spec import Params

no_autograph = tf.autograph.experimental.do_not_convert


def _weights(net: Layer) -> dict[str, Any]:
    return structure.random_weights(structure.random_layers(net))


@no_autograph
def draw_weights(net: Layer, shape: Any, seed: int | None = None) -> Params:
    """Draws from the posterior: a flat dict from key to `shape + weight shape`.

    A key, such as `"2/conv/kernel"`, names a weight by its place in the network. Draw `i` depends
    only on the seed, the key and `i`. With `members=E` it comes from member `i mod E`.
    """
    sizes = batch_shape(shape)
    structure.members(structure.random_layers(net))
    drawn = WeightSource.drawing(_weights(net), math.prod(sizes), seed).take(0, math.prod(sizes))
    return {key: tf.reshape(value, [*sizes, *value.shape[1:]]) for key, value in drawn.items()}


@no_autograph
def mean_weights(net: Layer, member: int | None = None) -> Params:
    """The posterior means, with no batch shape. An ensemble needs a `member`."""
    count = structure.members(structure.random_layers(net))
    if count is None and member is not None:
        raise checks.refuse("member", "be None for a network without members", member)
    if count is not None and not (checks.is_integer(member) and member in range(count)):
        raise checks.refuse("member", f"be one of the {count} members, from 0", member)
    means = {key: (w, w.posterior.mean(w.params())) for key, w in _weights(net).items()}
    return {key: mean[member] if w.members else mean for key, (w, mean) in means.items()}


@no_autograph
def apply(
    net: Layer, x: Any, weights: Params, *, training: bool = False, per_draw: bool = False
) -> Any:
    """Runs `net` under a batch of weights in one pass; differentiable in `x` and `weights`.

    Args:
        net: The network.
        x: Its inputs, `[n, ...]`.
        weights: Each key's `shape + weight shape`, as from `draw_weights` or `mean_weights`.
        training: Keras's flag, for dropout and batch statistics.
        per_draw: `x` is `shape + [n, ...]`: each draw has its own inputs.

    Returns:
        `shape + [n, ...]`, in the structure of the network's outputs.
    """
    net = structure.unwrap(net)
    layers = structure.random_layers(net)
    weights, shape = check_weights(weights, structure.random_weights(layers))
    x = data.map_arrays(tf.convert_to_tensor, x)
    for a in keras.tree.flatten(x) if per_draw else []:
        if not a.shape[: len(shape)].is_compatible_with(static(shape)):
            raise ValueError(
                f"With `per_draw`, `x` must begin with the weights' batch shape, "
                f"{tuple(static(shape))}. Received: x.shape={a.shape}"
            )
    draws = product(shape)

    def merge(a: tf.Tensor) -> tf.Tensor:
        return tf.reshape(a, [draws, *shape_of(a)[len(shape) :]])

    x = keras.tree.map_structure(merge, x) if per_draw else x
    weights = keras.tree.map_structure(merge, weights)
    y = passes.run_folded(net, layers, x, weights, draws, per_draw=per_draw, training=training)
    return keras.tree.map_structure(lambda a: tf.reshape(a, [*shape, *shape_of(a)[1:]]), y)


def snapshot(net: Layer, draws: int, seed: int | None, budget: int) -> Snapshot:
    """`draws` draws of a built network as it is now."""
    engine = Engine.of(net)
    structure.members(engine.layers)
    source = WeightSource.drawing(engine.weights, checks.integer(draws, "draws"), seed)
    return Snapshot(engine, source, engine.stock_values(), checks.integer(budget, "memory_budget"))


def sample_outputs(
    net: Layer,
    x: Any,
    draws: int,
    seed: int | None = None,
    batch_size: int | None = None,
    *,
    memory_budget: int = DEFAULT_BUDGET,
    verbose: bool = True,
) -> Any:
    """`apply(net, x, draw_weights(net, draws, seed))`, worked out in chunks: `[draws, n, ...]`.

    Args:
        net: The network.
        x: An array, a dict or list of arrays, or a batched `tf.data.Dataset`.
        draws: How many draws. Every example sees the same ones.
        seed: Fixes the draws.
        batch_size: Examples per chunk; by default chosen for the device.
        memory_budget: The bytes that weights and chunks may take, beside the result.
        verbose: Show a progress bar once a run has taken two seconds.
    """
    net = structure.unwrap(net)
    if not tf.executing_eagerly():
        structure.ensure_built(net, x)
        return apply(net, x, draw_weights(net, checks.integer(draws, "draws"), seed))
    first, x = data.peek(x)
    structure.ensure_built(net, first)
    fixed = snapshot(net, draws, seed, memory_budget)
    if data.is_stream(x):
        fixed = fixed.kept()
    with fixed.bar(x, verbose) as bar:
        parts = [fixed.outputs(b, batch_size, bar) for b in data.blocks(x)]
    return keras.tree.map_structure(tf.convert_to_tensor, data.concatenate(parts, axis=1))


def total_kl(layers: dict[str, Any], seed: tf.Tensor | None = None) -> tf.Tensor:
    """The KL of `layers`. Without a `seed`, each uses its own generator for any estimate."""
    terms = []
    for place, layer in layers.items():
        own = layer.next_seed(place) if seed is None else seed
        terms += [weight.kl(own, place + name) for name, weight in layer.random_weights.items()]
    widest = max((term.dtype for term in terms), key=lambda dtype: dtype.size)
    return tf.add_n([tf.cast(term, widest) for term in terms])


@no_autograph
def kl_divergence(net: Layer, seed: int | None = None) -> tf.Tensor:
    """The KL from posterior to prior: a scalar, unscaled, that counts each weight once.

    Where there is no closed form it is an unbiased estimate from one draw, which `seed` fixes.
    For an ensemble it is the mean over the members.
    """
    return total_kl(structure.random_layers(net), None if seed is None else as_seed(seed))


def set_dataset_size(net: Layer, n: int, elements_per_example: int = 1) -> None:
    """Readies a network for plain `compile` and `fit`: `net.losses` gains `KL / (n * elements)`.

    Args:
        net: A network. For a `BayesianModel`, this sets its `dataset_size`.
        n: The number of training examples.
        elements_per_example: How many terms of one example the loss averages over, such as its
            pixels. `BayesianModel` sums over them, and ignores this.
    """
    n = checks.integer(n, "n")
    elements = checks.integer(elements_per_example, "elements_per_example")
    for place, layer in structure.random_layers(net, built=False).items():
        layer.set_scaling(n, elements, place)
        if not isinstance(net, structure.NetworkWrapper):
            _warn_if_unsaveable(layer)
    if isinstance(net, structure.NetworkWrapper):
        net.set_dataset_size(n)


def _warn_if_unsaveable(layer: Layer) -> None:
    try:
        layer.get_config()
    except ValueError as error:
        advice = "Keras's own `save` empties the target file before it finds this out."
        warnings.warn(f"{error} {advice}", stacklevel=4)
