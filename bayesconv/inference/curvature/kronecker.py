"""Curvatures that use a linear layer's structure.

That of one layer is about `A ⊗ G` (Martens and Grosse 2015). `A` is the mean outer product of its
patches, and `G` the sum, over examples and positions, of that of the probes' gradients at its
outputs. This is exact where those gradients do not depend on the patch or on other positions.
"""

import contextlib

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.inference.curvature import gauss_newton
from bayesconv.inference.curvature.gauss_newton import Block, Probes, Totals, WeightedInputs
from bayesconv.inference.curvature.linear_views import LinearView
from bayesconv.interop.patching import patched
from bayesconv.likelihoods import Likelihood, targets
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network.links import IN_PLACE, source_of
from bayesconv.utils import data
from bayesconv.utils.arrays import widen
from bayesconv.utils.types import Tensors

# A factor with more rows than the first is worked out in float32; than the second, as a diagonal.
_PRECISE_ROWS, _MAX_ROWS = 1024, 8192


def _outer_sum(rows: tf.Tensor) -> tf.Tensor:
    """For each group, the sum of the outer products of `[groups, ..., size]`."""
    groups, size = rows.shape[0], rows.shape[-1]
    rows = tf.reshape(
        tf.cast(rows, "float64" if size <= _PRECISE_ROWS else "float32"), [groups, -1, size]
    )
    if size > _MAX_ROWS:
        return tf.reduce_sum(tf.square(rows), 1)
    return tf.matmul(rows, rows, transpose_a=True)


def _patch_terms(
    view: LinearView, inputs: tf.Tensor, outputs: Outputs, weights: list[tf.Tensor]
) -> list[tf.Tensor]:
    """The weighted sum of the patches' outer products, and the sum of their weights.

    A patch has the weight of the outputs at its own position, or else of its whole example.
    """
    patches, shares = view.patches(widen(inputs)), []
    positions = patches.shape[1:-1]
    for likelihood, each in zip(outputs.likelihoods, weights, strict=True):
        share = tf.reduce_mean(each, likelihood.axis) if each.shape.rank > 1 else each
        if share.shape != positions:
            share = tf.reduce_mean(share, range(1, share.shape.rank))
            # A network may move a time axis into the batch, and the examples are then unknown.
            share = share if share.shape == positions[:1] else tf.ones(positions[:1], share.dtype)
            share = tf.reshape(share, [-1] + [1] * (positions.rank - 1))
        shares.append(tf.broadcast_to(share, tf.shape(patches)[1:-1]))
    share = tf.add_n(shares)
    weighted = patches * tf.cast(tf.sqrt(share), patches.dtype)[..., None]
    return [_outer_sum(weighted), tf.reduce_sum(share)]


def _eigen(factor: np.ndarray) -> tuple[np.ndarray, tf.Tensor | None]:
    if factor.ndim == 2:
        return factor, None
    from scipy.linalg import eigh

    dtype = "float64" if factor.shape[-1] <= _PRECISE_ROWS else "float32"
    values, bases = zip(*(eigh(each.astype(dtype), driver="evd") for each in factor), strict=True)
    return np.maximum(values, 0, dtype="float64"), tf.constant(np.array(bases, "float32"))


def _block(view: LinearView, patches: np.ndarray, weight: float, gradients: np.ndarray) -> Block:
    (a, left), (g, right) = _eigen(patches / (weight or 1)), _eigen(gradients)

    def rotate(z: tf.Tensor) -> dict[str, tf.Tensor]:
        # Not `matmul`: before TensorFlow 2.22, oneDNN corrupts memory on `[d,1,i,j] @ [1,j,k]`.
        z = z if left is None else tf.einsum("gij,dgjk->dgik", left, z)
        return view.weights(z if right is None else tf.einsum("dgij,gkj->dgik", z, right))

    return Block(a[:, :, None] * g[:, None], rotate)


class Layers:
    """The Kronecker factors of linear layers that are called once each."""

    def __init__(
        self, program: Program, outputs: Outputs, views: list[LinearView], seed: int
    ) -> None:
        self.keys = [key for view in views for key in view.keys]
        self._program, self._outputs, self._views = program, outputs, views
        self._probes, self._totals = Probes(seed, exact=True), (Totals(), Totals())

    def _patch_terms(self, x: Tensors, weights: list[tf.Tensor]) -> list[tf.Tensor]:
        _, calls = self._program.calls(x)
        terms: list[tf.Tensor] = []
        for view in self._views:
            (inputs,) = (call.inputs for call in calls if call.layer is view.layer)
            terms += _patch_terms(view, inputs, self._outputs, weights)
        return terms

    def _gradient_terms(self, x: Tensors, units: list[tf.Tensor]) -> list[tf.Tensor]:
        before: list[list[tf.Tensor]] = [[] for _ in self._views]
        tape = tf.GradientTape(watch_accessed_variables=False)
        with tape, contextlib.ExitStack() as stack:
            for view, noted in zip(self._views, before, strict=True):
                stack.enter_context(_noting_activations(view.layer, tape, noted))
            flat = list(map(widen, self._outputs.flat(self._program.calls(x)[0])))
        gradients = tape.gradient(
            flat, before, gauss_newton.along(self._outputs, flat, units), "zero"
        )
        return [
            _outer_sum(view.by_group(tf.convert_to_tensor(gradient)))
            for view, (gradient,) in zip(self._views, gradients, strict=True)
        ]

    def add(self, examples: WeightedInputs) -> None:
        self._totals[0].add(self._program.call(self._patch_terms, *examples))
        for units in self._probes.units(examples):
            self._totals[1].add(self._program.call(self._gradient_terms, examples.x, units))

    def finish(self) -> dict[str, Block]:
        patches, gradients = (totals.sums for totals in self._totals)
        factors = zip(self._views, patches[::2], patches[1::2], gradients, strict=True)
        return {view.keys[0]: _block(view, a, float(weight), g) for view, a, weight, g in factors}


def _noting_activations(
    layer: keras.Layer, tape: tf.GradientTape, noted: list[tf.Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Watches what the layer hands to its activation, which no call of a layer shows."""
    activation = layer.activation

    def noting(values: tf.Tensor) -> tf.Tensor:
        noted.append(tf.identity(values))
        tape.watch(noted[-1])
        return activation(noted[-1])

    return patched(layer, "activation", noting)


class OutputLayer:
    """A layer whose outputs are the network's: its curvature needs no probes and no gradients."""

    def __init__(self, program: Program, outputs: Outputs, view: LinearView, full: bool) -> None:
        self.keys, self._view, self._full = view.keys, view, full
        self._program, self._outputs, self._totals = program, outputs, Totals()
        if full:
            gauss_newton.check_full(view.shape[1] * view.shape[2])

    def _products(self, x: Tensors, weights: list[tf.Tensor]) -> list[tf.Tensor]:
        y, calls = self._program.calls(x)
        (likelihood,), (y,), view = self._outputs.likelihoods, self._outputs.flat(y), self._view
        (inputs,) = (call.inputs for call in calls if call.layer is view.layer)
        d, u = likelihood.fisher(tf.cast(y, tf.float64))
        u = tf.zeros_like(d) if u is None else u * tf.sqrt(weights[0])
        d, u = _rows(likelihood, d * weights[0]), _rows(likelihood, u)
        if not self._full:
            fisher = tf.linalg.diag(tf.reduce_sum(d, 0)) - tf.matmul(u, u, transpose_a=True)
            return [*_patch_terms(view, inputs, self._outputs, weights), fisher[None]]
        seen = tf.cast(tf.reshape(view.patches(widen(inputs)), [-1, view.shape[1]]), tf.float64)
        spread = tf.reshape(seen[:, :, None] * u[:, None], [-1, view.shape[1] * view.shape[2]])
        blocks = tf.einsum("mi,mjk->kij", seen, seen[:, :, None] * d[:, None])
        return [blocks, tf.matmul(spread, spread, transpose_a=True)]

    def add(self, examples: WeightedInputs) -> None:
        self._totals.add(self._program.call(self._products, *examples))

    def finish(self) -> dict[str, Block]:
        view, sums = self._view, self._totals.sums
        if not self._full:
            return {"last": _block(view, sums[0], float(sums[1]), sums[2])}
        matrix = np.einsum("kij,kl->ikjl", sums[0], np.eye(view.shape[2])).reshape(sums[1].shape)

        def unflatten(flat: tf.Tensor) -> dict[str, tf.Tensor]:
            return view.weights(tf.reshape(flat, [-1, *view.shape]))

        return {"last": gauss_newton.full_block(matrix - sums[1], unflatten)}


def _rows(likelihood: Likelihood, values: tf.Tensor) -> tf.Tensor:
    values = targets.move(values, likelihood.axis, -1)
    return tf.reshape(values, [-1, values.shape[-1]])


def is_output(program: Program, outputs: Outputs, view: LinearView, x: Tensors) -> bool:
    """Whether one call of the layer makes the network's outputs, with nothing but a link between.

    Equal values would not show it, since an activation may be linear on these inputs alone.
    """
    likelihood = outputs.likelihoods[0]
    # `Logits` gives log-probabilities, which differ from the layer's by a constant per row.
    is_softmax = likelihood.link_op == "Softmax" and likelihood.axis == -1
    passing = [*IN_PLACE, "LogSoftmax"] if is_softmax else IN_PLACE

    def look(x: Tensors) -> bool:
        noted: list[tf.Tensor] = []
        with tf.GradientTape() as tape, _noting_activations(view.layer, tape, noted):
            (y,) = outputs.flat(program.calls(x)[0])
        return len(noted) == 1 and source_of(y, passing) is source_of(noted[0], passing)

    fits = view.shape[0] == 1 and likelihood.axis == (1 if view.is_channels_first else -1)
    return fits and program.inspect(look, x, data.count(x))
