"""Scores `bayesconv.fit` and the single methods beside a careful engineer's plain Keras.

pip install --no-deps aeon mnist1d
python -m benchmarks.suite --uci FOLDER [--tasks ...] [--methods ...] [--split test] [--seeds 3]

`benchmarks/tasks.py` has the data, and `rivals.py` the rivals. Each run has one core. A finished
run leaves its scores and its model in the `--folder`, and is not made again.
"""

import argparse
import multiprocessing
import os
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import networks, tasks, timing
from benchmarks.tasks import KEPT_OUT, TABLES, TASKS


def rivals(task, x, y, seed, stem):
    """Each method yields a name, a predictor, any held-out prediction with targets, and figures."""
    from benchmarks.rivals import MEMBERS, Rivals

    trained = Rivals(task, x, y, seed)
    trained.first().save(f"{stem}.keras")
    for name, members in {"plain": 1, "ensemble": MEMBERS}.items():
        yield name, *trained.predictor(members), {"seconds": sum(trained.seconds[:members])}


def fit(task, x, y, seed, stem):
    import keras

    import bayesconv as bc

    start, net = time.process_time(), networks.KerasKit(keras).model(task.build, x.shape[1:])
    draws = bc.fit(net, x, y, task.likelihood, ordered=task.ordered, seed=seed, verbose=False)
    figures = {"seconds": time.process_time() - start, "method": draws.diagnostics["method"]}
    draws.save(f"{stem}.h5")
    yield "fit", partial(draws.predict_distribution, verbose=False), (draws.held_out, y), figures


def variational(task, x, y, seed, stem):
    """Our layers at their defaults, under Adam and under IVON, on standardised data."""
    import keras

    import bayesconv as bc
    from benchmarks.rivals import batches, standardizer

    scaled = standardizer(x)
    shift, scale = (0, 1) if task.likelihood == "categorical" else (y.mean(), y.std())
    for name, optimizer in {"mean-field": "adam", "ivon": bc.optimizers.IVON()}.items():
        keras.utils.set_random_seed(seed)
        start, net = time.process_time(), networks.bayesian(task.build, x.shape[1:])
        model = bc.BayesianModel(net, task.likelihood, dataset_size=len(x))
        model.compile(optimizer, steps_per_execution=100)
        stream = batches(scaled(x), np.float32((y - shift) / scale), task.batch_size)
        model.fit(stream, steps_per_epoch=task.steps, shuffle=False, verbose=0)
        draws = model.draw(32, seed)

        def predict(x, draws=draws):
            if (noise := draws.likelihood).has_one_scale:
                noise = noise.calibrated(scale)
            return bc.Prediction.from_outputs(shift + scale * draws(scaled(x)).numpy(), noise)

        yield name, predict, None, {"seconds": time.process_time() - start}


RUNS = {"plain": rivals, "ensemble": rivals, "fit": fit, "mean-field": variational}
RUNS["ivon"] = variational


def coverage(p, y, held_out):
    """That of 90% conformal sets or intervals; None if there are too few held-out targets."""
    from bayesconv import calibration

    if held_out is None or held_out[1].size < 9:
        return None
    with warnings.catch_warnings(action="ignore"):
        if p.is_classification:
            sets = calibration.ConformalSets(*held_out)(p)
            return float(np.take_along_axis(sets, y[..., None], -1).mean())
        low, high = calibration.ConformalIntervals(*held_out)(p)
    return float(np.mean((low[:, 0] <= y) & (y <= high[:, 0])))


def run(method, name, seed, split, options):
    """The scores of each predictor that `method` makes, by its name."""
    from bayesconv import metrics

    x, y, x_new, y_new = tasks.data(name, split, seed, options.uci)
    found, stem = {}, options.folder / f"{name}-{split}-{seed}"
    for label, predict, held_out, figures in method(TASKS[name], x, y, seed, stem):
        p = predict(x_new)
        error = metrics.accuracy if p.is_classification else metrics.rmse
        scores = {error.__name__: error(p, y_new), "nll": metrics.nll(p, y_new)}
        found[label] = scores | {"coverage": coverage(p, y_new, held_out)} | figures
    return found


def one_thread():
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1")


def pool(jobs=None):
    """Processes of one thread each. Each is replaced after a few runs, whose graphs it keeps."""
    return multiprocessing.get_context("spawn").Pool(jobs, one_thread, maxtasksperchild=25)


def print_tables(results, names, options):
    """One table for each score, and then `fit` against the ensemble."""

    def values(name, method, *keys):
        runs = (results[name, method, seed, options.split] for seed in range(options.seeds))
        return np.array([each[key] for each in runs for key in keys if key in each], float)

    for keys in [("nll",), ("accuracy", "rmse"), ("coverage",), ("seconds",)]:
        timing.print_header(" or ".join(keys), *options.methods)
        for name in names:
            means = (values(name, method, *keys).mean() for method in options.methods)
            timing.print_row(name + "*" * (name in KEPT_OUT), *(f"{mean:.3f}" for mean in means))
    if not {"fit", "ensemble"} <= set(options.methods):
        return
    timing.print_header(
        "fit", "NLL less the ensemble's", "its standard error", "time over", "chose"
    )
    for name in names:
        gaps = values(name, "fit", "nll") - values(name, "ensemble", "nll")
        error = gaps.std(ddof=1) / len(gaps) ** 0.5 if len(gaps) > 1 else np.nan
        cost = values(name, "fit", "seconds").sum() / values(name, "ensemble", "seconds").sum()
        chosen = {results[name, "fit", s, options.split]["method"] for s in range(options.seeds)}
        timing.print_row(name, gaps.mean(), error, cost, ", ".join(sorted(chosen)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    small = [name for name in TASKS if name != "fashion"]
    parser.add_argument("--uci", type=Path, help="the tables' folder; without it they are skipped")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=small)
    parser.add_argument("--methods", nargs="+", choices=RUNS, default=["plain", "ensemble", "fit"])
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    options = parser.parse_args()
    names = [name for name in options.tasks if options.uci or name not in TABLES]
    results = timing.read_results(log := options.folder / "suite.jsonl")
    wanted = dict.fromkeys(
        (RUNS[method], name, seed, options.split)
        for seed in range(options.seeds)
        for name in names
        for method in options.methods
        if (name, method, seed, options.split) not in results
    )
    with pool(options.jobs) as workers:
        running = {key: workers.apply_async(run, (*key, options)) for key in wanted}
        for (_, name, seed, split), job in running.items():
            for method, found in job.get().items():
                timing.add_result(log, results, (name, method, seed, split), found)
    print_tables(results, names, options)


if __name__ == "__main__":
    main()
