"""Trains a stock model and a `BayesianModel` alike, and compares their logs and their weights."""

import math

import keras
import numpy as np
import tensorflow as tf

import bayesconv as bc
from tests.helpers import KERAS, normal

L = keras.layers
EXAMPLES, BATCH, STEPS = 16, 4, 3
# The first of each is the default.
CHOICES = {
    "outputs": ["list", "dict", "one"],
    "likelihoods": ["list", "dict"],
    "targets": ["dict", "list"],
    "weights": ["none", "per example", "per output", "by class"],
    "loss_weights": [False, True],
    "masked": [False, True],
    "inputs": ["array", "dict"],
    "source": ["arrays", "dataset", "generator", "pydataset"],
    "steps_per_execution": [1, 2],
    "accumulation": [None, 2],
    "decay": [None, 0.5],
    "policy": ["float32", "float64", "mixed_bfloat16", "mixed_float16"],
}
DEFAULTS = {name: values[0] for name, values in CHOICES.items()}


def network(dense, options):
    """Its outputs are not in the order of their names."""
    series = keras.Input((STEPS, 2), name="series")
    hidden = dense(4, "tanh")(L.Masking()(series) if options["masked"] else series)
    if options["weights"] == "by class":
        # Keras takes class weights only for one label per example.
        hidden = L.GlobalAveragePooling1D()(hidden)
    outputs = {"kind": dense(3, name="kind")(hidden), "age": dense(1, name="age")(hidden)}
    shaped = {"list": list(outputs.values()), "dict": outputs, "one": outputs["kind"]}
    inputs = {"series": series} if options["inputs"] == "dict" else series
    return keras.Model(inputs, shaped[options["outputs"]])


def arranged(values, form, options):
    """`values` by output, as a dict or as a list in the order in which Keras takes the outputs."""
    if options["outputs"] == "one":
        return values["kind"]
    names = sorted(values) if options["outputs"] == "dict" else list(values)
    return values if form == "dict" else tuple(values[name] for name in names)


def examples(options):
    x, rng = normal(EXAMPLES, STEPS, 2), np.random.default_rng(0)
    # Half of each replica's examples are padded, so that Keras's mean over steps has one divisor.
    x[::2, -1] = 0
    positions = (EXAMPLES,) if options["weights"] == "by class" else (EXAMPLES, STEPS)
    y = {"kind": rng.integers(3, size=positions), "age": normal(*positions, 1, seed=1)}
    weights = {name: np.float32(rng.uniform(0, 2, (EXAMPLES, STEPS))) for name in y}
    given = {
        "per example": [weights["kind"][:, :1]],
        "per output": [arranged(weights, options["targets"], options)],
    }
    x = {"series": x} if options["inputs"] == "dict" else x
    return x, arranged(y, options["targets"], options), *given.get(options["weights"], [])


class Batches(keras.utils.PyDataset):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    @property
    def num_batches(self):
        return EXAMPLES // BATCH

    def __getitem__(self, index):
        return keras.tree.map_structure(lambda a: a[index * BATCH :][:BATCH], self.parts)


def arguments(options):
    parts = examples(options)
    if options["source"] == "arrays":
        return dict(zip(["x", "y", "sample_weight"], parts, strict=False), batch_size=BATCH)
    if options["source"] == "dataset":
        return {"x": tf.data.Dataset.from_tensor_slices(parts).batch(BATCH)}
    batches, count = Batches(parts), EXAMPLES // BATCH
    if options["source"] == "pydataset":
        return {"x": batches}
    return {"x": (batches[i % count] for i in range(10 * count)), "steps_per_epoch": count}


def run(model, options, **losses):
    accuracy = keras.metrics.SparseCategoricalAccuracy
    model.compile(
        keras.optimizers.SGD(
            0.05, weight_decay=options["decay"], gradient_accumulation_steps=options["accumulation"]
        ),
        metrics=arranged({"kind": [accuracy()], "age": ["mae"]}, "dict", options),
        weighted_metrics=arranged({"kind": [accuracy()], "age": ["mse"]}, "dict", options),
        steps_per_execution=options["steps_per_execution"],
        **losses,
    )
    class_weight = {0: 2.0, 1: 0.5, 2: 1.0} if options["weights"] == "by class" else None
    held_out = keras.tree.map_structure(lambda a: a[::-1].copy(), examples(options))
    options = arguments(options) | {"validation_data": held_out, "validation_batch_size": BATCH}
    history = model.fit(**options, class_weight=class_weight, shuffle=False, verbose=0).history
    return {name: values[0] for name, values in history.items()}


def losses(options):
    """The likelihoods as Keras's losses, summed over an example's steps rather than averaged."""
    steps = 1 if options["weights"] == "by class" else STEPS - 0.5 * options["masked"]
    squared = keras.losses.MeanSquaredError(reduction=None).call
    crossed = keras.losses.SparseCategoricalCrossentropy(from_logits=True).call
    return {
        "kind": lambda y, logits: steps * crossed(y, logits),
        "age": lambda y, mean: steps * (squared(y, mean) + math.log(2 * math.pi)) / 2,
    }


def compare(options, strategy=None):
    if options["weights"] == "by class":
        # Keras takes class weights for one output, and not with a generator.
        source = options["source"].replace("generator", "pydataset")
        options = options | {"outputs": "one", "source": source}
    keras.config.set_dtype_policy(options["policy"])
    keras.utils.set_random_seed(0)
    shared = {}
    if options["loss_weights"]:
        shared["loss_weights"] = arranged({"kind": 0.5, "age": 2.0}, "dict", options)
    likelihoods = {"kind": "categorical", "age": bc.likelihoods.Gaussian(1.0)}
    with (strategy or tf.distribute.get_strategy()).scope():
        stock = network(L.Dense, options)
        net = network(lambda *a, **k: bc.layers.Dense(*a, **k, posterior="point"), options)
        net.set_weights(start := stock.get_weights())
        likelihood = arranged(likelihoods, options["likelihoods"], options)
        ours = run(bc.BayesianModel(net, likelihood, EXAMPLES, kl_weight=0), options, **shared)
        if options["weights"] != "none":
            # With weights, Keras's own step needs targets in the structure of the outputs.
            options |= {"targets": options["outputs"]}
        theirs = run(stock, options, loss=arranged(losses(options), "dict", options), **shared)
    # Half precision rounds each activation by up to 0.4%.
    tolerance = 0.02 if "mixed" in options["policy"] else 1e-4
    theirs = {k: v for k, v in theirs.items() if not k.endswith(("kind_loss", "age_loss"))}
    assert ours.keys() == theirs.keys() | {"nll", "kl", "val_nll", "val_kl"}
    if options["masked"] and KERAS < (3, 12):
        # Its metrics then count masked steps, unless they have weights.
        theirs = {k: v for k, v in theirs.items() if k.endswith("loss")}
    for name, value in theirs.items():
        # That rounding may tip an example or two into another class.
        slack = 0.1 if "accuracy" in name and "mixed" in options["policy"] else 0
        np.testing.assert_allclose(ours[name], value, tolerance, slack, err_msg=name)
    for mine, twin, first in zip(net.get_weights(), stock.get_weights(), start, strict=True):
        step = np.abs(twin - first).max()
        assert step > 0
        np.testing.assert_allclose(mine, twin, atol=10 * tolerance * step)
