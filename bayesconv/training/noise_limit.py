"""How much noise the weights of a regression may have.

The bound on a posterior's scales suits data of size 1. In other units, or where the targets hold
little noise, the weights' noise can be many times the errors that the network would make without
it. So the bounds follow the errors, which must be honest: tied to errors that only fall by
memorising, the noise would fall with them, and the intervals would shrink to nothing.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.training.errors import Errors, narrow
from bayesconv.weights.random_weight import Table

# The weights' noise may add this share to the squared errors with each pass over the data, up to
# the second share. With all of it from the start, a network in raw units learns more slowly.
_SHARE_PER_PASS, MOST_SHARE = 0.01, 0.25
# Errors over this share of the targets' deviation are those of a network that has learned nothing.
UNTRAINED = 0.9
# After so many passes, falling errors on the training rows may only mean memorising.
_HONEST_PASSES = 10

# What the first `fit` found, and later ones go on from. `docs/formats.md` lists the entries.
Record = dict[str, np.ndarray]


def _share_of_bound(weight: Any, examples: int) -> float:
    """The weight's largest scale, over the bound that it would have for data of size 1."""
    posterior, params = weight.posterior, weight.params()
    ratios = tf.sqrt(posterior.variance(params)) / posterior.largest_scale(params, examples)
    return float(tf.reduce_max(ratios)) * weight.units.read()[1]


def apply(record: Record, bounded: Table, errors: Errors, examples: int, is_honest: bool) -> None:
    """Narrows the scales if they add too much to the `errors`, and sets the bounds to match.

    The limit is on the geometric mean of the present errors and the last honest ones. Those are
    infinite for a network that was trained before, which has no limit.
    """
    rmse, honest = np.sqrt(errors.squared), record["honest_errors"]
    if is_honest or record["passes"] <= _HONEST_PASSES:
        np.copyto(honest, rmse, where=np.isfinite(honest))
    passes = record["passes"] * (rmse < UNTRAINED * record["deviation"])
    share = np.minimum(_SHARE_PER_PASS * (1 + passes), MOST_SHARE)
    used = max(_share_of_bound(weight, examples) for weight in bounded.values())
    leeway = narrow(bounded, share * honest * rmse, errors)
    for weight in bounded.values():
        weight.units.set(bound=min(leeway * used, float(record["room"])))
