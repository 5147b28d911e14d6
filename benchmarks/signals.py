"""`bayesconv.fit` and its head on the UCR archive (Dau et al. 2018), beside the best classifiers.

pip install aeon
python -m benchmarks.signals FOLDER [--part design] [--methods head multirocket fit] [--sets ...]

`FOLDER` holds `<set>.npz` with the archive's own split as `x`, `y`, `xt` and `yt`, and
`published.csv` with each set's `part` and the scores of Middlehurst et al. (2023). Make choices on
the part `design` alone. The part `aeon` is three sets that aeon ships: two with several channels,
and one of regression. MultiRocket runs here, on one core as ours do. Each finished run is added to
`signals.jsonl` in the `--folder`, and is not made again.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import bayesconv as bc
from benchmarks import timing

METHODS = ("head", "multirocket", "fit")
OF_AEON = {
    "BasicMotions": "categorical",
    "JapaneseVowels": "categorical",
    "Covid3Month": "gaussian",
}


def of_aeon(name):
    """Series `[n, channels, length]`, padded with zeros where their lengths differ."""
    from aeon import datasets

    load = datasets.load_regression if OF_AEON[name] == "gaussian" else datasets.load_classification
    (x, y), (x_test, y_test) = (load(name, split) for split in ("train", "test"))
    both = bc.datasets.stack([each.T for each in (*x, *x_test)])[0].swapaxes(1, 2)
    return both[: len(x)], y, both[len(x) :], y_test


def load(name, folder):
    if name in OF_AEON:
        return of_aeon(name)
    with np.load(folder / f"{name}.npz") as arrays:
        x, y, x_test, y_test = (arrays[key] for key in ("x", "y", "xt", "yt"))
    return x, y.astype(str), x_test, y_test.astype(str)


def multirocket(x, y, x_test, likelihood):
    from aeon.classification.convolution_based import MultiRocketClassifier
    from aeon.regression.convolution_based import MultiRocketRegressor

    kind = MultiRocketRegressor if likelihood == "gaussian" else MultiRocketClassifier
    return kind(random_state=0).fit(x, y).predict(x_test)


def save_picture(path, predictor, x, y, p):
    figure, rows = (
        Figure(figsize=(9, 2.8), layout="constrained"),
        [p.total.argmin(), p.epistemic.argmax()],
    )
    for ax, of, row in zip(figure.subplots(1, 2), ["mean", "epistemic"], rows, strict=True):
        shown = x[[row], :, None]
        bc.plots.saliency_map(bc.saliency(predictor, shown, of), shown, 0, ax=ax)
        answer = f"{p.likelihood.classes[p.labels[row]]} at {p.mean[row].max():.0%}"
        ax.set_title(f"Class {y[row]}, predicted {answer}. Saliency of `{of}`", fontsize=9)
    figure.savefig(path, dpi=90)


def scores(predictor, y, p, y_test):
    if p.is_classification:
        sets = bc.calibration.ConformalSets(predictor.held_out, y)(p)
        covered = sets[p.likelihood.classes == y_test[:, None]]
    else:
        low, high = np.squeeze(bc.calibration.ConformalIntervals(predictor.held_out, y)(p))
        covered = (low <= y_test) & (y_test <= high)
    return {"NLL": bc.metrics.nll(p, y_test), "coverage": float(covered.mean())}


def run(name, method, options, compiled=set()):  # noqa: B006 (kept between calls)
    """The seconds are those of fitting and predicting. Numba's compilation is not among them."""
    x, y, x_test, y_test = load(name, options.data)
    likelihood, figures = OF_AEON.get(name, "categorical"), {}
    if method == "multirocket" and (kind := (x.dtype, x[0].squeeze().ndim)) not in compiled:
        multirocket(x[:: len(x) // 10], y[:: len(x) // 10], x[:2], likelihood)
        compiled.add(kind)
    start = time.process_time()
    if method == "multirocket":
        answers = multirocket(x, y, x_test, likelihood)
    else:
        make = bc.fit if method == "fit" else bc.inference.gaussian_process
        predictor = make(None, x, y, likelihood, seed=0, verbose=False)
        p = predictor.predict_distribution(x_test, verbose=False)
        answers = p.likelihood.classes[p.labels] if p.is_classification else p.mean[:, 0]
    figures["CPU seconds"] = time.process_time() - start
    if (name, method) == ("OSULeaf", "fit"):
        save_picture(options.folder / "signals.png", predictor, x_test, y_test, p)
    if likelihood == "gaussian":
        figures["RMSE"] = float(np.sqrt(np.mean(np.square(answers - y_test))))
    else:
        figures["accuracy"] = float(np.mean(answers == y_test))
    return figures | ({} if method == "multirocket" else scores(predictor, y, p, y_test))


def print_table(title, by_method):
    """The means over the sets, but the median of the seconds."""
    columns = ["accuracy", "RMSE", "NLL", "coverage", "CPU seconds"]
    timing.print_header(title, *columns)
    for method, runs in by_method.items():
        each = ([run[key] for run in runs if key in run] for key in columns)
        averages = [np.mean] * 4 + [np.median]
        timing.print_row(
            method, *(f"{f(v):.4g}" if v else "" for f, v in zip(averages, each, strict=True))
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--part", nargs="+", choices=["design", "confirm", "aeon"], default=["design"]
    )
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    options = parser.parse_args()
    timing.use_one_core()
    with (options.data / "published.csv").open() as file:
        rows = [*csv.DictReader(file), *({"name": name, "part": "aeon"} for name in OF_AEON)]
    rows = [
        r for r in rows if r["part"] in options.part and r["name"] in (options.sets or r["name"])
    ]
    keys = [(row["name"], method) for row in rows for method in options.methods]
    results = timing.resumed(options.folder / "signals.jsonl", keys, run, options)
    archive = [row for row in rows if row["part"] != "aeon"]
    groups = {part: [row for row in archive if row["part"] == part] for part in options.part}
    groups |= {"All of the archive's": archive} | {r["name"]: [r] for r in rows if r not in archive}
    for title, own in ((title, own) for title, own in groups.items() if own):
        by_method = {m: [results[row["name"], m] for row in own] for m in options.methods}
        for rival in ("HC2", "H-InceptionTime") if own[0] in archive else ():
            pairs = ((row[f"{rival} accuracy"], row[f"{rival} nll"]) for row in own)
            by_method[rival] = [{"accuracy": float(a), "NLL": float(b)} for a, b in pairs]
        print_table(f"{title} ({len(own)})", by_method)


if __name__ == "__main__":
    main()
