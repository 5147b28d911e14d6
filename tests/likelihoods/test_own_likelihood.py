"""Likelihoods from outside the package, which give only their distribution."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import special, stats

import bayesconv as bc
from tests.helpers import assert_same, compiled, normal, served

tfd, CUTS = tfp.distributions, np.float32([-2, 0, 2])


@keras.saving.register_keras_serializable("tests")
class Ordinal(bc.likelihoods.Likelihood):
    def distribution(self, params):
        return tfd.OrderedLogistic(tf.constant(CUTS), params[..., 0])


def test_an_ordinal_one_trains_predicts_and_is_scored(tmp_path):
    x = normal(600, 1)
    y = np.digitize(2 * x + np.random.default_rng(1).logistic(size=x.shape), CUTS)
    model = compiled(keras.Sequential([keras.Input((1,)), bc.layers.Dense(1)]), Ordinal(), rate=0.1)
    model.fit(x, y, batch_size=200, epochs=25, verbose=0)
    model.draw(8, seed=0).save(tmp_path / "draws.h5")
    draws = bc.Draws.load(tmp_path / "draws.h5")
    assert abs(np.mean(draws.weights["0/kernel"]) - 2) < 0.5  # The standard error is 0.12.
    below = special.expit(np.append(CUTS, np.inf) - draws(x).numpy()).mean(0)
    probs, p, scores = (
        np.diff(below, prepend=0),
        draws.predict_distribution(x),
        draws.evaluate(x, y),
    )
    assert_same(p.mean[:, 0], probs @ np.arange(4))
    assert_same(p.variance[:, 0], probs @ np.arange(4) ** 2 - p.mean[:, 0] ** 2, 1e-4)
    assert_same(p.quantile(0.3)[:, 0], (below < 0.3).sum(1))
    assert_same(scores["nll"], -np.log(np.take_along_axis(probs, y, 1)).mean())
    assert_same(scores["crps"], np.square(below - (np.arange(4) >= y)).sum(1).mean(), 1e-4)
    draws.calibrate(x, y).export(tmp_path / "served")
    assert_same(served(tmp_path / "served", x)["mean"], p.mean, 0.05)


@pytest.mark.parametrize("label", [4, -1, 1.5])
def test_a_label_that_is_no_category_is_refused(label):
    model = compiled(keras.Sequential([keras.Input((1,)), bc.layers.Dense(1)]), Ordinal())
    with pytest.raises(ValueError, match="possible under the likelihood"):
        model.fit(normal(2, 1), np.array([1, label]))
    with pytest.raises(ValueError, match="possible under the likelihood"):
        bc.metrics.nll(bc.Prediction.from_outputs(normal(1, 2, 1), Ordinal()), [1, label])


def own(make):
    return type(
        "Own", (bc.likelihoods.Likelihood,), {"distribution": lambda _, p: make(p[..., 0])}
    )()


@pytest.mark.parametrize(
    ("make", "truth"),
    [
        (
            lambda a: tfd.Categorical(tf.stack([a, 0 * a], -1)),
            lambda a: stats.bernoulli(special.expit(-a)),
        ),
        (
            lambda a: tfd.StoppingRatioLogistic(tf.zeros(1), a),
            lambda a: stats.bernoulli(special.expit(a)),
        ),
        (lambda a: tfd.NegativeBinomial(3.0, a), lambda a: stats.nbinom(3, special.expit(-a))),
        (
            lambda a: tfp.bijectors.Exp()(tfd.Normal(a, 0.3)),
            lambda a: stats.lognorm(0.3, scale=np.exp(a)),
        ),
    ],
    ids=["categories", "stopping ratio", "counts", "transformed"],
)
def test_what_a_distribution_lacks_is_worked_out(make, truth):
    outputs = np.float64(normal(1, 20))
    p, exact = bc.Prediction.from_outputs(outputs, own(make)), truth(outputs[0])
    assert_same(
        [p.mean, p.variance, p.quantile(0.8)], [exact.mean(), exact.var(), exact.ppf(0.8)], 1e-4
    )


def test_one_that_has_neither_moments_nor_quantiles_says_what_to_add():
    with pytest.raises(NotImplementedError, match="must implement `mean`"):
        bc.Prediction.from_outputs(
            normal(1, 2), own(lambda a: tfd.QuantizedDistribution(tfd.Normal(a, 1)))
        )
