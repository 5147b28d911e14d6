"""A mixture answers as the weighted sum of its parts does, in every way that a predictor can."""

import pickle

import keras
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import bayesconv as bc
from tests.helpers import assert_same, cnn, images, normal, served, unet


def with_held_out(draws, x, y):
    draws.held_out, draws.held_out_targets = draws.predict_distribution(x), y
    return draws


def linear(slopes, likelihood):
    """Draws of `slope * x`, for each of the slopes."""
    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    return bc.Draws(net, {"0/kernel": np.float32(slopes).reshape(-1, 1, 1)}, likelihood)


def classifiers():
    nets = cnn(), cnn(normalize=True)
    first, second = (
        bc.Draws(net, bc.draw_weights(net, n, seed=n)) for net, n in zip(nets, (3, 4), strict=True)
    )
    return {"first": first.calibrate(*images()), "second": second}


def test_classes_get_the_weighted_mean_of_the_calibrated_parts():
    parts, (x, _) = classifiers(), images()
    both = bc.Mixture(parts, {"first": 7, "second": 3})
    assert both.weights == pytest.approx({"first": 0.7, "second": 0.3}, abs=0.02)
    expected = sum(w * parts[name].predict_distribution(x).mean for name, w in both.weights.items())
    assert_same(both.predict_distribution(x, batch_size=5).mean, expected)
    with pytest.raises(AttributeError, match="only its `parts`"):
        both.map(np.sum, x)


def test_each_part_of_a_regression_keeps_its_noise(tmp_path):
    sampled = bc.likelihoods.Gaussian(2.0, draw_factors=[1, 2, 3])
    parts = {"a": linear([1, 2], bc.likelihoods.Gaussian(0.5)), "b": linear([0, 1, 5], sampled)}
    x, y = normal(50, 1), 3 * normal(50, 1, seed=1)
    both = bc.mix({name: with_held_out(part, x, y) for name, part in parts.items()}, y)
    expected = sum(w * np.exp(parts[k].held_out.log_prob(y)) for k, w in both.weights.items())
    both.save(tmp_path / "both.h5")
    for each in (both, bc.Mixture.load(tmp_path / "both.h5")):
        assert_same(np.exp(each.predict_distribution(x).log_prob(y)), expected)
    np.testing.assert_allclose(np.exp(both.held_out.log_prob(y)), expected, 0.1)
    wider = both.calibrate(x, 9 * y)
    assert_same(pickle.loads(pickle.dumps(wider)).evaluate(x, y), wider.evaluate(x, y))


def test_the_weights_are_the_best_on_many_examples_and_near_equal_on_few():
    def weight(n):
        x, random = np.ones((n, 1)), np.random.default_rng(0)
        y = np.where(np.arange(n) % 5, 2, -2)[:, None] + random.normal(size=(n, 1))
        parts = {
            k: with_held_out(linear([s], bc.likelihoods.Gaussian(1.0)), x, y)
            for k, s in [("a", 2), ("b", -2), ("c", 40)]
        }
        a, b = (np.exp(parts[k].held_out.log_prob(y)) for k in "ab")
        best = minimize_scalar(lambda w: -np.log(w * a + (1 - w) * b).sum(), bounds=(0, 1)).x
        return bc.mix(parts, y).weights, best

    many, best = weight(5000)
    assert many == pytest.approx({"a": best, "b": 1 - best, "c": 0}, abs=0.025)
    few, best = weight(10)
    assert 1 / 3 < few["a"] < best - 0.1


def test_held_out_is_what_the_mixture_would_predict():
    x, y = images(60)
    both = bc.mix({name: with_held_out(part, x, y) for name, part in classifiers().items()}, y)
    p = both.predict_distribution(x)
    for name in (
        "mean",
        "class_log_probs",
        "total",
        "aleatoric",
        "epistemic",
        "epistemic_variance",
    ):
        assert_same(getattr(both.held_out, name), getattr(p, name), 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
def test_a_head_and_draws_are_exported_distilled_and_mixed_again(tmp_path):
    x, y = images(60)
    head = bc.inference.gaussian_process(None, x, y, seed=0)
    both = bc.Mixture({"head": head} | classifiers(), {"head": 2, "first": 1, "second": 0})
    both = bc.Mixture({"both": both, "again": head}, {"both": 1, "again": 1})
    p = both.predict_distribution(x)
    assert not p.is_joint
    for name in ("served", "both.onnx", "both.tflite"):
        both.export(tmp_path / name, check=x)
    assert_same(served(tmp_path / "served", x)["epistemic"], p.epistemic, 1e-3)
    assert_same(pickle.loads(pickle.dumps(both))(x), both(x))
    for teacher in (both, head):
        student = bc.inference.distill(
            teacher, x, student=bc.models.mlp(x.shape[1:], 3), steps=300, seed=0
        )
        assert np.mean(student.predict_distribution(x).labels == p.labels) > 0.9
    assert bc.saliency(both, x).any()


@pytest.mark.slow
def test_masks_of_odd_sizes_are_padded_and_tiled():
    nets = [unet(bc.layers, (None, None, 1)) for _ in range(2)]
    parts = {str(i): bc.Draws(net, bc.draw_weights(net, 2, seed=i)) for i, net in enumerate(nets)}
    both, x = bc.Mixture(parts, {"0": 1, "1": 1}), normal(2, 51, 37, 1)
    expected = np.mean([part.predict_distribution(x).mean for part in parts.values()], 0)
    for tile in (None, 28):
        assert_same(both.predict_distribution(x, tile=tile).mean, expected, 1e-4)


def test_parts_that_do_not_go_together_are_refused():
    x, y = normal(20, 1), normal(20, 1, seed=1)
    first = with_held_out(linear([1], bc.likelihoods.Gaussian(1.0)), x, y)
    for other, message in [
        (linear([1], bc.likelihoods.Gaussian(1.0)), "each have a `held_out`"),
        (with_held_out(linear([1], bc.likelihoods.Gaussian(1.0)), x, y[::-1]), "other targets"),
        (with_held_out(linear([1], bc.likelihoods.StudentT(1.0)), x, y), "the same likelihood"),
        (first.held_out, "from a name to a predictor"),
    ]:
        with pytest.raises(ValueError, match=message):
            bc.mix({"first": first, "other": other}, y)
    with pytest.raises(ValueError, match="`weights` must hold one for each"):
        bc.Mixture({"first": first}, {"first": 0})
