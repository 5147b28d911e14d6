"""What the inference methods share: how they take a model, and how they hand back draws."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.conversion import convert as conversion
from bayesconv.likelihoods.classification import Classification
from bayesconv.prediction.draws import Draws
from bayesconv.runtime import structure
from bayesconv.runtime.executor import Engine
from bayesconv.runtime.snapshot import Snapshot
from bayesconv.runtime.structure import Layer
from bayesconv.runtime.weight_source import DEFAULT_BUDGET, WeightSource, bytes_per_draw
from bayesconv.utils import checks
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.spec import Params


def prepare(model: Layer, likelihood: Any, **conversion_options: Any) -> tuple[Layer, Any]:
    """The network and likelihood to work on. A stock model is copied with point weights."""
    if likelihood is None:
        if not isinstance(model, structure.NetworkWrapper):
            raise checks.refuse("likelihood", "be given unless `model` is a BayesianModel", None)
        likelihood = model.likelihood
    net, likelihood = structure.unwrap(model), likelihoods.get(likelihood)
    if not structure.holds_random_layers(net):
        logits = all(isinstance(h, Classification) for h in keras.tree.flatten(likelihood))
        net = conversion.convert(net, posterior="point", logits=logits, **conversion_options)
    if members := structure.members(structure.random_layers(net)):
        raise checks.refuse("members", "be None for this inference method", members)
    return net, likelihood


def gaussian_draws(
    net: Layer,
    means: Params,
    deviations: Callable[[Callable[[str], Noise]], Params],
    draws: int,
    seed: int | None,
) -> WeightSource:
    """Draws that are `means` plus `deviations(noise_of)`; keys that it leaves out stay fixed."""
    fixed, weights = as_seed(seed), Engine.of(net).weights

    def take(start: int, count: int) -> Params:
        shifts = deviations(lambda name: Noise(fixed, name, start, count))
        return {
            key: mean + tf.cast(shifts[key], mean.dtype)
            if key in shifts
            else tf.broadcast_to(mean, [count, *mean.shape])
            for key, mean in means.items()
        }

    return WeightSource(checks.integer(draws, "draws"), take, bytes_per_draw(weights))


def as_draws(
    net: Layer, source: WeightSource, likelihood: Any, centre: Params | None = None
) -> Draws:
    engine = Engine.of(net)
    return Draws(
        net, Snapshot(engine, source, engine.stock_values(), DEFAULT_BUDGET, centre), likelihood
    )
