"""Corrections fitted on held-out data: a temperature, and sets, intervals, masks and thresholds.

A split conformal guarantee needs the held-out and the new examples to be exchangeable. It does not
survive a shift in the data; along a series that drifts, use `AdaptiveIntervals`. It holds on
average over examples, not for each one. Pixels of one image are not exchangeable with those of
another, so per-pixel sets and intervals are approximate; `ConformalMasks` counts by images.
"""

from bayesconv.calibration.adaptive_intervals import AdaptiveIntervals
from bayesconv.calibration.fitting import fit_temperature
from bayesconv.calibration.intervals import ConformalIntervals
from bayesconv.calibration.masks import ConformalMasks
from bayesconv.calibration.sets import ConformalSets
from bayesconv.calibration.thresholds import Thresholds

__all__ = [
    "AdaptiveIntervals",
    "ConformalIntervals",
    "ConformalMasks",
    "ConformalSets",
    "Thresholds",
    "fit_temperature",
]
