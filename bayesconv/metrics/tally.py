"""The usual scores together, of one prediction or of a stream of labelled batches."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesconv.metrics import by_class, scores, segmentation
from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import checks


class Tally:
    """Sums over the elements of any number of predictions, from which the scores follow."""

    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._sums: dict[str, Any] = collections.defaultdict(int)

    def add(self, p: Prediction, y: Any, mask: Any) -> None:
        values, weights, _ = p.observe(y, mask)
        if not (count := weights.sum(dtype=float)):
            return
        sums = self._sums
        sums["count"] += count
        if p.is_classification:
            means: Any = scores.accuracy, scores.nll, scores.brier
            _, confidence, hits = scores.binned(p, y, mask, scores.BINS)
            sums["gaps"] += confidence - hits
        else:
            means = scores.nll, scores.coverage
            sums["crps"] += count * scores.crps(p, y, mask=mask, verbose=self._verbose)
            sums["squares"] += count * scores.rmse(p, y, mask=mask) ** 2
        for score in means:
            sums[score.__name__] += count * score(p, y, mask=mask)
        if p.is_classification and p.mean.ndim > 2:
            sums["overlaps"] += segmentation.overlaps(p, values, weights).sum(1)
            gaps, size = segmentation.gaps(p, values, weights)
            sums["foreground_gaps"] += gaps
            sums["foreground"] += size

    def result(self) -> dict[str, float]:
        if not (sums := self._sums):
            raise scores.no_target()

        def means(*names: str) -> dict[str, float]:
            return {name: float(sums[name] / sums["count"]) for name in names}

        if "squares" in sums:
            rmse = math.sqrt(sums["squares"] / sums["count"])
            return {"rmse": rmse} | means("nll", "crps", "coverage")
        ece = float(np.abs(sums["gaps"]).sum() / sums["count"])
        metrics = means("accuracy", "nll") | {"ece": ece} | means("brier")
        if "overlaps" not in sums:
            return metrics
        return metrics | {
            "dice": float(segmentation.overlap_score(*sums["overlaps"], is_dice=True)),
            "iou": float(segmentation.overlap_score(*sums["overlaps"], is_dice=False)),
            "foreground_ece": segmentation.gap_score(sums["foreground_gaps"], sums["foreground"]),
        }


def report(
    p: Prediction | Mapping[str, Prediction],
    y: ArrayLike | Mapping[str, ArrayLike],
    *,
    mask: ArrayLike | Mapping[str, ArrayLike] | None = None,
    per_class: bool = False,
    verbose: bool = True,
) -> dict[str, Any]:
    """Computes the usual scores together.

    Args:
        p: A prediction, or a dict of them for several outputs.
        y: The targets; for a dict of predictions, a dict with the same keys.
        mask: A weight for each example or each element. Zero leaves a target out.
        per_class: Add the entry `per_class`, which `pandas.DataFrame` takes. By the name of each
            class or label it holds its `count`; its `rate`, or share of the targets, beside its
            `mean_probability`; and its `ece`, `auroc` and `nll`. One that cannot be had is NaN.
        verbose: Show a progress bar on long runs.

    Returns:
        The scores by name, or a dict of such reports. Classes give `accuracy`, `nll`, `ece` and
        `brier`, and with a label at each position also `dice`, `iou` and `foreground_ece`. A
        regression gives `rmse`, `nll`, `crps` and `coverage`, that of the 90% interval.

    Raises:
        ValueError: If `y` does not fit `p`, or holds no target.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> sorted(bc.metrics.report(p, [0, 1, 1]))
        ['accuracy', 'brier', 'ece', 'nll']
    """
    if isinstance(p, Mapping):
        if not isinstance(y, Mapping):
            raise checks.refuse("y", f"be a dict with the keys of `p`, {list(p)}", type(y))
        masks = mask if isinstance(mask, Mapping) else dict.fromkeys(p, mask)
        wanted = {name: per_class and getattr(p[name], "is_classification", False) for name in p}
        return {
            name: report(
                one, y[name], mask=masks.get(name), per_class=wanted[name], verbose=verbose
            )
            for name, one in p.items()
        }
    if isinstance(y, Mapping) or isinstance(mask, Mapping):
        raise checks.refuse("p", "be a dict of predictions where `y` or `mask` is a dict", p)
    scores.require(p)
    (tally := Tally(verbose)).add(p, y, mask)
    if not per_class:
        return tally.result()
    each = {label.name: label.scores() for label in by_class.labels(p, y, mask)}
    return tally.result() | {"per_class": each}
