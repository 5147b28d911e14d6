"""The Gauss-Newton curvature of a network's likelihood, for the Laplace approximation."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv import layers
from bayesconv.conversion import namesakes
from bayesconv.layers.convolution import Conv
from bayesconv.layers.linear import LinearLayer
from bayesconv.layers.transposed import ConvTranspose
from bayesconv.likelihoods import Bernoulli, Categorical, targets
from bayesconv.ops.axes import shape_of
from bayesconv.prediction.outputs import Outputs, widen
from bayesconv.runtime import passes, structure, table
from bayesconv.runtime.program import Program
from bayesconv.utils import checks, data
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.noise import Noise
from bayesconv.weights.random_weight import Table
from bayesconv.weights.spec import Params

_MAX_FULL = 10_000


class Curvature(NamedTuple):
    """A curvature in its eigenbasis; `rotate` takes coordinates there to weights."""

    eigenvalues: dict[str, np.ndarray]
    rotate: Callable[[Params], Params]
    keys: list[str]


def diagonal(
    program: Program, outputs: Outputs, free: Table, batches: Iterator[Arrays], seed: tf.Tensor
) -> Curvature:
    """Each example is a draw of its own, so one backward pass gives per-example gradients.

    They are taken along a random probe whose covariance is the likelihood's Fisher information,
    so their squares estimate the Gauss-Newton diagonal without bias.
    """
    entries, keys = program.table_for(free), list(free)
    means = table.means(entries)

    @tf.function(autograph=False)
    def squares(x: Any, first: tf.Tensor) -> list[tf.Tensor]:
        n = data.count(x)
        copies = {key: tf.broadcast_to(mean, [n, *mean.shape]) for key, mean in means.items()}
        with tf.GradientTape() as tape:
            tape.watch(copies)
            own = keras.tree.map_structure(lambda a: a[:, None], x)
            y = passes.run(program, entries, own, copies, n, per_draw=True)
            flat = [widen(output[:, 0]) for output in outputs.flat(y)]
        noise, probes = Noise(seed, "probes", first, n), []
        for likelihood, output in zip(outputs.likelihoods, flat, strict=True):
            d, u = likelihood.fisher(output)
            probe = tf.sqrt(d) * tf.cast(noise.signs(shape_of(output)[1:]), d.dtype)
            total = tf.reduce_sum(probe, likelihood.axis, keepdims=True)
            probes.append(probe if u is None else probe - u * total)
        gradients = tape.gradient(flat, [copies[key] for key in keys], probes, "zero")
        return [
            tf.reduce_sum(tf.square(tf.convert_to_tensor(gradient)), 0) for gradient in gradients
        ]

    totals, seen = {key: np.zeros(means[key].shape) for key in keys}, 0
    for batch in batches:
        tensors = keras.tree.map_structure(tf.convert_to_tensor, batch)
        for key, value in zip(keys, squares(tensors, tf.constant(seen)), strict=True):
            totals[key] += np.asarray(value)
        seen += data.count(batch)
    return Curvature(totals, lambda coordinates: coordinates, keys)


def _as_ours(layer: Network, x: tf.Tensor) -> LinearLayer | None:
    """`layer`, or our namesake of it, if it is one linear op and a bias; built for `x`."""
    if not isinstance(layer, LinearLayer):
        if type(layer) not in namesakes.OURS or layer.lora_enabled:
            return None
        layer = namesakes.ours(layer, posterior="point")
        layer.build(tuple(x.shape))
    plain = isinstance(layer, layers.Dense | Conv | ConvTranspose)
    return layer if plain and getattr(layer, "groups", 1) == 1 else None


def last_layer(
    program: Program, outputs: Outputs, batches: Iterator[Arrays], full: bool
) -> Curvature:
    """The layer is `patches @ matrix`, with the bias as the matrix's last row."""
    if not outputs.single:
        raise checks.refuse("curvature", "be 'diagonal' for several outputs", "last layer")
    (likelihood,), means = outputs.likelihoods, table.means(program.own)
    places = structure.walk(program.net)

    def run(x: Arrays) -> tuple[Network, tf.Tensor, tf.Tensor]:
        """The last linear layer to be called, its inputs, and the network's outputs."""
        calls: list[tuple[Network, tf.Tensor]] = []
        current = Pass(passes.by_weight(program.own, means), needs_gradients=False, calls=calls)
        (y,) = outputs.flat(passes.one_draw(program.net, x, current, seed=tf.zeros(2, tf.int64)))
        linear = [call for call in calls if isinstance(call[0], (LinearLayer, *namesakes.LINEAR))]
        return *(linear or calls)[-1], y

    def rows(values: tf.Tensor) -> tf.Tensor:
        values = targets.move(values, likelihood.axis, -1)
        return tf.cast(tf.reshape(values, [-1, values.shape[-1]]), tf.float64)

    def patches(inputs: tf.Tensor) -> tf.Tensor:
        seen = layer.patches(widen(layer.to_channels_last(inputs)))
        seen = tf.cast(tf.reshape(seen, [-1, seen.shape[-1]]), tf.float64)
        return tf.pad(seen, [(0, 0), (0, int(layer.use_bias))], constant_values=1)

    first = next(batches)
    last, inputs, y = run(keras.tree.map_structure(tf.constant, data.take(first, slice(2))))
    layer: Any = (
        _as_ours(last, inputs) if isinstance(last, (LinearLayer, *namesakes.LINEAR)) else None
    )
    keys = [places[last] + name for name in getattr(layer, "random_weights", ())]
    is_output = layer is not None and all(key in program.whole for key in keys)
    if is_output:
        kernel, *bias = table.means({key: program.whole[key] for key in keys}).values()
        matrix = np.array(tf.concat([layer.as_matrix(kernel), *(b[None] for b in bias)], 0), float)
        made, given = np.asarray(patches(inputs)) @ matrix, np.asarray(rows(y))
        # `Logits` gives log-probabilities, which differ from the layer's by a constant per row.
        undone = (
            isinstance(likelihood, Categorical) and layer.activation is keras.activations.softmax
        )
        if isinstance(likelihood, Categorical):
            made, given = (a - a.mean(-1, keepdims=True) for a in (made, given))
        undone |= (
            isinstance(likelihood, Bernoulli) and layer.activation is keras.activations.sigmoid
        )
        is_output = (
            (undone or layer.activation is keras.activations.linear)
            and made.shape == given.shape
            and np.allclose(made, given, 0, 0.02 * np.abs(given).max())
        )
    if not is_output:
        raise ValueError(
            "`curvature` must be 'diagonal' unless the outputs are those of one Dense, Conv or "
            f"ConvTranspose layer, with no groups or activation. Received: '{last.name}' last"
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
        hessian = np.einsum("kij,kl->ikjl", sums[0], np.eye(matrix.shape[1])).reshape(sums[1].shape)
        values, basis = np.linalg.eigh(hessian - sums[1])
    else:
        (a, left), (g, right) = np.linalg.eigh(sums[0] / sums[2]), np.linalg.eigh(sums[1])
        values = np.outer(np.maximum(a, 0), np.maximum(g, 0))

    def rotate(coordinates: Params) -> Params:
        z = np.asarray(coordinates["last"])
        shift = (z @ basis.T).reshape(-1, *matrix.shape) if full else left @ z @ right.T
        kernel = layer.as_kernel(tf.constant(shift[:, : len(matrix) - layer.use_bias]))
        return dict(zip(keys, [kernel, shift[:, -1]], strict=False))

    return Curvature({"last": values}, rotate, keys)
