"""Corrections fitted on held-out data: a temperature, and conformal sets, intervals and masks.

A split conformal guarantee needs the held-out and the new examples to be exchangeable. It does not
survive a shift in the data; along a series that drifts, use `AdaptiveIntervals`. It holds on
average over examples, not for each one. Pixels of one image are not exchangeable with those of
another, so per-pixel sets and intervals are approximate; `ConformalMasks` counts by images.
"""

from bayesconv.calibration.adaptive_intervals import AdaptiveIntervals
from bayesconv.calibration.conformal import ConformalIntervals, ConformalMasks, ConformalSets
from bayesconv.calibration.fitting import fit_temperature

__all__ = [
    "AdaptiveIntervals",
    "ConformalIntervals",
    "ConformalMasks",
    "ConformalSets",
    "fit_temperature",
]
