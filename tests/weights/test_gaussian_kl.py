import keras
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.network import table
from bayesconv.weights import gaussian_kl
from tests.helpers import assert_same, normal

Normal, MeanField = bc.priors.Normal, bc.posteriors.MeanField


class Subclassed(Normal):
    """The same prior, whose KL is taken weight by weight."""


def network(members, prior=Normal):
    default = {"prior": prior(relative=True), "bias_prior": prior(relative=True)}
    options = [
        {},
        {"posterior": MeanField(0.3, gain=2.0), "prior": prior(0.2, fan_in=True)},
        {"prior": prior(0.5, loc="initial"), "bias_prior": prior(loc=[1, 2, 3])},
        {"prior": "laplace"},
    ]
    layers = [bc.layers.Dense(3, members=members, **default | each) for each in options]
    net = keras.Sequential([keras.Input((4,)), *layers, bc.layers.BatchNormalization()])
    for seed, variable in enumerate(net.trainable_weights):
        variable.assign_add(0.3 * normal(*variable.shape, seed=seed))
    layers[0].random_weights["kernel"].units.set(prior=5)
    return net


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("pull", [None, 0.25])
def test_one_formula_equals_the_weights_own_terms(members, pull):
    def results(prior, covered):
        keras.utils.set_random_seed(0)
        net = network(members, prior)
        assert sum(map(gaussian_kl.covers, table.entries(table.owners(net)).values())) == covered
        with tf.GradientTape() as tape:
            kl = table.total_kl(table.owners(net), pull=pull and tf.constant(pull))
        gradients = tape.gradient(kl, [v for x in net.layers[:-1] for v in x.trainable_weights])
        return kl, gradients, [layer.next_seed() % 1000 for layer in net.layers]

    assert_same(results(Normal, 7), results(Subclassed, 0), 1e-4)
