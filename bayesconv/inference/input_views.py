"""Views of the input as draws (Ashukha et al. 2020; Shanmugam et al. 2021)."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from bayesconv.calibration.by_example import Picked, pick
from bayesconv.calibration.fitting import Fit, is_clearly_better
from bayesconv.engine.snapshot import Snapshot
from bayesconv.inference import subjects
from bayesconv.likelihoods import Likelihood, LikelihoodArgument
from bayesconv.likelihoods.outputs import checked
from bayesconv.metrics.scores import no_target
from bayesconv.network import stateful, structure, table
from bayesconv.ops import execution
from bayesconv.predictors.draws import Draws, under_views
from bayesconv.predictors.predictor import Predictor, adjusted, with_schema
from bayesconv.predictors.sizes import Shapes
from bayesconv.predictors.views import viewed
from bayesconv.predictors.views.candidates import Group, candidates
from bayesconv.predictors.views.view import IDENTITY, Function, View
from bayesconv.utils import checks, data
from bayesconv.utils.progress import Bar, progress
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.types import Arrays, Data, Network, Tensors

# Each view costs a pass. Nine hold the identity and four changes with their opposites.
MOST_VIEWS = 9
# Views are tried under at most so many draws, on at most so many examples and so many numbers.
# These bound the time of the choice, and the memory of its inputs at 256 MiB.
_TRIED_DRAWS, _MOST_EXAMPLES, _MOST_NUMBERS = 4, 4000, 2**26
# A gain of fewer nats than this is rounding, or not worth a pass.
_LEAST_GAIN = 2e-4
# A Bayesian model gets as many draws as the other methods make by default.
_DEFAULT_DRAWS = 32


def _fits(likelihoods: list[Likelihood], each: list[Picked]) -> list[Fit]:
    """Each output's best temperature, scored by the NLL alone: views gain nothing by its prior."""
    fits = map(Picked.fit, each, likelihoods)
    return [replace(fit, score=float(fit.losses.mean())) for fit in fits]


def _nll(fits: list[Fit]) -> float:
    return sum(fit.score for fit in fits)


def takes_tokens(net: Network) -> bool:
    """Whether some input is no quantity, but a number or a text to be looked up."""
    specs = keras.tree.flatten(structure.input_specs(net) or [])
    looks_up = any(isinstance(layer, keras.layers.Embedding) for layer in structure.walk(net))
    return looks_up or not all(spec.dtype.is_floating or spec.dtype == "uint8" for spec in specs)


def suited(net: Network, x: Arrays, outputs: Tensors) -> list[Group]:
    """The groups of views that a network with such inputs and outputs can be tried under."""
    shapes = Shapes(x, viewed.channel_axis(net))
    placed = (spec for spec in keras.tree.flatten(outputs) if viewed.has_positions(shapes, spec))
    sizes = [tuple(spec.shape)[shapes.axes] for spec in placed]
    return [] if takes_tokens(net) else candidates(shapes.sizes, sizes)


def choose(
    likelihoods: list[Likelihood],
    groups: Iterable[Group],
    predict: Callable[[Sequence[View]], list[Picked]],
    most: int,
    bar: Bar,
) -> list[View]:
    """Adds to the identity the group that lowers the NLL most, while that gain is clear.

    `predict` gives each output under some views, with as many draws for each, view by view.
    """
    mixed, tried = predict([IDENTITY]), {}
    draws = mixed[0].params.shape[3]
    for group in groups:
        # Only the identity can stand in for the positions that a view hides.
        predicted = predict([IDENTITY] * any(view.may_hide for view in group) + list(group))
        if all(np.isfinite(each.params).all() for each in predicted):
            tried[group] = [
                p._replace(params=p.params[:, :, :, -draws * len(group) :]) for p in predicted
            ]
        bar.update()
    chosen, now = [IDENTITY], _fits(likelihoods, mixed)

    def beside(group: Group) -> list[Picked]:
        return [a.joined([b]) for a, b in zip(mixed, tried[group], strict=True)]

    while left := [g for g in tried if len(chosen) + len(g) <= most and g[0] not in chosen]:
        fits = {group: _fits(likelihoods, beside(group)) for group in left}
        gains = {g: _nll(now) - _nll(fits[g]) for g in left if is_clearly_better(fits[g], now)}
        if max(gains.values(), default=0) <= _LEAST_GAIN:
            break
        best = max(gains, key=gains.__getitem__)
        chosen, mixed, now = chosen + list(best), beside(best), fits[best]
    return chosen


def _as_draws(
    model: Network | Draws, likelihood: LikelihoodArgument | None, x: Arrays, seed: int | None
) -> Draws:
    if isinstance(model, Draws):
        if likelihood is not None:
            raise checks.refuse("likelihood", "be None beside draws, which have one", likelihood)
        return under_views(model, ())
    if isinstance(model, Predictor):
        raise checks.refuse("model", "be a network or `Draws`, such as a mixture's `parts`", model)
    subject = subjects.prepare(model, likelihood, lambda _: [], x, allow_members=True)
    (program := subject.program).trace(x)
    members = table.members(program.owners) or 1
    count = members * -(-_DEFAULT_DRAWS // members) if program.own else 1
    return subject.draws(Snapshot.of_posterior(program, count, seed))


def _sample(batches: Iterable[data.Batch]) -> data.Batch:
    """The held-out examples, or as many as are needed. A standard error takes at least 20."""
    kept = Reservoir()
    for piece in (piece for batch in batches for piece in batch.split(_MOST_EXAMPLES)):
        kept.add(piece, np.clip(_MOST_NUMBERS // data.numbers(piece.x), 20, _MOST_EXAMPLES))
    return kept.rows


def _user_views(given: Sequence[Function | tuple[Function, Function]]) -> list[Group]:
    pairs: list[Any] = [each if isinstance(each, tuple) else (each, None) for each in given]
    if not all(len(pair) == 2 and callable(pair[0]) for pair in pairs):
        raise checks.refuse("extra", "hold functions, or pairs of one and its inverse", given)
    return [(View(getattr(f, "__name__", "own"), function=f, inverse=back),) for f, back in pairs]


def _picked(
    draws: Draws, batch: data.Batch, run: Callable[[Arrays], list[Tensors]]
) -> list[Picked]:
    """A sample of the targets and their predictions. `run` gives a list of outputs, one a view."""
    outputs, total, parts = draws._outputs, data.count(batch.x), []
    runner = draws._padded(draws._runner)
    draws_held = max(len(draws), 3 * _TRIED_DRAWS)
    size = execution.current().examples_per_block(draws_held, runner.trace(batch.x).output_bytes)
    for index, piece in enumerate(batch.split(size)):
        params = data.concatenate(list(map(outputs.parameters, run(piece.x))))
        weights = outputs.under_masks(piece.sample_weight, runner.masks(piece.x))
        given = zip(outputs.likelihoods, params, *outputs.targets(piece.y, weights), strict=True)
        rows = index * size + np.arange(data.count(piece.x))
        parts.append(
            [pick(k, p.numpy(), checked(k, y, p[0], w), rows, total) for k, p, y, w in given]
        )
    if not all(each.weights.any() for each in data.concatenate(parts)):
        raise no_target()
    return data.concatenate(parts)


def views(
    model: Network | Draws,
    validation_data: Data | tuple,
    likelihood: LikelihoodArgument | None = None,
    *,
    extra: Sequence[Function | tuple[Function, Function]] = (),
    most: int = MOST_VIEWS,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    """Test-time augmentation: draws that each see the input flipped, turned, shifted or scaled.

    Held-out data chooses the views, and fits a temperature or a noise scale. The identity alone is
    a possible result. Per-position outputs are mapped back, and a view has no say at the positions
    that it did not see.

    Args:
        model: A trained Keras model, a `BayesianModel`, or `Draws`. Draws are shared out among the
            views, so the cost is that of the more numerous, and not their product.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, which training never saw.
        likelihood: Needed for an ordinary Keras model.
        extra: More candidates: functions of a batch of inputs, in TensorFlow's ops. For
            per-position outputs give pairs, of which the second takes a batch of outputs back, with
            zeros where the view had none. `load` needs them among its `custom_objects`.
        most: The most views, the identity included.
        seed: Fixes the draws of a Bayesian model.
        verbose: Show a progress bar on long runs.

    Returns:
        Draws whose `diagnostics` hold the names of the `views`, the held-out `nll` with them, and
        the `nll_without`.

    Raises:
        ValueError: If the likelihood is missing, or `validation_data` has no targets.

    References:
        Ashukha et al. (2020). Pitfalls of in-domain uncertainty estimation and ensembling in deep
        learning.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((8, 1)), keras.layers.Conv1D(2, 3, padding="same")])
        >>> x = np.random.default_rng(0).normal(size=(40, 8, 1))
        >>> draws = bc.inference.views(net, (x, x[..., 0] > 0), "categorical")
        >>> draws.diagnostics["nll"] <= draws.diagnostics["nll_without"]
        True
    """
    most, own = checks.integer(most, "most"), _user_views(extra)
    is_arrays = isinstance(validation_data, tuple | list)
    schema = subjects.schema_of(model, *validation_data[:2] if is_arrays else ())  # type: ignore[index]
    batch = _sample(subjects.validation_batches(validation_data, schema))
    plain = _as_draws(model, likelihood, batch.x, seed)
    stateful.refuse(net := plain._runner.program.net, "views")
    batch = batch._replace(x=structure.with_channel(net, batch.x))
    likelihoods, axis = plain._outputs.likelihoods, viewed.channel_axis(net)
    (few := copy.copy(plain))._runner = plain._runner.part(0, min(len(plain), _TRIED_DRAWS))

    def predict(each: Sequence[View]) -> list[Picked]:
        def run(x: Arrays) -> list[Tensors]:
            y = viewed.through(each, [few] * len(each), axis, x)
            spans = data.spans(len(few) * len(each), len(few))
            return [data.take(y, slice(start, start + count)) for start, count in spans]

        return _picked(plain, batch, run)

    def scored(draws: Draws) -> list[Fit]:
        return _fits(likelihoods, _picked(draws, batch, lambda x: [draws(x)]))

    before = scored(plain)
    one = data.take(plain(data.take(batch.x, slice(1))), 0)
    groups = suited(net, batch.x, one) + own
    with progress(len(groups), "Trying views", verbose) as bar:
        chosen = choose(likelihoods, groups, predict, most, bar)
    result = under_views(plain, chosen)
    # The choice had every draw see every view, which the result does not.
    if _nll(after := scored(result) if chosen[1:] else before) >= _nll(before):
        chosen, result, after = [IDENTITY], plain, before
    each = [
        old._replace(temperature=np.multiply(old.temperature, fit.adjustment.temperature).tolist())
        for old, fit in zip(plain._adjustments.each, after, strict=True)
    ]
    result = with_schema(adjusted(result, each), schema)
    names = [view.name for view in chosen]
    result.diagnostics |= {"views": names, "nll": _nll(after), "nll_without": _nll(before)}
    return result
