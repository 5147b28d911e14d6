"""Monte Carlo dropout on stock models."""

import pickle

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.helpers import assert_same, assert_within_errors, normal, served

stock = keras.layers
X = normal(5, 3, 4)


def model_of(*layers):
    return keras.Sequential([keras.Input((3, 4)), *layers])


def outputs(model, x=X, draws=4, seed=0):
    return bc.inference.dropout(model, bc.likelihoods.Gaussian(1.0), draws, seed).map(
        lambda y: y, x
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: stock.Dropout(0.3),
        lambda: stock.SpatialDropout1D(0.3),
        lambda: stock.GaussianDropout(0.3),
        lambda: stock.AlphaDropout(0.3),
        lambda: stock.LSTM(2, dropout=0.3),
        lambda: stock.Bidirectional(stock.GRU(2, recurrent_dropout=0.3)),
    ],
)
def test_the_draws_are_distributed_as_in_training(layer):
    model, count = model_of(layer()), 1500
    ours = outputs(model, X[:1], count)[:, 0]
    # In training, each example has masks of its own.
    theirs = np.asarray(model(np.repeat(X[:1], count, 0), training=True))
    for power in (1, 2):
        error = np.sqrt(((ours**power).var(0) + (theirs**power).var(0)) / count)
        assert_within_errors((ours**power).mean(0), (theirs**power).mean(0), error)


@pytest.mark.slow
def test_masks_follow_the_seed_and_not_the_batch():
    model = model_of(stock.Dropout(0.5), stock.LSTM(3, dropout=0.5), stock.Dropout(0.2))
    y = outputs(model)
    assert len({draw.tobytes() for draw in y}) == 4
    assert_same(outputs(model), y, 0)
    assert_same(outputs(model, X[2:3]), y[:, 2:3])
    assert_same(outputs(model, draws=2), y[:2])
    assert np.abs(outputs(model, seed=1) - y).max() > 0.01


def test_layers_do_not_share_their_masks():
    y = outputs(model_of(stock.Dropout(0.5, seed=1), stock.Dropout(0.5, seed=1)), draws=400)
    assert_within_errors(np.mean(y[:, 0] != 0), 0.25, np.sqrt(0.25 * 0.75 / y[:, 0].size))


def test_batch_normalisation_uses_its_stored_statistics_and_the_model_is_untouched():
    model = model_of(stock.Dropout(0.5), stock.BatchNormalization(epsilon=0.0))
    model.layers[1].moving_mean.assign(np.ones(4))
    before = [v.numpy() for v in model.variables]
    y = outputs(model)
    assert np.all(np.isclose(y, -1) | np.isclose(y, 2 * X - 1, atol=1e-5))
    assert_same([v.numpy() for v in model.variables], before, 0)
    assert_same(model(X), X - 1)


@keras.saving.register_keras_serializable("tests")
class Attending(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention, self.head = stock.MultiHeadAttention(2, 2, dropout=0.5), stock.Dense(3)

    def call(self, x):
        return keras.ops.softmax(self.head(self.attention(x, x)[:, 0]))


@pytest.mark.slow
def test_a_subclass_with_attention_is_saved_pickled_and_exported(tmp_path):
    model = Attending()
    model(X)
    draws = bc.inference.dropout(model, likelihood="categorical", seed=0)
    p = draws.predict_distribution(X)
    assert len(draws) == 32
    assert p.epistemic.min() > 1e-4
    assert_same(draws.predict_distribution(X, batch_size=2).mean, p.mean)
    draws.save(tmp_path / "draws.h5")
    draws.export(tmp_path / "served")
    for other in (bc.Draws.load(tmp_path / "draws.h5"), pickle.loads(pickle.dumps(draws))):
        assert_same(other.predict_distribution(X).mean, p.mean)
    assert_same(served(tmp_path / "served", X)["mean"], p.mean)


def test_a_bayesian_network_has_its_weights_drawn_too():
    net = model_of(bc.layers.Dense(2, posterior=bc.posteriors.MeanField(0.5)), stock.Dropout(0.5))
    y, kept = outputs(net), 2 * np.asarray(bc.sample_outputs(net, X, 4, seed=0))
    assert 0.2 < np.mean(y == 0) < 0.8
    assert_same(y, kept * (y != 0))


def test_a_model_without_dropout_is_refused():
    with pytest.raises(ValueError, match="must call a dropout layer"):
        outputs(model_of(stock.Dropout(0.0), stock.Dense(2)))


def test_dropout_that_inference_skips_is_named():
    class Skipping(stock.Layer):
        def build(self, shape):
            self.drop = stock.Dropout(0.5, name="skipped")

        def call(self, x, training=False):
            return self.drop(x) if training else x

    with pytest.warns(UserWarning, match="skipped"):
        outputs(model_of(stock.Dropout(0.5), Skipping()))
