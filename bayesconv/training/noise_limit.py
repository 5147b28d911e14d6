"""How much noise the weights of a regression may have.

The bound on a posterior's scales suits data of size 1. In other units, or where the targets hold
little noise, the weights' noise can be many times the errors that the network would make without
it. So the bounds follow the errors, for as long as those can be trusted.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.training import units
from bayesconv.training.errors import Errors, narrow
from bayesconv.weights.random_weight import Table

# The weights' noise may add this share to the squared errors with each pass over the data, up to
# the second share. A network that has learned nothing yet gets the first.
_SHARE_PER_PASS, _MOST_SHARE = 0.01, 0.25
# Errors over this share of the targets' deviation are those of such a network.
_UNTRAINED = 0.9
# After so many passes, falling errors may only mean that the network is memorising its data.
_HONEST_PASSES = 10
# If by then they are under this share of the deviation, little is left to memorise, and the limit
# goes on following them. The further they are over it, the further they may fall without it.
_LITTLE_LEFT = 0.3
# Under this share, the noise's own share falls in proportion: it would bias so close a fit.
_NEARLY_EXACT = 0.08

# What the first `fit` found, and later ones go on from. `docs/formats.md` lists the entries.
Record = dict[str, np.ndarray]


def first_record(deviation: np.ndarray, errors: Errors, growth: float) -> Record:
    """The record of a first `fit`, whose kernels have to grow by the factor `growth`."""
    first = np.sqrt(errors.squared)
    is_untrained = first > _UNTRAINED * deviation
    # Adam's steps do not grow with the weights, and it is slow too where large terms must cancel.
    slowness = np.maximum(growth, np.sqrt(first / deviation))
    return {
        "passes": np.zeros(()),
        "deviation": deviation,
        "first_errors": first,
        "honest_errors": np.where(is_untrained, first, np.inf),
        "slowness": np.where(slowness > 2, slowness, 1),
        "room": np.array(units.beyond_slack(growth) if is_untrained.all() else 1.0),
    }


def narrow_converted(bounded: Table, errors: Errors) -> None:
    """Narrows a converted network's first scales, which know nothing of the data."""
    narrow(bounded, _MOST_SHARE * errors.squared, errors)


def _share_of_bound(weight: Any, examples: int) -> float:
    """The weight's largest scale, over the bound that it would have for data of size 1."""
    posterior, params = weight.posterior, weight.params()
    ratios = tf.sqrt(posterior.variance(params)) / posterior.largest_scale(params, examples)
    return float(tf.reduce_max(ratios)) * weight.units.read()[1]


def apply(
    record: Record, bounded: Table, errors: Errors, examples: int, can_memorise: bool
) -> float:
    """Sets the bounds, and returns the factor by which the scales had to shrink."""
    rmse, honest, slowness = np.sqrt(errors.squared), record["honest_errors"], record["slowness"]
    is_honest = (record["passes"] <= _HONEST_PASSES * slowness) | (not can_memorise)
    np.copyto(honest, rmse, where=is_honest & np.isfinite(honest))
    progress = record["passes"] / slowness**2 * (rmse < _UNTRAINED * record["deviation"])
    unexplained = honest / record["deviation"]
    share = _MOST_SHARE * np.minimum(unexplained / _NEARLY_EXACT, 1)
    share = np.minimum(share, _SHARE_PER_PASS * (1 + progress))
    reference = np.minimum(honest, rmse * np.maximum(unexplained / _LITTLE_LEFT, 1) ** 2)
    used = max(_share_of_bound(weight, examples) for weight in bounded.values())
    leeway = narrow(bounded, share * reference**2, errors)
    for weight in bounded.values():
        weight.units.set(bound=min(leeway * used, float(record["room"])))
    return min(leeway, 1.0)
