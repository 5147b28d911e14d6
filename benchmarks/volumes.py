"""From MRI files of the hippocampus to masks, volumes with intervals, and the scans to review.

python -m benchmarks.volumes FOLDER [--split test] [--budget SECONDS] [--folder trained]

`FOLDER` holds `images/` and `labels/`: the 260 labelled scans of the Medical Segmentation
Decathlon's task 4 (Simpson et al. 2019; CC BY-SA 4.0), scanned and traced at Vanderbilt University
Medical Center. The last 52 by name are the test. The validation split scores the 208 others, each
by the members that did not train on it. Training resumes from a checkpoint.
"""

import argparse
from pathlib import Path

import nibabel
import numpy as np
from matplotlib.figure import Figure

import bayesconv as bc

TESTED = 52


def read(folder):
    """The names, the raw scans and their masks as lists, and the voxels' sizes."""
    names = sorted(path.name for path in (folder / "images").glob("*.nii.gz"))
    images, labels = ([nibabel.load(folder / p / n) for n in names] for p in ("images", "labels"))
    x, y = (
        [each.get_fdata(dtype="f4") for each in images],
        [np.uint8(a.get_fdata()) for a in labels],
    )
    cubic_mm = np.array([np.prod(each.header.get_zooms()) for each in images], float)
    return np.array(names), x, y, cubic_mm


def volumes(p, scans, cubic_mm):
    """Each scan's expected foreground in mm³, as a prediction that conformal intervals take."""
    own = (mean[*map(slice, scan.shape), 0] for mean, scan in zip(p.mean, scans, strict=True))
    expected = np.array([np.sum(1 - each, dtype=float) for each in own]) * cubic_mm
    return bc.Prediction.from_outputs(expected[None, :, None], bc.likelihoods.Gaussian(1.0))


def save_picture(path, x, y, p, review, dice):
    """`p` is the prediction of the one scan `x`, whose mask is `y`."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plane = int((y > 0).sum((1, 2)).argmax())
    left.imshow(x[plane], cmap="gray")
    for mask, color in [(y, "white"), (p.labels[0], "red")]:
        left.contour(mask[plane] > 0, [0.5], colors=color, linewidths=1)
    left.set(title="Traced (white), predicted (red)", xticks=[], yticks=[])
    bc.plots.uncertainty_map(p, 0, plane=plane, image=x[None, ..., None], ax=middle)
    right.plot(review, dice, ".")
    right.set(xlabel="Expected Dice", ylabel="Dice")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--budget", type=float)
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    options = parser.parse_args()
    names, x, y, cubic_mm = read(options.data)
    train, test = slice(-TESTED), slice(-TESTED, None)
    checkpoint = options.folder / "volumes"
    draws = bc.fit(None, x[train], y[train], budget=options.budget, checkpoint=checkpoint, seed=0)
    draws.save(options.folder / "volumes.h5")
    rows = test if options.split == "test" else train
    p = draws.predict_distribution(x[test]) if rows is test else draws.held_out
    dice = bc.metrics.dice(p, y[rows], per_example=True)
    review = bc.metrics.expected_dice(p)
    traced = np.array(list(map(np.count_nonzero, y))) * cubic_mm
    held_out = volumes(draws.held_out, x[train], cubic_mm[train])
    intervals = bc.calibration.ConformalIntervals(held_out, traced[train])
    low, high = np.squeeze(intervals(volumes(p, x[rows], cubic_mm[rows])))
    print(f"Mean Dice {dice.mean():.3f}")
    covered = np.mean((low <= traced[rows]) & (traced[rows] <= high))
    print(f"90% intervals of the volume cover {covered:.1%}, {np.mean(high - low):.0f} mm³ wide")
    print("To review first:", *names[rows][np.argsort(review)[:5]])
    scan, mask = x[rows][review.argmin()], y[rows][review.argmin()]
    first = draws.predict_distribution([scan])
    save_picture(options.folder / "volumes.png", scan, mask, first, review, dice)


if __name__ == "__main__":
    main()
