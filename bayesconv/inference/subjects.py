"""What the inference methods share: how they take a model, and how they hand back draws."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.conversion import convert, rebuild, selection
from bayesconv.conversion.logits import with_logits
from bayesconv.engine.program import Program
from bayesconv.engine.weight_source import WeightSource
from bayesconv.likelihoods import Bernoulli, Categorical, LikelihoodArgument, Likelihoods
from bayesconv.likelihoods.classification import Classification
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure, table
from bayesconv.utils import checks, data, limits
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.random_weight import Table
from bayesconv.weights.spec import Params

_LINKS = {"Softmax": (Categorical, "categorical"), "Sigmoid": (Bernoulli, "bernoulli")}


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
        if logits:
            _refuse_other_links(stock, found, x)
        finish = (lambda copy: with_logits(copy, x)) if logits else None
        choice = selection.Choice(replaced(stock), [], [])
        net, sources = convert.carry_out(stock, choice, {"posterior": "point"}, logits, finish)
        convert.copy_values(net, sources, [stock])
    elif (members := table.members(table.require_owners(net))) and not allow_members:
        raise checks.refuse("members", "be None for this inference method", members)
    return Subject(net, found, sources)


def _refuse_other_links(model: Network, found: Likelihoods, x: Arrays | None) -> None:
    """Dropping a sigmoid and applying a softmax in its place would change the model's answers."""
    x = structure.input_specs(model) if x is None else x
    if x is None or (structure.is_graph(model) and not rebuild.final_links(model)):
        return
    outputs = Outputs(model, found)
    last_ops = outputs.flat(Program.of(model).trace(x).last_ops)
    for likelihood, op in zip(outputs.likelihoods, last_ops, strict=True):
        kind, name = _LINKS.get(op, (Classification, ""))
        if isinstance(likelihood, Categorical | Bernoulli) and not isinstance(likelihood, kind):
            rule = f"be '{name}' for a model that ends in a {op.lower()}"
            raise checks.refuse("likelihood", rule, type(likelihood).__name__.lower())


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


def _pairing(draws: int, start: int, count: int) -> tuple[int, np.ndarray]:
    """The first independent deviation that some draws need, and their mixture of those from it on.

    Draws come in opposite pairs. An odd number ends in three that are a third of a turn apart.
    """
    index = np.arange(start, start + count)
    in_three = (draws % 2 == 1) & (draws > 1) & (index >= draws - 3)
    source = np.where(in_three, (draws - 3) // 2, index // 2)
    angle = np.where(in_three, 2 * math.pi / 3, math.pi) * (index - 2 * source)
    columns = np.arange(source[0], source[-1] + 1 + in_three[-1]) - source[:, None]
    first, second = np.cos(angle)[:, None], (np.sin(angle) * in_three)[:, None]
    return int(source[0]), first * (columns == 0) + second * (columns == 1)


def gaussian_draws(
    entries: Table,
    means: Params,
    deviations: Callable[[Callable[[str], Noise]], Params],
    draws: int,
    seed: int | None,
    *,
    paired: bool = False,
) -> WeightSource:
    """Draws that are `means` plus `deviations(noise_of)`; keys that it leaves out stay fixed.

    With `paired`, the deviations of two or more draws add up to zero.
    """
    base = as_seed(seed)

    def shifts(start: int, count: int) -> Params:
        if not paired:
            return deviations(lambda name: Noise(base, name, start, count))
        parts = []
        # The mixture is a dense matrix, so it is kept small.
        for offset, size in data.spans(count, 256):
            first, mixture = _pairing(draws, start + offset, size)
            made = deviations(functools.partial(Noise, base, start=first, count=mixture.shape[1]))
            parts.append(
                {k: tf.tensordot(tf.cast(mixture, v.dtype), v, 1) for k, v in made.items()}
            )
        return keras.tree.map_structure(lambda *each: tf.concat(each, 0), *parts)

    def take(start: int, count: int) -> Params:
        found = shifts(start, count)
        return {
            key: mean + tf.cast(found[key], mean.dtype)
            if key in found
            else tf.broadcast_to(mean, [count, *mean.shape])
            for key, mean in means.items()
        }

    size = table.bytes_per_draw(entries.values())
    return WeightSource(tuple(entries), limits.draws(draws), take, size)
