"""How often a `BayesianModel`'s own 90% intervals hold, for a network far larger than its data.

python -m benchmarks.intervals FOLDER_OF_UCI_TABLES
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import suite, tasks, timing

ROWS = {"yacht": 100, "energy": 150, "concrete": 200, "wine": 300, "kin8nm": 250, "power": 100}


def run(name, folder, split, seed):
    import keras

    import bayesconv as bc

    keras.utils.set_random_seed(seed)
    (x, y), *others = tasks.uci(name, folder, seed)
    # The training rows that are left over are scored too, since a tenth of a table is few.
    rest = zip((x[ROWS[name] :], y[ROWS[name] :]), others[split == "test"], strict=True)
    (x, y), (new_x, new_y) = (x[: ROWS[name]], y[: ROWS[name]]), map(np.concatenate, rest)
    x, new_x = ((a - x.mean(0)) / x.std(0) for a in (x, new_x))
    y, new_y = ((a - y.mean()) / y.std() for a in (y, new_y))
    layers = [bc.layers.Dense(96, "relu"), bc.layers.Dense(96, "relu"), bc.layers.Dense(1)]
    model = bc.BayesianModel(keras.Sequential([keras.Input(x.shape[1:]), *layers]), "gaussian")
    model.compile("adam")
    model.fit(x, y, epochs=250, verbose=0)
    report = bc.metrics.report(model.predict_distribution(new_x, seed=0), new_y)
    return [report[key] for key in ("coverage", "rmse", "nll")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    timing.print_header("Table", "Rows", "Coverage", "Least coverage", "RMSE", "NLL")
    with suite.pool() as pool:
        for name, rows in ROWS.items():
            jobs = [(name, options.folder, options.split, seed) for seed in range(options.seeds)]
            coverage, rmse, nll = np.transpose(pool.starmap(run, jobs))
            shares = (f"{each:.0%}" for each in (coverage.mean(), coverage.min()))
            timing.print_row(name, rows, *shares, f"{rmse.mean():.3f}", f"{nll.mean():.3f}")


if __name__ == "__main__":
    main()
