"""Which layers and variables of an ordinary model `convert` is to make random."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import keras

from bayesconv.conversion import rebuild
from bayesconv.engine.program import Program
from bayesconv.layers import namesakes
from bayesconv.layers.owner import WeightOwner
from bayesconv.network import structure, table
from bayesconv.utils import checks
from bayesconv.utils.types import Network

# Names of layers, or a predicate on a layer. None is all of them.
Selection = Collection[str] | Callable[[Network], bool] | None

_NORMALIZATIONS = (
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
    keras.layers.GroupNormalization,
)


class Choice(NamedTuple):
    """What becomes random.

    Attributes:
        layers: Ordinary layers that ours replace.
        variables: Variables that are drawn in place, in whatever layer holds them.
        statistics: Variables of which each member or draw only gets a value of its own.
        is_everything: Whether no layer on offer was left out.
        frozen: Layers that stay as they are, only because they are frozen.
    """

    layers: list[Network]
    variables: list[keras.Variable]
    statistics: list[keras.Variable]
    is_everything: bool = True
    frozen: Sequence[Network] = ()


def _narrowed(
    offered: list[Network], selection: Selection, last: int | None, kind: str
) -> list[Network]:
    chosen = offered
    if callable(selection):
        chosen = list(filter(selection, offered))
    elif selection is not None:
        names = [selection] if isinstance(selection, str) else list(selection)
        if unknown := sorted(set(names) - {layer.name for layer in offered}):
            raise checks.refuse("layers", f"name {kind} of `model`", unknown)
        chosen = [layer for layer in offered if layer.name in names]
    if last is not None:
        if checks.integer(last, "last") > len(chosen):
            raise checks.refuse("last", f"be at most the {len(chosen)} layers on offer", last)
        chosen = chosen[-last:]
    return chosen


def _variables_by_layer(model: Network) -> dict[Network, list[keras.Variable]]:
    """The trainable floating ordinary variables. A layer of Keras's counts with those inside it."""
    wanted = {id(v) for v in table.ordinary_variables(model).values() if table.is_floating(v)}
    by_layer = {}
    for layer in structure.walk(model):
        is_wiring = isinstance(layer, keras.Model | keras.layers.TimeDistributed)
        is_whole = type(layer).__module__.startswith("keras.") and not is_wiring
        held = layer.weights if is_whole else structure.direct_variables(layer).values()
        if own := [v for v in held if v.trainable and id(v) in wanted]:
            by_layer[layer] = own
            wanted -= set(map(id, own))
    return by_layer


def _in_order_of_use(model: Network, layers: list[Network]) -> list[Network]:
    """A subclass's attributes have no order, so a trace has to tell which layers come last."""
    specs = structure.input_specs(model)
    if specs is None:
        raise ValueError(
            "`last` needs a model that knows the shapes of its inputs: call it once, or name the "
            f"layers through `layers=`. Received: '{model.name}', which does not"
        )
    rank = {place: index for index, place in enumerate(Program(model).trace(specs).called)}
    places = structure.walk(model)
    return sorted(layers, key=lambda layer: rank.get(places[layer], -1))


def _with_namesakes(model: Network, kinds: type | tuple[type, ...]) -> list[Network]:
    layers = filter(namesakes.has_namesake, rebuild.replaceable(model))
    return [layer for layer in layers if isinstance(layer, kinds)]


def linear_layers(model: Network) -> list[Network]:
    """The dense and convolutional layers that ours can replace."""
    return _with_namesakes(model, namesakes.LINEAR)


def batch_normalizations(model: Network) -> list[Network]:
    """The batch normalisations that ours can replace."""
    return _with_namesakes(model, keras.layers.BatchNormalization)


def statistics(model: Network) -> list[keras.Variable]:
    """The moving statistics of the ordinary batch normalisations that train."""
    layers = (x for x in structure.walk(model) if isinstance(x, keras.layers.BatchNormalization))
    trained = (x for x in layers if x.built and x.trainable)
    return [variable for x in trained for variable in (x.moving_mean, x.moving_variance)]


def everything(model: Network, selection: Selection, last: int | None, split: bool) -> Choice:
    """Every trainable variable of the chosen layers. With `split`, the batch statistics too."""
    variables = _variables_by_layer(model)
    offered = list(variables) if last is None else _in_order_of_use(model, list(variables))
    chosen = _narrowed(offered, selection, last, "layers that hold trainable variables")
    if not chosen:
        raise ValueError(
            "`model` must have a trainable variable in the layers chosen, which is not random "
            f"yet. Received: '{model.name}', with none"
        )
    linear = linear_layers(model)
    replaced = [x for x in chosen if x in linear and len(variables[x]) == len(x.weights)]
    drawn = [variable for x in chosen if x not in replaced for variable in variables[x]]
    return Choice(replaced, drawn, statistics(model) if split else [], len(chosen) == len(offered))


def ordinary_layers(model: Network, selection: Selection, last: int | None, split: bool) -> Choice:
    """The chosen dense and convolutional layers. With `split`, the batch normalisations too.

    A frozen layer has to be named: it would get noise that training cannot change.
    """
    offered = [layer for layer in structure.walk(model) if isinstance(layer, namesakes.LINEAR)]
    chosen = _narrowed(offered, selection, last, "convolutional or dense layers")
    linear = linear_layers(model)
    usable = [layer for layer in chosen if layer in linear]
    is_named = selection is not None and not callable(selection)
    frozen = [] if is_named else [layer for layer in usable if not layer.trainable_weights]
    if usable and frozen == usable:
        rule = "name the layers to convert where all are frozen; or else unfreeze some"
        raise checks.refuse("layers", rule, selection)
    missed = [layer for layer in chosen if layer not in usable and layer.trainable_weights]
    if selection is None and last is None:
        others = (layer for layer in _variables_by_layer(model) if layer not in chosen)
        missed += [x for x in others if not isinstance(x, (*_NORMALIZATIONS, WeightOwner))]
    _report(model, usable, missed)
    norms = batch_normalizations(model) if split else []
    frozen += [layer for layer in norms if not layer.trainable]
    replaced = [layer for layer in usable + norms if layer not in frozen]
    return Choice(replaced, [], [], len(chosen) == len(offered), frozen)


def _report(model: Network, usable: list[Network], missed: list[Network]) -> None:
    """Says, by name, which layers `convert` leaves out."""
    holders = {inner: part for part in rebuild.parts(model) for inner in structure.walk(part)}

    def describe(layer: Network) -> str:
        holder = holders.get(layer, layer)
        where = f"({type(layer).__name__})" if holder is layer else f"in '{holder.name}'"
        return f"'{layer.name}' {where}"

    reach = f'`include="all"` is needed to reach {", ".join(map(describe, missed))}.'
    if not usable:
        raise ValueError(
            "`model` must have an ordinary convolutional or dense layer among those chosen. "
            f"Received: '{model.name}', with none. {reach if missed else ''}"
        )
    if missed:
        warnings.warn(f"Some layers stay deterministic: {reach}", stacklevel=4)
