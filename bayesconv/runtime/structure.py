"""Finds the layers of a Keras model, and names each by its place."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from bayesconv.layers.base import RandomLayer
from bayesconv.utils import checks
from bayesconv.weights.random_weight import RandomWeight

Layer = Any


class NetworkWrapper(keras.Model):
    """A model that stands for its `network` wherever a network is expected."""

    network: Layer


def unwrap(net: Layer) -> Layer:
    """The network that an argument stands for."""
    if not isinstance(net, keras.layers.Layer):
        raise checks.refuse("network", "be a Keras 3 model or layer", net)
    return net.network if isinstance(net, NetworkWrapper) else net


def is_graph(net: Layer) -> bool:
    """Whether `net` is a Sequential or Functional model whose `call` is Keras's own."""
    return isinstance(net, keras.Sequential | keras.Function) and (
        type(net).call.__module__.startswith("keras.")
    )


@functools.cache
def _keras_attributes() -> frozenset[str]:
    return frozenset(vars(keras.Model(name="empty")))


def _inside(name: str, value: Any) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, keras.layers.Layer):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _inside(f"{name}/{key}", item)


def children(net: Layer) -> list[tuple[str, Layer]]:
    """The layers directly inside `net`: by index in a graph model, else by attribute."""
    if isinstance(net, keras.Sequential | keras.Function):
        layers = [layer for layer in net.layers if not isinstance(layer, keras.layers.InputLayer)]
        return [(str(index), layer) for index, layer in enumerate(layers)]
    names = sorted(set(vars(net)) - _keras_attributes())
    # TensorFlow's own lists of what an object holds begin with "_self_".
    own = (name for name in names if not name.startswith("_self_"))
    return [found for name in own for found in _inside(name, vars(net)[name])]


def walk(net: Layer) -> dict[str, Layer]:
    """`net` and every layer in it, each once, by its first place: `""`, `"0/"`, `"2/conv/"`."""
    places: dict[Layer, str] = {}

    def visit(place: str, layer: Layer) -> None:
        if layer not in places:
            places[layer] = place
            if not isinstance(layer, RandomLayer):
                for name, child in children(layer):
                    visit(f"{place}{name}/", child)

    visit("", net)
    return {place: layer for layer, place in places.items()}


def holds_random_layers(net: Layer) -> bool:
    return any(isinstance(layer, RandomLayer) for layer in walk(net).values())


def random_layers(net: Layer, built: bool = True) -> dict[str, RandomLayer]:
    """Our layers by place. With `built`, only those that have weights."""
    net = unwrap(net)
    found = {place: layer for place, layer in walk(net).items() if isinstance(layer, RandomLayer)}
    if not found:
        raise ValueError(
            "`network` must hold a layer from `bayesconv.layers`; `bayesconv.convert` turns a "
            f"stock model into one that does. Received: '{net.name}', which holds none"
        )
    if built and not (net.built and any(layer.built for layer in found.values())):
        raise ValueError(
            "`network` must be built: give it a `keras.Input`, or call it on some data. "
            f"Received: '{net.name}', which has no weights yet"
        )
    return {place: layer for place, layer in found.items() if layer.built or not built}


def random_weights(layers: Mapping[str, RandomLayer]) -> dict[str, RandomWeight]:
    """The layers' weights by key."""
    return {
        place + name: weight
        for place, layer in layers.items()
        for name, weight in layer.random_weights.items()
    }


def by_layer(layers: Mapping[str, RandomLayer], weights: Mapping[str, Any]) -> dict[Any, Any]:
    """A flat dict of weights, grouped as a `Pass` wants it."""
    return {
        layer: {name: weights[place + name] for name in layer.random_weights}
        for place, layer in layers.items()
    }


def members(layers: Mapping[str, RandomLayer]) -> int | None:
    """The number of ensemble members, on which the layers that have any must agree."""
    counts = {layer.members: layer.name for layer in layers.values() if layer.members}
    if len(counts) > 1:
        raise checks.refuse("members", "be the same in every layer that has it", counts)
    return next(iter(counts), None)


def ensure_built(net: Layer, x: Any) -> None:
    """Builds `net` for inputs like `x`, without running it."""
    if not (net.built and all(layer.built for layer in random_layers(net, False).values())):

        def symbolic(a: Any) -> Any:
            return keras.KerasTensor((None, *a.shape[1:]), tf.as_dtype(a.dtype).name)

        net(keras.tree.map_structure(symbolic, x))


class _Cache:
    """Hides its contents from Keras, which tracks and saves plain containers."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.values: dict[Any, Any] = {}


def cached(net: Layer, key: Any, make: Callable[[], Any]) -> Any:
    """`make()`, remembered for as long as `net` lives and keeps its direct layers."""
    cache = getattr(net, "_bayesconv_cache", None)
    layers = [layer for _, layer in children(net)]
    if cache is None or cache.layers != layers:
        cache = net._bayesconv_cache = _Cache(layers)
    if key not in cache.values:
        cache.values[key] = make()
    return cache.values[key]
