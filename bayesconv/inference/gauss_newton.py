"""The Gauss-Newton curvature of a network's likelihood, for the Laplace approximation."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv import layers
from bayesconv.layers.convolution import Conv
from bayesconv.layers.transposed import ConvTranspose
from bayesconv.likelihoods import targets
from bayesconv.ops.axes import shape_of
from bayesconv.prediction.outputs import Heads, widen
from bayesconv.runtime import passes, structure
from bayesconv.runtime.executor import Engine
from bayesconv.runtime.structure import Layer
from bayesconv.utils import checks, data
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.noise import Noise
from bayesconv.weights.spec import Params

_MAX_FULL = 10_000


class Curvature(NamedTuple):
    """A curvature in its eigenbasis; `rotate` takes coordinates there to weights."""

    eigenvalues: dict[str, np.ndarray]
    rotate: Callable[[Params], Params]
    keys: list[str]


def diagonal(net: Layer, heads: Heads, means: Params, batches: Any, seed: tf.Tensor) -> Curvature:
    """Each example is a draw of its own, so one backward pass gives per-example gradients.

    They are taken along a random probe whose covariance is the likelihood's Fisher information,
    so their squares estimate the Gauss-Newton diagonal without bias.
    """
    engine = Engine.of(net)
    keys = [key for key, weight in engine.weights.items() if weight.prior is not None]

    @tf.function(autograph=False)
    def squares(x: Any, first: tf.Tensor) -> list[tf.Tensor]:
        n = data.count(x)
        copies = {key: tf.broadcast_to(mean, [n, *mean.shape]) for key, mean in means.items()}
        with tf.GradientTape() as tape:
            tape.watch(copies)
            y = passes.run(net, x, Pass(structure.by_layer(engine.layers, copies), n))
            outputs = [widen(output) for output in heads.flat(y)]
        noise, probes = Noise(seed, "probes", first, n), []
        for likelihood, output in zip(heads.likelihoods, outputs, strict=True):
            d, u = likelihood.fisher(output)
            probe = tf.sqrt(d) * tf.cast(noise.signs(shape_of(output)[1:]), d.dtype)
            total = tf.reduce_sum(probe, likelihood.axis, keepdims=True)
            probes.append(probe if u is None else probe - u * total)
        gradients = tape.gradient(outputs, [copies[key] for key in keys], probes, "zero")
        return [tf.reduce_sum(tf.square(gradient), 0) for gradient in gradients]

    totals, seen = {key: np.zeros(means[key].shape) for key in keys}, 0
    for batch in batches:
        tensors = keras.tree.map_structure(tf.convert_to_tensor, batch)
        for key, value in zip(keys, squares(tensors, tf.constant(seen)), strict=True):
            totals[key] += np.asarray(value)
        seen += data.count(batch)
    return Curvature(totals, lambda coordinates: coordinates, keys)


def last_layer(net: Layer, heads: Heads, means: Params, batches: Any, full: bool) -> Curvature:
    """The layer is `patches @ matrix`, with the bias as the matrix's last row."""
    found = structure.random_layers(net)
    if not heads.single:
        raise checks.refuse("curvature", "be 'diagonal' for several outputs", "last layer")
    (likelihood,) = heads.likelihoods

    def run(x: Any) -> tuple[Any, tf.Tensor, tf.Tensor]:
        calls: dict[Any, list[tf.Tensor]] = {}
        current = Pass(structure.by_layer(found, means), None, inputs=calls)
        (y,) = heads.flat(passes.run(net, x, current))
        layer, inputs = list(calls.items())[-1]
        return layer, inputs[-1], y

    first = next(batches)
    layer, inputs, y = run(data.take(first, slice(2)))
    plain = (
        isinstance(layer, layers.Dense | Conv | ConvTranspose) and getattr(layer, "groups", 1) == 1
    )
    place = next(place for place, other in found.items() if other is layer)
    keys = [place + name for name in layer.random_weights]
    swap = tf.linalg.matrix_transpose if isinstance(layer, ConvTranspose) else tf.identity

    def rows(values: tf.Tensor) -> tf.Tensor:
        values = targets.move(values, likelihood.axis, -1)
        return tf.cast(tf.reshape(values, [-1, values.shape[-1]]), tf.float64)

    def patches(inputs: tf.Tensor) -> tf.Tensor:
        """The layer's own op under an identity kernel lays out what each output sees."""
        inputs, size = widen(layer.to_channels_last(inputs)), math.prod(shape[:-1])
        identity = swap(tf.reshape(tf.eye(size, dtype=inputs.dtype), [*shape[:-1], size]))
        seen = tf.reshape(layer.linear("kernel", inputs, identity, "BNHWC"), [-1, size])
        return tf.pad(
            tf.cast(seen, tf.float64), [(0, 0), (0, int(layer.use_bias))], constant_values=1
        )

    if plain:
        shape = swap(means[keys[0]]).shape
        parts = [
            tf.reshape(swap(means[keys[0]]), [-1, shape[-1]]),
            *(means[k][None] for k in keys[1:]),
        ]
        matrix = np.float64(tf.concat(parts, 0))
        made, given = np.asarray(patches(inputs)) @ matrix, np.asarray(rows(y))
        linear = layer.activation is keras.activations.linear and made.shape == given.shape
        plain = linear and np.allclose(made, given, 0, 0.02 * np.abs(given).max())
    if not plain:
        raise ValueError(
            "`curvature` must be 'diagonal' unless the outputs are those of one Dense, Conv or "
            f"ConvTranspose layer, with no groups or activation. Received: '{layer.name}' last"
        )
    if full and matrix.size > _MAX_FULL:
        rule = f"be 'kronecker' for over {_MAX_FULL} weights, and the last layer has {matrix.size}"
        raise checks.refuse("curvature", rule, "full")

    @tf.function(autograph=False, reduce_retracing=True)
    def terms(x: Any) -> list[tf.Tensor]:
        _, inputs, y = run(x)
        seen, (d, u) = patches(inputs), likelihood.fisher(tf.cast(y, tf.float64))
        d, u = rows(d), rows(tf.zeros_like(d) if u is None else u)
        if not full:
            outer = tf.linalg.diag(tf.reduce_sum(d, 0)) - tf.matmul(u, u, transpose_a=True)
            return [
                tf.matmul(seen, seen, transpose_a=True),
                outer,
                tf.cast(tf.shape(d)[0], d.dtype),
            ]
        spread = tf.reshape(seen[:, :, None] * u[:, None], [-1, matrix.size])
        blocks = tf.einsum("mi,mjk->kij", seen, seen[:, :, None] * d[:, None])
        return [blocks, tf.matmul(spread, spread, transpose_a=True)]

    sums: Any = itertools.repeat(0)
    for batch in itertools.chain([first], batches):
        new = terms(keras.tree.map_structure(tf.convert_to_tensor, batch))
        sums = [total + np.asarray(term) for total, term in zip(sums, new, strict=False)]
    if full:
        hessian = np.einsum("kij,kl->ikjl", sums[0], np.eye(shape[-1])).reshape(sums[1].shape)
        values, basis = np.linalg.eigh(hessian - sums[1])
    else:
        (a, left), (g, right) = np.linalg.eigh(sums[0] / sums[2]), np.linalg.eigh(sums[1])
        values = np.outer(np.maximum(a, 0), np.maximum(g, 0))

    def rotate(coordinates: Params) -> Params:
        z = np.asarray(coordinates["last"])
        shift = (z @ basis.T).reshape(-1, *matrix.shape) if full else left @ z @ right.T
        kernel = swap(shift[:, : math.prod(shape[:-1])].reshape(-1, *shape))
        return dict(zip(keys, [kernel, shift[:, -1]], strict=False))

    return Curvature({"last": values}, rotate, keys)
