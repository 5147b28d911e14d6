"""Moment propagation (Hernández-Lobato and Adams 2015), corrected against real draws."""

import warnings

import keras
import numpy as np

from bayesconv import likelihoods
from bayesconv.engine.functions import posterior_snapshot
from bayesconv.engine.program import Program
from bayesconv.engine.weight_source import DEFAULT_BUDGET
from bayesconv.inference.propagation import agreement, corrections
from bayesconv.interop.copying import Copier
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import stateful, structure, table
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.moments import readout
from bayesconv.predictors.moments.moment_network import MomentNetwork
from bayesconv.predictors.moments.predictor import MomentPredictor
from bayesconv.utils import checks, data
from bayesconv.utils.cache import TRACING
from bayesconv.utils.progress import progress
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.types import Arrays, Data, Network
from bayesconv.weights.noise import as_seed

# The sample holds at most so many examples, and no more than fill one activation of this size.
_EXAMPLES, _ACTIVATION_BYTES, _LEAST_EXAMPLES = 256, 2**24, 4


def moments(
    model: Network,
    x: Data,
    seed: int | None = None,
    *,
    likelihood: LikelihoodArgument | None = None,
    verbose: bool = True,
) -> MomentPredictor:
    """A predictor that carries means and variances through a mean-field network, in one pass.

    That is an approximation. So corrections are fitted against real draws on three quarters of a
    sample of `x`, and the rest shows how well the two agree: see the result's `diagnostics`. It
    warns where they agree badly. An operation without a rule is refused: see `register_moments`.

    Args:
        model: A `BayesianModel`, or its Sequential or Functional network, however it was trained.
        x: Inputs like those to come, without labels. Up to 256 of them are used.
        seed: Fixes the fit.
        likelihood: Needed unless `model` is a `BayesianModel`.
        verbose: Show a progress bar on long runs.
    """
    if isinstance(model, Draws):
        rule = "be the model itself, not its draws; the result has a `calibrate` of its own"
        raise checks.refuse("model", rule, model)
    if likelihood is None:
        if not isinstance(model, structure.NetworkWrapper):
            raise checks.refuse("likelihood", "be given unless `model` is a BayesianModel", None)
        likelihood = model.likelihood
    seed, net = int(as_seed(seed)), structure.unwrap(model)
    table.require_owners(net)
    stateful.refuse(net, "`moments`")
    with TRACING:
        made = MomentNetwork(Copier()(net), Copier()(likelihoods.get(likelihood)))
    program, outputs = made.program, made.outputs
    sample = _sample(program, x)
    outputs.check(trace := program.trace(sample))
    if trace.is_random:
        rule = "have no randomness beside its weights, such as dropout that stays on; use `draw`"
        raise checks.refuse("model", rule, net.name)
    if any(spec.shape.rank < 2 for spec in keras.tree.flatten(trace.outputs)):
        raise checks.refuse("model", "keep the channel axis of each output, even of one", net.name)
    cut = max(data.count(sample) // 4, 1)
    held, fitted = data.take(sample, slice(cut)), data.take(sample, slice(cut, None))
    with TRACING, progress(None, "Fitting moments", verbose) as bar:
        samples = corrections.fit(made.plan, fitted, seed, bar.update)
    specs = keras.tree.flatten(trace.outputs)
    each = outputs.like_leaves(outputs.likelihoods, trace.outputs), specs, samples
    made.readouts = [readout.fit(*parts, seed) for parts in zip(*each, strict=True)]
    return _checked(made, held, seed, verbose)


def _sample(program: Program, x: Data) -> Arrays:
    """Examples in random order; of a stream of several shapes, those of its first."""
    sample, shapes = Reservoir(), None
    for block in data.blocks(x):
        found = [np.shape(a)[1:] for a in keras.tree.flatten(block)]
        if found == (shapes := shapes or found):
            most = _ACTIVATION_BYTES // program.trace(block).activation_bytes
            sample.add(block, min(max(most, _LEAST_EXAMPLES), _EXAMPLES))
    if data.count(sample.rows) < 2:
        raise checks.refuse("x", "hold an example to fit and one to check", "1 example")
    return sample.rows


def _checked(made: MomentNetwork, x: Arrays, seed: int, verbose: bool) -> MomentPredictor:
    """The predictor, with its agreement with real draws on `x`."""
    snapshot = posterior_snapshot(made.program, agreement.DRAWS, seed, DEFAULT_BUDGET)
    both = (fast := MomentPredictor(made)), Draws(made.network, snapshot, made.likelihood)
    predictions = (each.predict_distribution(x, keep_draws=False, verbose=verbose) for each in both)
    found = list(map(agreement.figures, *map(made.outputs.unpack, predictions)))
    fast.diagnostics = made.outputs.named(found)
    if any(map(agreement.is_bad, found)):
        shown = {name: round(value, 3) for name, value in fast.diagnostics.items()}
        warnings.warn(
            f"The moments agree badly with real draws of this network: {shown}. Predict from "
            "`model.draw()` instead.",
            stacklevel=3,
        )
    return fast
