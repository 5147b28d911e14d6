"""Ranks predictors by their NLL on held-out examples (Vehtari et al. 2017)."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from bayesconv.metrics.scores import scored
from bayesconv.prediction.prediction import Prediction, Predictions
from bayesconv.predictors.diagnostics import as_table
from bayesconv.predictors.predictor import Predictor
from bayesconv.utils import checks
from bayesconv.utils.types import Arrays


class Comparison(list[dict[str, Any]]):
    """A list of rows, which prints as a table."""

    def __repr__(self) -> str:
        return as_table([{key: key for key in self[0]}, *self]) if self else "[]"


def held_out_of(name: str, given: Predictor, y: Arrays, mask: Any) -> list[tuple[Any, ...]]:
    """Each output's `held_out`, with its part of the mask and of `y`, which must be its targets."""
    if given.held_out is None:
        raise checks.refuse("x", f"hold held-out inputs, since {name!r} has no `held_out`", None)
    outputs = given._outputs
    each = list(zip(outputs.unpack(given.held_out), *outputs.targets(y, mask), strict=True))
    for (p, own, weights), fitted in zip(
        each, outputs.targets(given.held_out_targets, None)[0], strict=True
    ):
        if len(own) != len(p) or not np.allclose(
            *(p.observe(a, weights)[0] for a in (own, fitted))
        ):
            rule = f"be the targets that {name!r} was fitted to, or of its `validation_data`"
            raise checks.refuse("y", rule, "other targets")
    return each


def _predicted(
    name: str, given: Any, x: Arrays | None, y: Arrays, mask: Any
) -> list[tuple[Any, ...]]:
    if not isinstance(given, Predictor):
        if not all(isinstance(each, Prediction) for each in keras.tree.flatten(given)):
            raise checks.refuse("candidates", "hold predictors or predictions", {name: given})
        return _parts(given, y, mask)
    if x is None:
        return held_out_of(name, given, y, mask)
    return _parts(given.predict_distribution(x, verbose=False), y, mask)


def _parts(p: Predictions, *others: Any) -> list[tuple[Any, ...]]:
    """Each output's prediction, with its part of the others."""
    if isinstance(p, Prediction):
        return [(p, *others)]
    keys: Any = p if isinstance(p, Mapping) else range(len(p))
    return [(p[k], *(None if each is None else each[k] for each in others)) for k in keys]


def _totals(p: Prediction, y: ArrayLike, mask: ArrayLike | None) -> np.ndarray:
    """`[2, n]`: each example's weighted NLL and its weight, as shares of the whole weight."""
    weights = scored(p, y, mask)[1]
    both = np.stack([-p.log_prob(y, mask=mask) * weights, weights])
    return both.reshape(2, len(p), -1).sum(2) / weights.sum()


def compare(
    candidates: Mapping[str, Predictor | Predictions],
    y: Arrays,
    *,
    x: Arrays | None = None,
    mask: Arrays | None = None,
) -> Comparison:
    """Ranks networks or methods by their NLL on held-out examples, as ArviZ's `compare` does.

    Args:
        candidates: By name, predictors or their predictions of the same examples.
        y: The targets.
        x: Their inputs, which no candidate trained on. Without it, the results of `bayesconv.fit`
            are scored by their `held_out`, and `y` is the targets that they were fitted to.
        mask: A weight per example or per element. Zero ignores a target.

    Returns:
        A dict for each candidate, best first: its `name`; its `nll` per target, summed over any
        outputs; its `difference` from the best; and the `standard_error` of that, over examples. A
        difference of under two standard errors may be chance.

    Raises:
        ValueError: If the candidates predict other examples or other kinds of target.

    References:
        Vehtari et al. (2017). Practical Bayesian model evaluation using leave-one-out
        cross-validation and WAIC.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> sure, unsure = np.log([[[[0.9, 0.1]] * 3], [[[0.6, 0.4]] * 3]])
        >>> both = {"sure": sure, "unsure": unsure}
        >>> both = {k: bc.Prediction.from_outputs(v, "categorical") for k, v in both.items()}
        >>> [row["name"] for row in bc.compare(both, [0, 0, 1])]
        ['unsure', 'sure']
    """
    if not isinstance(candidates, Mapping) or not candidates:
        raise checks.refuse("candidates", "be a dict from a name to a predictor", candidates)
    parts = {k: _predicted(k, v, x, y, mask) for k, v in candidates.items()}
    kinds = {k: [(p.is_classification, len(p)) for p, *_ in each] for k, each in parts.items()}
    if len(set(map(tuple, kinds.values()))) > 1:
        rule = "predict the same examples, and all give classes or all give values"
        raise checks.refuse("candidates", rule, {k: each[0][0] for k, each in parts.items()})
    totals = {k: np.stack([_totals(*part) for part in each], 1) for k, each in parts.items()}
    names = sorted(totals, key=lambda name: totals[name][0].sum())

    def row(name: str) -> dict[str, Any]:
        (losses, weights), best = totals[name], totals[names[0]][0]
        gaps = losses - best if name != names[0] else np.zeros_like(losses)
        # A weighted mean is a ratio of two sums over the examples. To first order its error is the
        # sum of each example's gap, less that example's share of the whole gap.
        residuals = (gaps - weights * gaps.sum(1, keepdims=True)).sum(0)
        count = np.count_nonzero(weights.sum(0))
        error = np.sqrt(np.square(residuals).sum() * count / (count - 1 or np.nan))
        figures = {"nll": losses.sum(), "difference": gaps.sum(), "standard_error": error}
        return {"name": name} | {key: float(value) for key, value in figures.items()}

    return Comparison(map(row, names))
