"""A predictor from outside the package, in one class."""

import pickle

import keras
import numpy as np
import tensorflow as tf
from scipy import special

import bayesconv as bc
from bayesconv.predictors.predictor import Predictor
from tests.helpers import assert_same, normal, served


class Signs(Predictor):
    """Two draws: the network's answer, and minus its answer to minus the input."""

    def forward(self, network, x):
        return tf.stack([network(x), -network(-x)])


def test_it_is_evaluated_calibrated_tiled_saved_and_exported(tmp_path):
    convs = [
        keras.layers.Conv1D(n, 3, padding="same", activation=f) for n, f in [(8, "relu"), (2, None)]
    ]
    net, x = keras.Sequential([keras.Input((None, 1)), *convs]), normal(40, 50, 1)
    predictor, logits = Signs(net, "categorical"), np.stack([net(x), -net(-x)])
    mean, y = (
        special.softmax(logits, -1).mean(0),
        (logits.mean(0) + 0.1 * normal(40, 50, 2)).argmax(-1),
    )
    net.set_weights([0 * w for w in net.get_weights()])
    nll = -np.log(np.take_along_axis(mean, y[..., None], -1)).mean()
    assert_same(predictor.evaluate(x, y)["nll"], nll)

    calibrated = predictor.calibrate(x, y)
    assert calibrated.evaluate(x, y)["nll"] < 0.8 * nll
    expected = calibrated.predict_distribution(x).mean
    assert_same(calibrated.predict_distribution(x, tile=16).mean, expected)
    assert_same(bc.Prediction.from_outputs(calibrated(x), "categorical").mean, expected)

    calibrated.export(tmp_path)
    assert_same(served(tmp_path, x)["mean"], expected)
    assert_same(pickle.loads(pickle.dumps(calibrated)).predict_distribution(x).mean, expected)
