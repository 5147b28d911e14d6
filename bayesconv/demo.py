"""Trains a Bayesian CNN with two classes left out, and shows that it doubts them."""

import argparse
import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np

import bayesconv as bc

KNOWN_CLASSES = 8
# The loader, the epochs and the batch size.
_SETTINGS = {
    "digits": (bc.datasets.digits, 30, 32),
    "fashion-mnist": (bc.datasets.fashion_mnist, 5, 128),
}


def _network(shape: Sequence[int]) -> keras.Sequential:
    layers = [
        bc.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.MaxPooling2D(),
        bc.layers.Conv2D(64, 3, padding="same", activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        bc.layers.Dense(128, activation="relu"),
        bc.layers.Dense(KNOWN_CLASSES),
    ]
    return keras.Sequential([keras.Input(shape), *layers])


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
    parser.add_argument("--data", choices=list(_SETTINGS), default="digits")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("the picture needs matplotlib: install bayesconv with its `demo` extra")
    keras.utils.set_random_seed(options.seed)
    load, epochs, batch_size = _SETTINGS[options.data]
    (x, y), (x_test, y_test) = load()
    train, known = y < KNOWN_CLASSES, y_test < KNOWN_CLASSES

    model = bc.BayesianModel(_network(x.shape[1:]), likelihood="categorical")
    steps = epochs * math.ceil(train.sum() / batch_size)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, steps)))
    model.fit(x[train], y[train], batch_size=batch_size, epochs=epochs, verbose=2)

    draws = model.draw(32, seed=options.seed)
    p = cast(bc.Prediction, draws.predict_distribution(x_test))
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
