import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.conversion.test_conversion import plain, settle
from tests.helpers import assert_same, cnn, compiled, images


def test_a_stacked_ensemble_equals_its_members():
    models, (x, _) = [plain("softmax") for _ in range(3)], images(7)
    for model in models:
        settle(model, x)
    outputs = np.stack([model(x) for model in models])
    net = bc.inference.stack(models)
    assert_same(bc.sample_outputs(net, x, 5, memory_budget=1), outputs[[0, 1, 2, 0, 1]])
    assert_same(net(x), outputs[np.arange(7) % 3, np.arange(7)])
    draws = bc.BayesianModel(bc.inference.stack(models, logits=True)).draw()
    assert draws.origin.tolist() == [0, 1, 2]
    assert_same(draws.predict_distribution(x).mean, outputs.mean(0))


def test_models_that_cannot_be_stacked_are_refused():
    with pytest.raises(ValueError, match="model 1, which differs"):
        bc.inference.stack([plain(), plain("relu")])


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["point", "mean_field"])
@pytest.mark.parametrize("draws", [1, 4])
def test_nothing_crosses_between_members(posterior, draws):
    def train(shift):
        keras.utils.set_random_seed(0)
        options = {"posterior": posterior, "prior": "empirical_bayes", "estimator": "flipout"}
        net = cnn(normalize=True, members=2, **options)
        net.set_weights([np.stack([w[0], w[1] + shift]) for w in net.get_weights()])
        before = net.get_weights()
        compiled(net, draws=draws).fit(*images(), epochs=3, shuffle=False, verbose=0)
        assert all(np.any(a[0] != b[0]) for a, b in zip(net.get_weights(), before, strict=True))
        return [w[0] for w in net.get_weights()]

    assert_same(train(0.0), train(0.5), 1e-6)


def test_members_start_apart():
    for net in (cnn(members=2), bc.convert(plain(), members=2, keep_weights=False)):
        assert not np.allclose(*(bc.mean_weights(net, member)["0/kernel"] for member in range(2)))


def test_inconsistent_ensembles_are_reported():
    layers = [bc.layers.Dense(2, members=2), keras.layers.BatchNormalization(name="pooled")]
    (model := bc.BayesianModel(keras.Sequential(layers))).compile("sgd")
    with pytest.raises(ValueError, match="`members` must be 2 in 'pooled' too"):
        model.fit(np.ones((2, 2)), np.arange(2), verbose=0)
    with pytest.raises(ValueError, match="`members` must be the same"):
        bc.BayesianModel(keras.Sequential([layers[0], bc.layers.Dense(2, members=3)]))
