"""Measures a regression's errors on some examples, and the share that its weights' noise has."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.interop import workers
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.utils.data import Batch
from bayesconv.utils.types import Strategy
from bayesconv.weights.random_weight import Table

# About so many draws are taken, and at least two of each member.
_DRAWS = 8
# The most rounds of the fixed point that gives the likeliest noise scale.
_ROUNDS = 30


class Errors(NamedTuple):
    """Each output's errors. A likelihood without a location has errors of 1, and no noise.

    Attributes:
        squared: The mean squared error of a member's mean.
        added: The variance that its weights' noise adds.
        params: The likelihood's parameters, `[rounds, members, n, ...]`.
    """

    squared: np.ndarray
    added: np.ndarray
    params: list[tf.Tensor]
    observed: list[Observed]

    @property
    def are_finite(self) -> bool:
        return bool(np.isfinite([self.squared, self.added]).all())


def _parts(params: tf.Tensor, seen: Observed) -> tuple[float, float]:
    loc, weights = np.asarray(params[..., 0], float), np.asarray(seen.weights, float) + 1e-30
    total = np.average(np.square(loc - np.asarray(seen.values)).mean((0, 1)), weights=weights)
    added = np.average(loc.var(0, ddof=1).mean(0), weights=weights)
    return max(total - added, total / _DRAWS**2, 1e-30), added


def measure(program: Program, outputs: Outputs, batch: Batch, strategy: Strategy) -> Errors:
    """The errors on `batch`, always under the same draws, so that measurements can be compared."""
    members = table.members(program.owners) or 1
    snapshot = Snapshot.of_posterior(program, max(_DRAWS // members, 2) * members, seed=0)
    params = outputs.parameters(snapshot(batch.x))
    weights = outputs.under_masks(batch.sample_weight, snapshot.masks(batch.x))
    observed = outputs.observe(params, batch.y, weights)
    params = [tf.reshape(p, [-1, members, *p.shape[1:]]) for p in params]
    each = zip(outputs.likelihoods, params, observed, strict=True)
    with np.errstate(all="ignore"):  # Training reports what is not finite.
        parts = [_parts(p, seen) if one.has_location else (1, 0) for one, p, seen in each]
    squared, added = workers.mean(strategy, parts).T
    return Errors(squared, added, params, observed)


def narrow(bounded: Table, allowed: np.ndarray, errors: Errors) -> float:
    """Keeps the variance that the weights add within `allowed`. Returns the scales' leeway."""
    with np.errstate(divide="ignore"):
        factor = float(np.min(allowed / errors.added)) ** 0.5
    for weight in bounded.values() if factor < 1 else ():
        weight.narrow(factor)
    return factor


def fit_noise(outputs: Outputs, errors: Errors, strategy: Strategy) -> None:
    """Sets each learned noise scale to where the ELBO is highest for these errors."""
    for index, one in enumerate(list[Any](outputs.likelihoods)):
        if not one.learns_scale:
            continue
        loc = tf.reshape(loc := errors.params[index][..., 0], [-1, *loc.shape[2:]])
        for _ in range(_ROUNDS):
            sums = one.squared_errors(one.read_outputs(loc), errors.observed[index])
            (total, weight), old = workers.mean(strategy, sums), np.asarray(one.scale, float)
            one.set_scale(
                new := np.sqrt(np.divide(total, weight, np.array(old**2), where=weight > 0))
            )
            if np.allclose(new, old, 0.02, 0):
                break
