"""From a stock Keras model to a Bayesian one, and back."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import keras
import tensorflow as tf

from bayesconv import layers
from bayesconv.conversion import rebuild
from bayesconv.layers.base import RandomLayer
from bayesconv.runtime import functions as network
from bayesconv.runtime import structure
from bayesconv.runtime.structure import Layer
from bayesconv.utils import checks
from bayesconv.weights import posteriors, priors
from bayesconv.weights.random_weight import check_weights
from bayesconv.weights.spec import Params

OURS = {getattr(keras.layers, name): getattr(layers, name) for name in layers.__all__}
_STOCK = {ours: stock for stock, ours in OURS.items()}
_LINEAR = tuple(stock for stock in OURS if stock is not keras.layers.BatchNormalization)
_OUR_SETTINGS = (
    *("posterior", "prior", "bias_posterior", "bias_prior", "estimator"),
    *("members", "seed", "kl_scaling", "format_version"),
)

Selection = Collection[str] | Callable[[Layer], bool] | None


def _settings(layer: Layer) -> dict[str, Any]:
    """A layer's config, with the parts that a config loses or spells out."""
    settings = layer.get_config() | {"activity_regularizer": layer.activity_regularizer}
    return settings | ({"activation": layer.activation} if "activation" in settings else {})


def _select(model: Layer, selection: Selection, last: int | None) -> list[Layer]:
    """The chosen layers that can be replaced. Warns, by name, of the rest."""
    candidates = [layer for layer in structure.walk(model).values() if isinstance(layer, _LINEAR)]
    chosen = candidates
    if callable(selection):
        chosen = list(filter(selection, candidates))
    elif selection is not None:
        names = [selection] if isinstance(selection, str) else list(selection)
        if unknown := sorted(set(names) - {layer.name for layer in candidates}):
            raise checks.refuse("layers", "name convolutional or dense layers of `model`", unknown)
        chosen = [layer for layer in candidates if layer.name in names]
    if last is not None:
        if checks.integer(last, "last") > len(chosen):
            raise checks.refuse("last", f"be at most the {len(chosen)} layers on offer", last)
        chosen = chosen[-last:]
    reached = rebuild.reachable(model)
    owners = {inner: layer for layer in reached for inner in structure.walk(layer).values()}
    usable = [layer for layer in chosen if owners[layer] is layer and type(layer) in OURS]
    missed = [
        f"'{layer.name}' "
        + (
            f"(a {type(layer).__name__})"
            if owners[layer] is layer
            else f"in '{owners[layer].name}'"
        )
        for layer in chosen
        if layer not in usable
    ]
    reason = f"Custom and subclassed layers cannot be converted: {', '.join(missed)}."
    if not usable:
        raise ValueError(
            "`model` must have a stock convolutional or dense layer among those chosen. "
            f"Received: '{model.name}', with none. {reason if missed else ''}"
        )
    if missed:
        warnings.warn(f"{reason} They stay deterministic.", stacklevel=3)
    return usable


def convert(
    model: Layer,
    layers: Selection = None,
    *,
    last: int | None = None,
    logits: bool = False,
    posterior: Any = None,
    prior: Any = None,
    centre_prior: bool = False,
    members: int | None = None,
    keep_weights: bool = True,
    split_statistics: bool = False,
    **options: Any,
) -> Layer:
    """A Bayesian copy of a Sequential or Functional model, which is left untouched.

    Layers inside custom or subclassed ones stay deterministic, and a warning names them.

    Args:
        model: The trained model.
        layers: Which convolutional and dense layers to convert: names, or a predicate on the
            layer. By default all.
        last: Only the last so many of those.
        logits: Drop a final softmax or sigmoid, as `BayesianModel` needs.
        posterior: By default `MeanField(1e-4, relative_scale=0.05)`: scales in proportion to the
            weights (MOPED, Krishnan et al. 2020), with a floor.
        prior: As for a layer.
        centre_prior: Use `Normal(1.0, loc="initial")`, centred on the trained weights.
        members: Make an ensemble of this size.
        keep_weights: If False, the converted layers start afresh, each member on its own.
        split_statistics: Give each draw its own batch statistics; members always have theirs.
        **options: Further arguments of the layers, such as `estimator`.
    """
    rebuild.require_graph(model)
    if centre_prior:
        if prior is not None:
            raise checks.refuse("prior", "be None with `centre_prior`", prior)
        prior = options.setdefault("bias_prior", priors.Normal(loc="initial"))
    options |= {
        "posterior": posterior or posteriors.MeanField(1e-4, relative_scale=0.05),
        "prior": priors.get(prior),
    }
    chosen, pairs = _select(model, layers, last), []

    def replace(old: Layer) -> Layer | None:
        normalises = type(old) is keras.layers.BatchNormalization and (members or split_statistics)
        if old not in chosen and not normalises:
            return None
        new = OURS[type(old)](**_settings(old), members=members, **({} if normalises else options))
        pairs.append((old, new))
        return new

    result = rebuild.rebuild(model, replace, logits)
    for old, new in pairs if keep_weights else []:
        for name, weight in new.random_weights.items():
            weight.restart([getattr(old, name)] * (members or 1))
    return result


def to_keras(net: Layer, weights: Params | None = None) -> Layer:
    """A stock Keras model with the posterior means, or with `weights` that have no batch shape."""
    net = structure.unwrap(net)
    rebuild.require_graph(net)
    found = structure.random_layers(net)
    weights = network.mean_weights(net) if weights is None else weights
    weights, shape = check_weights(weights, structure.random_weights(found))
    if shape:
        raise ValueError(f"`weights` must be a single draw. Received: a batch of shape {shape}")
    require_reachable(net, found.values())
    values, made = structure.by_layer(found, weights), {}

    def replace(old: Layer) -> Layer | None:
        if isinstance(old, RandomLayer):
            settings = {k: v for k, v in _settings(old).items() if k not in _OUR_SETTINGS}
            made[old] = _STOCK[type(old)](**settings)
        return made.get(old)

    result = rebuild.rebuild(net, replace)
    for old, new in made.items():
        for name, value in values[old].items():
            getattr(new, name).assign(tf.cast(value, new.variable_dtype))
    return result


def require_reachable(net: Layer, wanted: Collection[Layer]) -> None:
    """Refuses layers that a rebuild would leave as they are."""
    reached = rebuild.reachable(net)
    if hidden := [
        layer.name for layer in wanted if layer not in reached or type(layer) not in _STOCK
    ]:
        raise ValueError(
            "`network` must hold its Bayesian layers outside custom or subclassed ones. "
            f"Received: {hidden}, which cannot be replaced"
        )
