"""Finds the noise scale that an ordinary regression model never learned."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from bayesconv.calibration import fitting
from bayesconv.engine.snapshot import Snapshot
from bayesconv.inference.subjects import Subject
from bayesconv.utils import data

# Errors below this share of the targets' deviation count as none, from a network that has a weight
# for each target. Such a noise scale would make every interval far too narrow.
_EXACT_FIT = 0.01


def is_missing(subject: Subject) -> bool:
    return any(each.lacks_scale for each in subject.outputs.likelihoods)


def fit(
    subject: Subject, snapshot: Snapshot, batches: Iterable[data.Batch], in_training: bool = True
) -> None:
    """Gives the subject likelihoods in which each missing scale makes the targets likeliest."""
    likelihoods = []
    for rows in fitting.collect([snapshot], subject.outputs, batches):
        likelihood: Any = rows.likelihood
        if likelihood.lacks_scale:
            factor = fitting.best_temperature(rows).adjustment.temperature
            likelihood = likelihood.calibrated(factor)
            spread = rows.targets.std(0 if likelihood.outputs else None)
            is_exact = np.any(likelihood.scale < _EXACT_FIT * spread)
            if in_training and is_exact and subject.network.count_params() >= rows.targets.size:
                raise ValueError(
                    "`x` and `y` must show the noise, but the network has learned them by heart. "
                    "Pass held-out examples, as `validation_data` where there is one, or give the "
                    "scale, as in `Gaussian(0.1)`. "
                    f"Received: errors of {np.min(likelihood.scale):.3g}"
                )
        likelihoods.append(likelihood)
    subject.likelihood = subject.outputs.pack(likelihoods)


def warn_if_missing(subject: Subject, remedy: str) -> None:
    """Warns the caller of a method whose mean and `epistemic` are right without a scale."""
    if is_missing(subject):
        warnings.warn(
            "The likelihood's noise scale was never fitted, so it stands at 1, and intervals and "
            f"scores will be wrong. {remedy}, or give the scale, as in `Gaussian(0.1)`.",
            stacklevel=3,
        )
