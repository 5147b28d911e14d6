"""Fits a plan's corrections to real draws, from its first node to its last.

The rules take entries as independent, but all positions share a kernel's noise. So each linear
layer and each pooling gets, for every channel, a factor on the variance that it inherits and a
shift.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.inference.propagation.readouts import OutputRows
from bayesconv.likelihoods import targets
from bayesconv.ops import execution
from bayesconv.predictors.moments.nodes import Corrected, Node
from bayesconv.predictors.moments.plan import Plan
from bayesconv.utils import data
from bayesconv.utils.types import Arrays
from bayesconv.weights.noise import Noise
from bayesconv.weights.spec import Moments

# The examples are dealt into batches. In each round one batch meets two new draws and their mirror
# images, so that the errors of the draws average out over the rounds.
_BATCHES, _ROUNDS = 32, 128
# The most channels of an output whose correlations are fitted: their matrix takes 8 MiB.
_MAX_CHANNELS = 1024
# How many numbers of a batch's outputs are kept, to fit their readout. All the rounds' are held.
_KEPT_NUMBERS = 2**11
# Noise has cancelled if, by so many standard errors, less than this share of it is left.
_ERRORS, _CANCELLED = 2, 0.05


def _rows(values: tf.Tensor, axis: int, groups: int = 1) -> tf.Tensor:
    """`[groups of examples, positions, channels]`."""
    values = targets.move(values, axis, -1)
    return tf.reshape(values, [groups, -1, values.shape[-1]])


def _few_rows(rows: tf.Tensor) -> tf.Tensor:
    """A few of the rows `[groups, rows, channels]`, the same in each group."""
    _, count, channels = rows.shape
    chosen = np.random.default_rng(0).permutation(count)[: math.ceil(_KEPT_NUMBERS / channels)]
    return tf.gather(rows, chosen, axis=1)


def _outer_sum(rows: tf.Tensor) -> tf.Tensor:
    """The summed outer products of `[rows, channels]`; empty for too many channels."""
    rows = rows if rows.shape[-1] <= _MAX_CHANNELS else rows[:, :0]
    return tf.matmul(rows, rows, transpose_a=True)


def _measure(
    plan: Plan,
    nodes: list[Corrected],
    joint: list[Corrected],
    x: list[tf.Tensor],
    seed: tf.Tensor,
    sign: tf.Tensor,
) -> tuple[list[Any], list[tf.Tensor], list[tf.Tensor]]:
    """From two draws: the nodes' means and inherited variances; `joint`'s covariances and rows."""

    def run(name: str) -> dict[int, tf.Tensor]:
        noise = Noise(seed, name, 0, 1, plan.dtype)
        normal = functools.cache(lambda weight, shape: sign * noise.normal(shape)[0])
        return plan.run(x, lambda node, inputs: node.drawn(inputs, normal))

    first, second = run("first"), run("second")

    def change(node: Corrected) -> tf.Tensor:
        # The difference of two independent draws has twice the variance of one.
        difference = first[node.inputs[0]] - second[node.inputs[0]]
        return _rows(node.passed_on(difference), node.axis)[0] / math.sqrt(2)

    def mean(node: Corrected) -> tf.Tensor:
        both = first[node.outputs[0]] + second[node.outputs[0]]
        return tf.reduce_mean(_rows(both, node.axis)[0], 0) / 2

    each = [(mean(node), tf.reduce_mean(tf.square(change(node)), 0)) for node in nodes]
    pairs = [
        tf.concat([_few_rows(_rows(y[node.outputs[0]], node.axis)) for y in (first, second)], 0)
        for node in joint
    ]
    return each, [_outer_sum(change(node)) for node in joint], pairs


def _shrunk(errors: np.ndarray) -> np.ndarray:
    """The mean of `[rounds, channels]` for each channel, less what chance would explain.

    This is empirical Bayes: an estimate keeps the share `real / (real + uncertainty)` of its
    distance from the channels' common mean. That mean shrinks towards zero, all the way if it is
    within two standard errors. So an exact rule stays exact.
    """
    each, by_round = errors.mean(0), errors.mean(1)
    common, chance = by_round.mean(), by_round.var() / len(errors)
    uncertainty = (errors - by_round[:, None]).var(0) / len(errors)
    real = max(np.mean((each - common) ** 2 - 2 * uncertainty), 0)
    kept = common * max(1 - _ERRORS**2 * chance / (common**2 + 1e-30), 0)
    return kept + (each - common) * real / (real + uncertainty + 1e-30)


def fit(plan: Plan, x: Arrays, seed: int, tick: Callable[[], Any]) -> list[OutputRows | None]:
    """Sets the corrections, and returns a sample of each output that a random weight reaches."""
    size = math.ceil(data.count(x) / _BATCHES)
    batches = data.count(x) // size
    leaves = plan.in_order(data.to_tensors(data.take(x, slice(batches * size))))
    nodes, outputs = plan.corrected, keras.tree.flatten(plan.outputs)
    sources = [node for node in nodes if node.outputs[0] in outputs]

    traced = execution.current().traced(functools.partial(_measure, plan, nodes, sources))
    rounds, kept = [], []
    covariances: list[Any] = [0.0] * len(sources)
    random = np.random.default_rng(seed)
    for index in range(batches * math.ceil(_ROUNDS / batches) if nodes else 0):
        batch = [a if a is None else a[index % batches * size :][:size] for a in leaves]
        drawn = tf.constant(random.integers(2**62))
        own, mirrored = (traced(batch, drawn, tf.constant(s, plan.dtype)) for s in (1.0, -1.0))
        each, joint = keras.tree.map_structure(
            lambda a, b: np.asarray(a + b, "float64") / 2, own[:2], mirrored[:2]
        )
        kept.append([np.stack(both) for both in zip(own[2], mirrored[2], strict=True)])
        rounds.append(each)
        covariances = [total + new for total, new in zip(covariances, joint, strict=True)]
        tick()
    measured = {node: np.array([each[i] for each in rounds]) for i, node in enumerate(nodes)}

    def by_round(values: tf.Tensor, node: Corrected) -> np.ndarray:
        means = np.asarray(tf.reduce_mean(_rows(values, node.axis, batches), 1), "float64")
        return np.tile(means, [len(rounds) // batches, 1])

    def step(node: Node, inputs: list[Moments]) -> list[Moments]:
        if isinstance(node, Corrected) and node in measured:
            true_mean, true_variance = measured[node].swapaxes(0, 1)
            variance = by_round(node.inherited(inputs[0].variance), node)
            scale = np.maximum(variance.mean(0), 1e-6 * variance.mean() + 1e-30)
            # Where a shared layer's noise cancels, the draws show that none is inherited.
            most = true_variance.mean(0) + _ERRORS * true_variance.std(0) / math.sqrt(len(rounds))
            most = np.where(most < scale * _CANCELLED, most / scale, np.inf)
            node.gain = np.clip(1 + _shrunk((true_variance - variance) / scale), 0, most)
            scale = np.sqrt(np.maximum(true_variance.mean(0), scale))
            mean = by_round(node.moments(inputs)[0].mean, node)
            node.shift = scale * _shrunk((true_mean - mean) / scale)
        return node.moments(inputs)

    values = plan.run(list(map(Moments, leaves)), step)
    samples = {}
    for index, (node, covariance) in enumerate(zip(sources, covariances, strict=True)):
        output, correlation = values[node.outputs[0]], None
        if np.size(covariance):
            most = _outer_sum(tf.sqrt(_rows(output.variance, node.axis)[0]))
            correlation = _correlation(covariance, np.asarray(most, "float64"))
        moments = Moments(*(_few_rows(_rows(each, node.axis, batches)).numpy() for each in output))
        # From [turns, batches, mirror images, the two draws, ...].
        pairs = np.reshape([each[index] for each in kept], [-1, batches, *kept[0][index].shape])
        pairs = pairs.transpose(3, 0, 2, 1, 4, 5).reshape(2, -1, *moments.mean.shape)
        samples[node.outputs[0]] = OutputRows(pairs, moments, correlation)
    return [samples.get(number) for number in outputs]


def _correlation(covariance: np.ndarray, most: np.ndarray) -> np.ndarray:
    """The one correlation for all examples that gives this summed covariance.

    `most` is the sum under a correlation of 1, which is less for channels that are seldom both
    active. It counts as at least 0.1, which bounds how much the covariance's error is magnified.
    """

    def normalised(matrix: np.ndarray) -> np.ndarray:
        scale = np.sqrt(np.diag(matrix)) + 1e-30
        return matrix / scale / scale[:, None]

    correlation = np.clip(normalised(covariance) / np.maximum(normalised(most), 0.1), -1, 1)
    np.fill_diagonal(correlation, 1)
    return correlation
