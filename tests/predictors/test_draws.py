import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import bayesconv as bc
from tests.helpers import assert_same, cnn, compiled, images, normal, unet

WIDE = {"posterior": bc.posteriors.MeanField(0.2)}


def test_a_seed_gives_the_same_draws_everywhere():
    model, (x, _) = bc.BayesianModel(cnn(**WIDE)), images(5)
    logits = bc.sample_outputs(model, x, 6, seed=3)
    expected = special.softmax(logits, -1).mean(0)
    draws = model.draw(6, seed=3)
    assert_same(draws.weights, bc.draw_weights(model, 6, seed=3))
    assert_same(model.predict(x, draws=6, seed=3), expected)
    assert_same(model.predict_distribution(x, 6, 3, memory_budget=1).mean, expected)
    assert_same(bc.Draws(model, draws.weights).predict_distribution(x).mean, expected)
    assert_same(draws.predict_distribution(x, keep_draws=True, batch_size=2).draws, logits)
    cooled = draws.predict_distribution(x, temperature=2).mean
    assert_same(cooled, special.softmax(logits / 2, -1).mean(0))
    assert_same(model.draw(6, seed=3).predict_distribution(x[:3]).mean, expected[:3])


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1, 2**30])
def test_later_training_does_not_change_a_snapshot(budget):
    x = normal(8, 4, 4, 1)
    model = compiled(unet(bc.layers, (4, 4, 1), 1), "gaussian")
    draws = model.draw(3, seed=0, memory_budget=budget)
    before = draws.predict_distribution(x)
    model.fit(x, x, epochs=3, verbose=0)
    after = draws.predict_distribution(x)
    assert_same([after.mean, after.variance], [before.mean, before.variance], 0)
    assert not np.allclose(model.predict(x, draws=3, seed=0), before.mean)


def test_map_gives_the_posterior_of_a_quantity():
    model, (x, _) = bc.BayesianModel(cnn(**WIDE)), images(5)
    outputs = np.asarray(bc.sample_outputs(model, x, 4, seed=0))
    found = model.draw(4, seed=0).map(lambda y: {"top": y.max(-1), "sum": y.sum()}, x)
    assert_same(found, {"top": outputs.max(-1), "sum": outputs.sum((1, 2))})


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "tile"), [((44, 30), (28, 28)), ((8, 4, 40), (8, 4, 24))])
def test_tiles_equal_one_pass(shape, tile):
    net, x = unet(bc.layers, (*[None] * len(shape), 1), **WIDE), normal(2, *shape, 1)
    draws = bc.BayesianModel(net).draw(3, seed=0)
    whole, tiled = (draws.predict_distribution(x, tile=t, margin=8) for t in (None, tile))
    assert_same([tiled.mean, tiled.epistemic], [whole.mean, whole.epistemic], 1e-4)
    assert_same(draws.map(np.mean, x, tile=tile, margin=8), draws.map(np.mean, x), 1e-4)
    with pytest.raises(ValueError, match="margin=20"):
        draws.predict_distribution(x, tile=tile, margin=20)


def test_a_rollout_keeps_one_draw_per_trajectory():
    net = keras.Sequential([keras.Input((2, 1)), bc.layers.Conv1D(1, 2, use_bias=False, **WIDE)])
    draws, x = (
        bc.BayesianModel(net, bc.likelihoods.Gaussian(0.1)).draw(500, seed=0),
        normal(3, 2, 1),
    )
    kernels = np.reshape(draws.weights["0/kernel"], (500, 1, 2))
    for noise, scale in [(False, 0), (True, 0.1)]:
        paths = draws.rollout(x, 4, noise=noise, seed=0)
        series = np.concatenate([np.broadcast_to(x, (500, 3, 2, 1)), paths], 2)[..., 0]
        shocks = (
            series[..., 2:]
            - kernels[..., :1] * series[..., :-2]
            - kernels[..., 1:] * series[..., 1:-1]
        )
        assert abs(shocks.std() - scale) < 4.5 * scale / (2 * shocks.size) ** 0.5 + 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["gaussian", "heteroscedastic"])
def test_intervals_cover_and_doubt_grows_away_from_the_data(likelihood):
    def sample(n, seed):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-2, 2, (n, 1))
        return x, np.sin(2 * x) + 0.2 * rng.normal(size=x.shape)

    hidden = bc.layers.Dense(32, activation="relu")
    net = keras.Sequential(
        [keras.Input((1,)), hidden, bc.layers.Dense(1 + (likelihood != "gaussian"))]
    )
    model = bc.BayesianModel(net, likelihood)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 2000)),
        steps_per_execution=20,
    )
    model.fit(*sample(2000, 0), batch_size=100, epochs=100, verbose=0)
    x, y = sample(4000, 1)
    p, far = (model.predict_distribution(a, seed=0) for a in (x, x + 8))
    assert 0.87 <= bc.metrics.coverage(p, y, 0.9) <= 0.93
    assert far.epistemic.mean() > 5 * p.epistemic.mean()


def test_an_endless_or_empty_dataset_is_refused():
    model, dataset = bc.BayesianModel(cnn()), tf.data.Dataset.from_tensors(images())
    with pytest.raises(ValueError, match="must end"):
        model.predict(dataset.repeat())
    with pytest.raises(ValueError, match="empty dataset"):
        model.predict(dataset.take(0))
    assert model.predict(dataset.repeat(), steps=2).shape == (48, 3)
