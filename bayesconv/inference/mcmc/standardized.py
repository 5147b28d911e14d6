"""The posterior that the samplers take: in standard units, where the default priors need those."""

import keras
import numpy as np

from bayesconv.conversion import scaling, starts
from bayesconv.inference import subjects
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.interop.copying import Copier
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import structure, table
from bayesconv.training import units
from bayesconv.utils.types import Arrays, Network

# The most inputs of a linear regression that is solved to see whether it suits the prior. The
# cost of solving it grows with their square.
_MOST_COLUMNS = 256


def _is_far_from_standard(layer: Network | None) -> bool:
    if layer is None:
        return False
    scales = np.array([scale for scale in layer.scale if scale] or [1.0])
    return units.beyond_slack(np.abs([*layer.shift, *scales, *1 / scales]).max()) > 1


def _suits_the_prior(target: LogPosterior) -> bool:
    """Whether this is a linear regression whose weights a standard normal prior can reach.

    Under that prior, a least-squares weight has a variance of 1 plus its squared standard error.
    """
    (likelihood, *others), (x, y, _) = target.outputs.likelihoods, target.batch
    if others or not likelihood.has_location or not target.is_linear:
        return False
    *inputs, y = (np.reshape(a, [len(a), -1]) for a in keras.tree.flatten([x, y]))
    if sum(a.shape[1] for a in inputs) >= min(len(y) - 1, _MOST_COLUMNS):
        return False
    design = np.hstack([*inputs, np.ones([len(y), 1])], dtype=float)
    inverse = np.linalg.pinv(design)
    weights = inverse @ y
    noise = np.square(y - design @ weights).sum(0) / (len(y) - design.shape[1])
    variances = 1 + np.square(inverse).sum(1)[:, None] * noise
    ratio = np.max(np.abs(weights) / np.sqrt(variances))
    return bool(np.isfinite(ratio)) and units.beyond_slack(ratio) == 1


def _is_trained(net: Network) -> bool:
    if not (owners := table.owners(net)):
        return any(origin.is_kernel for origin in starts.given_weights(net))
    entries = table.entries(owners)
    return any(
        np.any(mean) for key, mean in table.means(entries).items() if entries[key].spec.is_bias
    )


def _afresh(ordinary: Network) -> Network:
    random = np.random.default_rng(0)
    for origin in starts.origins(copy := Copier()(ordinary)).values():
        if origin.variable.trainable:
            origin.variable.assign(origin.afresh(random))
    return copy


def posterior(
    model: Network,
    x: Arrays,
    y: Arrays,
    likelihood: LikelihoodArgument | None,
    sample_weight: Arrays | None = None,
    *,
    needs_start: bool = False,
    learns_priors: bool = False,
) -> LogPosterior:
    """The model's log posterior; on standardised data, if the data's sizes are far from 1.

    The model stays in the data's own units if it has a prior of the user's, or is a linear
    regression that suits the default one. So does a trained model, if it is Bayesian or the sampler
    `needs_start` from its weights. Frozen layers keep their inputs.
    """
    plain = LogPosterior(model, x, y, likelihood=likelihood, sample_weight=sample_weight)
    net, batch, program = structure.unwrap(model), plain.batch, plain.data.program
    is_trained = _is_trained(net)
    if not all(map(units.is_default, plain.data.free.values())) or (
        is_trained and (needs_start or table.owners(net))
    ):
        return plain
    resolved = plain.outputs.pack(plain.outputs.likelihoods)
    own = _afresh(net) if is_trained and not table.owners(net) else Copier()(net)
    subject = subjects.prepare(own, resolved, subjects.unfrozen, batch.x)
    outputs = subject.outputs.of(subject.program.trace(batch.x).heads)
    observed = scaling.observed(program, plain.outputs, batch)
    before = scaling.direct_layers(scaling.of_inputs(program, batch.x))
    is_frozen = starts.has_frozen_layers(net)
    before = [None] * len(before) if is_frozen else before
    after, likelihoods = scaling.of_outputs(subject.network, before, outputs, batch.x, observed)
    # Under learned priors a linear model suits any targets, and its weights keep their meaning.
    needed = before if learns_priors and plain.is_linear else before + after
    if not any(map(_is_far_from_standard, needed)):
        return plain
    if not learns_priors and not is_frozen and _suits_the_prior(plain):
        return plain
    wrapped, options = scaling.wrapped(subject.network, before, after), outputs.pack(likelihoods)
    target = LogPosterior(wrapped, *batch[:2], likelihood=options, sample_weight=sample_weight)
    target.schema, target.is_standardized = plain.schema, True
    return target
