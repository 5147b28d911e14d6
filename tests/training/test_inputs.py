"""The kinds of input that Keras takes give what clean arrays give."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from PIL import Image

import bayesconv as bc
from bayesconv.utils import data
from tests.helpers import KERAS, assert_same, cnn, compiled, images, normal

B, L = bc.layers, keras.layers
Y = np.arange(12) % 3


def dense(**options):
    return keras.Sequential([keras.Input((4,), **options), B.Dense(3, posterior="point")])


def assert_like_clean(make, x, clean, y=Y):
    """Fitting, scoring and predicting, against the same on the `clean` arrays."""

    def results(inputs, labels):
        keras.utils.set_random_seed(0)
        model = compiled(make(), dataset_size=12)
        logs = model.fit(inputs, labels, 12, shuffle=False, verbose=0).history["nll"]
        scores = model.evaluate(inputs, labels, verbose=0)
        return (
            logs,
            scores,
            model.predict(inputs, seed=0),
            model.predict(inputs, 4, steps=9, seed=0),
        )

    assert_same(results(x, y), results(clean, Y))


class Counted(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    @property
    def num_batches(self):
        return self.batches

    def __getitem__(self, index):
        return normal(12, 4), Y


def test_a_pydataset_with_num_batches():
    model = compiled(dense(), dataset_size=12)
    model.fit(Counted(1), verbose=0)
    assert_same(model.predict(Counted(1)), model.predict(normal(12, 4)))
    assert len(model.predict(Counted(None), steps=2)) == 24
    with pytest.raises(ValueError, match="`x` must end"):
        model.predict(Counted(None))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, tf.sparse.from_dense]
)
def test_sparse_inputs(kind, monkeypatch):
    monkeypatch.setattr(data, "_DENSE_NUMBERS", 20)
    x = np.maximum(normal(12, 4), 0)
    assert_like_clean(lambda: dense(sparse=True), kind(x), x)


def test_a_sparse_input_to_a_plain_network():
    net, x = dense(sparse=True), np.maximum(normal(12, 4), 0)
    assert_same(net(tf.sparse.from_dense(x)), net(x))


@pytest.mark.slow
def test_text():
    words = ["a b", "b c c", "d", "a"] * 3

    def make():
        vectors = L.TextVectorization(output_sequence_length=3, vocabulary=list("abcd"))
        layers = [vectors, L.Embedding(6, 2), L.Flatten(), B.Dense(3)]
        return keras.Sequential([keras.Input((), dtype="string"), *layers])

    assert_like_clean(make, tf.constant(words), np.array(words, object))
    model = compiled(make())
    model.fit(words, Y, verbose=0)
    stream = tf.data.Dataset.from_tensor_slices(words).batch(5)
    assert_same(model.predict(stream, seed=0), model.predict(np.array(words), seed=0))


class Either(L.Layer):
    def call(self, first, second=None):
        return first if second is None else first + second


FORMS = pytest.mark.parametrize("form", [lambda a, b: {"a": a, "b": b}, lambda a, b: [a, b]])


def with_optional_input(form):
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b", optional=True)
    return keras.Model(form(a, b), B.Dense(3)(Either()(a, b)))


@FORMS
def test_draws_take_an_optional_input(form):
    x, net = normal(12, 4), with_optional_input(form)
    for each in (net, bc.convert(bc.to_keras(net))):
        draws = bc.BayesianModel(each).draw(2, seed=0)
        assert_same(*(draws.predict_distribution(form(x, b)).mean for b in (None, 0 * x)))


@pytest.mark.slow
def test_moments_take_an_optional_input():
    x, model = normal(64, 4), bc.BayesianModel(with_optional_input(lambda a, b: [a, b]))
    fast = [bc.inference.moments(model, [x, b], seed=0) for b in (None, 0 * x)]
    found = [each.predict_distribution([x, b]).total for each in fast for b in (None, 0 * x)]
    assert_same(found[1:], found[:1] * 3)


@pytest.mark.slow
@pytest.mark.skipif(KERAS < (3, 12), reason="Keras's own `fit` takes no None")
@FORMS
def test_an_optional_input(form):
    x = normal(12, 4)
    assert_like_clean(lambda: with_optional_input(form), form(x, None), form(x, 0 * x))


@pytest.mark.slow
def test_a_table_from_a_csv_file(tmp_path):
    rows = [f"{i},{i / 8},{i % 2 == 0},{-i},{i % 3}" for i in range(12)]
    (path := tmp_path / "table.csv").write_text("\n".join(["n,share,even,less,label", *rows]))
    clean = np.float32([[i, i / 8, i % 2 == 0, -i] for i in range(12)])
    for options in ({}, {"dtype_backend": "numpy_nullable"}):
        table = pd.read_csv(path, **options)
        assert_like_clean(dense, table.drop(columns="label"), clean, table["label"])
    model, x = bc.BayesianModel(dense()), table.drop(columns="label")
    with pytest.raises(ValueError, match="only numbers.*'many'"):
        model.predict(x.assign(n="many"))
    x.loc[5, "less"] = pd.NA
    with pytest.raises(ValueError, match=r"nan at index \(5, 3\)"):
        model.predict(x)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "channels"), [("grayscale", 1), ("rgb", 3), ("rgba", 4)])
def test_a_folder_of_images(tmp_path, mode, channels):
    rng = np.random.default_rng(0)
    for index, shape in enumerate([(9, 7), (6, 6, 4), (20, 5, 3), (6, 6), (4, 11, 4)]):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        picture = Image.fromarray(rng.integers(256, size=shape, dtype="uint8"))
        picture.save(tmp_path / f"{index % 2}/{index}.png")

    def folder(**options):
        options = {"color_mode": mode, "image_size": (6, 6), "batch_size": 2} | options
        return keras.utils.image_dataset_from_directory(
            tmp_path, shuffle=False, verbose=False, **options
        )

    layers = [L.Rescaling(1 / 255), B.Conv2D(2, 3), L.Flatten(), B.Dense(2)]
    model = compiled(keras.Sequential([keras.Input((6, 6, channels)), *layers]), dataset_size=5)
    model.fit(folder(), shuffle=False, verbose=0)
    draws = model.draw(3)
    expected = draws.predict_distribution(np.concatenate([x for x, _ in folder()])).mean
    for labels in ("int", "categorical", None):
        assert_same(draws.predict_distribution(folder(label_mode=labels)).mean, expected)
    for wrong in ({"batch_size": None}, {"color_mode": "rgb" if channels != 3 else "rgba"}):
        with pytest.raises(
            ValueError, match=rf"batch of examples, of shape \(None, 6, 6, {channels}\)"
        ):
            draws.predict_distribution(folder(**wrong))


def test_inputs_that_keras_refuses_get_plain_words():
    model = bc.BayesianModel(cnn())
    with pytest.raises(ValueError, match=r"needs a batch axis.*Received: shape \(6, 6, 2\)"):
        model.predict(images()[0][0])
    with pytest.raises(ValueError, match="pad them"):
        model.predict(tf.ragged.constant([[1.0], [1.0, 2.0]]))


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
@pytest.mark.parametrize("policy", ["bfloat16", "float16"])
def test_a_pure_half_precision_policy(policy, likelihood):
    keras.config.set_dtype_policy(policy)
    (x, y), layers = images(), [B.Conv2D(4, 3), B.BatchNormalization(), L.Flatten(), L.Dense(4)]
    model = bc.BayesianModel(
        keras.Sequential([keras.Input((6, 6, 2)), *layers, B.Dense(3)]), likelihood
    )
    model.compile(keras.optimizers.SGD(0.01), metrics=["accuracy"])
    y = np.eye(3)[y]
    history = model.fit(x, y, epochs=10, validation_data=(x, y), verbose=0).history
    assert history["nll"][-1] < history["nll"][0]
    assert np.isfinite(model.predict(x)).all()


def recurrent(dense, **options):
    layers = [L.LSTM(3, stateful=True), dense(1, **options)]
    return keras.Sequential([keras.Input(batch_shape=(4, 5, 2)), *layers])


def test_a_stateful_network_carries_its_state_as_keras_does():
    x, y = normal(12, 5, 2), normal(12, 1, seed=1)
    stock, net = recurrent(L.Dense), recurrent(B.Dense, posterior="point")
    net.set_weights(stock.get_weights())
    model = bc.BayesianModel(net, bc.likelihoods.Gaussian(0.5**0.5), kl_weight=0)
    for each, loss in ((stock, "mse"), (model, None)):
        each.compile(keras.optimizers.SGD(0.1), loss)
        each.fit(x, y, 4, shuffle=False, verbose=0)
    assert_same(net.get_weights(), stock.get_weights())
    for inputs in (x, tf.data.Dataset.from_tensor_slices(x).batch(4)):
        assert_same(model.predict(inputs), stock.predict(x, 4, verbose=0))
    with pytest.raises(ValueError, match="whole batches of 4"):
        model.predict(x[:6])


def test_each_draw_carries_a_state_of_its_own(tmp_path):
    layers = [
        B.Dense(2, posterior=bc.posteriors.MeanField(0.5)),
        L.GRU(3, stateful=True),
        L.Dense(1),
    ]
    model = bc.BayesianModel(
        keras.Sequential([keras.Input(batch_shape=(4, 5, 2)), *layers]), "gaussian"
    )
    draws, x = model.draw(2, seed=0), normal(8, 5, 2)
    second = bc.to_keras(model, {key: value[1] for key, value in draws.weights.items()})
    for _ in range(2):
        assert_same(draws.map(lambda y: y, x)[1], second.predict(x, 4, verbose=0))
        second.layers[1].reset_state()
    for call in (lambda: draws.export(tmp_path), lambda: bc.inference.laplace(model, x)):
        with pytest.raises(ValueError, match="no stateful layer"):
            call()


class Lists(keras.utils.PyDataset):
    def __init__(self, x, y, kind):
        super().__init__()
        self.x, self.y, self.kind = x, y, kind

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.kind([self.x[index::4], self.y[index::4]])


def test_batches_that_are_lists_are_read_as_keras_reads_them():
    x, found = normal(40, 2), []
    for kind in (tuple, list):
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((2,)), bc.layers.Dense(1)])
        model, batches = compiled(net, "gaussian", 40), Lists(x, 500 + 100 * x[:, 0], kind)
        model.fit(batches, epochs=2, shuffle=False, verbose=0)
        found.append([model.predict(batches, seed=0), model.likelihood.scale])
    assert_same(*found)


@pytest.mark.timeout(120)
def test_an_epoch_of_an_image_iterator_ends():
    model, flow = (
        compiled(cnn(), dataset_size=24),
        tf.keras.preprocessing.image.ImageDataGenerator().flow,
    )
    with pytest.warns(UserWarning, match="channels"):
        batches = flow(*images(), batch_size=6)
    model.fit(batches, verbose=0)
    assert model.optimizer.iterations == 4


def test_a_loss_and_a_metric_on_logits_give_their_own_values():
    x, y = images()
    net = cnn(posterior="point", kernel_initializer=keras.initializers.RandomNormal(0, 0.3))
    model, loss = bc.BayesianModel(net, dataset_size=24), keras.losses.SparseCategoricalCrossentropy
    metric = keras.metrics.SparseCategoricalCrossentropy(from_logits=True)
    expected, found = loss(from_logits=True)(y, net(x)), []
    for options in ({}, {"loss": loss(from_logits=True)}):
        model.compile("sgd", metrics=[metric], **options)
        found.append(model.evaluate(x, y, return_dict=True, verbose=0))
    assert_same([found[1]["loss"] - found[0]["loss"], found[1][metric.name]], [expected] * 2, 1e-3)
