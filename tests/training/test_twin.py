"""Under point weights and no KL, a `BayesianModel` does what its stock twin does."""

import itertools

import keras
import numpy as np
import pytest

from tests.helpers import python
from tests.training.twins import CHOICES, DEFAULTS, compare


def covering():
    """A few sets of options, in which every two values of different options meet."""
    random, names = np.random.default_rng(0), list(CHOICES)

    def pairs(options):
        return set(itertools.combinations(options.items(), 2))

    def any_options():
        return {name: CHOICES[name][random.integers(len(CHOICES[name]))] for name in names}

    offered = [any_options() for _ in range(2000)]
    chosen, missing = [DEFAULTS], set().union(*map(pairs, offered)) - pairs(DEFAULTS)
    while missing:
        chosen.append(max(offered, key=lambda options: len(pairs(options) & missing)))
        missing -= pairs(chosen[-1])
    return chosen


@pytest.mark.slow
@pytest.mark.parametrize("options", covering())
def test_every_pair_of_options(options):
    compare(options)


@pytest.mark.slow
def test_two_replicas():
    code = """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np, bayesconv as bc
from tests.helpers import images
from tests.training.twins import DEFAULTS, compare
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for options in [
    {"masked": True, "weights": "per example", "decay": 0.5},
    {"outputs": "dict", "likelihoods": "list", "loss_weights": True},
    {"outputs": "one", "weights": "by class", "source": "dataset"},
]:
    compare(DEFAULTS | options, strategy)

# One replica gets no example of the last batch.
x, y = images(9)
for norm in (bc.layers.BatchNormalization, keras.layers.BatchNormalization):
    with strategy.scope():
        layers = [bc.layers.Conv2D(2, 3), norm(), keras.layers.Flatten(), bc.layers.Dense(3)]
        model = bc.BayesianModel(keras.Sequential([keras.Input((6, 6, 2)), *layers]))
        model.compile("adam")
    history = model.fit(x, y, 4, 2, validation_data=(x, y), verbose=0).history
    print(np.isfinite(history["val_loss"]).all())
"""
    assert python(code).split() == ["True", "True"]


@pytest.mark.slow
def test_the_comparison_notices_a_difference(monkeypatch):
    monkeypatch.setattr(keras.losses, "MeanSquaredError", keras.losses.MeanAbsoluteError)
    with pytest.raises(AssertionError):
        compare(DEFAULTS)
