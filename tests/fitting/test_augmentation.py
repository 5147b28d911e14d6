"""The members' examples change in training, as far as held-out ones show that it helps."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.fitting.muon import orthogonalized
from bayesconv.fitting.policies import POLICIES, Changes
from tests.fitting.cases import blobs, fit, mlp
from tests.helpers import assert_same, normal


def flat(shape, classes):
    """A network that knows nothing of positions."""
    layers = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(shape), *layers])


def patterns(n, shifts, seed):
    """One of four rough patterns, moved by up to so many places, under noise."""
    random, y = np.random.default_rng(seed), np.arange(n) % 4
    places = np.arange(56) + shifts + random.integers(-shifts, shifts + 1, (n, 1))
    return normal(4, 80)[y[:, None], places][..., None] + normal(n, 56, 1, seed=seed), y


@pytest.mark.slow
def test_shifts_are_kept_where_they_help_and_dropped_where_they_harm():
    def gain(x, y, x_new, y_new):
        runs = (fit(flat(x.shape[1:], 4), x, y, augment=each) for each in (None, "auto"))
        plain, tried = (run.evaluate(x_new, y_new)["accuracy"] for run in runs)
        return tried - plain

    assert gain(*patterns(60, 4, 1), *patterns(1000, 4, 2)) > 0.1
    # Here the class is the exact place of a spike.
    y = np.arange(1200) % 4
    x = 3 * np.eye(56)[20 + y][..., None] + 0.5 * normal(1200, 56, 1)
    assert gain(x[:200], y[:200], x[200:], y[200:]) > -0.02


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy.name)
def test_masks_move_with_their_inputs(policy):
    ramps = np.stack(np.meshgrid(np.arange(30.0), np.arange(20.0), indexing="ij"), -1)
    x = tf.constant([ramps.tolist()] * 8)
    changes = Changes.drawn([policy] * 8, (30, 20), np.random.default_rng(0))
    inputs, masks = changes._replace(gains=np.ones(8)).of_inputs(x, 1), changes.of_masks(x, 1)
    assert abs(inputs - masks).numpy().max() <= 0.5
    assert (masks.numpy() == ramps).all() == (policy.name == "none")


@pytest.mark.usefixtures("short_runs")
def test_a_users_function_or_layer_changes_the_training_and_nothing_else():
    x, y = blobs()
    swapped = fit(mlp(3, 3), x, y, members=2, augment=lambda x, y: (x, (y + 1) % 3))
    assert np.mean(swapped(x).numpy().mean(0).argmax(1) == (y + 1) % 3) > 0.3
    assert bc.metrics.accuracy(swapped.held_out, y) < 0.5
    plain, noisy = (
        fit(mlp(3, 3), x, y, members=2, augment=a) for a in (None, keras.layers.GaussianNoise(0.9))
    )
    assert not np.allclose(plain(x), noisy(x), atol=0.01)
    assert_same(noisy(x), noisy(x))


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ("flips", "`augment` must be 'auto', None"),
        (lambda x, y: x, r"return the pair `\(x, y\)`"),
        (lambda x, y: (x[:1], y[:1]), "keep a batch's"),
        (keras.layers.GaussianNoise(0.1), "moves the masks too"),
    ],
)
def test_an_augmentation_that_cannot_be_right_is_refused(augment, message):
    x = normal(20, 8, 1)
    net = keras.Sequential([keras.Input((8, 1)), keras.layers.Conv1D(2, 1)])
    with pytest.raises(ValueError, match=message):
        fit(net, x, 1 * (x[..., 0] > 0), augment=augment)


@pytest.mark.parametrize("shape", [(3, 40, 8), (3, 8, 40)])
def test_muons_direction_has_the_gradients_singular_vectors_and_values_near_one(shape):
    gradients = normal(*shape) * 1e-4
    left, _, right = np.linalg.svd(gradients, full_matrices=False)
    core = left.mT @ orthogonalized(tf.constant(gradients)).numpy() @ right.mT
    values = np.diagonal(core, axis1=1, axis2=2)
    assert_same(core, values[..., None] * np.eye(8), 1e-4)
    assert abs(values - 1).max() < 0.35
