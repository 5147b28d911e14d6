"""Copies a model with some of the layers in its graph replaced."""

import collections
from collections.abc import Callable
from typing import Any

import keras

from bayesconv.interop.copying import Copier
from bayesconv.network import graph, structure
from bayesconv.network.links import final_links
from bayesconv.utils.types import Network


def _is_container(layer: Network) -> bool:
    return structure.is_graph(layer) or type(layer) is keras.layers.TimeDistributed


def parts(model: Network) -> list[Network]:
    """The layers that `model` is wired from, in order, each once. A subclass is its only part."""
    model = structure.innermost(model)
    if not _is_container(model):
        return [model]
    inside = (layer for _, child in structure.children(model) for layer in parts(child))
    return list(dict.fromkeys(inside))


def replaceable(model: Network) -> list[Network]:
    """The parts that no other part holds, nor any variable of."""
    candidates = parts(model)
    holders = collections.Counter(id(variable) for part in candidates for variable in part.weights)
    is_wired = _is_container(structure.innermost(model))
    return [
        part for part in candidates if is_wired and all(holders[id(v)] == 1 for v in part.weights)
    ]


def rebuild(
    model: Network,
    copier: Copier,
    replace: Callable[[Network], Network | None],
    logits: bool = False,
) -> Network:
    """A copy of `model` that shares no layer with it. `copier` knows the counterparts afterwards.

    `replace(part)` gives a new layer, whose weights are the caller's to set, or None for a copy.
    With `logits`, a softmax or sigmoid that is the last step of the graph is dropped.
    """
    links = final_links(model) if logits and structure.is_graph(model) else []
    made: dict[int, Any] = {}

    def make(old: Any) -> Any:
        if isinstance(old, keras.Sequential) and structure.is_graph(old):
            inputs = [keras.Input(batch_shape=t.shape, dtype=t.dtype) for t in old.inputs[:1]]
            return keras.Sequential([*inputs, *map(counterpart, old.layers)], name=old.name)
        if structure.is_graph(old):
            return graph.rewrite(old, lambda op, *args, **kwargs: counterpart(op)(*args, **kwargs))
        if type(old) is keras.layers.TimeDistributed:
            return type(old)(counterpart(old.layer), name=old.name, dtype=old.dtype_policy)
        is_link = any(old is link for link in links)
        if is_link and not hasattr(old, "activation"):
            is_layer = isinstance(old, keras.layers.Layer)
            return keras.layers.Identity(name=old.name) if is_layer else lambda x, **_: x
        new = replace(old) if isinstance(old, keras.layers.Layer) else None
        new = copier(old) if new is None else copier.register(old, new)
        if is_link:
            new.activation = keras.activations.linear
        return new

    def counterpart(old: Any) -> Any:
        if id(old) not in made:
            made[id(old)] = make(old)
        return made[id(old)]

    return counterpart(model)
