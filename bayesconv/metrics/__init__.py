"""Scores of a `Prediction`.

Each is a mean over elements (examples, time steps or pixels), scored marginally. Targets with the
likelihood's `ignore_label`, or where `mask` is zero, are left out. Any other `mask` is a weight,
and counts as so many copies of its element. A soft label counts as the mixture of its classes.
"""

from bayesconv.metrics.scores import (
    accuracy,
    auroc,
    brier,
    coverage,
    crps,
    ece,
    nll,
    reliability,
    risk_coverage,
    rmse,
)
from bayesconv.metrics.segmentation import (
    dice,
    dice_disagreement,
    expected_dice,
    foreground_ece,
    iou,
)
from bayesconv.metrics.tally import report

__all__ = [
    "accuracy",
    "auroc",
    "brier",
    "coverage",
    "crps",
    "dice",
    "dice_disagreement",
    "ece",
    "expected_dice",
    "foreground_ece",
    "iou",
    "nll",
    "reliability",
    "report",
    "risk_coverage",
    "rmse",
]
