"""Moment propagation (Hernández-Lobato and Adams 2015), corrected against real draws."""

import warnings
from functools import partial

import keras
import numpy as np

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.inference import agreement, subjects
from bayesconv.inference.propagation import corrections, readouts
from bayesconv.interop.copying import Copier
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import stateful, structure, table
from bayesconv.ops import execution
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.moments.plan import Plan
from bayesconv.predictors.moments.predictor import MomentPredictor
from bayesconv.predictors.predictor import with_schema
from bayesconv.utils import checks, data
from bayesconv.utils.cache import TRACING
from bayesconv.utils.progress import progress
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.types import Arrays, Data, Network
from bayesconv.weights.noise import as_seed

# The sample holds at most so many examples, and no more than fill one activation of this size,
# since the fit takes it in one pass. It has at least three to fit and one to check.
_EXAMPLES, _ACTIVATION_BYTES, _LEAST_EXAMPLES = 256, 2**24, 4
# The draws that check the result serve one call, so they are made a few at a time and not held.
_BUDGET = 2**26


@execution.full_precision
def moments(
    model: Network,
    x: Data,
    seed: int | None = None,
    *,
    likelihood: LikelihoodArgument | None = None,
    verbose: bool = True,
) -> MomentPredictor:
    """Makes a predictor that carries means and variances through a network, in one pass.

    That is an approximation. So corrections are fitted against real draws on three quarters of a
    sample of `x`, and the rest shows how well the two agree: see the result's `diagnostics`. It
    warns where they agree badly. An operation without a rule is refused: see `register_moments`.

    Args:
        model: A `BayesianModel`, or its Sequential or Functional network, however it was trained.
        x: Inputs like those to come, without labels. Up to 256 of them are used.
        seed: Fixes the fit.
        likelihood: Needed unless `model` is a `BayesianModel`.
        verbose: Show a progress bar on long runs.

    Returns:
        A predictor with the methods of `Draws`.

    Raises:
        ValueError: If an operation has no rule, or the network has other randomness than its
            weights.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> fast = bc.inference.moments(bc.BayesianModel(net), x, seed=0)
        >>> fast.predict_distribution(x).epistemic.shape
        (100,)
    """
    if isinstance(model, Draws):
        rule = "be the model itself, not its draws; the result has a `calibrate` of its own"
        raise checks.refuse("model", rule, model)
    likelihoods = subjects.likelihood_of(model, likelihood)
    seed, net = int(as_seed(seed)), structure.unwrap(model)
    table.require_owners(net)
    stateful.refuse(net, "`moments`")
    (plan := Plan(Copier()(net))).add_corrections(likelihoods)
    program, outputs = Program(net), Outputs(net, likelihoods)
    schema = subjects.schema_of(model, x)
    sample = _sample(program, schema.arranged(x)[0])
    outputs.check((trace := program.trace(sample)).heads)
    if trace.is_random:
        rule = "have no randomness beside its weights, such as dropout that stays on; use `draw`"
        raise checks.refuse("model", rule, net.name)
    specs = keras.tree.flatten(trace.outputs)
    if any(spec.shape.rank < 2 for spec in specs):
        raise checks.refuse("model", "keep the channel axis of each output, even of one", net.name)
    cut = max(data.count(sample) // 4, 1)
    held, fitted = data.take(sample, slice(cut)), data.take(sample, slice(cut, None))
    with TRACING, progress(None, "Fitting moments", verbose) as bar:
        samples = corrections.fit(plan, fitted, seed, bar.update)
    read = list(map(partial(readouts.fit, seed=seed), outputs.by_leaf(), specs, samples))
    fast = MomentPredictor(plan, likelihoods, read)
    real = Draws(net, Snapshot.of_posterior(program, agreement.DRAWS, seed, _BUDGET), likelihoods)
    figures = agreement.figures(fast, real, held, verbose)
    fast.diagnostics = outputs.named(figures)
    if any(map(agreement.is_bad, figures)):
        shown = {name: round(value, 3) for name, value in fast.diagnostics.items()}
        warnings.warn(
            f"The moments agree badly with real draws of this network: {shown}. Predict from "
            "`model.draw()` instead.",
            stacklevel=2,
        )
    return with_schema(fast, schema)


def _sample(program: Program, x: Data) -> Arrays:
    """Examples in random order; of a stream of several shapes, only those of the first shape."""
    sample, shapes = Reservoir(), None
    for block in data.blocks(x):
        own = [np.shape(a)[1:] for a in keras.tree.flatten(block)]
        if own == (shapes := shapes or own):
            most = program.batch_size(program.trace(block), _ACTIVATION_BYTES, _EXAMPLES)
            sample.add(block, max(most, _LEAST_EXAMPLES))
    if data.count(sample.rows) < 2:
        raise checks.refuse("x", "hold an example to fit and one to check", "1 example")
    return sample.rows
