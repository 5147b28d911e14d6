"""Curvatures that use a linear layer's structure.

A layer's Gauss-Newton matrix is about `A ⊗ G` (Martens and Grosse 2015). `A` is the mean outer
product of its patches. `G` is the summed outer product, over examples and positions, of the probes'
gradients at its outputs. This is exact where those gradients do not depend on the patch or on other
positions. The eigenvalues of `A ⊗ G` are the products of the two factors' eigenvalues.
"""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.inference.curvature import gauss_newton
from bayesconv.inference.curvature.gauss_newton import Block, Summand, Terms, WeightedInputs
from bayesconv.inference.curvature.linear_views import LinearView
from bayesconv.interop.patching import patched
from bayesconv.likelihoods import targets
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network.links import IN_PLACE, source_of
from bayesconv.utils import data
from bayesconv.utils.arrays import widen
from bayesconv.utils.types import Params, Tensors
from bayesconv.weights.current_pass import Call

# A factor with more rows than the first is worked out in float32, which is quicker. One with more
# than the second is kept as a diagonal: its sums would take over 512 MiB.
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


def _patches(view: LinearView, calls: list[Call]) -> tf.Tensor:
    (inputs,) = (call.inputs for call in calls if call.layer is view.layer)
    return view.patches(widen(inputs))


def _patch_terms(
    view: LinearView, calls: list[Call], outputs: Outputs, weights: list[tf.Tensor]
) -> Terms:
    """The weighted sum of the patches' outer products, and the sum of their weights.

    A patch has the weight of the outputs at its own position, or else of its whole example.
    """
    patches, shares = _patches(view, calls), []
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
    return {f"A {view.name}": _outer_sum(weighted), f"weight {view.name}": tf.reduce_sum(share)}


def _eigen(factor: np.ndarray) -> tuple[np.ndarray, tf.Tensor | None]:
    if factor.ndim == 2:
        return factor, None
    from scipy.linalg import eigh

    dtype = "float64" if factor.shape[-1] <= _PRECISE_ROWS else "float32"
    values, bases = zip(*(eigh(each.astype(dtype), driver="evd") for each in factor), strict=True)
    return np.maximum(values, 0, dtype="float64"), tf.constant(np.array(bases, "float32"))


def _block(view: LinearView, sums: Terms) -> Block:
    a, left = _eigen(sums[f"A {view.name}"] / (sums[f"weight {view.name}"] or 1))
    g, right = _eigen(sums[f"G {view.name}"])

    def rotate(z: tf.Tensor) -> Params:
        # Not `matmul`: before TensorFlow 2.22, oneDNN corrupts memory on `[d,1,i,j] @ [1,j,k]`.
        z = z if left is None else tf.einsum("gij,dgjk->dgik", left, z)
        return view.weights(z if right is None else tf.einsum("dgij,gkj->dgik", z, right))

    return Block(a[:, :, None] * g[:, None], rotate)


def layers(program: Program, outputs: Outputs, views: list[LinearView], seed: int) -> Summand:
    """The Kronecker factors of linear layers that are called once each."""
    probes = gauss_newton.Probes(seed, exact=True)

    def of_patches(x: Tensors, weights: list[tf.Tensor]) -> list[Terms]:
        _, calls = program.calls(x)
        return [_patch_terms(view, calls, outputs, weights) for view in views]

    def of_gradients(x: Tensors, units: list[tf.Tensor]) -> Terms:
        before: list[list[tf.Tensor]] = [[] for _ in views]
        tape = tf.GradientTape(watch_accessed_variables=False)
        with tape, contextlib.ExitStack() as stack:
            for view, noted in zip(views, before, strict=True):
                stack.enter_context(_noting_activations(view.layer, tape, noted))
            y = list(map(widen, outputs.flat(program.calls(x)[0])))
        along = list(map(gauss_newton.probe, outputs.likelihoods, y, units))
        return {
            f"G {view.name}": _outer_sum(view.by_group(tf.convert_to_tensor(gradient)))
            for view, (gradient,) in zip(
                views, tape.gradient(y, before, along, "zero"), strict=True
            )
        }

    def terms(examples: WeightedInputs) -> Iterator[Terms]:
        yield from program.call(of_patches, *examples)
        for units in probes.units(examples):
            yield program.call(of_gradients, examples.x, units)

    return Summand(terms, lambda sums: {view.name: _block(view, sums) for view in views})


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


def output_layer(program: Program, outputs: Outputs, view: LinearView, full: bool) -> Summand:
    """A layer whose outputs are the network's: its curvature needs no probes and no gradients.

    A patch `p` whose outputs have the Fisher information `diag(d) - u u'` adds exactly
    `p p' ⊗ diag(d) - (p ⊗ u) (p ⊗ u)'`. The first part is one block for each output.
    """
    (likelihood,), (_, size, channels) = outputs.likelihoods, view.shape
    if full:
        gauss_newton.check_full(size * channels)

    def of_batch(x: Tensors, weights: list[tf.Tensor]) -> Terms:
        y, calls = program.calls(x)
        d, u = likelihood.fisher(tf.cast(outputs.flat(y)[0], tf.float64))
        weighted = d * weights[0], tf.zeros_like(d) if u is None else u * tf.sqrt(weights[0])
        d, u = (tf.reshape(targets.move(a, likelihood.axis, -1), [-1, channels]) for a in weighted)
        if not full:
            fisher = tf.linalg.diag(tf.reduce_sum(d, 0)) - tf.matmul(u, u, transpose_a=True)
            return _patch_terms(view, calls, outputs, weights) | {f"G {view.name}": fisher[None]}
        p = tf.cast(tf.reshape(_patches(view, calls), [-1, size]), tf.float64)
        spread = tf.reshape(p[:, :, None] * u[:, None], [-1, size * channels])
        by_output = tf.einsum("mi,mjk->kij", p, p[:, :, None] * d[:, None])
        return {"of d": by_output, "of u": tf.matmul(spread, spread, transpose_a=True)}

    def unflatten(flat: tf.Tensor) -> Params:
        return view.weights(tf.reshape(flat, [-1, *view.shape]))

    def blocks(sums: Terms) -> dict[str, Block]:
        if not full:
            return {"last": _block(view, sums)}
        of_d = np.einsum("kij,kl->ikjl", sums["of d"], np.eye(channels)).reshape(sums["of u"].shape)
        return {"last": gauss_newton.full_block(of_d - sums["of u"], unflatten)}

    return Summand(lambda examples: iter([program.call(of_batch, *examples)]), blocks)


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
