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
from scipy.stats import spearmanr

import bayesconv as bc

TESTED = 52


def read(folder):
    """The names, the scans, their masks, which voxels are no padding, and the voxels' sizes."""
    names = sorted(path.name for path in (folder / "images").glob("*.nii.gz"))
    images, labels = ([nibabel.load(folder / p / n) for n in names] for p in ("images", "labels"))
    x, inside = bc.datasets.stack(
        (each.get_fdata()[..., None] for each in images), standardize=True
    )
    y = bc.datasets.stack(np.uint8(each.get_fdata())[..., None] for each in labels)[0][..., 0]
    cubic_mm = np.array([np.prod(each.header.get_zooms()) for each in images], float)
    return np.array(names), x, y, inside, cubic_mm


def volumes(p, inside, cubic_mm):
    """Each scan's expected foreground in mm³, as a prediction that conformal intervals take."""
    expected = ((1 - p.mean[..., 0]) * inside).sum((1, 2, 3), float) * cubic_mm
    return bc.Prediction.from_outputs(expected[None, :, None], bc.likelihoods.Gaussian(1.0))


def save_picture(path, x, y, p, row, review, dice):
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plane = int((y[row] > 0).sum((1, 2)).argmax())
    left.imshow(x[row, plane, ..., 0], cmap="gray")
    for mask, color in [(y[row], "white"), (p.labels[row], "red")]:
        left.contour(mask[plane] > 0, [0.5], colors=color, linewidths=1)
    left.set(title="Traced (white), predicted (red)", xticks=[], yticks=[])
    bc.plots.uncertainty_map(p, row, plane=plane, image=x, ax=middle)
    right.plot(review, dice, ".")
    right.set(xlabel="dice_disagreement", ylabel="Dice")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--budget", type=float)
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    options = parser.parse_args()
    names, x, y, inside, cubic_mm = read(options.data)
    train, test = slice(-TESTED), slice(-TESTED, None)
    checkpoint = options.folder / "volumes"
    draws = bc.fit(None, x[train], y[train], budget=options.budget, checkpoint=checkpoint, seed=0)
    draws.save(options.folder / "volumes.h5")
    rows = test if options.split == "test" else train
    p = draws.predict_distribution(x[test]) if rows is test else draws.held_out
    dice = bc.metrics.dice(p, y[rows], mask=inside[rows], per_example=True)
    review = bc.metrics.dice_disagreement(p, mask=inside[rows])
    traced = (y > 0).sum((1, 2, 3)) * cubic_mm
    held_out = volumes(draws.held_out, inside[train], cubic_mm[train])
    intervals = bc.calibration.ConformalIntervals(held_out, traced[train])
    low, high = np.squeeze(intervals(volumes(p, inside[rows], cubic_mm[rows])))
    print(f"Mean Dice {dice.mean():.3f}")
    print(f"Rank correlation of the disagreement and 1 - Dice {spearmanr(review, -dice)[0]:.2f}")
    covered = np.mean((low <= traced[rows]) & (traced[rows] <= high))
    print(f"90% intervals of the volume cover {covered:.1%}, {np.mean(high - low):.0f} mm³ wide")
    print("To review first:", *names[rows][np.argsort(-review)[:5]])
    save_picture(options.folder / "volumes.png", x[rows], y[rows], p, review.argmax(), review, dice)


if __name__ == "__main__":
    main()
