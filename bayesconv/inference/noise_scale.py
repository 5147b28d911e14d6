"""Finds the noise scale that an ordinary regression model never learned."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from bayesconv.calibration import fitting
from bayesconv.engine.snapshot import Snapshot
from bayesconv.likelihoods import Likelihoods
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.utils import data

# Errors below this share of the targets' own deviation count as none.
_EXACT_FIT = 0.01


def is_missing(outputs: Outputs) -> bool:
    return any(each.lacks_scale for each in outputs.likelihoods)


def fitted(
    snapshot: Snapshot, outputs: Outputs, batches: Iterable[data.Batch], in_training: bool = True
) -> Likelihoods:
    """The likelihoods, with each missing scale set to the one that makes the targets likeliest."""
    likelihoods = []
    weights = snapshot.program.net.count_params()
    for rows in fitting.collect([snapshot], outputs, batches):
        likelihood: Any = rows.likelihood
        if likelihood.lacks_scale:
            likelihood = likelihood.calibrated(
                fitting.best_temperature(rows).adjustment.temperature
            )
            spread = rows.targets.std(0 if likelihood.outputs else None)
            is_exact = np.any(likelihood.scale < _EXACT_FIT * spread)
            if in_training and is_exact and weights >= rows.targets.size:
                raise ValueError(
                    "`x` and `y` must show the noise, but the network has learned them by heart. "
                    "Pass held-out examples, as `validation_data` where there is one, or give the "
                    "scale, as in `Gaussian(0.1)`. "
                    f"Received: errors of {np.min(likelihood.scale):.3g}"
                )
        likelihoods.append(likelihood)
    return outputs.pack(likelihoods)


def warn_if_missing(outputs: Outputs, remedy: str) -> None:
    """Warns the caller of a method whose mean and `epistemic` are right without a scale."""
    if is_missing(outputs):
        warnings.warn(
            "The likelihood's noise scale was never fitted, so it stands at 1, and intervals and "
            f"scores will be wrong. {remedy}, or give the scale, as in `Gaussian(0.1)`.",
            stacklevel=3,
        )
