"""Scores `inference.moments` and 32 draws against 1,024 draws, on the four trained networks.

python -m benchmarks.moments [network ...] [--split test] [--folder trained]

The folder keeps the weights and the 1,024 draws' predictions for the next run.
"""

import argparse
import pickle
import time
from pathlib import Path

import keras
import numpy as np
from scipy import ndimage, stats

import bayesconv as bc
from benchmarks import fashion, networks, timing

# The examples to train on, the epochs, and the examples to score.
SIZES = {
    "reference": (60_000, 5, 1000),
    "resnet20": (8000, 3, 150),
    "sequence": (20_000, 6, 500),
    "unet3d": (32, 15, 4),
}


def blobs(count, seed):
    """Smooth shapes in a volume under heavy noise, and which voxels they fill."""
    rng, shape = np.random.default_rng(seed), (count, 24, 24, 24)
    field = ndimage.gaussian_filter(rng.normal(size=shape), (0, 2, 2, 2), mode="wrap")
    inside = field > 0.7 * field.std()
    return np.float32(inside + rng.normal(size=shape))[..., None], 1 * inside


def data(name, split):
    """Training data, data to score, and for the reference CNN unfamiliar images."""
    examples, _, scored = SIZES[name]
    if name == "unet3d":
        return blobs(examples, 0), blobs(scored, 1 + (split == "test")), None
    whole = fashion.test_split()
    rows = slice(-scored, None) if split == "test" else slice(scored)
    parts = [(whole.x[:examples], whole.y[:examples]), (whole.x_eval[rows], whole.y_eval[rows])]
    if name == "reference":
        return *parts, np.random.default_rng(0).permutation(whole.unfamiliar)[rows]

    def shaped(x):
        """At 32 × 32: in three equal channels, or as a series of four pixels at a time."""
        x = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)])
        return x.repeat(3, -1) if name == "resnet20" else x.reshape(-1, 256, 4)

    return *((shaped(x), y) for x, y in parts), None


def trained(name, train, folder):
    task, path = networks.TASKS[name], folder / f"{name}-0.weights.h5"
    keras.utils.set_random_seed(0)
    model = bc.BayesianModel(networks.bayesian(task.build, task.shape))
    if path.exists():
        model.network.load_weights(path)
    else:
        model.compile("adam")
        model.fit(*train, task.batch_size, SIZES[name][1], verbose=0)
        model.network.save_weights(path)
    return model


def predictions(predictor, *inputs):
    return [predictor.predict_distribution(x, verbose=False) for x in inputs if x is not None]


def scores(found, truth, y):
    (p, *unfamiliar), true = found, truth[0]
    return [
        np.abs(p.mean - true.mean).max(-1).mean(),
        stats.spearmanr(p.epistemic.ravel(), true.epistemic.ravel()).statistic,
        p.epistemic.mean() / true.epistemic.mean(),
        bc.metrics.nll(p, y),
        *(bc.metrics.auroc(p, each) for each in unfamiliar),
    ]


def prepared(name, split, folder):
    """The model, its training inputs, the inputs to score and their labels, and the truth."""
    train, (x, y), unfamiliar = data(name, split)
    model = trained(name, train, folder)
    if not (path := folder / f"{name}-{split}.pickle").exists():
        path.write_bytes(pickle.dumps(predictions(model.draw(1024, seed=100), x, unfamiliar)))
    return model, train[0], (x, unfamiliar), y, pickle.loads(path.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(SIZES), help=f"of {list(SIZES)}")
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    columns = "Error", "Rank correlation", "Epistemic / truth", "NLL", "AUROC"
    for name in options.networks:
        model, sample, inputs, y, truth = prepared(name, options.split, options.folder)
        start = time.perf_counter()
        fast = bc.inference.moments(model, sample, seed=0, verbose=False)
        seconds = time.perf_counter() - start
        drawn = [scores(predictions(model.draw(32, seed), *inputs), truth, y) for seed in range(5)]
        timing.print_header(name, *columns)
        rows = {
            "32 draws, mean of 5 seeds": np.mean(drawn, 0),
            f"Moments, fitted in {seconds:.0f} s": scores(predictions(fast, *inputs), truth, y),
        }
        for label, row in rows.items():
            timing.print_row(label, *(f"{value:.4f}" for value in row))


if __name__ == "__main__":
    main()
