"""How often 90% sets and intervals from `held_out` hold the targets of new examples.

python -m benchmarks.coverage [--tasks ...] [--sizes 40 200 1000] [--seeds 20] [--methods ...]

Each seed deals new training examples. With `--copies 2`, each of them is given twice. The digits
are from the UCI repository (Alpaydin and Kaynak, CC BY 4.0), as scikit-learn ships them.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

from benchmarks import suite, timing

NEW = 700


def noisy_classes(rng, n):
    x = rng.normal(size=(n, 10))
    logits = 1.5 * np.c_[x[:, 0], x[:, 1] * x[:, 2], -x[:, 0]]
    return x, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def clear_classes(rng, n):
    y = rng.integers(2, size=n)
    return rng.normal(size=(n, 10)) + 1.2 * y[:, None], y


def digits(rng, n):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    rows = rng.permutation(len(x))[:n]
    return x[rows], y[rows]


def noisy_values(rng, n):
    x = rng.normal(size=(n, 10))
    return x, 2 * x[:, 0] + np.sin(2 * x[:, 1]) + rng.normal(size=n)


def clear_values(rng, n):
    x = rng.uniform(-2, 2, size=(n, 4))
    return x, x[:, 0] * x[:, 1] + np.exp(x[:, 2]) + 0.05 * rng.normal(size=n)


TASKS = {f.__name__: f for f in (noisy_classes, clear_classes, digits, noisy_values, clear_values)}


def run(task, size, copies, seed, methods):
    import bayesconv as bc

    x, y = TASKS[task](np.random.default_rng([seed, size]), NEW + size)
    rows = np.repeat(np.arange(NEW, NEW + size), copies)
    is_real = y.dtype.kind == "f"
    net = bc.models.mlp(x.shape[1], 1 if is_real else y.max() + 1)
    likelihood = "gaussian" if is_real else "categorical"
    draws = bc.fit(net, x[rows], y[rows], likelihood, methods=methods, seed=seed, verbose=False)
    return suite.coverage(draws.predict_distribution(x[:NEW]), y[:NEW], (draws.held_out, y[rows]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[40, 200, 1000])
    parser.add_argument("--copies", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--methods", nargs="*", help="those of `fit`; by default all")
    parser.add_argument("--log", type=Path, default=Path("trained/coverage.jsonl"))
    options = parser.parse_args()
    results = timing.read_results(options.log)
    columns = list(itertools.product(options.sizes, options.copies))
    keys = [(t, *c, seed) for seed in range(options.seeds) for t in options.tasks for c in columns]
    with suite.pool() as pool:
        left = (key for key in keys if key not in results)
        running = {key: pool.apply_async(run, (*key, options.methods)) for key in left}
        for key, job in running.items():
            timing.add_result(options.log, results, key, job.get())
    timing.print_header("Task", *(f"{size} × {copies}" for size, copies in columns))
    for task in options.tasks:
        cells = ([results[task, *c, seed] for seed in range(options.seeds)] for c in columns)
        timing.print_row(task, *(f"{np.mean(each):.1%}" for each in cells))


if __name__ == "__main__":
    main()
