"""Ranks scans of the hippocampus for review, where some are spoiled.

python -m benchmarks.review FOLDER trained/volumes.h5 [--split test]

The file is that of `benchmarks.volumes`. Each held-out scan comes once as it is, and once under
each of four faults, at a random strength. The validation split is the 52 scans before the test's,
for a model that has seen neither.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.stats import spearmanr

import bayesconv as bc
from bayesconv.metrics.scores import uncertainty
from benchmarks import timing, volumes


def noisy(x, y, strength, rng):
    return x + rng.normal(0, 1.5 * strength * x.std(), x.shape), y


def blurred(x, y, strength, rng):
    return ndimage.gaussian_filter(x, 3 * strength), y


def biased(x, y, strength, rng):
    """A smooth field multiplies the brightness, as an uneven coil does."""
    field = ndimage.zoom(rng.normal(size=(3, 3, 3)), np.divide(x.shape, 3), order=2)
    return x * np.exp(strength * field), y


def cropped(x, y, strength, rng):
    """Up to half of an axis is out of the field of view."""
    axis = rng.integers(3)
    lost = int(strength * x.shape[axis] / 2)
    kept = np.arange(x.shape[axis] - lost) + lost * rng.integers(2)
    return x.take(kept, axis), y.take(kept, axis)


FAULTS = {
    "clean": lambda x, y, *_: (x, y),
    "noise": noisy,
    "blur": blurred,
    "bias": biased,
    "crop": cropped,
}


def rankings(p, y):
    """The true Dice, and each way to foresee it. Higher is better."""
    return [
        bc.metrics.dice(p, y, per_example=True),
        bc.metrics.expected_dice(p),
        -bc.metrics.dice_disagreement(p),
        -uncertainty(p, "total"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    options = parser.parse_args()
    _, x, y, _ = volumes.read(options.data)
    rows = (
        slice(-volumes.TESTED, None)
        if options.split == "test"
        else slice(-2 * volumes.TESTED, -volumes.TESTED)
    )
    draws, rng, found = bc.Draws.load(options.model), np.random.default_rng(0), {}
    for name, fault in FAULTS.items():
        spoiled = (fault(*pair, rng.random(), rng) for pair in zip(x[rows], y[rows], strict=True))
        scans, masks = map(list, zip(*spoiled, strict=True))
        p = draws.predict_distribution([np.float32(scan) for scan in scans], verbose=False)
        found[name] = np.array(rankings(p, masks))
    found["all"] = np.concatenate(list(found.values()), 1)
    timing.print_header(
        "Scans", "Mean Dice", "Expected", "`expected_dice`", "`dice_disagreement`", "Mean entropy"
    )
    for name, (dice, *scores) in found.items():
        correlations = (spearmanr(score, dice).statistic for score in scores)
        timing.print_row(name, dice.mean(), scores[0].mean(), *correlations)


if __name__ == "__main__":
    main()
