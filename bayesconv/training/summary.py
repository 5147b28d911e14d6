"""The lines that `BayesianModel.summary` adds to its network's."""

import math

import numpy as np

from bayesconv.network import structure, table
from bayesconv.utils.types import Network
from bayesconv.weights.posteriors import MeanField


def random_weights(net: Network, dataset_size: int | None) -> list[str]:
    """A table of the random weights, with the bound on each one's scales for that much data."""
    rows = [["Layer", "Random weight", "Size", "Posterior", "Prior", "Scale bound", "At the bound"]]
    names = {place: layer.name for layer, place in structure.walk(net).items()}
    for key, weight in table.entries(table.require_owners(net)).items():
        posterior, bound, share = weight.posterior, "none", ""
        if isinstance(posterior, MeanField) and posterior.bound is not None:
            bound = "set by fit"
            if dataset_size is not None:
                largest = np.asarray(posterior.largest_scale(weight.params(), dataset_size))
                scales = np.sqrt(posterior.variance(weight.params()))
                bound, share = f"{largest.mean():.3g}", f"{np.mean(scales > 0.99 * largest):.0%}"
        if weight.prior is not None:
            kinds = (type(part).__name__ for part in (posterior, weight.prior))
            layer = names[max((place for place in names if key.startswith(place)), key=len)]
            rows.append([layer, key, f"{math.prod(weight.spec.shape):,}", *kinds, bound, share])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
