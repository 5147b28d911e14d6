"""A prediction as a thing to index, join, save and tabulate; and scoring in one pass."""

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special

import bayesconv as bc
from bayesconv import metrics
from bayesconv.likelihoods import Categorical, Gaussian, StudentT
from tests.helpers import assert_same, cnn, images, normal

predicted = bc.Prediction.from_outputs
LIKELIHOODS = {
    "categorical": "categorical",
    "first": Categorical(axis=1),
    "bernoulli": "bernoulli",
    "student_t": StudentT([0.5, 2.0]),
    "heteroscedastic": "heteroscedastic",
}


def contents(p):
    return [p.mean, p.total, p.aleatoric, p.epistemic, p.draws, p.num_draws]


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_indexing_joining_and_saving(name, tmp_path):
    outputs = normal(4, 6, 3, 2)
    p = predicted(outputs, LIKELIHOODS[name])
    for rows in ([4, 1, 1], slice(1, None, 2), np.arange(6) > 3, -1, pd.Series([0, 5])):
        expected = predicted(outputs[:, np.arange(6)[rows]].reshape(4, -1, 3, 2), p.likelihood)
        assert_same(contents(p[rows]), contents(expected))
    assert (len(p), len(p[[]]), len(list(p)), np.array([p, p]).shape) == (6, 0, 6, (2,))
    assert_same(contents(bc.Prediction.concatenate([p[:2], p[[]], p[2:]])), contents(p), 0)
    p.save(tmp_path / "p")
    loaded = bc.Prediction.load(tmp_path / "p")
    assert_same(contents(loaded), contents(p), 0)
    assert_same(contents(bc.Prediction.concatenate([loaded, p])[6:]), contents(p), 0)


def test_masks_stay_with_their_examples(tmp_path):
    layers = [keras.layers.Embedding(4, 3, mask_zero=True), bc.layers.Dense(2)]
    net = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    x = np.int32([[1, 2, 0], [3, 0, 0]])
    p = bc.BayesianModel(net).predict_distribution(x, 4)
    bc.Prediction.concatenate([p[::-1], predicted(normal(4, 1, 3, 2), "categorical")]).save(
        tmp_path / "p"
    )
    counted = bc.Prediction.load(tmp_path / "p").log_prob(np.zeros((3, 3))) != 0
    assert counted.tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]


def test_what_does_not_fit_is_refused(tmp_path):
    p = predicted(logits := normal(4, 60, 3), "categorical")
    for other in (predicted(logits[:2], "categorical"), predicted(logits, "bernoulli")):
        with pytest.raises(ValueError, match="`parts` must agree"):
            bc.Prediction.concatenate([p, other])
    for rows in ((0, 1), "mean", 0.5):
        with pytest.raises(ValueError, match="`rows` must pick examples"):
            p[rows]
    for outputs, words in [
        (special.softmax(logits, -1), "must be logits"),
        (logits[0], r"outputs\[None\]"),
        (logits * np.nan, "be finite"),
    ]:
        with pytest.raises(ValueError, match=words):
            predicted(outputs, "categorical")
    with pytest.warns(UserWarning, match="all lie between 0 and 1"):
        predicted(special.expit(logits), "bernoulli")
    with pytest.warns(UserWarning, match="no noise scale"):
        predicted(logits, "gaussian")
    p.save(path := tmp_path / "p.h5")
    with h5py.File(path, "r+") as file:
        del file["summaries/entropy"]
        file["summaries/entropy"] = np.zeros(5)
    with pytest.raises(ValueError, match="shapes of its entries disagree"):
        bc.Prediction.load(path)


def test_columns():
    p = predicted(normal(4, 5, 2), "categorical")
    frame = pd.DataFrame(p.columns(["cat", "dog"]))
    assert list(frame) == [
        *("label", "probability_cat", "probability_dog", "total", "aleatoric", "epistemic")
    ]
    assert ((frame.label == "dog") == (p.mean[:, 1] > 0.5)).all()
    assert_same(frame.epistemic.to_numpy(), p.epistemic)
    one = predicted(normal(4, 5, 1), Gaussian(0.1))
    assert_same(one.columns(level=0.5)["high"], one.quantile(0.75)[:, 0])
    maps = predicted(normal(4, 5, 2, 3, 4), Gaussian(0.1, axis=1))
    frame = pd.DataFrame(maps.columns()).set_index(["example", "position_0", "position_1"])
    assert frame.loc[(4, 1, 2), "mean_1"] == maps.mean[4, 1, 1, 2]
    with pytest.raises(ValueError, match="hold 2 different names"):
        p.columns(["cat"])


def test_a_shuffling_dataset_is_scored_against_its_own_labels():
    model, (x, y) = bc.BayesianModel(cnn()), images(30)
    draws = model.draw(4, seed=0)
    expected = metrics.report(draws.predict_distribution(x), y)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(30).batch(7)
    assert_same(draws.evaluate(iter(dataset)), expected)
    assert_same(model.evaluate_distribution(dataset, draws=4, seed=0), expected)
    mask = np.arange(30) >= 10
    expected = metrics.report(draws.predict_distribution(x, temperature=2), y, mask=mask)
    masked = tf.data.Dataset.from_tensor_slices((x, y, mask)).batch(7)
    assert_same(draws.evaluate(masked, temperature=2), expected)
    assert_same(draws.evaluate(x, y, mask=mask, temperature=2), expected)
    with pytest.raises(ValueError, match="`y` must hold the targets"):
        draws.evaluate(dataset.map(lambda x, _: x))


def test_several_outputs_are_scored_over_batches_of_any_size():
    inputs = keras.Input((None, 2))
    outputs = {"part": bc.layers.Conv1D(3, 1)(inputs), "depth": bc.layers.Conv1D(1, 1)(inputs)}
    likelihoods = {"part": "categorical", "depth": "gaussian"}
    draws = bc.BayesianModel(keras.Model(inputs, outputs), likelihoods).draw(4)
    x, y = normal(3, 20, 2), {"part": np.arange(60).reshape(3, 20) % 3, "depth": normal(3, 20, 1)}
    halves = (keras.tree.map_structure(lambda a, s=s: a[:, s], (x, y)) for s in np.s_[:7, 7:])
    assert_same(draws.evaluate(halves), metrics.report(draws.predict_distribution(x), y), 1e-4)
