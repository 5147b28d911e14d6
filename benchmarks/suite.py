"""Scores the defaults and IVON beside the plain twin and Monte Carlo dropout, short and long.

pip install --no-deps aeon mnist1d
python -m benchmarks.suite [--tasks ...] [--methods ...] [--split test] [--seeds 3]

Each finished run is added to the `--results` file, and is not made again.
"""

import argparse
import collections
import concurrent.futures
import json
import multiprocessing
import os
from pathlib import Path

import numpy as np

from benchmarks import networks, timing
from benchmarks.tasks import TASKS

METHODS = ["plain", "dropout", "default", "plain, scheduled", "ivon"]
# Their schedule spans the run, so its first part is no short run.
LONG_ONLY = ("plain, scheduled", "ivon")


def candidates():
    """The options of the layers, for each Bayesian method."""
    from bayesconv import posteriors, priors

    return {
        "default": {},
        "ivon": {},
        "unbounded": {"posterior": posteriors.MeanField()},
        "bound=0.5": {"posterior": posteriors.MeanField(bound=0.5)},
        "bound=2": {"posterior": posteriors.MeanField(bound=2.0)},
        "scale=0.005": {"posterior": posteriors.MeanField(0.005, bound=1.0)},
        "scale=0.05": {"posterior": posteriors.MeanField(0.05, bound=1.0)},
        "prior=fan-in": {"prior": priors.Normal(2**0.5, fan_in=True)},
        "flipout": {"estimator": "flipout"},
        "local": {"estimator": "local"},
    }


class DropoutKit(networks.KerasKit):
    """Drops a fifth after each pooling, and before any other dense layer."""

    dropped = False

    def pool(self, x):
        self.dropped = True
        return self.stock("Dropout", 0.2)(super().pool(x))

    def conv(self, *args, **options):
        self.dropped = False
        return super().conv(*args, **options)

    def dense(self, x, *args, **options):
        x = x if self.dropped else self.stock("Dropout", 0.2)(x)
        self.dropped = False
        return super().dense(x, *args, **options)


def compiled(task, method, x, steps):
    import keras

    import bayesconv as bc
    from bayesconv.training.ivon import warmup_steps

    if method in candidates():
        net = networks.bayesian(task.build, x.shape[1:], **candidates()[method])
        model = bc.BayesianModel(net, task.likelihood, dataset_size=len(x))
        optimizer = bc.optimizers.IVON() if method == "ivon" else "adam"
        model.compile(optimizer, steps_per_execution=task.steps)
        return model
    kit = DropoutKit if method == "dropout" else networks.KerasKit
    model, rate = kit(keras).model(task.build, x.shape[1:]), 1e-3
    if method == "plain, scheduled":
        peak, warmup = float(bc.optimizers.IVON().learning_rate), int(warmup_steps(float(steps)))
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, steps - warmup, warmup_target=peak, warmup_steps=warmup
        )
    labels = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = labels if task.likelihood == "categorical" else "mse"
    model.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=task.steps)
    return model


def draws_of(model, task, method, train, seed):
    """A stock regression's noise scale is the spread of its residuals in training."""
    import bayesconv as bc

    if isinstance(model, bc.BayesianModel):
        return model.draw(32, seed)
    likelihood = task.likelihood
    if likelihood == "gaussian":
        residuals = np.ravel(model(train[0])) - train[1]
        likelihood = bc.likelihoods.Gaussian(float(np.sqrt(np.mean(residuals**2))))
    if method == "dropout":
        return bc.inference.dropout(model, likelihood, 32, seed)
    return bc.BayesianModel(bc.convert(model, posterior="point"), likelihood).draw()


def run(name, method, seed, split):
    """The scores after the short and the long run, by those names."""
    import keras
    import tensorflow as tf

    import bayesconv as bc
    from benchmarks import fashion

    task, found = TASKS[name], {}
    data = fashion.Data(*task.data(split))
    rounds = task.rounds if seed < task.long_seeds else 1
    keras.utils.set_random_seed(seed)
    model = compiled(task, method, data.x, rounds * task.steps)

    def score(epoch, logs):
        length = {0: "short", task.rounds - 1: "long"}.get(epoch)
        if length == "long" or (length and method not in LONG_ONLY):
            draws = draws_of(model, task, method, data, seed)
            p = draws.predict_distribution(data.x_eval, verbose=False)
            found[length] = bc.metrics.report(p, data.y_eval)
            if data.unfamiliar is not None:
                unfamiliar = draws.predict_distribution(data.unfamiliar, verbose=False)
                found[length]["auroc"] = fashion.auroc(p, unfamiliar)

    # One stream, since starting an epoch costs more than a small task's steps.
    rows = tf.data.Dataset.range(len(data.x)).shuffle(len(data.x)).repeat().batch(task.batch_size)
    x, y = tf.constant(data.x), tf.constant(data.y)
    model.fit(
        rows.map(lambda i: (tf.gather(x, i), tf.gather(y, i))),
        epochs=rounds,
        steps_per_epoch=task.steps,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=score)],
        shuffle=False,
        verbose=0,
    )
    return found


def one_thread():
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1")


def print_table(results, length, options):
    scores = collections.defaultdict(list)
    for (name, method, seed, split), found in results.items():
        if split == options.split and seed < options.seeds and length in found:
            scores[name, method].append(found[length])

    def cell(runs):
        shown = ["accuracy", "rmse", "nll"] + ["ece", "auroc"] * ("auroc" in runs[0])
        means = (np.mean([each[key] for each in runs]) for key in shown if key in runs[0])
        return " / ".join(f"{mean:.3f}" for mean in means)

    methods = [m for m in options.methods if length == "long" or m not in LONG_ONLY]
    timing.print_header(f"{length.capitalize()} run", *methods)
    for name in options.tasks:
        timing.print_row(name, *(cell(scores[name, m]) if scores[name, m] else "" for m in methods))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, *candidates()], default=METHODS)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--results", type=Path, default=Path("suite.jsonl"))
    options = parser.parse_args()
    options.results.touch()
    rows = map(json.loads, options.results.read_text().splitlines())
    results = {tuple(key): found for key, found in rows}
    wanted = [
        (name, method, seed, options.split)
        for seed in range(options.seeds)
        for name in options.tasks
        for method in options.methods
        if method not in LONG_ONLY or seed < TASKS[name].long_seeds
    ]
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context, one_thread) as pool:
        running = {pool.submit(run, *key): key for key in wanted if key not in results}
        for future in concurrent.futures.as_completed(running):
            results[running[future]] = future.result()
            with options.results.open("a") as file:
                print(json.dumps([running[future], future.result()]), file=file)
    print("Accuracy or RMSE / NLL (/ ECE / AUROC)")
    for length in ("short", "long"):
        print_table(results, length, options)


if __name__ == "__main__":
    main()
