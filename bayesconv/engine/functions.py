"""The public functions over any Keras model that has random weights."""

import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from bayesconv.engine import live
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.layers.base import batch_shape
from bayesconv.network import structure, table
from bayesconv.ops.axes import product, shape_of, static
from bayesconv.utils import checks, data, limits
from bayesconv.utils.types import Arrays, Data, Network, Params, Tensors
from bayesconv.weights.noise import as_seed
from bayesconv.weights.random_weight import Table, check_weights

no_autograph = tf.autograph.experimental.do_not_convert

# For each `Draws.network` that is linearised, calibrated or under views: the keys of the draws'
# weights, and the function from `(x, weights, per_draw)` to the draws' outputs.
READINGS = weakref.WeakKeyDictionary[Network, tuple[set[str], Callable[..., Tensors]]]()


@no_autograph
def draw_weights(net: Network, shape: int | Sequence[int], seed: int | None = None) -> Params:
    """Draws a batch of weights from the network's posterior.

    A key, such as `"2/conv/kernel"`, names a weight by its place in the network. Draw `i` depends
    only on the seed, the key and `i`. With `members=E` it comes from member `i mod E`.

    Args:
        net: A built Keras model that holds our layers or comes from `convert`, or a
            `BayesianModel`.
        shape: The number of draws, or their batch shape.
        seed: Fixes the draws; by default they are new on each call.

    Returns:
        A flat dict from each weight's key to a tensor of `shape + weight shape`.

    Raises:
        ValueError: If the network is not built, or has no random weight.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> bc.draw_weights(net, 5, seed=0)["0/kernel"].shape
        TensorShape([5, 3, 2])
    """
    sizes = batch_shape(shape)
    owners, count = table.require_owners(net), math.prod(sizes)
    table.members(owners)
    drawn = WeightSource.drawing(table.entries(owners), count, seed).take(0, count)
    return {key: tf.reshape(value, [*sizes, *value.shape[1:]]) for key, value in drawn.items()}


@no_autograph
def mean_weights(net: Network, member: int | None = None) -> Params:
    """Reads the posterior mean of each random weight.

    Args:
        net: A built Keras model that holds our layers or comes from `convert`, or a
            `BayesianModel`.
        member: For an ensemble, which member's, from 0.

    Returns:
        A dict with the keys of `draw_weights`, and no batch shape.

    Raises:
        ValueError: If an ensemble is given no `member`, or another network is given one.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> sorted(bc.mean_weights(net))
        ['0/bias', '0/kernel']
    """
    owners = table.require_owners(net)
    count, entries = table.members(owners), table.entries(owners)
    if count is None and member is not None:
        raise checks.refuse("member", "be None for a network without members", member)
    if count is not None and not (checks.is_integer(member) and member in range(count)):
        raise checks.refuse("member", f"be one of the {count} members, from 0", member)
    means = table.means(entries).items()
    return {key: mean[member] if entries[key].members else mean for key, mean in means}


def program_for(net: Network, weights: Params, is_brief: bool = True) -> tuple[Program, Table]:
    """The program of `net`, and its entries for a user's `weights`, which may name any variable."""
    net = structure.unwrap(net)
    keys = list(weights) if isinstance(weights, Mapping) else []
    program = Program(net, is_brief=is_brief)
    entries = program.table_for(keys)
    if not entries or table.owners(net):
        table.require_owners(net)
    return program, entries


@no_autograph
def apply(
    net: Network, x: Arrays, weights: Params, *, training: bool = False, per_draw: bool = False
) -> Tensors:
    """Runs `net` under a batch of weights; differentiable in `x` and `weights`.

    Where one output is computed from another, as for Grad-CAM, it is differentiable in that too.

    Args:
        net: A built Keras model, with or without our layers.
        x: Its inputs, `[n, ...]`.
        weights: Each key's `shape + weight shape`, as from `draw_weights` or `mean_weights`.
            Further keys may name ordinary variables, as in the weights of a sampler's `Draws`.
        training: Keras's flag, for dropout and batch statistics.
        per_draw: `x` is `shape + [n, ...]`: each draw has its own inputs.

    Returns:
        `shape + [n, ...]`, in the structure of the network's outputs.

    Raises:
        ValueError: If `weights` lacks a key of the network, or its shapes do not fit.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> bc.apply(net, np.ones((4, 3)), bc.draw_weights(net, 5)).shape
        TensorShape([5, 4, 2])
    """
    program, entries = program_for(net, weights)
    weights, shape = check_weights(weights, entries)
    x = data.to_tensors(x)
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

    keys, reading = READINGS.get(net, (None, None))

    def run(noted: list[Tensors] | None = None) -> Tensors:
        if keys == set(weights) and reading and not training:
            y = reading(x, weights, per_draw)
        else:
            y = live.run(program, entries, x, weights, draws, per_draw, training, noted=noted)
        return keras.tree.map_structure(lambda a: tf.reshape(a, [*shape, *shape_of(a)[1:]]), y)

    is_traced = program.net is not structure.unwrap(net) and not reading
    chain = is_traced and program.trace(data.take(x, 0) if per_draw else x, entries).chain
    return live.chained(run, (x, weights), chain, net.trainable_weights) if chain else run()


@no_autograph
def sample_outputs(
    net: Network,
    x: Data,
    draws: int,
    seed: int | None = None,
    batch_size: int | None = None,
    *,
    memory_budget: int = DEFAULT_BUDGET,
    verbose: bool = True,
) -> Tensors:
    """Runs a network under fresh draws of its weights, in chunks that fit the memory.

    The result is that of `apply(net, x, draw_weights(net, draws, seed))`. It is differentiable in
    `x` and in the network's variables.

    Args:
        net: A Keras model that has random weights, or a `BayesianModel`.
        x: An array, a dict or list of arrays, or a batched `tf.data.Dataset`.
        draws: How many draws. Every example sees the same ones.
        seed: Fixes the draws.
        batch_size: Examples per chunk; by default chosen for the device.
        memory_budget: The bytes that weights and chunks may take, beside the result.
        verbose: Show a progress bar once a run has taken two seconds.

    Returns:
        The raw outputs, `[draws, n, ...]`.

    Raises:
        ValueError: If the network has no random weight.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> bc.sample_outputs(net, np.ones((4, 3)), 32, seed=0).shape
        TensorShape([32, 4, 2])
    """
    net = structure.unwrap(net)
    table.require_owners(net, built=False)
    batch_size, blocks = checks.optional_integer(batch_size, "batch_size"), data.tensor_blocks(x)
    structure.built_for(net, first := next(blocks))
    if not tf.executing_eagerly():
        return apply(net, first, draw_weights(net, limits.draws(draws), seed))
    snapshot = Snapshot.of_posterior(Program(net), draws, seed, memory_budget)
    if data.is_stream(x):
        snapshot = snapshot.kept()
    with snapshot.bar(x, verbose) as bar:
        each = snapshot.blocks(itertools.chain([first], blocks))
        return data.concatenate([snapshot(block, batch_size, bar) for block in each], axis=1)


@no_autograph
def kl_divergence(net: Network, seed: int | None = None) -> tf.Tensor:
    """Computes the Kullback-Leibler divergence from the network's posterior to its prior.

    Args:
        net: A built Keras model that holds our layers or comes from `convert`, or a
            `BayesianModel`.
        seed: Fixes the one draw that gives an unbiased estimate where there is no closed form.

    Returns:
        A scalar, not divided by the dataset's size, that counts each weight once. For an ensemble
        it is the mean over the members.

    Raises:
        ValueError: If the network is not built, or has no random weight.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> bool(bc.kl_divergence(net) > 0)
        True
    """
    return table.total_kl(table.require_owners(net), None if seed is None else as_seed(seed))


def set_dataset_size(net: Network, n: int, elements_per_example: int | None = None) -> None:
    """Readies a network for Keras's own `fit`: `net.losses` gains `KL / (n * elements)`.

    Args:
        net: A network. For a `BayesianModel`, this sets its `dataset_size`.
        n: The number of training examples.
        elements_per_example: How many terms of one example the loss averages over, such as its
            pixels. By default it is 1, and Keras's `fit` and `evaluate` are refused if their loss
            may average over more. `BayesianModel` sums over the terms, and ignores this.

    Raises:
        ValueError: If the network has no random weight.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> bc.set_dataset_size(net, 1000)
        >>> bool(np.isclose(sum(net.losses), bc.kl_divergence(net) / 1000))
        True
    """
    n = checks.integer(n, "n")
    elements = checks.optional_integer(elements_per_example, "elements_per_example")
    for place, layer in table.require_owners(net, built=False):
        layer.set_scaling(n, elements, place)
        if not isinstance(net, structure.NetworkWrapper):
            _warn_if_unsaveable(layer)
    if isinstance(net, structure.NetworkWrapper):
        net.set_dataset_size(n)


def _warn_if_unsaveable(layer: Network) -> None:
    try:
        layer.get_config()
    except ValueError as error:
        advice = "Keras's own `save` empties the target file before it finds this out."
        warnings.warn(f"{error} {advice}", stacklevel=4)
