"""The objective means what the user wrote, in a `BayesianModel` and under plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, assert_within_errors, cnn, compiled, images, normal

FLAT = {"posterior": "point", "prior": bc.priors.Normal(100.0), "use_bias": False}


def pixels(layers, outputs=1, **options):
    return keras.Sequential([keras.Input((None, None, 1)), layers.Conv2D(outputs, 1, **options)])


class Holder(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x)


def settled(model, x, y, loss=None):
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 200)), loss)
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(200), shuffle=False, verbose=0)
    return next(v for v in model.weights if "kernel" in v.name).numpy()


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_a_regulariser_weighs_as_in_plain_keras(likelihood):
    x, noise, l2 = normal(8, 8, 8, 1), normal(8, 8, 8, 1, seed=1), keras.regularizers.L2(0.2)
    y, loss = 2 * x + noise, "mse"
    if likelihood == "bernoulli":
        y, loss = y > 0, keras.losses.BinaryCrossentropy(from_logits=True)
    plain = settled(pixels(keras.layers, use_bias=False, kernel_regularizer=l2), x, y, loss)
    model = bc.BayesianModel(pixels(bc.layers, kernel_regularizer=l2, **FLAT), likelihood, 8)
    assert_same(settled(model, x, y), plain, 0.01)
    assert plain < 1.8


@pytest.mark.parametrize(
    ("loss", "y", "elements"),
    [
        ("mse", np.zeros((4, 5, 6, 3)), 90),
        (keras.losses.BinaryCrossentropy(from_logits=True), np.zeros((4, 5, 6, 3)), 90),
        (keras.losses.SparseCategoricalCrossentropy(from_logits=True), np.zeros((4, 5, 6)), 30),
    ],
)
@pytest.mark.parametrize("subclassed", [False, True])
def test_the_kl_is_the_same_wherever_it_is_read(loss, y, elements, subclassed):
    layer, x = bc.layers.Conv2D(3, 1, kernel_initializer="zeros"), np.zeros((4, 5, 6, 1), "float32")
    net = Holder(layer) if subclassed else keras.Sequential([keras.Input((5, 6, 1)), layer])
    net(x)
    bc.set_dataset_size(net, 2)
    net.compile("sgd", loss)
    assert net.predict(x, verbose=0).shape == (4, 5, 6, 3)
    with pytest.raises(ValueError, match=f"`elements_per_example` must be given.* here {elements}"):
        net.evaluate(x, y, verbose=0)
    bc.set_dataset_size(net, 2, elements)
    of_data = keras.losses.get(loss)(y, tf.zeros((4, 5, 6, 3))).numpy().mean()
    assert_same(sum(net.losses), kl := bc.kl_divergence(net) / (2 * elements))
    assert_same(net.evaluate(x, y, verbose=0), of_data + kl, 2e-3)


def test_reading_the_losses_does_not_trace_a_subclass_for_each_weight():
    calls = []

    class Counted(Holder):
        def call(self, x):
            calls.append(None)
            return super().call(x)

    net, x = Counted(bc.layers.Dense(1)), normal(4, 3)
    net(x)
    bc.set_dataset_size(net, 4)
    net.compile("sgd", "mse")
    net.evaluate(x, x[:, :1], verbose=0)
    calls.clear()
    assert net.losses
    assert not calls


def test_plain_fit_refuses_a_loss_whose_elements_it_cannot_count():
    net, x = pixels(bc.layers), normal(4, 5, 5, 1)
    bc.set_dataset_size(net, 4)
    net.compile("sgd", lambda y, found: tf.reduce_sum(tf.square(y - found), (1, 2, 3)))
    with pytest.raises(ValueError, match="`elements_per_example` must be given"):
        net.fit(x, x, verbose=0)
    bc.set_dataset_size(net, 4, elements_per_example=1)
    assert np.isfinite(net.fit(x, x, verbose=0).history["loss"]).all()


def members(kind):
    if kind == "layers":
        layer = bc.layers.Dense(1, members=3, **FLAT)
        return keras.Sequential([keras.Input((2,)), layer])
    stock = keras.Sequential([keras.Input((2,)), keras.layers.EinsumDense("ab,bc->ac", 1)])
    return bc.convert(stock, include="all", members=3, keep_weights=False, posterior="point")


@pytest.mark.parametrize("kind", ["layers", "variables"])
def test_members_are_refused_where_each_example_would_meet_only_one(kind):
    net, x = members(kind), np.ones((6, 2), "float32")
    bc.set_dataset_size(net, 100)
    net.trainable_weights[0].assign(normal(3, 2, 1))
    assert_same(net(x, training=True), np.tile(normal(3, 2, 1).sum(1), (2, 1)))
    with pytest.raises(ValueError, match="an example for each of the 3 members"):
        net(x[:2], training=True)
    net.compile("sgd", "mse")
    for call in (net.fit, net.evaluate, lambda x, y, **options: net.predict(x, **options)):
        with pytest.raises(ValueError, match="members=3.*`bayesconv.BayesianModel`"):
            call(x, x[:, :1], verbose=0)
    mean = bc.BayesianModel(net, "gaussian").predict(x)
    assert_same(mean, np.full((6, 1), normal(3, 2).sum() / 3))


def test_layers_with_one_seed_are_independent_in_a_model():
    options = {"seed": 1, "use_bias": False, "posterior": bc.posteriors.MeanField(1.0)}
    inputs, pair = keras.Input((3,)), [bc.layers.Dense(2000, **options) for _ in range(2)]
    difference = keras.Model(inputs, pair[0](inputs) - pair[1](inputs))(np.ones((1, 3)))
    assert_within_errors(np.var(difference), 6, 6 * np.sqrt(2 / 2000))


def late_exclusion(net, decay):
    model = bc.BayesianModel(net)
    model.compile(keras.optimizers.AdamW(0.01, decay))
    model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.fit(*images(), verbose=0)


def inside_another(net, decay):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("This Keras has no MultiOptimizer.")
    model, inner = bc.BayesianModel(net), keras.optimizers.AdamW(0.01, decay)
    model.compile(keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(inner)))
    model.fit(*images(), verbose=0)


def own_loop(net, decay):
    with tf.GradientTape() as tape:
        loss = bc.kl_divergence(net)
    variables = tape.watched_variables()
    keras.optimizers.AdamW(0.01, decay).apply(tape.gradient(loss, variables), variables)


@pytest.mark.parametrize("train", [late_exclusion, inside_another, own_loop])
def test_weight_decay_cannot_reach_a_scale(train):
    def trained(decay):
        keras.utils.set_random_seed(0)
        train(net := cnn(), decay)
        return net.weights

    pairs = zip(trained(0.0), trained(10.0), strict=True)
    assert {a.name for a, b in pairs if not np.allclose(a, b, atol=1e-6)} == {"kernel_mean"}


def test_a_users_variable_decays_whatever_its_name():
    cnn()
    variable = tf.Variable(1.0, name="kernel_raw_scale")
    keras.optimizers.SGD(1.0, weight_decay=0.5).apply([tf.zeros([])], [variable])
    assert float(variable) == 0.5


def test_a_warm_up_counts_batches_where_gradients_accumulate():
    model = bc.BayesianModel(cnn())
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=4))
    warmup = bc.callbacks.KLWarmup(2)
    logs = model.fit(*images(), batch_size=3, epochs=3, callbacks=[warmup], verbose=0).history
    assert logs["kl_warmup"] == [0.25, 0.75, 1]


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson", "bernoulli"])
def test_missing_targets_get_their_remedy(likelihood):
    with pytest.raises(ValueError, match="give the likelihood .*ignore_label"):
        compiled(cnn(), likelihood).fit(images()[0], np.full((24, 3), np.nan))


@pytest.mark.parametrize("ignored", [255, -1, 2, float("nan")])
def test_one_hot_masks_leave_their_void_pixels_out(ignored):
    x, labels = normal(4, 5, 5, 1), np.random.default_rng(0).integers(3, size=(4, 5, 5))
    net = pixels(bc.layers, 3, posterior="point")
    by_index, model = (
        compiled(net, bc.likelihoods.Categorical(ignore_label=ignored), 4) for _ in range(2)
    )
    expected = by_index.evaluate(x, np.where(labels == 2, ignored, labels), verbose=0)
    rows = np.eye(3)[labels]
    assert_same(model.evaluate(x, rows * (labels != 2)[..., None], verbose=0), expected)
    marked = rows if ignored == 2 else np.where((labels == 2)[..., None], ignored, rows)
    assert_same(model.evaluate(x, marked, verbose=0), expected)
