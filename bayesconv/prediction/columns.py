"""A prediction as the columns of a table."""

from collections.abc import Sequence

import numpy as np

from bayesconv.prediction import channels
from bayesconv.prediction.channels import Summaries
from bayesconv.utils import checks


def columns(
    p: Summaries, names: Sequence[str] | None, interval: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """See `Prediction.columns`. `interval` holds the two ends, or nothing."""
    count = channels.count(p)
    if names is not None and not len(names) == len(set(names)) == count:
        raise checks.refuse("names", f"hold {count} different names, one for each channel", names)
    suffixes = [f"_{name}" for name in (range(count) if names is None else names)]
    suffixes = [""] if names is None and count == 1 else suffixes
    table = {}
    if p.mean.ndim > 2:
        sizes = np.delete(p.mean.shape, p.likelihood.axis).tolist()
        keys = ["example", *(f"position_{axis}" for axis in range(len(sizes) - 1))]
        table = dict(zip(keys, np.indices(sizes).reshape(len(sizes), -1), strict=True))

    def add(name: str, values: np.ndarray) -> None:
        if values.ndim < p.mean.ndim:
            table[name] = values.ravel()
        else:
            for suffix, column in zip(
                suffixes, channels.last(p, values).reshape(-1, count).T, strict=True
            ):
                table[name + suffix] = column

    if p.is_classification:
        is_named = names is not None and not channels.are_elements(p)
        add("label", np.asarray(names)[p.labels] if is_named else p.labels)
    add("probability" if p.is_classification else "mean", p.mean)
    for name, values in zip(("low", "high"), interval, strict=False):
        add(name, values)
    for name in ("total", "aleatoric", "epistemic"):
        add(name, getattr(p, name))
    return table
