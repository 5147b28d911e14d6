"""The user's optimiser, loss and length, against stock Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.utils import versions
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import normal

L, O = keras.layers, keras.optimizers  # noqa: E741
AS_KERAS = {"members": 1, "standardize": False, "augment": None}


class Halving(O.schedules.LearningRateSchedule):
    """It has no config, as many a user's has not."""

    def __call__(self, step):
        return 0.05 * 0.5 ** tf.cast(step // 4, "float32")


def sparing():
    optimizer = O.AdamW(O.schedules.CosineDecay(0.02, 12), weight_decay=0.5, clipnorm=0.3)
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    return optimizer


OPTIMIZERS = {
    "decay and clipping": sparing,
    "own schedule": lambda: O.SGD(Halving(), momentum=0.9, global_clipnorm=0.5),
    "average": lambda: O.RMSprop(0.01, use_ema=True, ema_momentum=0.5),
    "accumulation": lambda: O.Lamb(0.01, gradient_accumulation_steps=2),
}


def convnet():
    layers = [L.Conv1D(4, 3, use_bias=False, kernel_regularizer="l2"), L.BatchNormalization()]
    layers += [L.Activation("tanh"), L.Flatten(), L.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((8, 2)), *layers])


def signals(n, seed):
    return normal(n, 8, 2, seed=seed), np.eye(3, dtype="float32")[np.arange(n) % 3]


def with_dice(y, p):
    return keras.losses.categorical_crossentropy(y, p) + keras.losses.dice(y, p)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_member_follows_keras_step_for_step(name):
    net, held = convnet(), signals(12, 1)
    batches = tf.data.Dataset.from_tensor_slices(signals(30, 0)).batch(8)
    before = net(held[0])
    options = {"optimizer": OPTIMIZERS[name](), "loss": keras.losses.Dice(), "epochs": 3}
    draws = fit(net, batches, validation_data=held, **options, **AS_KERAS)
    np.testing.assert_array_equal(net(held[0]), before)
    assert int(options["optimizer"].iterations) == 0

    net.compile(OPTIMIZERS[name](), with_dice)
    net.fit(batches, epochs=3, shuffle=False, verbose=0)
    assert draws.diagnostics["candidates"][0]["steps"] == 12
    assert np.abs(net(held[0]) - before).max() > 0.01
    for ours, theirs in zip(draws.network.get_weights(), net.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def shared_and_pinned():
    inputs, shared = keras.Input((8, 2)), L.BatchNormalization(momentum=0.8)
    x = L.Conv1D(4, 3)(L.Rescaling(2, 1)(inputs))
    x = shared(L.Conv1D(4, 3)(L.ReLU()(shared(x))))
    base = keras.Sequential([keras.Input((4, 4)), L.Conv1D(4, 3), L.BatchNormalization(), L.ReLU()])
    return keras.Model(inputs, L.Dense(3, "softmax")(L.Flatten()(base(x, training=False))))


def test_shared_and_pinned_normalisations_follow_keras():
    net, batches = shared_and_pinned(), tf.data.Dataset.from_tensor_slices(signals(24, 0)).batch(8)
    options = {"optimizer": O.SGD(0.1), "epochs": 2, "validation_data": signals(12, 1)}
    draws = fit(net, batches, **options, **AS_KERAS)
    net.compile(O.SGD(0.1), "categorical_crossentropy")
    net.fit(batches, epochs=2, shuffle=False, verbose=0)
    for ours, theirs in zip(draws.network.get_weights(), net.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.skipif(versions.OVERRIDES_PINNED_FLAGS, reason="this Keras overrules the flag")
@pytest.mark.parametrize(
    ("is_frozen", "kernel", "first"),
    [
        (True, "auto", L.Identity),
        (False, "off", L.Identity),
        (False, "auto", lambda: L.GaussianNoise(0.1)),
    ],
)
def test_a_base_at_inference_leaves_the_head_in_training(is_frozen, kernel, first, monkeypatch):
    monkeypatch.setenv("BAYESCONV_KERNEL", kernel)
    base = keras.Sequential([keras.Input((8, 2)), L.Conv1D(4, 3), L.BatchNormalization()])
    base.trainable, inputs, (x, y) = not is_frozen, keras.Input((8, 2)), signals(24, 0)
    features = L.BatchNormalization()(L.Flatten()(base(first()(inputs), training=False)))
    net = keras.Model(inputs, L.Dense(3)(features))
    draws = fit(net, x, y, optimizer=O.SGD(), steps=2, validation_data=signals(12, 1), **AS_KERAS)
    (model := bc.BayesianModel(bc.convert(net, last=1))).compile("sgd", run_eagerly=kernel == "off")
    model.fit(x, y, verbose=0)
    for trained in (draws.network, bc.to_keras(model.network)):
        moved = [np.any(v) for v in trained.weights if v.name.startswith("moving_mean")]
        assert moved == [False, True]


class Twice(keras.Model):
    """A siamese network that is no graph."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = L.BatchNormalization(), L.Dense(3)

    def call(self, x):
        return self.head(self.norm(x) + self.norm(x + 2))


@pytest.mark.parametrize("is_graph", [False, True])
def test_a_shared_normalisation_is_measured_on_all_its_calls(is_graph):
    net, x = Twice(), 5 + normal(60, 3)
    net = keras.Model(given := keras.Input((3,)), net.call(given)) if is_graph else net
    draws = fit(net, x, np.arange(60) % 3, steps=20, members=2, standardize=False)
    (means,) = (value for key, value in draws.weights.items() if key.endswith("moving_mean"))
    np.testing.assert_allclose(means, 6, atol=4 / 30**0.5)


def test_a_loss_of_masks_weighs_as_in_keras():
    net = keras.Sequential(
        [keras.Input((6, 1)), L.Conv1D(1, 3, padding="same", activation="sigmoid")]
    )
    x, y = normal(30, 6, 1), (normal(30, 6, 1, seed=1) > 0).astype("float32")
    options = {"optimizer": O.SGD(0.5), "loss": "dice", "steps": 5, "batch_size": 20}
    draws = fit(
        net, x[:20], y[:20], "bernoulli", validation_data=(x[20:], y[20:]), **options, **AS_KERAS
    )
    losses = keras.losses.BinaryCrossentropy(), keras.losses.Dice()
    net.compile(O.SGD(0.5), lambda y, p: sum(loss(y, p) for loss in losses))
    net.fit(x[:20], y[:20], batch_size=20, epochs=5, verbose=0)
    np.testing.assert_allclose(draws.network.get_weights()[0], net.get_weights()[0], atol=1e-5)


def test_several_outputs_weigh_as_in_keras():
    hidden = L.Dense(4, "tanh")(inputs := keras.Input((3,)))
    net = keras.Model(inputs, [L.Dense(3, "softmax")(hidden), L.Dense(4, "sigmoid")(hidden)])
    (x, y), labels = blobs(30), (normal(30, 4) > 0).astype("float32")
    first, rest = ((x[rows], [y[rows], labels[rows]]) for rows in (slice(20), slice(20, None)))
    options = {"optimizer": O.SGD(0.5), "steps": 3, "batch_size": 20} | AS_KERAS
    draws = fit(net, *first, ["categorical", "bernoulli"], validation_data=rest, **options)
    net.compile(O.SGD(0.5), ["sparse_categorical_crossentropy", "binary_crossentropy"], [1, 1])
    net.fit(*first, batch_size=20, epochs=3, verbose=0)
    np.testing.assert_allclose(draws.network.get_weights()[0], net.get_weights()[0], atol=1e-5)
    with pytest.warns(UserWarning, match="`loss_weights`"):
        fit(net, *first, ["categorical", "bernoulli"], validation_data=rest, **options)


def test_members_with_folds_each_have_an_optimiser_of_their_own(tmp_path):
    x, y = table(300)
    options = {"optimizer": O.Adam(0.02), "epochs": 20, "members": 3, "checkpoint": tmp_path}
    draws = bc.fit(mlp(), x, y, "gaussian", seed=0, verbose=False, **options)
    (row,) = draws.diagnostics["candidates"]
    assert (row["steps"], row["outcome"]) == (20 * 19, "ran its full length")
    assert bc.metrics.rmse(draws.held_out, y) < 0.4 * y.std()
    np.testing.assert_array_equal(
        bc.fit(mlp(), x, y, "gaussian", verbose=False, **options)(x), draws(x)
    )
    with pytest.raises(ValueError, match="`checkpoint` must be a new folder"):
        bc.fit(mlp(), x, y, "gaussian", verbose=False, **options | {"optimizer": O.Adam(0.01)})


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        ("sparse_categorical_crossentropy", r"`optimizer=network.optimizer`"),
        (keras.losses.Dice(), r"`optimizer=network.optimizer, loss=network.loss`"),
    ],
)
def test_a_compiled_recipe_is_not_passed_over_in_silence(loss, advice):
    (net := mlp(3, 3)).compile("sgd", loss)
    with pytest.warns(UserWarning, match=advice):
        fit(net, *blobs(), steps=1, optimizer=None)
    assert len(fit(net, *blobs(), steps=1, optimizer="auto")) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": 0.01}, "`optimizer` must be a Keras optimiser"),
        ({"optimizer": O.LossScaleOptimizer(O.SGD())}, "`inner_optimizer`"),
        ({"loss": 3}, "`loss` must be a Keras loss"),
        ({"epochs": 0}, "`epochs` must be an integer"),
        ({"epochs": 1, "steps": 1}, "`steps` must be None beside `epochs`"),
        ({"members": 1}, "`members` must be an integer of at least 2"),
        ({"patch": 2}, "`patch` must come with masks"),
        ({"strategy": "mirrored"}, "`strategy` must be None or"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fit(mlp(3, 3), *blobs(), **options)
