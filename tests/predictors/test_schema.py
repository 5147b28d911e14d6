"""A predictor remembers the form of its data."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest

import bayesconv as bc
from tests.fitting.cases import fit, mlp
from tests.helpers import assert_same, cnn, compiled, images, normal, slow

X = pd.DataFrame(normal(120, 3) * [1, 2, 3], columns=list("abc"))
Y = pd.DataFrame({"u": X.a, "v": 5 - X.b})
OTHER_X, OTHER_Y = X[list("cab")].assign(note="text"), Y[list("vu")]


def bayesian():
    model = compiled(bc.convert(mlp(3, 2)), "gaussian")
    model.fit(X, Y, verbose=0)
    return model


METHODS = {
    "fit": lambda: fit(mlp(3, 2), X, Y, "gaussian", members=2),
    "draw": lambda: bayesian().draw(4),
    "laplace": lambda: bc.inference.laplace(mlp(3, 2), X, Y, likelihood="gaussian"),
    "sghmc": lambda: bc.inference.sghmc(mlp(3, 2), X, Y, likelihood="gaussian", draws=4, epochs=99),
    "student": lambda: bc.inference.distill(bayesian().draw(4), OTHER_X, steps=20),
    "moments": lambda: bc.inference.moments(bayesian(), OTHER_X),
    "views": lambda: bc.inference.views(bayesian(), (OTHER_X, OTHER_Y)),
    "stream": lambda: fit(
        mlp(3, 2),
        iter([(X[:60], Y[:60]), (OTHER_X[60:], OTHER_Y[60:])]),
        None,
        "gaussian",
        members=2,
    ),
}


@pytest.mark.parametrize("method", [*list(METHODS)[:2], *slow(*list(METHODS)[2:])])
def test_columns_are_read_by_name(method):
    made = METHODS[method]()
    mean, scores = made.predict_distribution(X.values).mean, made.evaluate(X.values, Y.values)
    for each in (made, pickle.loads(pickle.dumps(made))):
        assert (each.schema.inputs.columns, each.schema.targets.shape) == (("a", "b", "c"), (2,))
        assert_same((p := each.predict_distribution(OTHER_X)).mean, mean)
        assert_same(each.evaluate(OTHER_X, OTHER_Y), scores)
        assert bc.metrics.rmse(p, OTHER_Y) == pytest.approx(scores["rmse"])
    assert_same(made.calibrate(OTHER_X, OTHER_Y)(OTHER_X), made.calibrate(X, Y)(X))
    assert_same(
        bc.saliency(made, OTHER_X), np.c_[bc.saliency(made, X)[:, [2, 0, 1]], np.zeros(120)]
    )
    with pytest.raises(ValueError, match=r"`x` must have the columns.*no column \['b'\]"):
        made.predict_distribution(X[["a", "c"]])


def test_a_model_its_file_and_its_alarm_read_columns_by_name(tmp_path):
    (model := bayesian()).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.predict(OTHER_X, seed=0), model.predict(X.values, seed=0))
    bc.Novelty(plain := mlp(), X).save(tmp_path / "novelty.h5")
    found = bc.Novelty.load(tmp_path / "novelty.h5").score(OTHER_X)
    assert_same(found, bc.Novelty(plain, X.values).score(X.values))


@pytest.mark.parametrize("column", [pd.date_range("2020", periods=120), ["text"] * 120])
def test_a_column_that_holds_no_numbers_is_named(column):
    for frame in (X.assign(b=column), pd.DataFrame(dict.fromkeys("abc", column))):
        with pytest.raises(ValueError, match="not numbers: .*'b'|text, such as"):
            fit(mlp(), frame, Y.u, "gaussian")


def test_several_labels_and_a_list_of_scans_are_told_what_to_do():
    with pytest.raises(ValueError, match="'bernoulli'"):
        fit(mlp(3, 3), X, X > 0)
    model = bc.BayesianModel(cnn())
    x = images()[0][:2]
    with pytest.raises(ValueError, match="Stack a list of examples"):
        model.predict_distribution(list(x))
    draws = model.draw(2)
    np.testing.assert_array_equal(draws(list(x)), draws(x))


def test_the_weights_of_cells_move_with_their_columns():
    x, y = normal(40, 3), pd.DataFrame(normal(40, 2, seed=1), columns=["a", "b"])
    known = pd.DataFrame({"a": np.arange(40) < 10, "b": True}, dtype=float)
    model = bc.BayesianModel(keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)]), "gaussian")
    model.compile("adam")
    model.fit(x, y, verbose=0)
    draws, turned = model.draw(3, 0), ["b", "a"]
    expected = draws.evaluate(x, y.to_numpy(), mask=known.to_numpy())
    for targets, mask in [(y[turned], known[turned].to_numpy()), (y, known[turned])]:
        assert draws.evaluate(x, targets, mask=mask) == expected
        assert draws.evaluate(x, [targets], mask=[mask]) == expected
    p = draws.predict_distribution(x)
    assert_same(p.cdf(y[turned]), p.cdf(y.to_numpy()))


def test_a_one_hot_table_is_scored_by_the_names_of_its_classes():
    x, y = normal(30, 3), np.array(["ant", "bee", "cat"] * 10)
    head, rows = bc.inference.gaussian_process(None, x, y, seed=0), pd.get_dummies(y).iloc[:, ::-1]
    assert head.evaluate(x, rows) == head.evaluate(x, y)
    assert_same(head.calibrate(x, rows)(x), head.calibrate(x, y)(x))


def test_a_single_column_needs_no_axis_of_its_own():
    x = normal(60)
    result = fit(None, pd.Series(x), 3 * x + 1, "gaussian", steps=20, members=2)
    assert result.predict_distribution([0.5]).mean.item() == pytest.approx(2.5, abs=0.1)


def test_one_hot_columns_in_another_order_than_the_classes_are_refused():
    y = pd.get_dummies(["cat", "dog"] * 10)
    with pytest.raises(ValueError, match="in the order of the likelihood's classes"):
        fit(
            mlp(3, 2), normal(20, 3), y, bc.likelihoods.Categorical(classes=["dog", "cat"]), steps=1
        )


@pytest.mark.parametrize("kind", [list, tuple, pd.Series])
def test_masks_of_unequal_sizes_come_in_any_sequence(kind):
    net = keras.Sequential([keras.Input((None, 1)), bc.layers.Conv1D(2, 1)])
    x = [normal(3 + size, 1, seed=size) for size in range(4)]
    p = bc.BayesianModel(net).draw(2).predict_distribution(x)
    y = [p.labels[index, : len(each)] for index, each in enumerate(x)]
    assert bc.metrics.accuracy(p, kind(y)) == 1
