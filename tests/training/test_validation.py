"""What `fit` reports can be trusted to stop on, and a lost fit is pointed out."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, cnn, compiled, images, normal

WIDE = {"posterior": bc.posteriors.MeanField(0.3)}


@pytest.mark.slow
@pytest.mark.parametrize(("converted", "members"), [(False, 3), (True, None)])
def test_validation_scores_the_mixture_of_fixed_draws(converted, members):
    options, (x, y) = WIDE | {"members": members}, images()
    net = cnn(**options)
    if converted:
        net.add(keras.layers.LayerNormalization())
        net = bc.convert(bc.to_keras(net), include="all", **options)
    model = bc.BayesianModel(net)
    model.compile(keras.optimizers.SGD(0.01), metrics=["accuracy"])
    history = model.fit(x, y, validation_data=(x, y), validation_batch_size=5, verbose=0).history
    report = bc.metrics.report(model.predict_distribution(x, 18 if members else 16, seed=0), y)
    assert_same(history["val_nll"] + history["val_loss"], [report["nll"]] * 2, 1e-4)
    assert_same(history["val_accuracy"], [report["accuracy"]])
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    assert_same([logs["nll"], logs["loss"]], [report["nll"], report["nll"] + logs["kl"]], 1e-4)


def test_pixels_are_scored_one_by_one_and_summed():
    net = keras.Sequential([keras.Input((4, 5, 2)), bc.layers.Conv2D(1, 1, **WIDE)])
    model = compiled(net, bc.likelihoods.Gaussian(0.2), dataset_size=6, validation_draws=5)
    x, y = normal(6, 4, 5, 2), normal(6, 4, 5, 1, seed=1)
    expected = 20 * bc.metrics.nll(model.predict_distribution(x, 5, seed=0), y)
    assert_same(model.evaluate(x, y, verbose=0, return_dict=True)["nll"], expected, 1e-4)


def rings(n, seed):
    x = normal(n, 2, seed=seed)
    return x, (np.square(x).sum(1) > 1.4).astype(int)


def long_run(callbacks=(), validates=True, **options):
    """Far more weights than examples. Returns the held-out NLL, and the warnings of the `fit`."""
    layers = [bc.layers.Dense(32, "relu", **options) for _ in range(3)]
    net = keras.Sequential([keras.Input((2,)), *layers, bc.layers.Dense(2, **options)])
    model, held_out = bc.BayesianModel(net, dataset_size=30), rings(200, 1)
    model.compile(keras.optimizers.Adam(0.02), steps_per_execution=20)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model.fit(
            tf.data.Dataset.from_tensors(rings(30, 0)).repeat(),
            epochs=30,
            steps_per_epoch=20,
            validation_data=held_out if validates else None,
            validation_batch_size=200,
            callbacks=list(callbacks),
            shuffle=False,
            verbose=0,
        )
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    return bc.metrics.nll(model.predict_distribution(held_out[0], seed=0), held_out[1]), messages


@pytest.mark.slow
def test_the_default_keeps_a_fit_that_the_unbounded_posterior_loses():
    nll, messages = long_run()
    assert nll < 0.4
    assert messages == []
    worse, (message,) = long_run(validates=False, posterior="mean_field")
    assert worse > nll + 0.1
    assert "losing the fit" in message
    assert "bound" in message


@pytest.mark.slow
def test_stopping_on_the_default_monitor_keeps_a_model_that_fits():
    stop = keras.callbacks.EarlyStopping(patience=100, restore_best_weights=True)
    nll, messages = long_run([stop], posterior="mean_field")
    assert nll < 0.4
    assert len(messages) == 1


def test_a_callback_list_of_the_users_own_is_left_as_it_is():
    model, history = compiled(cnn()), keras.callbacks.History()
    given = keras.callbacks.CallbackList([history], model=model, epochs=2, steps=1)
    model.fit(*images(), epochs=2, callbacks=given)
    assert (given.callbacks, history.epoch) == ([history], [0, 1])
