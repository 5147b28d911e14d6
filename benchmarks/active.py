"""How many labels each way of picking needs, on a pool in which every image stands ten times.

python -m benchmarks.active [--seeds 5]
"""

import argparse

import keras
import numpy as np

import bayesconv as bc
from bayesconv import datasets
from benchmarks import networks, timing

COPIES, FIRST, BATCH, LAST, STEPS = 10, 20, 10, 150, 400
GOALS = (0.85, 0.9)
PICKERS = {
    "Random": lambda p, rng: rng.choice(len(p), BATCH, replace=False),
    "Top mutual information": lambda p, rng: np.argsort(-p.epistemic)[:BATCH],
    "BatchBALD": lambda p, rng: bc.active.select(p, BATCH),
}


def small_cnn(k, x):
    return k.dense(k.flatten(k.pool(k.conv(x, 16, 3, relu=True))), 10)


def accuracies(pick, seed):
    """The test accuracy at each number of labels. Each round trains from the same start."""
    (x, y), test = datasets.digits(seed)
    rng = np.random.default_rng(seed)
    x, y = (a[:500].repeat(COPIES, 0) for a in (x, y))
    x = np.float32(x + 0.02 * rng.normal(size=x.shape))
    labelled = rng.choice(len(x), FIRST, replace=False)
    keras.utils.set_random_seed(seed)
    model = bc.BayesianModel(networks.bayesian(small_cnn, x.shape[1:]))
    model.compile(keras.optimizers.Adam(0.01), steps_per_execution=STEPS)
    model.optimizer.build(model.trainable_weights)
    start = [(v, v.numpy()) for v in (*model.weights, *model.optimizer.variables)]
    while len(labelled) <= LAST:
        for variable, value in start:
            variable.assign(value)
        model.dataset_size, rows = len(labelled), rng.choice(labelled, STEPS * 32)
        model.fit(x[rows], y[rows], 32, verbose=0)
        draws, rest = model.draw(64, seed), np.setdiff1d(np.arange(len(x)), labelled)
        yield draws.evaluate(*test, verbose=False)["accuracy"]
        p = draws.predict_distribution(x[rest], keep_draws=True, verbose=False)
        labelled = np.append(labelled, rest[pick(p, rng)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds, counts = parser.parse_args().seeds, np.arange(FIRST, LAST + 1, BATCH)
    shown = counts % 50 == 0
    timing.print_header(
        "", *(f"Labels for {goal:.0%}" for goal in GOALS), *(f"At {n}" for n in counts[shown])
    )
    for name, pick in PICKERS.items():
        curve = np.mean([list(accuracies(pick, seed)) for seed in range(seeds)], 0)
        needed = (next(iter(counts[curve >= goal]), f"over {LAST}") for goal in GOALS)
        timing.print_row(name, *needed, *(f"{value:.1%}" for value in curve[shown]))


if __name__ == "__main__":
    main()
