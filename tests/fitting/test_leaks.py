"""`held_out` comes from examples that the members never saw, in any form."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import bayesconv as bc
from bayesconv.inference import copies
from bayesconv.sklearn import BayesianClassifier
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import assert_same, assert_within_errors, normal, slow

pytestmark = pytest.mark.usefixtures("short_runs")
L = keras.layers


def noisy(n, seed=0):
    """Three classes, of which the best classifier gets about two thirds right."""
    x = normal(n, 20, seed=seed)
    return x, (1.5 * x[:, :3] + np.random.default_rng([seed, 1]).gumbel(size=(n, 3))).argmax(1)


def assert_honest(draws, y, examples):
    """The sets hold their level on new examples, and `held_out` scores as those do."""
    x_new, y_new = noisy(3000, seed=9)
    p, sets = draws.predict_distribution(x_new), bc.calibration.ConformalSets(draws.held_out, y)
    assert_within_errors(sets(p)[np.arange(3000), y_new].mean(), 0.9, 0.3 / examples**0.5, 3)
    error = np.std(p.log_prob(y_new)) / examples**0.5
    assert_within_errors(bc.metrics.nll(draws.held_out, y), bc.metrics.nll(p, y_new), error, 3)


def trained_on(x, y, epochs=60):
    net = mlp(20, 3, 128)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(keras.optimizers.Adam(0.02), loss, steps_per_execution=20)
    net.fit(x, y, 64, epochs, verbose=0)
    return net


@pytest.mark.filterwarnings("ignore:The level of")
@pytest.mark.parametrize("how", ["twice", *slow("four times", "bootstrap", "in other groups")])
def test_copies_do_not_vouch_for_one_another(how):
    rows = np.tile(np.arange(300), 4 if how == "four times" else 2)
    rows = np.random.default_rng(0).integers(300, size=900) if how == "bootstrap" else rows
    x, y = (a[rows] for a in noisy(300))
    groups = np.arange(len(rows)) // 5 if how == "in other groups" else None
    assert_honest(fit(mlp(20, 3, 64), x, y, groups=groups), y, 300)


def test_copies_of_a_regression_do_not_narrow_its_intervals():
    x, rows = normal(2200, 20), np.repeat(np.arange(200), 3)
    y = x[:, :1] + normal(2200, 1, seed=1)
    draws = fit(mlp(20, 1, 64), x[rows], y[rows], "gaussian")
    intervals = bc.calibration.ConformalIntervals(draws.held_out, y[rows])
    low, high = intervals(draws.predict_distribution(x[200:]))
    assert_within_errors(np.mean((low <= y[200:]) & (y[200:] <= high)), 0.9, 0.3 / 200**0.5, 3)


def test_an_oversampled_class_is_scored_as_new_examples_of_it_are():
    x = normal(4400, 20)
    y = x[:, 0] + 1.5 * normal(4400, seed=1) > 2.5
    rows = np.r_[np.arange(400), np.repeat(np.flatnonzero(y[:400]), 10)]
    model = BayesianClassifier(bc.models.mlp, 0, methods=[]).fit(x[rows], y[rows])
    held_out = roc_auc_score(y[rows], model.draws_.held_out.mean[:, 1])
    # The standard error of an AUROC on 35 positives is about 0.045.
    assert_within_errors(
        held_out, roc_auc_score(y[400:], model.predict_proba(x[400:])[:, 1]), 0.045, 3
    )


RANDOM = np.random.default_rng(0)
COMMON = {
    "two binary columns": RANDOM.integers(2, size=(400, 2)),
    "six binary columns": RANDOM.integers(2, size=(1000, 6)),
    "one of fifty": np.eye(50)[RANDOM.integers(50, size=1000)],
    "tokens": RANDOM.integers(50, size=(1000, 1)),
    "replicates": np.repeat(normal(12, 3), 20, 0),
}


@pytest.mark.parametrize("name", COMMON)
def test_common_inputs_are_separate_examples(name):
    x = COMMON[name]
    for y in (normal(len(x)), normal(len(x)) > 0):
        assert copies.numbers(x, y).tolist() == list(range(len(x)))


def test_two_binary_columns_are_learned():
    x = COMMON["two binary columns"]
    y = (x[:, 0] ^ x[:, 1]) ^ (np.random.default_rng(1).random(400) < 0.1)
    assert_within_errors(bc.metrics.accuracy(fit(mlp(2, 2), x, y).held_out, y), 0.9, 0.015, 3)


def test_copies_are_found_by_their_targets_in_text_and_in_images():
    rows, x = np.tile(np.arange(400), 2), COMMON["two binary columns"]
    assert_same(copies.numbers(x[rows], normal(400)[rows]), rows)
    words = np.array([[f"a{i}", f"b{i}"] for i in range(400)], object)
    images = np.pad(np.uint8(normal(400, 4, 4) * 30 + 100), [(0, 0), (9, 9), (9, 9)])
    for x in (words, images, {"words": words, "images": images}):
        assert_same(copies.numbers(keras.tree.map_structure(lambda a: a[rows], x), rows % 2), rows)


def test_an_input_that_all_groups_have_does_not_join_them():
    numbers = np.where(np.arange(40) % 4 == 0, 0, np.arange(40))
    numbers[5] = 1
    assert copies.joined(np.arange(40) // 4, numbers)[::4].tolist() == [0, 0, *range(1, 9)]


def test_a_dataset_cannot_take_groups_nor_be_in_order_if_it_shuffles():
    shuffled = tf.data.Dataset.from_tensor_slices(blobs()).shuffle(90).batch(8)
    with pytest.raises(ValueError, match="`groups` must come with arrays"):
        fit(mlp(3, 3), shuffled, groups=np.arange(90) // 3)
    with pytest.raises(ValueError, match="`x` must keep its order"):
        fit(mlp(3, 3), shuffled, ordered=True)


@pytest.mark.filterwarnings("ignore:The level of")
@pytest.mark.parametrize("seen", [500, *slow(360)])
def test_a_network_that_has_seen_the_rows_starts_afresh(seen):
    x, y = noisy(500)
    with pytest.warns(UserWarning, match="may have been trained on them.*`validation_data`"):
        draws = fit(net := trained_on(x[:seen], y[:seen]), x, y)
    assert_honest(draws, y, 500)
    assert not draws.diagnostics["pretrained"]
    with pytest.raises(ValueError, match="must not have been trained on.*`validation_data`"):
        fit(net, x, y, pretrained=True)


@pytest.mark.filterwarnings("ignore:The level of")
def test_validation_data_is_honest_for_a_trained_network():
    (x, y), held = noisy(300), noisy(400, seed=1)
    draws = fit(trained_on(x, y), x, y, validation_data=held, pretrained=True)
    assert_honest(draws, held[1], 400)
    assert_same(draws.held_out.mean, draws.predict_distribution(held[0]).mean, 1e-4)
    assert_same(draws.held_out_targets, held[1])


@pytest.mark.parametrize("option", ["unseen", "validation_data"])
def test_weights_from_other_examples_keep_their_gain(option):
    net, (x, y) = trained_on(*noisy(6000, seed=2), epochs=1), noisy(60)
    draws = fit(net, x, y, **{option: True if option == "unseen" else noisy(200, seed=1)})
    new = noisy(3000, seed=9)
    assert draws.evaluate(*new)["nll"] < fit(mlp(20, 3, 128), x, y).evaluate(*new)["nll"] - 0.05


def test_every_member_trains_on_all_of_x_beside_validation_data():
    x, y = np.eye(12, dtype="float32"), np.arange(12) % 2
    held = tf.data.Dataset.from_tensor_slices((1.01 * x, y)).batch(5)
    draws = fit(mlp(12, 2), x, y, validation_data=held)
    assert (np.argmax(draws(x), -1) == y).all()


def test_validation_data_must_be_other_examples():
    x, y = blobs()
    with pytest.raises(ValueError, match="other examples than `x`.*100%"):
        fit(mlp(3, 3), x, y, validation_data=(x[:30], y[:30]))
    with pytest.raises(ValueError, match="`validation_data` must hold at least 10"):
        fit(mlp(3, 3), x, y, validation_data=blobs(6, seed=1))


@pytest.mark.parametrize("members", [5, 10])
def test_the_printed_nll_is_that_of_held_out(members):
    x, y = table(150)
    weights = 1 + np.arange(150) % 3
    options = {"members": members, "methods": ["dropout", "mixture"], "sample_weight": weights}
    draws = fit(mlp(), x, y, "gaussian", **options)
    scores = {row["method"]: row["nll"] for row in draws.diagnostics["candidates"] if row["nll"]}
    assert scores[draws.diagnostics["method"]] == min(scores.values())
    assert min(scores.values()) == pytest.approx(bc.metrics.nll(draws.held_out, y, mask=weights))


def test_missing_targets_are_no_sign_of_shuffling():
    x, y = normal(40, 3), np.where(np.arange(40) % 8, normal(40), np.nan)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(10)
    likelihood = bc.likelihoods.Gaussian(ignore_label=np.nan)
    assert len(fit(mlp(3, 1), batches, None, likelihood, ordered=True).held_out.mean) == 40
