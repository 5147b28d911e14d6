"""`fit` with no network, a pretrained one, or several."""

from functools import partial

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import assert_same, normal, slow
from tests.inference.test_gaussian_process import trained, waves

pytestmark = pytest.mark.usefixtures("short_runs")


def test_no_network_gives_a_mixture_that_is_saved_and_resumed(tmp_path):
    (x, y), (x_new, y_new) = waves(40, 32), waves(100, 32, seed=5)
    x, x_new, names = x[..., 0], x_new[..., 0], np.array(["slow", "quick"])
    options = {"members": 2, "checkpoint": tmp_path / "run"}
    result = fit(None, x, names[y], **options | {"seed": None})
    assert (list(result.parts), result.network.name) == (["head", "networks"], "convnet")
    p = result.predict_distribution(x_new)
    assert bc.metrics.accuracy(p, names[y_new]) > 0.9
    rows = {row["method"]: row["nll"] for row in result.diagnostics["candidates"]}
    assert rows["mix"] == pytest.approx(bc.metrics.nll(result.held_out, names[y]), 1e-4)
    result.save(tmp_path / "result.h5")
    for again in (
        bc.Draws.load(tmp_path / "result.h5"),
        fit(None, x, names[y], **options | {"seed": None}),
    ):
        assert_same(again.predict_distribution(x_new).mean, p.mean)


@pytest.mark.parametrize("likelihood", ["gaussian", *slow("heteroscedastic")])
def test_a_table_of_values_gets_a_head_only_where_there_is_a_closed_form(likelihood):
    (x, y), (x_new, y_new) = table(), table(1000, seed=1)
    result = fit(None, x, y, likelihood, members=4)
    assert isinstance(result, bc.Mixture) == (likelihood == "gaussian")
    assert result.network.name == "mlp"
    p = result.predict_distribution(x_new)
    assert bc.metrics.rmse(p, y_new) < 0.3
    low, high = np.squeeze(bc.calibration.ConformalIntervals(result.held_out, y)(p))
    # A threshold from 200 rows leaves the coverage a standard error of 0.023.
    assert np.mean((low <= y_new) & (y_new <= high)) == pytest.approx(0.9, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20,), (10, 12, 2)], ids=str)
def test_masks_get_a_unet(shape):
    x = normal(30, *shape)
    y = 1 * (x.reshape(*x.shape[: len(shape) + (len(shape) == 1)], -1)[..., 0] > 0)
    result = fit(None, x, y, members=2)
    assert result.network.name == "unet"
    assert bc.metrics.accuracy(result.held_out, y) > 0.8


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_as_many_outputs_as_columns_are_no_mask(likelihood):
    x = normal(100, 20)
    result = fit(None, x, np.eye(20)[x.argmax(1)], likelihood, budget=0.01)
    assert result.diagnostics["method"] == "head"
    assert result.held_out.mean.shape[:2] == (100, 20)


def test_a_dict_of_networks_is_weighted_by_what_each_predicts():
    x, y = table(400)
    result = fit(
        {"line": bc.models.mlp(3, 1, depth=0), "curve": mlp()}, x, y, "gaussian", members=2
    )
    assert result.weights["curve"] > 0.85
    assert "line: ensemble" in repr(result.diagnostics)


@pytest.mark.slow
def test_a_pretrained_network_gets_a_head_unless_it_may_know_the_labels():
    (x, y), other = waves(60, 30), waves(40, 30, seed=5)
    net, options = trained(x, y), {"methods": ["head"], "members": 2}
    result = fit(net, x, y, validation_data=other, **options)
    assert list(result.parts) == ["head", "networks"]
    assert_same(result.held_out.mean, result.predict_distribution(other[0]).mean, 0.05)
    with pytest.warns(UserWarning, match="predicts these examples already"):
        result = fit(net, x, y, **options)
    assert isinstance(result, bc.Draws)
    assert result.diagnostics["candidates"][0]["outcome"].startswith("not tried")


def test_a_short_budget_gives_the_head_alone():
    x, y = blobs()
    result = fit(None, x, y, budget=0.01)
    assert result.diagnostics["method"] == "head"
    assert result.evaluate(*blobs(seed=1))["accuracy"] > 0.9


@pytest.mark.parametrize("make", [blobs, *slow(partial(waves, 40, 32))])
def test_the_head_alone_is_distilled_as_any_result_is(make, tmp_path):
    (x, y), (x_new, _) = make(), make(seed=1)
    fit(None, x, y, budget=0.01).save(tmp_path / "head.h5")
    head = bc.Draws.load(tmp_path / "head.h5")
    student = bc.inference.distill(head, x, steps=200, seed=0)
    taught, learned = (one.predict_distribution(x_new).labels for one in (head, student))
    assert isinstance(head, bc.inference.GaussianProcess)
    assert np.mean(taught == learned) > 0.9


def test_a_pretrained_networks_head_needs_a_student():
    x, y = blobs()
    head = bc.inference.gaussian_process(mlp(), x, y, unseen=True, seed=0)
    with pytest.raises(ValueError, match="`student` must be given"):
        bc.inference.distill(head, x)


@pytest.mark.parametrize(
    ("network", "y", "message"),
    [
        ({}, normal(20), "`network` must be a Keras model, a dict"),
        ([keras.Sequential()], normal(20), "`network` must be a Keras model, a dict"),
        (None, {"a": normal(20)}, "`y` must be one array"),
        (None, normal(20, 5, 2), r"or masks at the positions of \(20, 3\)"),
    ],
)
def test_bad_arguments_are_named(network, y, message):
    with pytest.raises(ValueError, match=message):
        fit(network, normal(20, 3), y, "gaussian")
