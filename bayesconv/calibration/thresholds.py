"""A threshold for each label, at a chosen sensitivity."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesconv.calibration import conformal
from bayesconv.calibration.conformal import Scores
from bayesconv.calibration.decision import ByClass
from bayesconv.metrics.scores import scored
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction, copies_if_reused
from bayesconv.utils import checks


def _by_label(sensitivity: Any, names: list[Any]) -> np.ndarray:
    """One for each label. A dict or a pandas `Series` is read by its keys."""
    if hasattr(sensitivity, "keys"):
        by_name = {str(name): level for name, level in sensitivity.items()}
        if set(by_name) != set(map(str, names)):
            raise checks.refuse("sensitivity", f"name each of the labels, {names}", list(by_name))
        sensitivity = [by_name[str(name)] for name in names]
    if np.shape(sensitivity) not in ((), (len(names),)):
        raise checks.refuse("sensitivity", f"be one number, or {len(names)} of them", sensitivity)
    levels = np.broadcast_to(np.array(sensitivity, object), len(names))
    return np.array([checks.fraction(level, "sensitivity") for level in levels])


class Thresholds(ByClass):
    """For each label, the highest threshold that finds at least `sensitivity` of its new positives.

    It is the probability of a held-out positive, at the rank that makes this hold on average for
    any number of them. A label is a channel of a Bernoulli, or one class against all the others.

    Args:
        p: The held-out prediction, with one label or one row of labels for each example.
        y: Its labels.
        sensitivity: The least share of positives to flag: one for all labels; or one for each, in
            their order or by their names.
        mask: A weight for each example or each element. Zero leaves a target out.

    Attributes:
        sensitivity: That of each label.
        threshold: For each label, the least probability that is flagged. It gives way by 4e-6 for
            rounding, so probabilities above 0.999996 are not told apart.
        specificity: For each label, the share of its held-out negatives that were not flagged.
        classes: The name of each class, or else its number.
        columns: The name of each label, if a table of them was fitted.

    Raises:
        ValueError: If a label has too few positives: 19 for 0.95. The message says how many.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.linspace(-4, 4, 100).reshape(1, 100, 1)  # One draw, and one label.
        >>> p = bc.Prediction.from_outputs(logits, "bernoulli")
        >>> flag = bc.calibration.Thresholds(p, np.arange(100) >= 30, sensitivity=0.95)
        >>> flag(p[[20, 40]]).tolist()
        [[False], [True]]
    """

    _saved = "sensitivity", "specificity", "_limit"
    _has_positions, _other = False, "ConformalMasks"

    def __init__(
        self,
        p: Prediction,
        y: ArrayLike,
        sensitivity: ArrayLike | Mapping[Any, float] = 0.95,
        *,
        mask: ArrayLike | None = None,
    ) -> None:
        rows, weights = scored(p, y, mask, classes=True)
        super().__init__(p)
        names = channels.names(p)
        self.sensitivity = _by_label(sensitivity, names)
        counts = conformal.example_counts(p, weights)[..., None]
        parts = -p.class_log_probs, rows * counts, (1 - rows) * counts
        scores, positives, negatives = (
            channels.last(p, channels.of_classes(p, a))[:, 0] for a in parts
        )
        groups = list(map(Scores, scores.T, positives.T))
        for name, group, level in zip(names, groups, self.sensitivity, strict=True):
            if group.size < (least := conformal.least_count(level)):
                raise ValueError(
                    f"`sensitivity` needs at least {least} held-out positives of each label. Give "
                    "more examples, or a lower sensitivity for this one. "
                    f"Received: sensitivity={level} with {group.size:g} of the label {name!r}"
                )
        is_reused = bool(copies_if_reused(p))
        each = zip(groups, self.sensitivity, strict=True)
        limits = np.array([one.threshold(level, is_reused) for one, level in each])
        self._limit = conformal.loosened(limits)
        with np.errstate(invalid="ignore"):
            self.specificity = np.sum(negatives * (scores > self._limit), 0) / negatives.sum(0)

    def __call__(self, p: Prediction) -> np.ndarray:
        """Flags each example's labels.

        Args:
            p: A prediction of new examples, from the same predictor.

        Returns:
            Booleans `[n, labels]`. Each class has a column, so of two, `[:, 1]` flags the second.
        """
        return self._flags(p)
