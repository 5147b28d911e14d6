"""`convert` reaches every variable of any model, and says what it leaves out."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.network import table
from tests import architectures
from tests.helpers import assert_same, compiled, images, normal, plain_loop, served

stock = keras.layers
each_architecture = pytest.mark.parametrize("build", architectures.ALL)


def trainable(model):
    return {key: v for key, v in table.ordinary_variables(model).items() if v.trainable}


@pytest.mark.slow
@each_architecture
def test_every_variable_is_drawn_and_runs_as_in_the_original(build):
    model, (x, _) = build(), architectures.data(build, 6)
    net = bc.convert(model, include="all", posterior=bc.posteriors.MeanField(0.2))
    assert_same(bc.mean_weights(net), {key: v.numpy() for key, v in trainable(model).items()})
    assert_same(bc.apply(net, x, bc.mean_weights(net)), model(x))
    weights = bc.draw_weights(net, 3, seed=0)
    assert all(np.ptp(value, 0).min() > 0 for value in weights.values())
    assert_same(bc.sample_outputs(net, x, 3, seed=0), plain_loop(model, x, weights), 1e-4)
    assert np.abs(net(x) - net(x)).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("build", [architectures.resnet, *architectures.ALL[1:]])
def test_a_converted_model_learns_is_saved_and_served_and_comes_back(build, tmp_path):
    original, (x, y) = build(), architectures.data(build)
    before, outputs = original.get_weights(), original(x)
    model = compiled(bc.convert(original, include="all"), kl_weight=0, rate=0.03)
    start = bc.mean_weights(model)
    model.fit(x, y, batch_size=8, epochs=15, verbose=0)
    if build is architectures.text:
        # The stock LSTM is on a plateau by then, so it sets the bar, and both need longer.
        twin = keras.models.clone_model(original)
        twin.set_weights(before)
        twin.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(True))
        twin.fit(x, y, batch_size=8, epochs=15, verbose=0)
        bar = np.mean(np.argmax(twin(x), -1) == y)
        assert model.evaluate_distribution(x, y, draws=4, seed=0)["accuracy"] >= bar
        model.fit(x, y, batch_size=8, epochs=25, verbose=0)
    p = model.predict_distribution(x, 4, seed=0)
    assert bc.metrics.accuracy(p, y) == 1
    # A key's bias shifts all of a query's scores alike, so it has no gradient.
    moved = {k: np.any(w != start[k]) for k, w in bc.mean_weights(model).items() if "key" not in k}
    assert all(moved.values()), moved
    assert_same([original.get_weights(), original(x)], [before, outputs], 0)
    assert not original.losses

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.predict(x, draws=4, seed=0), p.mean)
    assert_same(*(list(map(np.array, m.optimizer.variables)) for m in (loaded, model)))
    model.network.save_weights(tmp_path / "net.weights.h5")
    (fresh := bc.convert(build(), include="all")).load_weights(tmp_path / "net.weights.h5")
    assert_same(bc.BayesianModel(fresh).predict(x, draws=4, seed=0), p.mean)
    draws = model.draw(4, seed=0)
    draws.save(tmp_path / "draws.h5")
    assert_same(bc.Draws.load(tmp_path / "draws.h5").predict_distribution(x).mean, p.mean)
    draws.export(tmp_path / "served")
    assert_same(served(tmp_path / "served", x)["epistemic"], p.epistemic, 1e-4)

    back = bc.to_keras(model)
    assert (type(back), table.owners(back), back.losses) == (type(original), [], [])
    assert_same(back(x), bc.apply(model, x, bc.mean_weights(model)), 1e-4)
    back.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert back.fit(x, y, verbose=0).history["loss"][0] < 0.5


@pytest.mark.slow
def test_convnext_converts_and_learns():
    whole = keras.applications.ConvNeXtTiny(weights=None, input_shape=(32, 32, 3))
    # Its later stages only repeat the first one, at many times the cost.
    features = whole.get_layer("convnext_tiny_downsampling_block_0").output
    pooled = keras.layers.LayerNormalization()(keras.layers.GlobalAveragePooling2D()(features))
    original = keras.Model(whole.input, keras.layers.Dense(2)(pooled))
    y = np.arange(4) % 2
    x = 127 + 10 * normal(4, 32, 32, 3) + np.float32(100 * y - 50)[:, None, None, None]
    net = bc.convert(original, include="all")
    start = bc.mean_weights(net)
    assert len(start) == len(original.trainable_weights)
    assert_same(bc.apply(net, x, start), original(x), 1e-3)
    model = bc.BayesianModel(net, kl_weight=0)
    # Tracing a step of this size takes longer than running a few.
    model.compile(keras.optimizers.Adam(1e-3), run_eagerly=True)
    nll = model.fit(x, y, epochs=5, verbose=0).history["nll"]
    assert nll[-1] < min(nll[0], np.log(2)) / 2
    gains = [key for key in start if key.endswith("gamma")]
    end = bc.mean_weights(net)
    assert len(gains) == 9
    assert all(np.any(end[key] != start[key]) for key in gains)


def test_the_kl_counts_every_variable_once():
    net = bc.convert(
        architectures.attention(), include="all", posterior=bc.posteriors.MeanField(0.1)
    )
    expected = 0
    for key, mean in bc.mean_weights(net).items():
        scale = 0.01 if key.endswith(("bias", "beta")) else 0.1
        expected += np.sum((scale**2 + np.square(mean) - 1) / 2 - np.log(scale))
    assert_same(bc.kl_divergence(net), expected, 1e-4)
    bc.set_dataset_size(net, 10)
    assert_same(sum(net.losses), expected / 10, 1e-4)


@pytest.mark.slow
def test_a_converted_subclass_trains_under_plain_keras():
    net, (x, y) = bc.convert(architectures.resnet()), images()
    bc.set_dataset_size(net, 100_000)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(keras.optimizers.Adam(0.03), loss)
    net.fit(x, y, batch_size=8, epochs=10, verbose=0)
    assert np.array_equal(bc.BayesianModel(net).predict(x).argmax(-1), y)


def test_a_subclass_loses_its_softmax_on_request():
    original, (x, _) = architectures.resnet("softmax"), images(4)
    with pytest.raises(ValueError, match="must end in logits"):
        bc.BayesianModel(bc.convert(original)).predict(x)
    net = bc.convert(original, logits=True, posterior="point")
    assert_same(bc.BayesianModel(net).predict(x), original(x))


def test_layers_of_a_subclass_are_chosen_by_name_or_by_their_order_of_use():
    model = architectures.resnet()
    assert set(bc.mean_weights(bc.convert(model, last=1))) == {"head/kernel", "head/bias"}
    assert set(bc.mean_weights(bc.convert(model, [model.stem.name]))) == {
        "stem/kernel",
        "stem/bias",
    }


@pytest.mark.slow
def test_members_of_a_subclass_start_apart_and_keep_their_own_statistics():
    net = bc.convert(architectures.resnet(), posterior="point", members=2, keep_weights=False)
    model, (x, y) = compiled(net, rate=0.03), images()
    model.fit(x, y, batch_size=8, epochs=10, verbose=0)
    first, second = (bc.mean_weights(net, member) for member in range(2))
    for key in ("stem/kernel", "blocks/0/norm/moving_mean"):
        assert np.abs(first[key] - second[key]).max() > 0.01
    for weights in (first, second):
        assert np.array_equal(np.argmax(bc.to_keras(net, weights)(x), -1), y)


def test_frozen_variables_stay_fixed():
    original, (x, y) = architectures.resnet(), images()
    original.blocks[0].trainable = False
    model = compiled(bc.convert(original))
    assert set(bc.mean_weights(model)) == set(trainable(original))
    model.fit(x, y, verbose=0)
    assert_same(bc.to_keras(model).blocks[0].get_weights(), original.blocks[0].get_weights(), 0)


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (architectures.attention, ["MultiHeadAttention", "EinsumDense"]),
        (architectures.text, ["Embedding", "LSTM"]),
        (architectures.conv_lstm, ["ConvLSTM1D"]),
    ],
)
def test_layers_that_are_left_out_are_named(build, kinds):
    model = build()
    with pytest.warns(UserWarning, match='include="all"') as caught:
        bc.convert(model)
    names = [layer.name for layer in model.layers if type(layer).__name__ in kinds]
    assert len(names) == len(kinds)
    assert all(f"'{name}'" in str(caught[0].message) for name in names)


def backbone_and_head():
    backbone = keras.Sequential([stock.Conv2D(2, 3), stock.BatchNormalization(momentum=0.5)])
    model = keras.Sequential([keras.Input((6, 6, 2)), backbone, stock.Flatten(), stock.Dense(3)])
    backbone.set_weights([w + 0.5 for w in backbone.get_weights()])
    return model


@pytest.mark.parametrize("options", [{}, {"members": 2}, {"include": "all"}])
def test_a_frozen_backbone_stays_frozen_and_exact(options):
    model, x = backbone_and_head(), normal(3, 6, 6, 2)
    model.layers[0].trainable = False
    net = bc.convert(model, **options)
    assert set(bc.draw_weights(net, 2)) == {"2/kernel", "2/bias"}
    assert_same(net.layers[0](x), model.layers[0](x), 0)


def test_a_frozen_layer_is_converted_by_name_alone():
    model = backbone_and_head()
    model.trainable = False
    with pytest.raises(ValueError, match="`layers` must name the layers to convert"):
        bc.convert(model)
    assert "2/kernel" in bc.mean_weights(bc.convert(model, [model.layers[-1].name]))


@pytest.mark.parametrize("include", [None, "all"])
def test_fresh_heads_leave_the_backbone_as_it_is(include):
    model = backbone_and_head()
    net = bc.convert(model, include=include, last=1, members=3, keep_weights=False)
    twins = [bc.to_keras(net, bc.mean_weights(net, member)) for member in range(3)]
    for twin in twins:
        assert_same(twin.layers[0].get_weights(), model.layers[0].get_weights())
    assert len({float(each.layers[-1].kernel[0, 0]) for each in (model, *twins)}) == 4


@pytest.mark.parametrize(("last", "restarts"), [(1, False), (None, True)])
def test_batch_statistics_start_afresh_only_with_the_whole_network(last, restarts):
    layers = [stock.BatchNormalization(), stock.LayerNormalization()]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.set_weights([w + 0.5 for w in model.get_weights()])
    net = bc.convert(model, include="all", last=last, members=2, keep_weights=False)
    means = bc.mean_weights(net, 1)
    assert_same(means["1/gamma"], np.ones(3))
    assert_same(means["0/moving_mean"], np.full(3, 0 if restarts else 0.5))


@pytest.mark.parametrize("build", [backbone_and_head, architectures.resnet])
def test_a_bias_prior_reaches_only_the_biases(build):
    net = bc.convert(build(), centre_prior=True, bias_prior=bc.priors.Normal(7.0))
    for key, weight in table.entries(table.owners(net)).items():
        prior = weight.prior.distribution([])
        is_bias = key.endswith(("bias", "beta"))
        assert np.all(prior.stddev() == (7 if is_bias else 1))
        assert np.all(prior.mean() == (0 if is_bias else bc.mean_weights(net)[key]))


@pytest.mark.slow
@pytest.mark.parametrize("include", [None, "all"])
@pytest.mark.parametrize("kind", ["integers", "text"])
def test_an_adapted_lookup_keeps_its_table(kind, include, tmp_path):
    if kind == "text":
        lookup = stock.TextVectorization(output_mode="multi_hot")
        x, inputs = tf.constant(["a b", "b c", "d"]), keras.Input((), dtype="string")
    else:
        lookup = stock.IntegerLookup(output_mode="multi_hot")
        x, inputs = tf.constant([[7], [3], [9]], tf.int64), keras.Input((1,), dtype="int64")
    lookup.adapt(x)
    model = keras.Model(inputs, stock.Dense(2)(stock.LayerNormalization()(lookup(inputs))))
    net = bc.convert(model, include=include, posterior="point")
    assert_same(bc.apply(net, x, bc.mean_weights(net)), model(x))
    draws = bc.BayesianModel(net, "gaussian").draw(2)
    draws.save(tmp_path / "draws.h5")
    draws.export(tmp_path / "served")
    assert_same(bc.Draws.load(tmp_path / "draws.h5").predict_distribution(x).mean, model(x))
    assert_same(served(tmp_path / "served", x)["mean"], model(x))


def test_tied_variables_stay_tied():
    class Tied(keras.Model):
        def call(self, x):
            return self.embedding(x) @ keras.ops.transpose(self.embedding.embeddings)

    model, x = Tied(), np.int32([[0, 1, 2]])
    model.embedding = stock.Embedding(3, 2)
    model(x)
    net = bc.convert(model, posterior=bc.posteriors.MeanField(0.5))
    (drawn,) = bc.draw_weights(net, 4, seed=0).values()
    assert_same(bc.sample_outputs(net, x, 4, seed=0)[:, 0], drawn @ np.swapaxes(drawn, 1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_other_precisions_train(policy):
    keras.config.set_dtype_policy(policy)
    original, (x, y) = architectures.resnet(), images()
    model = compiled(bc.convert(original), rate=0.03, kl_weight=0)
    assert_same(*(np.float32(a) for a in (bc.apply(model, x, bc.mean_weights(model)), original(x))))
    model.fit(x, y, batch_size=8, epochs=12, verbose=0)
    assert np.array_equal(model.predict(x).argmax(-1), y)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="`include` must be"):
        bc.convert(architectures.attention(), include="most")
    with pytest.raises(ValueError, match="must be built"):
        bc.convert(architectures.ResNet())
    with pytest.raises(ValueError, match="`layers` must name"):
        bc.convert(architectures.resnet(), ["missing"])


def test_an_estimator_that_no_layer_could_use_is_refused():
    model = keras.Sequential([keras.Input((3, 2)), stock.LSTM(2)])
    with pytest.raises(ValueError, match="`estimator` must be the default"):
        bc.convert(model, include="all", estimator="flipout")
