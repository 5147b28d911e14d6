"""The Gauss-Newton curvature of a network's likelihood, from gradients along probes.

A *probe* is a vector shaped like an example's outputs. If the probes' outer products add up to the
likelihood's Fisher information, then those of their gradients add up to the Gauss-Newton matrix.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from bayesconv.engine import example_gradients
from bayesconv.engine.program import Program
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.utils import checks, data
from bayesconv.utils.types import Params, Tensors
from bayesconv.weights.random_weight import Table

_MAX_FULL = 10_000
# An example gets up to so many probes, until the examples have had this many in all. After that one
# each is enough, since the errors of random probes average out.
_MAX_PROBES, _PROBE_BUDGET = 64, 2**15


class WeightedInputs(NamedTuple):
    """Some inputs, and for each likelihood the weight of every number in its outputs."""

    x: Tensors
    weights: list[np.ndarray]


class Block(NamedTuple):
    """The curvature of some weights, in its eigenbasis."""

    eigenvalues: np.ndarray
    # Takes coordinates `[draws] + eigenvalues.shape` to changes of the weights.
    rotate: Callable[[tf.Tensor], Params]


class Summand(Protocol):
    """Sums the curvature of the weights `keys` over batches of examples."""

    keys: list[str]

    def add(self, examples: WeightedInputs) -> None: ...

    def finish(self) -> dict[str, Block]:
        """The blocks, under names that address their noise."""


class Probes:
    """Makes the unit vectors from which `along` makes probes.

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
    """The probe at the outputs `y`: `unit` times a root of the Fisher information."""
    d, u = likelihood.fisher(tf.cast(y, tf.float64))
    change = tf.sqrt(d) * unit
    if u is not None:
        change -= u * tf.reduce_sum(change, likelihood.axis, keepdims=True)
    return tf.cast(change, y.dtype)


def along(outputs: Outputs, flat: list[tf.Tensor], units: list[tf.Tensor]) -> list[tf.Tensor]:
    """The `probe` of each output."""
    return list(map(probe, outputs.likelihoods, flat, units))


def check_full(size: int) -> None:
    if size > _MAX_FULL:
        rule = f"be 'kronecker' for over {_MAX_FULL} weights, and `subset` has {size}"
        raise checks.refuse("curvature", rule, "full")


def full_block(matrix: np.ndarray, unflatten: Callable[[tf.Tensor], Params]) -> Block:
    values, basis = np.linalg.eigh(matrix)
    rotation = tf.constant(basis.T)
    return Block(values, lambda z: unflatten(tf.cast(z, tf.float64) @ rotation))


class PerExample:
    """The diagonal, or the whole matrix, for any variables."""

    def __init__(
        self,
        program: Program,
        outputs: Outputs,
        free: Table,
        seed: int,
        full: bool = False,
        name: str = "full",
    ) -> None:
        self._name = name
        self.keys, self._shapes = list(free), [weight.spec.shape for weight in free.values()]
        self._program, self._outputs, self._full = program, outputs, full
        if full:
            check_full(sum(map(math.prod, self._shapes)))
        self._size = example_gradients.batch_size(program, free)
        self._probes, self._totals = Probes(seed, exact=full, many=full), Totals()

    def _products(self, x: Tensors, units: list[tf.Tensor]) -> list[tf.Tensor]:
        n, probes = data.count(x), partial(along, self._outputs, units=units)
        gradients = example_gradients.at_means(self._program, self._outputs, self.keys, x, probes)
        if not self._full:
            return [tf.reduce_sum(tf.square(gradient), 0) for gradient in gradients]
        return [tf.concat([tf.cast(tf.reshape(g, [n, -1]), tf.float64) for g in gradients], 1)]

    def add(self, examples: WeightedInputs) -> None:
        for start, count in data.spans(data.count(examples.x), self._size):
            part = data.take(examples, slice(start, start + count))
            units = self._probes.units(part)
            terms = [self._program.call(self._products, part.x, u) for u in units]
            if self._full:
                rows = np.concatenate([each for (each,) in terms])
                self._totals.add([rows.T @ rows])
            else:
                self._totals.add(*terms)

    def _unflatten(self, flat: tf.Tensor) -> Params:
        parts = tf.split(flat, list(map(math.prod, self._shapes)), 1)
        each = zip(self.keys, parts, self._shapes, strict=True)
        return {key: tf.reshape(part, [-1, *shape]) for key, part, shape in each}

    def finish(self) -> dict[str, Block]:
        if self._full:
            return {self._name: full_block(self._totals.sums[0], self._unflatten)}
        pairs = zip(self.keys, self._totals.sums, strict=True)
        return {key: Block(total, lambda z, key=key: {key: z}) for key, total in pairs}  # type: ignore[misc]


class Totals:
    """Running float64 sums of a list of arrays."""

    def __init__(self) -> None:
        self.sums: list[np.ndarray] = []

    def add(self, terms: list[tf.Tensor]) -> None:
        self.sums = self.sums or [np.zeros(term.shape) for term in terms]
        for total, term in zip(self.sums, terms, strict=True):
            total += np.asarray(term)
