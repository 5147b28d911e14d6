"""Copies a Sequential or Functional model with some of its layers replaced."""

from collections.abc import Callable
from typing import Any

import keras

from bayesconv.runtime import graph, structure
from bayesconv.runtime.structure import Layer

_LINKS = (keras.activations.softmax, keras.activations.sigmoid)


def require_graph(model: Layer) -> None:
    """Refuses a model whose layers cannot be swapped."""
    if not structure.is_graph(model):
        inside = [layer.name for _, layer in structure.children(model)]
        raise ValueError(
            "`model` must be Sequential or Functional, since a subclass calls its layers from its "
            f"own code; write it with `bayesconv.layers`. Received: '{model.name}', of class "
            f"{type(model).__name__}, which holds {inside}"
        )
    if not model.built or not hasattr(model, "outputs"):
        raise ValueError(
            f"`model` must be built: give it a `keras.Input`. Received: '{model.name}', unbuilt"
        )


def reachable(model: Layer) -> list[Layer]:
    """The layers that `rebuild` offers for replacement, in order, each once."""
    if not structure.is_graph(model) and type(model) is not keras.layers.TimeDistributed:
        return [model]
    inside = (layer for _, child in structure.children(model) for layer in reachable(child))
    return list(dict.fromkeys(inside))


def final_links(model: Any) -> list[Any]:
    """The layers and ops that apply a softmax or sigmoid as the last step to an output."""
    if type(model) is keras.layers.TimeDistributed:
        return final_links(model.layer)
    if not structure.is_graph(model):
        named = type(model).__name__ in ("Softmax", "Sigmoid")
        return [model] if named or getattr(model, "activation", None) in _LINKS else []
    copy, steps = graph.steps(model)
    outputs = set(map(id, copy.outputs))
    last = [step for step in steps if outputs & set(map(id, step.outputs))]
    read = {id(tensor) for step in steps for tensor in step.inputs}
    links = []
    for step in last:
        found = final_links(step.operation)
        calls = [other for other in steps if other.operation is step.operation]
        if found and any(id(t) in read or id(t) not in outputs for c in calls for t in c.outputs):
            raise ValueError(
                "`logits` must be False where other layers read the last activation too. "
                f"Received: logits=True, with '{step.operation.name}' feeding other layers"
            )
        links += found
    return links


def rebuild(model: Layer, replace: Callable[[Layer], Layer | None], logits: bool = False) -> Layer:
    """A copy of `model` that shares no layer with it, and keeps every layer's place.

    `replace(layer)` gives a new layer, whose weights are the caller's to set, or None for a copy.
    With `logits`, the last softmax or sigmoid of each output is dropped.
    """
    require_graph(model)
    links = final_links(model) if logits else []
    made: dict[int, Any] = {}
    copied = []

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
        if new is None:
            new = _blank_copy(old)
            copied.append((old, new))
        if is_link:
            new.activation = keras.activations.linear
        return new

    def counterpart(old: Any) -> Any:
        if id(old) not in made:
            made[id(old)] = make(old)
        return made[id(old)]

    with keras.saving.custom_object_scope(_custom_objects(model)):
        result = counterpart(model)
    for old, new in copied:
        if getattr(old, "weights", None):
            new.set_weights(old.get_weights())
            for layer in structure.walk(new).values():
                # Preprocessing layers compute from constants that they take from their weights.
                getattr(layer, "finalize_state", lambda: None)()
    return result


def _custom_objects(model: Layer) -> dict[str, Any]:
    """The user's own classes and activations, which need no registering for a copy."""
    layers = structure.walk(model).values()
    found: list[Any] = [
        *map(type, layers),
        *(getattr(layer, "activation", None) for layer in layers),
    ]
    return {
        item.__name__: item
        for item in found
        if hasattr(item, "__name__") and not item.__module__.startswith(("keras.", "bayesconv."))
    }


def _blank_copy(old: Any) -> Any:
    if type(old) is keras.layers.Lambda:
        # Its config holds the function as bytecode, which Keras rightly refuses to load.
        shape = old.get_config().get("output_shape")
        sizes = old.compute_output_shape if isinstance(shape, dict) else shape
        options = {"name": old.name, "dtype": old.dtype_policy}
        return type(old)(old.function, sizes, old.mask, dict(old.arguments), **options)
    return type(old).from_config(old.get_config())
