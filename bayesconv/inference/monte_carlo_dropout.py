"""Monte Carlo dropout (Gal and Ghahramani 2016)."""

import warnings

import numpy as np

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import WeightSource
from bayesconv.inference import noise_scale, subjects
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import dropout as masks
from bayesconv.network import structure, table
from bayesconv.predictors.draws import Draws
from bayesconv.utils import limits
from bayesconv.utils.types import Network
from bayesconv.weights.noise import as_seed


def dropout(
    model: Network,
    likelihood: LikelihoodArgument | None = None,
    draws: int = 32,
    seed: int | None = None,
) -> Draws:
    """Draws in which a trained model's own dropout stays on, with one set of masks each.

    That covers Keras's dropout layers, and the dropout inside its recurrent and attention layers.
    All else runs as at inference, so batch normalisation uses its stored statistics.

    Args:
        model: A trained stock model. A Bayesian one has its weights drawn too.
        likelihood: Needed unless `model` is a `BayesianModel`.
        draws: How many draws.
        seed: Fixes the masks.
    """
    count, seed = limits.draws(draws), int(as_seed(seed))
    subject = subjects.prepare(model, likelihood, lambda _: [], allow_members=True)
    places = masks.places(subject.network)
    program = Program(subject.network, places)
    specs = structure.input_specs(subject.network)
    trace = None if specs is None else program.trace(specs)
    if not (places if trace is None else trace.is_random):
        raise ValueError(
            "`model` must call a dropout layer, or a recurrent or attention layer with dropout, "
            f"whatever `training` is. Received: '{model.name}', whose draws would all be equal"
        )
    if trace is not None and (idle := places - set(trace.called)):
        names = [x.name for x, place in structure.walk(subject.network).items() if place in idle]
        warnings.warn(
            f"The model does not call {names} at inference, so their dropout stays off. Call them "
            "whatever `training` is, and hand them the flag.",
            stacklevel=2,
        )
    noise_scale.warn_if_missing(subject.outputs, "Call `calibrate` on the result")
    snapshot = Snapshot.take(program, WeightSource.drawing(program.own, count, seed), seed=seed)
    origin = np.arange(count) % (table.members(program.owners) or 1)
    return Draws(subject.network, snapshot, subject.likelihood, origin=origin)
