"""How every inference method takes a user's model and data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np

from bayesconv import likelihoods
from bayesconv.conversion import convert, selection
from bayesconv.conversion.logits import with_logits
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.likelihoods import LikelihoodArgument, Likelihoods
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import links, structure, table
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.predictor import Predictor
from bayesconv.utils import checks, data
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Arrays, Data, Network
from bayesconv.weights.random_weight import Table

# The likelihood that suits a network which ends in each op.
_NAMES = {"Softmax": "categorical", "Sigmoid": "bernoulli"}


@dataclass
class Subject:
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

    @cached_property
    def program(self) -> Program:
        return Program(self.network)

    def draws(self, snapshot: Snapshot) -> Draws:
        """The network under a snapshot's weights, which come from any members in turn."""
        origin = np.arange(snapshot.size) % (table.members(snapshot.program.owners) or 1)
        return Draws(self.network, snapshot, self.likelihood, origin=origin)


def likelihood_of(model: Network, given: LikelihoodArgument | None) -> Likelihoods:
    if given is None and not isinstance(model, structure.NetworkWrapper):
        raise checks.refuse("likelihood", "be given unless `model` is a BayesianModel", None)
    return likelihoods.get(model.likelihood if given is None else given)


def schema_of(model: Any, x: Any = None, y: Any = None) -> Schema:
    """The form of the data that a `BayesianModel` or a predictor learned from; else of `x`, `y`."""
    known = model.schema if isinstance(model, structure.NetworkWrapper) else Schema()
    return (model._schema if isinstance(model, Predictor) else known).or_of(x, y)


def validation_batches(given: Data | tuple, schema: Schema) -> Iterator[data.Batch]:
    """The batches of a user's `validation_data`, which must have targets."""
    is_arrays, arranged = isinstance(given, tuple | list), schema.arranged_set(given)
    for batch in data.labelled(*arranged if is_arrays and len(arranged) <= 3 else [arranged]):
        if batch.y is None:
            rule = "be `(x, y)`, `(x, y, sample_weight)` or a dataset of those"
            raise checks.refuse("validation_data", rule, type(given))
        yield batch


def prepare(
    model: Network,
    likelihood: LikelihoodArgument | None,
    replaced: Callable[[Network], list[Network]],
    x: Arrays | None = None,
    *,
    allow_members: bool = False,
) -> Subject:
    """Takes a user's model, on inputs like `x` if those are at hand.

    In an ordinary model, the layers `replaced(model)` become ours, with point weights, so that
    their draws can share a pass.
    """
    resolved, net = likelihood_of(model, likelihood), structure.unwrap(model)
    sources: dict[str, str] = {}
    if not table.owners(net):
        ordinary = convert.built(net)
        has_classes = [each.has_classes for each in keras.tree.flatten(resolved)]
        if any(has_classes):
            _refuse_other_links(ordinary, resolved, x)
        finish = (lambda copy: with_logits(copy, x, resolved)) if any(has_classes) else None
        choice = selection.Choice(replaced(ordinary), [], [])
        options = {"posterior": "point"}
        net, sources = convert.carry_out(ordinary, choice, options, all(has_classes), finish)
        convert.copy_values(net, sources, [ordinary])
    elif (members := table.members(table.require_owners(net))) and not allow_members:
        raise checks.refuse("members", "be None for this inference method", members)
    return Subject(net, resolved, sources)


def _refuse_other_links(model: Network, resolved: Likelihoods, x: Arrays | None) -> None:
    """Dropping a sigmoid and applying a softmax in its place would change the model's answers."""
    x = structure.input_specs(model) if x is None else x
    if x is None or (structure.is_graph(model) and not links.final_links(model)):
        return
    heads = Program(model).trace(x).heads
    last_ops = keras.tree.flatten(heads.last_ops)
    for likelihood, op in zip(Outputs(model, resolved).of(heads).by_leaf(), last_ops, strict=True):
        if likelihood.has_classes and op in _NAMES and op != likelihood.link_op:
            rule = f"be '{_NAMES[op]}' for a model that ends in a {op.lower()}"
            raise checks.refuse("likelihood", rule, type(likelihood).__name__.lower())


def with_normalizations(model: Network) -> list[Network]:
    """All the layers that ours can replace."""
    return selection.linear_layers(model) + selection.batch_normalizations(model)


def unfrozen(model: Network) -> list[Network]:
    """The layers that training changes. Frozen ones are left out, so all draws share them."""
    return [layer for layer in with_normalizations(model) if layer.trainable]


def trained(program: Program) -> Table:
    """The entries of all the variables that training moves, of which there must be some."""
    entries = table.trainable(program.whole)
    if not entries:
        raise ValueError(
            f"`model` must have a trainable variable. Received: '{program.net.name}', with none"
        )
    return entries
