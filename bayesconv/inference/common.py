"""What the inference methods share: how they take a model, and how they hand back draws."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.conversion import convert, selection
from bayesconv.conversion.logits import with_logits
from bayesconv.likelihoods import LikelihoodArgument, Likelihoods
from bayesconv.likelihoods.classification import Classification
from bayesconv.prediction.draws import Draws
from bayesconv.prediction.outputs import Outputs
from bayesconv.runtime import structure, table
from bayesconv.runtime.program import Program
from bayesconv.runtime.snapshot import Snapshot
from bayesconv.runtime.weight_source import WeightSource
from bayesconv.utils import checks
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.random_weight import Table
from bayesconv.weights.spec import Params


class Subject(NamedTuple):
    """The network on which a method works.

    Attributes:
        network: The user's own if it has random weights; else a copy that ends in logits.
        likelihood: Its likelihood, or several.
        sources: For each key of a copy, the key of the same variable in the user's model.
    """

    network: Network
    likelihood: Likelihoods
    sources: dict[str, str]

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.network, self.likelihood)

    def draws(
        self, program: Program, source: WeightSource, centre: Params | None = None, seed: int = 0
    ) -> Draws:
        snapshot = Snapshot.take(program, source, centre=centre, seed=seed)
        return Draws(self.network, snapshot, self.likelihood)


def prepare(
    model: Network,
    likelihood: LikelihoodArgument | None,
    replaced: Callable[[Network], list[Network]],
    x: Arrays | None = None,
    *,
    allow_members: bool = False,
) -> Subject:
    """Takes a user's model, on inputs like `x` if those are at hand.

    In a stock model, the layers `replaced(model)` become ours, with point weights, so that their
    draws can share a pass.
    """
    if likelihood is None:
        if not isinstance(model, structure.NetworkWrapper):
            raise checks.refuse("likelihood", "be given unless `model` is a BayesianModel", None)
        likelihood = model.likelihood
    net, found = structure.unwrap(model), likelihoods.get(likelihood)
    sources: dict[str, str] = {}
    if not table.owners(net):
        stock = convert.built(net)
        logits = all(isinstance(each, Classification) for each in keras.tree.flatten(found))
        finish = (lambda copy: with_logits(copy, x)) if logits else None
        choice = selection.Choice(replaced(stock), [], [])
        net, sources = convert.carry_out(stock, choice, {"posterior": "point"}, logits, finish)
        convert.copy_values(net, sources, [stock])
    elif (members := table.members(table.require_owners(net))) and not allow_members:
        raise checks.refuse("members", "be None for this inference method", members)
    return Subject(net, found, sources)


def with_normalizations(model: Network) -> list[Network]:
    """All the layers that ours can replace."""
    return selection.linear_layers(model) + selection.batch_normalizations(model)


def trained(program: Program) -> Table:
    """The entries of all the variables that training moves, of which there must be some."""
    found = {key: weight for key, weight in program.whole.items() if table.is_trained(weight)}
    if not found:
        raise ValueError(
            f"`model` must have a trainable variable. Received: '{program.net.name}', with none"
        )
    return found


def gaussian_draws(
    entries: Table,
    means: Params,
    deviations: Callable[[Callable[[str], Noise]], Params],
    draws: int,
    seed: int | None,
) -> WeightSource:
    """Draws that are `means` plus `deviations(noise_of)`; keys that it leaves out stay fixed."""
    base = as_seed(seed)

    def take(start: int, count: int) -> Params:
        shifts = deviations(lambda name: Noise(base, name, start, count))
        return {
            key: mean + tf.cast(shifts[key], mean.dtype)
            if key in shifts
            else tf.broadcast_to(mean, [count, *mean.shape])
            for key, mean in means.items()
        }

    size = table.bytes_per_draw(entries.values())
    return WeightSource(tuple(entries), checks.integer(draws, "draws"), take, size)
