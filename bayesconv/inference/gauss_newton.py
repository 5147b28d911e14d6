"""The Laplace approximation, with Gauss-Newton curvature."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv import checks, data, layers, network, passes, structure, targets
from bayesconv.context import Pass
from bayesconv.draws import Draws
from bayesconv.engine import Engine, progress
from bayesconv.heads import Heads, widen
from bayesconv.inference import common
from bayesconv.layers.convolution import Conv
from bayesconv.layers.transposed import ConvTranspose
from bayesconv.noise import Noise, as_seed
from bayesconv.ops.axes import shape_of
from bayesconv.sources import DEFAULT_BUDGET, bytes_per_draw
from bayesconv.spec import Params
from bayesconv.structure import Layer

_MAX_FULL = 10_000


class _Curvature(NamedTuple):
    """A curvature in its eigenbasis; `rotate` takes coordinates there to weights."""

    eigenvalues: dict[str, np.ndarray]
    rotate: Callable[[Params], Params]
    keys: list[str]


def laplace(
    model: Layer,
    x: Any,
    *,
    likelihood: Any = None,
    curvature: str = "kronecker",
    prior_precision: float | None = None,
    draws: int = 32,
    seed: int | None = None,
    dataset_size: int | None = None,
    batch_size: int = 128,
    verbose: bool = True,
) -> Draws:
    """Draws from a Gaussian around the trained weights, which are taken as the posterior's mode.

    The outputs are linear in the last layer, so its draws run through the network as they are.
    Draws over all layers run through the network linearised about the mode: that is the model
    whose posterior this is, and the real network would underfit (Immer et al. 2021).

    Args:
        model: A trained stock model, a network of our layers, or a `BayesianModel`.
        x: The training inputs: arrays or a batched dataset. The curvature needs no labels.
        likelihood: Needed unless `model` is a `BayesianModel`. A noise scale is used as it is.
        curvature: `"kronecker"` or `"full"` over the last layer, or `"diagonal"` over all.
        prior_precision: Of a zero-mean Gaussian prior, which replaces the layers' own. By default
            the one of highest marginal likelihood; it is in the result's `diagnostics`.
        draws: How many draws.
        seed: Fixes them, and the random probes of the diagonal.
        dataset_size: Where `x` is a sample of the training data, the size of the whole.
        batch_size: Examples per step.
        verbose: Show a progress bar on long runs.
    """
    from scipy.optimize import brentq

    diagonal = (
        checks.one_of(curvature, "curvature", ["kronecker", "full", "diagonal"]) == "diagonal"
    )
    net, likelihood = common.prepare(model, likelihood, last=None if diagonal else 1)
    heads, means = Heads(net, likelihood), network.mean_weights(net)
    size, sizes = checks.integer(batch_size, "batch_size"), []
    if diagonal:
        size = max(1, min(size, DEFAULT_BUDGET // (32 * bytes_per_draw(Engine.of(net).weights))))

    def batches() -> Iterator[Any]:
        with progress(None, "Laplace", verbose) as bar:
            for block in data.blocks(x):
                heads.check(block)
                for start, count in data.spans(data.count(block), size):
                    yield data.take(block, slice(start, start + count))
                    sizes.append(count)
                    bar.update(count)

    if diagonal:
        found = _diagonal(net, heads, means, batches(), as_seed(seed))
    else:
        found = _last_layer(net, heads, means, batches(), curvature == "full")
    factor = (checks.optional_integer(dataset_size, "dataset_size") or sum(sizes)) / sum(sizes)
    values = {name: np.maximum(v, 0) * factor for name, v in found.eigenvalues.items()}
    if prior_precision is None:
        norm = sum(np.square(np.float64(means[key])).sum() for key in found.keys)

        def slope(log_precision: float) -> float:
            """That of the log marginal likelihood, which is concave in `log_precision`."""
            precision = math.exp(log_precision)
            return sum((v / (v + precision)).sum() for v in values.values()) - precision * norm

        bounded = slope(-20) > 0 > slope(20)
        prior_precision = math.exp(
            brentq(slope, -20, 20) if bounded else math.copysign(20, slope(0))
        )
    precision = checks.positive(prior_precision, "prior_precision")
    scales = {name: tf.cast((v + precision) ** -0.5, "float32") for name, v in values.items()}

    def deviations(noise_of: Callable[[str], Noise]) -> Params:
        return found.rotate({k: s * noise_of(k).normal(list(s.shape)) for k, s in scales.items()})

    source = common.gaussian_draws(net, means, deviations, draws, seed)
    result = common.as_draws(net, source, likelihood, means if diagonal else None)
    result.diagnostics["prior_precision"] = precision
    return result


def _diagonal(net: Layer, heads: Heads, means: Params, batches: Any, seed: tf.Tensor) -> _Curvature:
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
    return _Curvature(totals, lambda coordinates: coordinates, keys)


def _last_layer(net: Layer, heads: Heads, means: Params, batches: Any, full: bool) -> _Curvature:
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

    return _Curvature({"last": values}, rotate, keys)
