"""The Gauss-Newton curvature of a network's likelihood, from gradients along probes.

A *probe* is a vector shaped like an example's outputs. If the probes' outer products add up to the
likelihood's Fisher information, then those of their gradients add up to the Gauss-Newton matrix.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.engine import example_gradients
from bayesconv.engine.program import Program
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.utils import checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Array, Params, Tensors
from bayesconv.weights.random_weight import Table

# A full matrix of this size takes 800 MB, and its eigenvectors as much again.
_MAX_FULL = 10_000
# Each probe costs a backward pass. An example gets up to so many, until the examples have had the
# budget in all. Then one each is enough, since the errors of random probes average out.
_MAX_PROBES, _PROBE_BUDGET = 64, 2**15

# Arrays under their names: one batch's share in a curvature, or the float64 sums over all batches.
Terms = dict[str, Array]


class WeightedInputs(NamedTuple):
    """Some inputs, and for each likelihood the weight of every number in its outputs."""

    x: Tensors
    weights: list[np.ndarray]


class Block(NamedTuple):
    """The curvature of some weights, in its eigenbasis."""

    eigenvalues: np.ndarray
    # Takes coordinates `[draws] + eigenvalues.shape` to changes of the weights.
    rotate: Callable[[tf.Tensor], Params]


class Summand(NamedTuple):
    """The curvature of some weights, as a sum over batches of examples."""

    terms: Callable[[WeightedInputs], Iterator[Terms]]
    # Takes the summed terms to blocks, under names that address their noise.
    blocks: Callable[[Terms], dict[str, Block]]


def summed(
    summands: list[Summand], batches: Iterable[WeightedInputs], verbose: bool
) -> dict[str, Block]:
    """The blocks of all the summands, from one pass over the examples."""
    sums: Terms = {}
    with progress(None, "Laplace", verbose) as bar:
        for examples in batches:
            for terms in (each for summand in summands for each in summand.terms(examples)):
                for name, term in terms.items():
                    total = sums.setdefault(name, np.zeros(term.shape))
                    total += np.asarray(term)
            bar.update(data.count(examples.x))
    return {name: block for summand in summands for name, block in summand.blocks(sums).items()}


class Probes:
    """Makes vectors whose outer products add up to the identity, for `probe` to scale.

    Args:
        seed: Fixes the random ones.
        exact: Take one vector for each output where there are few, which leaves no error.
        many: Otherwise take as many random ones as the budget allows, rather than one.
    """

    def __init__(self, seed: int, *, exact: bool, many: bool = False) -> None:
        self._random, self._used = np.random.default_rng(seed), 0
        self._exact, self._many = exact, many

    def units(self, examples: WeightedInputs) -> Iterator[list[np.ndarray]]:
        n, sizes = data.count(examples.x), [each[0].size for each in examples.weights]
        has_budget = self._used < _PROBE_BUDGET
        is_exact = self._exact and has_budget and sum(sizes) <= _MAX_PROBES
        count = sum(sizes) if is_exact else _MAX_PROBES if self._many and has_budget else 1
        self._used += n * count
        for index in range(count):
            if is_exact:
                units = np.tile(np.eye(count)[index], (n, 1))
            else:
                units = self._random.choice([-1, 1], (n, sum(sizes))) / math.sqrt(count)
            parts = zip(np.split(units, np.cumsum(sizes)[:-1], 1), examples.weights, strict=True)
            yield [part.reshape(weights.shape) * np.sqrt(weights) for part, weights in parts]


def probe(likelihood: Likelihood, y: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
    """The probe at the outputs `y`: `unit` times a root `B` of the Fisher information.

    That is `diag(d) - u u'`, where `u` is zero, or equals `d` and sums to 1. In both cases
    `B = diag(√d) - u √d'` has this `B B'`.
    """
    d, u = likelihood.fisher(tf.cast(y, tf.float64))
    change = tf.sqrt(d) * unit
    if u is not None:
        change -= u * tf.reduce_sum(change, likelihood.axis, keepdims=True)
    return tf.cast(change, y.dtype)


def check_full(size: int) -> None:
    if size > _MAX_FULL:
        rule = f"be 'kronecker' for over {_MAX_FULL} weights, and `subset` has {size}"
        raise checks.refuse("curvature", rule, "full")


def full_block(matrix: np.ndarray, unflatten: Callable[[tf.Tensor], Params]) -> Block:
    values, basis = np.linalg.eigh(matrix)
    rotation = tf.constant(basis.T)
    return Block(values, lambda z: unflatten(tf.cast(z, tf.float64) @ rotation))


def per_example(
    program: Program, outputs: Outputs, free: Table, seed: int, full: bool, name: str = "full"
) -> Summand:
    """The diagonal, or the whole matrix, for any variables, from each example's own gradient."""
    if full:
        check_full(table.size(free))
    size, probes = example_gradients.batch_size(program, free), Probes(seed, exact=full, many=full)

    def of_probe(x: Tensors, units: list[tf.Tensor]) -> list[tf.Tensor]:
        """Each key's summed squared gradients; for the whole matrix, its `[n, size]` gradients."""
        gradients = example_gradients.at_means(
            program, outputs, free, x, lambda y: list(map(probe, outputs.likelihoods, y, units))
        )
        n = data.count(x)
        return [tf.reshape(g, [n, -1]) if full else tf.reduce_sum(g * g, 0) for g in gradients]

    def terms(examples: WeightedInputs) -> Iterator[Terms]:
        for start, count in data.spans(data.count(examples.x), size):
            part = data.take(examples, slice(start, start + count))
            by_probe = [program.call(of_probe, part.x, units) for units in probes.units(part)]
            if full:
                rows = np.concatenate([np.hstack(each) for each in by_probe], dtype=float)
                yield {name: rows.T @ rows}
            else:
                yield from (dict(zip(free, each, strict=True)) for each in by_probe)

    def unflatten(flat: tf.Tensor) -> Params:
        shapes = [weight.spec.shape for weight in free.values()]
        each = zip(free, tf.split(flat, list(map(math.prod, shapes)), 1), shapes, strict=True)
        return {key: tf.reshape(part, [-1, *shape]) for key, part, shape in each}

    def blocks(sums: Terms) -> dict[str, Block]:
        if full:
            return {name: full_block(sums[name], unflatten)}
        return {key: Block(sums[key], lambda z, key=key: {key: z}) for key in free}  # type: ignore[misc]

    return Summand(terms, blocks)
