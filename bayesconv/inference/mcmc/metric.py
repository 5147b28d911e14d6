"""Measures the curvature of a log posterior, from which a sampler takes its steps.

The Gauss-Newton matrix is the mean outer product of gradients along random probes: see
`curvature.gauss_newton`. The probes of one round ride the axis of the chains.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.inference.curvature import gauss_newton
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.layers.base import fold, unfold
from bayesconv.ops import execution
from bayesconv.utils.arrays import widen

# A round is one backward pass, with so many probes on at most so many examples.
_PROBES, _EXAMPLES = 16, 128
# A linear model is measured only at the start, so it gets at least so many rounds. Up to this size
# it gets the whole matrix, which takes 8 probes for each weight.
_LINEAR_ROUNDS, _MOST_DENSE = 16, 256
# To find a linear model's mode, L-BFGS runs so often, for so many passes over the data or a few
# more. Between the runs, the noise scale and the metric are measured anew.
_SEARCHES, _ITERATIONS = 4, 25
# A network's curvature is taken to hold this share of what equal odds for its classes would give.
_UNSURE_SHARE = 1 / 16


class Metric(NamedTuple):
    """Coordinates in which the posterior's deviations are about 1.

    Attributes:
        root: Takes the coordinates to changes of a state: a symmetric matrix, or its diagonal.
        largest: The largest curvature in those coordinates.
        typical: The mean curvature that the examples add, which is also their gradients' variance.
    """

    root: tf.Tensor
    largest: float
    typical: float


def times(values: tf.Tensor, root: tf.Tensor) -> tf.Tensor:
    """Rows of coordinates as changes of a state; or a state's gradients as the coordinates'."""
    return values * root if root.shape.rank == 1 else tf.matmul(values, root)


def value_and_gradient(
    function: Callable[..., tf.Tensor], states: tf.Tensor, *others: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """`function(states, *others)`, and the gradient of each state's value."""
    with tf.GradientTape() as tape:
        tape.watch(states)
        value = function(states, *others)
    return value, tape.gradient(value, states)


class Curvature:
    """The curvature of a log posterior, at any states."""

    def __init__(self, target: LogPosterior, seed: tf.Tensor) -> None:
        self._target, self._random = target, np.random.default_rng(int(seed))
        self._round = execution.current().traced(self._gradients)
        self._piece = execution.current().graph(partial(value_and_gradient, target))

    def _probes(
        self, y: list[tf.Tensor], states: tf.Tensor, rows: tf.Tensor, seed: tf.Tensor
    ) -> list[tf.Tensor]:
        """Changes of the outputs `y` whose outer products add up to the Fisher information."""
        target, likelihoods = self._target, self._target.outputs.likelihoods
        with tf.GradientTape() as tape:
            tape.watch(y)
            params = [one.read_outputs(each) for one, each in zip(likelihoods, y, strict=True)]
            observed = target.data.observe(params, rows)
            total = target.outputs.log_likelihood(params, observed)
        scores, factors = tape.gradient(total, y), target.noise.factors(target.split(states)[-1])

        def probe(index: int, one: Any) -> tf.Tensor:
            shape = tf.concat([[2], tf.shape(y[index])], 0)
            bits = tf.random.stateless_uniform(shape, [seed, index], 0, 2, tf.int64)
            signs, other_signs = tf.unstack(tf.cast(2 * bits - 1, tf.float64), 2)
            if not one.has_closed_form:  # The scores themselves estimate the information.
                return tf.cast(signs, y[index].dtype) * scores[index]
            change = gauss_newton.probe(one, own := fold(y[index]), fold(signs))
            if one.has_classes:
                # Sure classes have next to no curvature, until a step makes them unsure. A linear
                # model's is measured only once, so it gets all that unsure ones have.
                share = 1 if target.is_linear else _UNSURE_SHARE**0.5
                change += share * gauss_newton.probe(one, tf.zeros_like(own), fold(other_signs))
            change = unfold(change, _PROBES)
            change *= tf.sqrt(tf.reduce_max(one.training_weights(observed[index])))
            if index in factors:
                change /= one.with_factors(tf.ones_like(params[index]), factors[index])[..., 1]
            return change

        return [probe(*pair) for pair in enumerate(likelihoods)]

    def _gradients(self, states: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """`[probes, size]`, whose mean outer product is the examples' curvature."""
        target, count = self._target, min(self._target.examples, _EXAMPLES)
        rows = tf.argsort(tf.random.stateless_uniform([target.examples], [seed, -1]))[:count]
        states = tf.gather(states, tf.range(_PROBES) % states.shape[0])
        with tf.GradientTape() as tape:
            tape.watch(states)
            y = list(map(widen, target.outputs.flat(target.run(states, rows))))
        gradients = tape.gradient(y, states, self._probes(y, states, rows, seed))
        return gradients * math.sqrt(target.examples / count)

    def _of_priors(self, states: tf.Tensor) -> np.ndarray:
        """Each entry's curvature beside that of the probes: the priors', and the noise scales'."""
        target, curvatures = self._target, []
        slopes = target.split(value_and_gradient(target.log_prior, states)[1])
        for prior, slope in zip(target.priors.values(), slopes, strict=False):
            # The mean square of a density's slope is its mean curvature.
            precision = prior.precision()
            precision = 1 + np.mean(np.square(slope)) if precision is None else precision
            curvatures.append(np.broadcast_to(precision, prior.spec.shape).ravel())
        # A Gaussian target's Fisher information in the logarithm of its scale is 2.
        return np.concatenate([*curvatures, 2 * target.noise.targets])

    def metric(self, states: tf.Tensor) -> Metric:
        """The metric for chains at the states `[chains, size]`."""
        target = self._target
        is_dense = target.is_linear and target.size <= _MOST_DENSE
        rounds = max(_LINEAR_ROUNDS * target.is_linear, target.size // 2 * is_dense, 1)
        seeds = map(tf.constant, self._random.integers(2**62, size=rounds))
        probed = np.concatenate([self._round(states, seed) for seed in seeds], dtype=float)
        probed, priors = probed / math.sqrt(len(probed)), self._of_priors(states)
        if not np.isfinite(probed).all():
            raise FloatingPointError("The posterior's curvature is not finite at these weights.")
        diagonal = np.square(probed).sum(0)
        if is_dense:
            values, basis = np.linalg.eigh(probed.T @ probed + np.diag(priors))
            root = basis / np.sqrt(np.maximum(values, priors.min())) @ basis.T
            # With 8 probes a weight, the estimate can be as low as (1 - √(1/8))² of the curvature
            # in some direction (Marchenko and Pastur 1967). So the largest is about 2.
            return Metric(tf.constant(root, states.dtype), 2.0, 1.0)
        if not target.is_linear:
            # An idle unit has no curvature now, but may have as much as the others once it wakes.
            parts = target.split(diagonal)
            diagonal = np.concatenate([np.maximum(p, np.sum(p) / max(len(p), 1)) for p in parts])
        probed *= (root := (diagonal + priors) ** -0.5)
        largest = 1 + np.linalg.eigvalsh(probed @ probed.T)[-1]
        return Metric(tf.constant(root, states.dtype), largest, np.square(probed).sum() / len(root))

    def on_all_examples(self, state: tf.Tensor) -> tuple[float, tf.Tensor]:
        """The target's value and gradient at one state, `[1, size]`."""
        pieces = self._target.pieces()
        values, gradients = zip(*(self._piece(state, rows) for rows in pieces), strict=True)
        sizes = list(map(len, pieces))
        gradient = tf.constant(np.average(gradients, 0, sizes), state.dtype)
        return float(np.average(np.ravel(values), 0, sizes)), gradient

    def mode(self, state: tf.Tensor) -> tuple[tf.Tensor, Metric]:
        """For a linear model: the best weights from `[1, size]` on, and the metric there.

        Where the weights can nearly fit the targets exactly, the noise scales are set to the errors
        of a draw. Those at the mode would shrink to nothing.
        """
        from scipy.optimize import minimize

        target, search = self._target, {"jac": True, "options": {"maxiter": _ITERATIONS}}
        is_weight = np.arange(target.size) < target.size - target.noise.size

        def moved(move: np.ndarray, start: tf.Tensor, root: tf.Tensor) -> tf.Tensor:
            return start + times(tf.constant(move[None], root.dtype), root) * is_weight

        def loss(move: np.ndarray, start: tf.Tensor, root: tf.Tensor) -> tuple[float, np.ndarray]:
            value, gradient = self.on_all_examples(moved(move, start, root))
            return -value, -np.asarray(times(gradient * is_weight, root)[0], float)

        for _ in range(_SEARCHES):
            root = self.metric(state).root
            best = minimize(loss, np.zeros(target.size), (state, root), "L-BFGS-B", **search).x
            state = moved(best, state, root)
            apart = self._random.normal(size=target.size) * (target.spare_targets < target.size)
            tried = target.with_likeliest_noise(moved(apart, state, root))
            state = tf.where(is_weight, state, tried)
        return state, self.metric(state)
