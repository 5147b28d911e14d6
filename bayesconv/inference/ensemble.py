"""Separately trained models as the members of one network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesconv.conversion import convert, selection
from bayesconv.conversion.logits import with_logits
from bayesconv.engine.program import Program
from bayesconv.inference import subjects
from bayesconv.network import structure, table
from bayesconv.utils import checks
from bayesconv.utils.types import Network


def stack(models: Sequence[Network], *, logits: bool = False) -> Network:
    """Joins trained models of one architecture into an ensemble that runs in one pass.

    Args:
        models: Ordinary Keras models, which are left untouched.
        logits: Drop a final softmax or sigmoid, as `BayesianModel` needs.

    Returns:
        A network with a member for each model, to wrap in a `BayesianModel`.

    Raises:
        ValueError: If the models differ in more than their variables' values.

    Examples:
        >>> import bayesconv as bc
        >>> ensemble = bc.inference.stack([bc.models.mlp(3, 2) for _ in range(5)])
        >>> len(bc.BayesianModel(ensemble).draw())
        5
    """
    if not isinstance(models, Sequence) or not models or any(map(table.owners, models)):
        raise checks.refuse("models", "be a list of ordinary Keras models", models)
    models = [convert.built(model) for model in models]
    first = _described(models[0])
    for index, other in enumerate(map(_described, models[1:]), 1):
        if differing := [part for part in first | other if first.get(part) != other.get(part)]:
            raise ValueError(
                f"`models` must compute one function of their variables. Received: model {index}, "
                f"which differs from model 0 in {differing[0]}"
            )
    choice = _per_member(models)
    finish = with_logits if logits and (choice.variables or choice.statistics) else None
    options = {"posterior": "point", "members": len(models)}
    net, sources = convert.carry_out(models[0], choice, options, logits, finish)
    convert.copy_values(net, sources, models)
    return net


def _per_member(models: list[Network]) -> selection.Choice:
    """The layers that ours replace, and every other variable in which the models differ."""
    layers = subjects.with_normalizations(models[0])
    replaced = {id(variable) for layer in layers for variable in layer.weights}
    variables = list(map(table.ordinary_variables, models))
    choice = selection.Choice(layers, [], [])
    for key, variable in variables[0].items():
        differs = any(not np.array_equal(variable, other[key]) for other in variables[1:])
        # With no layer of ours, the trainable variables are what makes the members.
        if id(variable) in replaced or not (differs or (variable.trainable and not layers)):
            continue
        if not table.is_floating(variable):
            rule = "agree in their variables that are not floating"
            raise checks.refuse("models", rule, f"different values of '{key}'")
        (choice.variables if variable.trainable else choice.statistics).append(variable)
    return choice


def _described(model: Network) -> dict[str, Any]:
    """Equal for models that are one function of their variables. The keys can be shown to users."""
    variables = table.ordinary_variables(model)
    description: dict[str, Any] = {
        f"the variable '{key}'": (tuple(v.shape), v.dtype) for key, v in variables.items()
    }
    for layer, place in structure.walk(model).items():
        description[f"the layer at the place '{place}'"] = type(layer)
        if hasattr(layer, "get_vocabulary"):
            description[f"the vocabulary at the place '{place}'"] = list(layer.get_vocabulary())
    if (specs := structure.input_specs(model)) is not None:
        description["its operations, constants or settings"] = (
            Program(model).recorder().at(specs).digest
        )
    return description
