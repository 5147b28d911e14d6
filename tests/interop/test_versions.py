"""What differs between the supported versions of Keras. The ops' tests cover TensorFlow's."""

import keras
import numpy as np
import pytest

import bayesconv as bc
from bayesconv.utils import versions
from tests.helpers import assert_same, normal

stock = keras.layers


def test_a_config_loses_only_unused_arguments_that_this_keras_lacks():
    def saved(class_name, module="keras.layers", **config):
        return {"module": module, "class_name": class_name, "config": config}

    assert versions.readable([saved("ReLU", salt=None, name="a")]) == [saved("ReLU", name="a")]
    for kept in (
        saved("ReLU", salt=3),
        saved("Hashing", salt=None),
        saved("ReLU", "users.layers", salt=None),
    ):
        assert versions.readable(kept) == kept


def test_a_pinned_flag_holds_for_its_own_call_alone():
    """Not for another call of that layer, a later layer, or an augmentation's default."""
    inputs, shared = keras.Input((4, 4, 1)), stock.Dropout(0.5)
    x = bc.layers.Dense(1, posterior="point", kernel_initializer="ones")(stock.RandomFlip()(inputs))
    first = shared(x)
    pinned = shared(first, training=True)
    net = keras.Model(inputs, [first, pinned, stock.Dropout(0.5)(shared(pinned))])
    x = normal(2, 4, 4, 1)
    first, pinned, later = map(np.asarray, bc.sample_outputs(net, x, 8, seed=0))
    assert_same(first, np.stack([x] * 8))
    assert set(np.unique(np.round(pinned / x, 3))) == {0, 2}
    assert_same(later, pinned)


def test_conversion_keeps_output_padding():
    layer = stock.Conv1DTranspose(2, 3, strides=3, output_padding=2)
    net, x = keras.Sequential([keras.Input((4, 1)), layer]), normal(2, 4, 1)
    converted = bc.convert(net, posterior="point")
    assert_same(converted(x), net(x))
    assert_same(bc.to_keras(converted)(x), net(x))


@pytest.mark.parametrize("options", [{"draws": 1}, {"draws": 3}, {"members": 3}], ids=str)
def test_an_activity_penalty_is_that_of_the_stock_layer(options):
    settings = {"activity_regularizer": "l2", "kernel_initializer": "ones"}
    x, twin = normal(8, 3), stock.Dense(1, **settings)
    twin(x)
    layer = bc.layers.Dense(1, posterior="point", members=options.get("members"), **settings)
    net = keras.Sequential([keras.Input((3,)), layer])
    model = bc.BayesianModel(net, "gaussian", draws=options.get("draws", 1), kl_weight=0)
    model.compile(keras.optimizers.SGD(0.0))
    logs = model.fit(x, x[:, :1], validation_data=(x, x[:, :1]), verbose=0).history
    for split in ("", "val_"):
        assert_same(logs[f"{split}loss"][0] - logs[f"{split}nll"][0], twin.losses[0], 1e-4)
