"""A new way to train the members, written outside the package."""

import tensorflow as tf

import bayesconv as bc
from bayesconv.fitting.rules import Rule
from tests.fitting.cases import fit, mlp, table


class Lion(Rule):
    """Steps of one size, along the sign of a momentum (Chen et al. 2023)."""

    name = "lion"

    def init(self, weights):
        return tf.zeros_like(weights)

    def update(self, weights, state, gradient, noise, step):
        move = tf.sign(0.9 * state + 0.1 * gradient)
        return weights - self.rates / 3 * move, 0.99 * state + 0.01 * gradient


def test_a_rule_trains_the_members_on(monkeypatch):
    """The ensemble's rule is made to stand still, so only the new one can have learned."""
    monkeypatch.setattr(
        "bayesconv.fitting.rules.AdamRule.update", lambda _, w, state, *__: (w, state)
    )
    x, y = table(400)
    draws = fit(mlp(hidden=32), x, y, "gaussian", methods=[Lion])
    assert draws.diagnostics["method"] == "lion"
    assert bc.metrics.rmse(draws.held_out, y) < 0.3 * y.std()
