"""An optimiser can take over the step, and gets what the step has computed."""

import keras
import tensorflow as tf

import bayesconv as bc
from bayesconv.training.update import UpdateRule
from tests.helpers import assert_same, normal


def test_an_update_rule_gets_the_loss_the_weights_and_the_kls_factor():
    seen = {}

    class Noting(UpdateRule, keras.optimizers.SGD):
        def gradients(self, step, optimizer, variables):
            (seen["gradient"],) = step.tape.gradient(step.loss, variables)
            seen.update(factor=step.kl_factor, owners=step.owners)
            return [tf.ones_like(variable) for variable in variables]

    layer = bc.layers.Dense(1, use_bias=False, posterior="point", prior=bc.priors.Normal(3.0))
    net, x, y = keras.Sequential([keras.Input((2,)), layer]), normal(8, 2), normal(8, 1, seed=1)
    model = bc.BayesianModel(net, bc.likelihoods.Gaussian(1.0), dataset_size=40, kl_weight=0.5)
    model.compile(Noting(0.25), run_eagerly=True)
    before = net.get_weights()
    model.train_on_batch(x, y)
    assert_same(seen["gradient"], x.T @ (x @ before[0] - y) / 8 + 0.5 / 40 * before[0] / 9)
    assert_same(seen["factor"], 0.5 / 40)
    assert seen["owners"][0][1].random_weights["kernel"].prior.scale == 3
    assert_same(net.get_weights(), [value - 0.25 for value in before])
