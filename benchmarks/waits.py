"""Times the jobs around a prediction, each beside what it should be measured against.

python -m benchmarks.waits [summaries] [export] [mobilenet] [start] [members] [tracing]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import bayesconv as bc
from bayesconv.fitting.rules import AdamRule
from benchmarks import networks, rivals, tasks, timing
from benchmarks.contenders import DRAWS
from benchmarks.members import trainer_of


def summaries():
    """One 512 × 512 image through the U-Net, with a target at each pixel."""
    x = np.random.default_rng(0).random((1, 512, 512, 1), "float32")
    timing.print_header("Likelihood", "Prediction, s", "`interval` / it", "`report` / it")
    for name in ("gaussian", "heteroscedastic", "student_t", "poisson"):
        build = partial(networks.unet, outputs=2 if name == "heteroscedastic" else 1)
        draws = bc.BayesianModel(networks.bayesian(build, x.shape[1:]), name).draw(DRAWS, 0)
        predict = partial(draws.predict_distribution, x, verbose=False)
        p, y = predict(), np.round(x)
        work = [
            predict,
            partial(p.interval, verbose=False),
            partial(bc.metrics.report, p, y, verbose=False),
        ]
        seconds = timing.interleaved(dict(enumerate(work)), rounds=1)
        timing.print_row(name, seconds[0], seconds[1] / seconds[0], seconds[2] / seconds[0])


def export():
    """The U-Net at 128 × 128. The plain network goes through Keras's own `export`."""
    plain = networks.KerasKit(keras).model(networks.unet, shape := (128, 128, 1))
    plain(np.zeros((1, *shape)))
    model = bc.BayesianModel(networks.bayesian(networks.unet, shape))
    timing.print_header("Format", "Plain network, s", "32 draws / it", "320 draws / it")
    with tempfile.TemporaryDirectory() as folder:
        for name, theirs in {"onnx": "onnx", "saved_model": "tf_saved_model"}.items():
            path = f"{folder}/model.{name}"
            work = {n: partial(model.draw(n, 0).export, path) for n in (DRAWS, 10 * DRAWS)}
            work[1] = partial(plain.export, path, theirs, verbose=False)
            seconds = timing.interleaved(work, rounds=2)
            ratios = (seconds[n] / seconds[1] for n in (DRAWS, 10 * DRAWS))
            timing.print_row(name, seconds[1], *ratios)


def mobilenet():
    """MobileNetV2 at 224 × 224, with all its layers random, against as many plain passes.

    The plain network takes batches of 8 in either case, since it is far slower on single images.
    """
    plain = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    draws, once = bc.BayesianModel(bc.convert(plain)).draw(DRAWS, 0), tf.function(plain)
    timing.print_header("Images", "32 plain passes, s", "32 draws, s", "Speed-up")
    x = np.random.default_rng(0).random((8, 224, 224, 3), "float32")
    work = {n: partial(draws.predict_distribution, x[:n], verbose=False) for n in (1, 8)}
    seconds = timing.interleaved(work | {0: partial(once, x)}, rounds=3, seconds=0.5)
    for count in work:
        passes = seconds[0] * DRAWS * count / len(x)
        timing.print_row(count, passes, seconds[count], passes / seconds[count])


def start():
    """A new process loads the reference CNN and predicts one image."""
    shape = networks.TASKS["reference"].shape
    x = f"__import__('numpy').zeros({(1, *shape)}, 'float32')"
    with tempfile.TemporaryDirectory() as name:
        theirs, ours = Path(name, "plain.keras"), Path(name, "draws.h5")
        networks.KerasKit(keras).model(networks.reference_cnn, shape).save(theirs)
        bc.BayesianModel(networks.bayesian(networks.reference_cnn, shape)).draw(DRAWS, 0).save(ours)
        programs = [
            f"import keras; keras.saving.load_model({str(theirs)!r}).predict({x})",
            f"import bayesconv; bayesconv.Draws.load({str(ours)!r}).predict_distribution({x})",
        ]
        run = partial(subprocess.run, check=True, capture_output=True)
        work = {code: partial(run, [sys.executable, "-c", code]) for code in programs}
        plain, drawn = timing.interleaved(work, rounds=3).values()
    timing.print_header("Plain Keras, s", "`Draws`, s", "Ratio")
    timing.print_row(plain, drawn, drawn / plain)


def _members_and_plain(task, x, y, steps):
    """So many steps of `fit`'s ensemble of five, and of one plain network."""
    net = networks.KerasKit(keras).model(task.build, x.shape[1:])
    ensemble, state = trainer_of(
        net, x, y, task.batch_size, AdamRule, task.likelihood, ordered=task.ordered
    )
    labels = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = labels if task.likelihood == "categorical" else "mse"
    net.compile("adam", loss, steps_per_execution=steps)
    stream = rivals.batches(rivals.standardizer(x)(x), y, task.batch_size)
    plain = partial(net.fit, stream, steps_per_epoch=steps, shuffle=False, verbose=0)
    return {"ours": partial(ensemble.advance, state, 0, steps), "plain": plain}


def members():
    """Five members together, against five plain fits that each run all their steps in one call."""
    timing.print_header("Task", "Five plain steps, ms", "A step of five members, ms", "Speed-up")
    table = np.random.default_rng(0).normal(size=(1000, 9)).astype("float32")
    for name, task in tasks.TASKS.items():
        if task.load or name == "concrete":
            x, y = (
                tasks.data(name, "validation", 0, None)[:2]
                if task.load
                else (table[:, 1:], table[:, 0])
            )
            steps = 20 if name == "fashion" else 200
            seconds = timing.interleaved(
                _members_and_plain(task, x[:5000], y[:5000], steps), rounds=2
            )
            plain, ours = (
                1e3 * rivals.MEMBERS * seconds["plain"] / steps,
                1e3 * seconds["ours"] / steps,
            )
            timing.print_row(name if task.load else "a table", plain, ours, plain / ours)


def tracing():
    """`fit` on 100 examples, and how much of that goes to tracing graphs."""
    from tensorflow.python.framework import func_graph

    trace, spans = func_graph.func_graph_from_py_func, []

    def timed(*args, **kwargs):
        is_outermost, began = tf.executing_eagerly(), time.perf_counter()
        graph = trace(*args, **kwargs)
        spans.append(is_outermost * (time.perf_counter() - began))
        return graph

    timing.print_header("An example's shape", "`fit`, s", "Of which tracing")
    for shape in [(8,), (100, 1), (12, 12, 1)]:
        x = np.random.default_rng(0).normal(size=(100, *shape))
        spans.clear()
        with mock.patch.object(func_graph, "func_graph_from_py_func", timed):
            result = bc.fit(None, x, x.reshape(100, -1)[:, :4].sum(1) > 0, seed=0, verbose=False)
        timing.print_row(shape, seconds := result.diagnostics["seconds"], sum(spans) / seconds)


def main():
    jobs = {each.__name__: each for each in (summaries, export, mobilenet, start, members, tracing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs), help=f"of {list(jobs)}")
    chosen = parser.parse_args().jobs
    print(timing.machine())
    for name in chosen:
        jobs[name]()


if __name__ == "__main__":
    main()
