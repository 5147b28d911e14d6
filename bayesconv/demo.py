"""Fits images with two classes left out, and shows that it is least sure of them."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

import bayesconv as bc

# The predictor learns so many of the ten classes. The others show what it says of the unfamiliar.
KNOWN_CLASSES = 8
_LOADERS = {"digits": bc.datasets.digits, "fashion-mnist": bc.datasets.fashion_mnist}


def _save_picture(path: Path, x: np.ndarray, y: np.ndarray, p: bc.Prediction) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    order = np.argsort(p.mutual_information)
    rows = {
        "Surest": order[:10],
        "Least sure (red: a class never seen in training)": order[:-11:-1],
    }
    parts: Any = figure.subfigures(2)
    for part, (title, chosen) in zip(parts, rows.items(), strict=True):
        part.suptitle(title)
        for ax, i in zip(part.subplots(1, 10), chosen, strict=True):
            ax.imshow(x[i, ..., 0], cmap="gray_r")
            label = f"is {y[i]}, says {p.labels[i]}\n{p.mutual_information[i]:.2f} nats"
            ax.set_title(label, fontsize=9, color="black" if y[i] < KNOWN_CLASSES else "tab:red")
            ax.axis("off")
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Runs the demo, and returns the scores that it prints."""
    parser = argparse.ArgumentParser(prog="python -m bayesconv.demo", description=__doc__)
    parser.add_argument("--data", choices=list(_LOADERS), default="digits")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("the picture needs matplotlib: install bayesconv with its `demo` extra")
    (x, y), (x_test, y_test) = _LOADERS[options.data]()
    train, known = y < KNOWN_CLASSES, y_test < KNOWN_CLASSES

    predictor = bc.fit(None, x[train], y[train], seed=options.seed)
    p = cast(bc.Prediction, predictor.predict_distribution(x_test))
    scores = bc.metrics.report(p, np.where(known, y_test, 0), mask=known)
    scores["auroc"] = bc.metrics.auroc(p.mutual_information[known], p.mutual_information[~known])
    print(f"\nOn {known.sum()} test images of the {KNOWN_CLASSES} known classes:")
    print(f"  accuracy           {scores['accuracy']:.1%}")
    print(f"  NLL                {scores['nll']:.3f}")
    print(f"  calibration error  {scores['ece']:.3f}")
    print(f"Against {(~known).sum()} images of the two unseen classes, by mutual information:")
    print(f"  AUROC              {scores['auroc']:.3f}")
    path = Path("bayesconv-demo.png")
    _save_picture(path, x_test, y_test, p)
    print(f"The surest and least sure images are in {path}")
    return scores


if __name__ == "__main__":
    main()
