"""Widens the default priors where the units of the data call for large weights."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.engine import passes
from bayesconv.engine.program import Program
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.ops import execution
from bayesconv.utils import data
from bayesconv.utils.types import Tensors
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.priors import Normal
from bayesconv.weights.random_weight import RandomWeight

# The default prior is this much wider than common weights, and so is left alone up to this factor.
_SLACK = 4.0


class Size(NamedTuple):
    """The root mean square of some values, and their standard deviation within a channel."""

    rms: float
    deviation: float


def size_of(values: np.ndarray, weights: np.ndarray, axis: int) -> Size:
    """The size of values `[n, ...]` with their channels on `axis`."""
    values, weights = np.asarray(values, float), np.broadcast_to(weights, np.shape(values)) + 1e-30
    others = tuple(a for a in range(values.ndim) if a == 0 or a != axis % values.ndim)
    centre = np.average(values, others, weights, keepdims=True)
    return Size(*(np.average(a**2, weights=weights) ** 0.5 for a in (values, values - centre)))


def _ratio(wanted: float, actual: float) -> float:
    """Outputs that start at zero tell nothing of what the weights have to be."""
    return wanted / actual if actual > 0 else wanted


def _needs(likelihood: Likelihood, params: tf.Tensor, seen: Observed) -> tuple[float, float]:
    """The factor by which the outputs have to grow, and the size of what biases have to add."""
    if not likelihood.has_location:
        spread = np.asarray(params, float).std(0).mean()
        return _ratio(1.0, spread * (spread > 1e-6 * np.abs(params).max())), 1.0
    weights = np.asarray(seen.weights)
    wanted, actual = (size_of(a, weights, likelihood.axis) for a in (seen.values, params[..., 0]))
    deviation = actual.deviation if actual.deviation > 1e-6 * actual.rms else actual.rms
    growth = max(_ratio(wanted.rms, actual.rms), _ratio(wanted.deviation, deviation))
    return growth, max(wanted.rms, actual.rms)


def measure(
    program: Program, outputs: Outputs, batch: data.Batch, step_size: int | None = None
) -> tuple[float, float]:
    """The factors by which each kernel has to grow, and the size that a bias may need.

    Large examples are run any `step_size` at a time, to take no more memory than a training step.
    """
    means = passes.by_weight(program.own, table.first_means(program.own))

    def run(part: data.Batch) -> Tensors:
        current, x = Pass(means, needs_gradients=False), data.to_tensors(part.x)
        return passes.one_draw(program.net, x, current, seed=tf.zeros(2, tf.int64), training=True)

    room = execution.current().training_fold_bytes
    size = max(room // program.trace(batch.x).activation_bytes, step_size or data.count(batch.x))
    # As in training, since a batch normalisation has no statistics yet; and as under XLA.
    with execution.without_kernel():
        y = data.concatenate(list(map(run, batch.split(size))))
    params = outputs.parameters(passes.stack([y]))
    observed = outputs.observe(params, batch.y, batch.sample_weight)
    each = [
        _needs(k, p[0], o) for k, p, o in zip(outputs.likelihoods, params, observed, strict=True)
    ]
    growth, offset = np.nan_to_num(np.max(each, 0), nan=1, posinf=1)
    depth = sum(len(w.spec.shape) > 1 for w in table.trainable(program.whole).values())
    return growth ** (1 / max(depth, 1)), offset


def beyond_slack(factor: float) -> float:
    """`factor`, or 1 where the default sizes will do."""
    return factor if factor > _SLACK else 1.0


def is_default(weight: RandomWeight) -> bool:
    """Whether the user left the weight's prior to us."""
    prior = weight.prior
    if prior is None or not hasattr(weight, "units"):
        return True
    return isinstance(prior, Normal) and prior.get_config() == Normal(relative=True).get_config()


def widen(program: Program, growth: float, offset: float) -> None:
    """Sets the units of the priors from what `measure` found."""
    for key, mean in table.means(program.own).items():
        if (weight := program.own[key]).prior is not None:
            needed = offset if weight.spec.is_bias else growth
            unit = beyond_slack(max(needed, float(tf.sqrt(tf.reduce_mean(tf.square(mean))))))
            weight.units.set(prior=max(unit, weight.units.read()[0]))
