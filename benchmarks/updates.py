"""Sets ten calls of `update` against one `fit` on all the data.

python -m benchmarks.updates [--seeds 3]
"""

import argparse

import keras
import numpy as np

import bayesconv as bc
from benchmarks import timing

ROWS, UPDATES, REPLAY = 1000, 10, 100


def table(function):
    random = np.random.default_rng(0)
    x = random.normal(size=(2 * ROWS, 4)).astype("float32")
    y = function(x) + 0.5 * random.normal(size=len(x))
    return x[:ROWS], y[:ROWS], x[ROWS:], y[ROWS:]


def digits():
    (x, y), (x_test, y_test) = bc.datasets.digits()
    return x[:ROWS].reshape(-1, 64), y[:ROWS], x_test.reshape(-1, 64), y_test


# The data, the width of each layer, and the likelihood.
TASKS = {
    "A linear table": (table(lambda x: x @ [1, -1, 0.5, 2]), [1], "gaussian"),
    "A curved table": (
        table(lambda x: np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2]),
        [32, 1],
        "gaussian",
    ),
    "Digits": (digits(), [32, 10], "categorical"),
}


def scores(name, seed, first, replay):
    """The test NLL after a `fit` on so many rows, and after updates with the rest."""
    (x, y, *test), (*hidden, outputs), likelihood = TASKS[name]
    keras.utils.set_random_seed(seed)
    layers = [*(bc.layers.Dense(width, "relu") for width in hidden), bc.layers.Dense(outputs)]
    model = bc.BayesianModel(keras.Sequential([keras.Input(x.shape[1:]), *layers]), likelihood)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(x[:first], y[:first], batch_size=50, epochs=60_000 // first, verbose=0)
    before = model.evaluate_distribution(*test, seed=0)["nll"]
    for rows in np.array_split(np.arange(first, ROWS), UPDATES) if first < ROWS else ():
        old = np.random.default_rng(rows[0]).permutation(rows[0])[:REPLAY]
        model.update(x[rows], y[rows], replay=(x[old], y[old]) if replay else None)
    return before, model.evaluate_distribution(*test, seed=0)["nll"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)

    def mean(name, first, replay=False):
        return np.mean([scores(name, seed, first, replay) for seed in seeds], 0)

    timing.print_header(
        "Task", "Rows of the first fit", "Then", "Updated", "With replay", "One fit"
    )
    for name in TASKS:
        whole = mean(name, ROWS)[0]
        for first in (ROWS // 10, ROWS // 2):
            found = [*mean(name, first), mean(name, first, True)[1], whole]
            timing.print_row(name, first, *(f"{nll:.3f}" for nll in found))


if __name__ == "__main__":
    main()
