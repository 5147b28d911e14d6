"""Finds the layers and variables of a Keras model, and names each by its place.

A *place* is the path to a layer, such as `"2/conv/"`: an index inside a Sequential or Functional
model, and an attribute's name inside any other layer. A *key* is a place and a variable's name.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import keras
import tensorflow as tf

from bayesconv.interop.internals import attributes, input_shapes
from bayesconv.layers.base import RandomLayer
from bayesconv.utils import arrays, checks, versions
from bayesconv.utils.cache import TRACING
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Network, Tensors


class NetworkWrapper(keras.Model):
    """A model that stands for its `network` wherever a network is expected."""

    network: Network
    # The form of the data that it was trained on.
    schema = Schema()


class Transparent(keras.Model):
    """A model around a `base` model that adds nothing to the places of the layers inside."""

    base: Network

    @property
    def output_names(self) -> list[str] | None:
        return getattr(self.base, "output_names", None)

    def compute_mask(self, inputs: Tensors, previous_mask: Any) -> None:
        """The outputs keep the masks that `base` gave them."""

    def get_build_config(self) -> None:
        """There is none: `base` is built before it is wrapped."""

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "base": keras.saving.serialize_keras_object(self.base)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        base = keras.saving.deserialize_keras_object(
            versions.readable(config["base"]), custom_objects
        )
        if not base.built:
            # Keras would put this off until the whole file is read.
            base.build_from_config(config["base"].get("build_config"))
        if (specs := input_specs(base)) is not None:
            built_for(base, specs)
        return cls(**config | {"base": base})


def unwrap(net: Network) -> Network:
    """The network that an argument stands for."""
    if not isinstance(net, keras.layers.Layer):
        raise checks.refuse("network", "be a Keras 3 model or layer", net)
    return net.network if isinstance(net, NetworkWrapper) else net


def innermost(net: Network) -> Network:
    """`net` without the transparent models around it."""
    return innermost(net.base) if isinstance(net, Transparent) else net


def is_graph(net: Network) -> bool:
    """Whether `net` is a built Sequential or Functional model that runs as Keras's own do."""
    # A Sequential model with a layer of unknown output shape has no graph to read.
    has_graph = isinstance(net, keras.Sequential | keras.Function) and hasattr(net, "outputs")
    methods = (getattr(type(net), name) for name in ("call", "__call__"))
    return has_graph and all(method.__module__.startswith("keras.") for method in methods)


def _held(layer: Network, kind: type) -> list[tuple[str, Any]]:
    """Each instance of `kind` in the attributes of `layer`, with the path to it."""

    def search(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, kind):
            yield path, value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from search(f"{path}/{key}", item)

    own = attributes(layer)
    return [found for name in sorted(own) for found in search(name, own[name])]


def children(net: Network) -> list[tuple[str, Network]]:
    """The layers directly inside `net`, each with the part of its place that `net` adds."""
    if isinstance(net, Transparent):
        return [("", net.base)]
    if isinstance(net, RandomLayer):
        return []
    held = [(f"{path}/", layer) for path, layer in _held(net, keras.layers.Layer)]
    if not isinstance(net, keras.Sequential | keras.Function):
        return held
    layers = [layer for layer in net.layers if not isinstance(layer, keras.layers.InputLayer)]
    # A subclass may hold layers beside its graph. Keras's own attributes begin with "_".
    beside = [(path, layer) for path, layer in held if not path.startswith("_")]
    return [(f"{index}/", layer) for index, layer in enumerate(layers)] + beside


def walk(net: Network) -> dict[Network, str]:
    """`net` and every layer in it, each with its first place: `""`, `"0/"`, `"2/conv/"`."""
    places: dict[Network, str] = {}

    def visit(place: str, layer: Network) -> None:
        if layer not in places:
            places[layer] = place
            for name, child in children(layer):
                visit(place + name, child)

    visit("", net)
    return places


def direct_variables(layer: Network) -> dict[str, keras.Variable]:
    """An ordinary layer's variables by name, without those of the layers in it.

    The name is that of the attribute, since Keras numbers unnamed variables anew in each process.
    """
    inner = {id(variable) for _, child in children(layer) for variable in child.weights}
    own = [variable for variable in layer.weights if id(variable) not in inner]
    names = {id(v): path.lstrip("_") for path, v in reversed(_held(layer, keras.Variable))}
    variables: dict[str, keras.Variable] = {}
    for index, variable in enumerate(own):
        name = names.get(id(variable))
        variables[str(index) if name is None or name in variables else name] = variable
    return variables


def custom_objects(nets: Iterable[Network]) -> dict[str, Any]:
    """The user's own classes and activations, by the names under which Keras saves them."""
    layers = [layer for net in nets for layer in walk(net)]
    candidates: list[Any] = [*map(type, layers), *(attributes(x).get("activation") for x in layers)]
    return {
        keras.saving.get_registered_name(item): item
        for item in candidates
        if getattr(item, "__name__", "<").isidentifier()
        and not item.__module__.startswith(("keras.", "bayesconv."))
    }


def input_specs(net: Network) -> Tensors | None:
    """Specs for the inputs of a built network, as far as Keras has recorded them."""
    net = innermost(net)
    if getattr(net, "inputs", None):
        inputs = net.inputs[0] if isinstance(net, keras.Sequential) else net.input
        return keras.tree.map_structure(
            lambda a: tf.TensorSpec([None, *a.shape[1:]], a.dtype), inputs
        )
    shapes = input_shapes(net)
    if shapes is None:
        return None
    return keras.tree.map_shape_structure(
        lambda shape: tf.TensorSpec([None, *shape[1:]], net.variable_dtype), shapes
    )


def input_count(net: Network) -> int | None:
    """How many inputs it has, if Keras has recorded that."""
    return None if (specs := input_specs(net)) is None else len(keras.tree.flatten(specs))


def _with_axis(a: Any) -> Any:
    if isinstance(a, tf.TensorSpec):
        return tf.TensorSpec([*a.shape, 1], a.dtype)
    # TFLite has no op for `a[..., None]` on open sizes.
    return tf.expand_dims(a, -1) if tf.is_tensor(a) else a[..., None]


def by_position(net: Network, x: Any) -> Any:
    """A dict of inputs as a list, where a graph model declares them as a list with those names."""
    net = innermost(net)
    if not isinstance(x, Mapping) or not is_graph(net) or isinstance(input_specs(net), Mapping):
        return x
    names = [tensor.name for tensor in getattr(net, "inputs", None) or []]
    return [x[name] for name in names] if set(names) == set(x) else x


def with_channel(net: Network, x: Tensors) -> Tensors:
    """`x` with any last axis of size 1 that it lacks, as a graph model would add it."""
    specs, given = keras.tree.flatten(input_specs(net) or []), keras.tree.flatten(x)
    if not is_graph(innermost(net)) or len(specs) != len(given):
        return x
    pairs = zip(specs, given, strict=True)
    expanded = [_with_axis(a) if spec.shape[len(a.shape) :] == [1] else a for spec, a in pairs]
    return keras.tree.pack_sequence_as(x, expanded)


def refuse_list_of_examples(net: Network, x: Any) -> None:
    """Keras takes a list of arrays for so many inputs, which a network of one input cannot have."""
    is_several = isinstance(x, list | tuple) and len(x) > 1 and hasattr(x[0], "shape")
    if is_several and x[0].shape != () and is_graph(net := innermost(net)) and len(net.inputs) == 1:
        raise ValueError(
            "`x` must be one array `[n, ...]` for a network of one input. Stack a list of examples "
            "by `np.stack`, or by `bayesconv.datasets.stack` where their sizes differ. Received: a "
            f"list of {len(x)} arrays, the first of shape {tuple(x[0].shape)}"
        )


def misfit(net: Network, x: Tensors) -> ValueError | None:
    """An error in plain words, if `x` lacks the shapes that a graph model declares."""
    specs = input_specs(net) if is_graph(innermost(net)) else None
    wanted, given = (
        [tuple(a.shape) for a in keras.tree.flatten(each)] for each in (specs or [], x)
    )
    if len(wanted) != len(given) or all(
        map(tf.TensorShape.is_compatible_with, map(tf.TensorShape, wanted), given)
    ):
        return None
    return ValueError(
        f"`x` must hold a batch of examples, of shape {', '.join(map(str, wanted))}; a single one "
        f"needs a batch axis, as in `x[None]`. Received: shape {', '.join(map(str, given))}"
    )


def built_for(net: Network, x: Tensors) -> Network:
    """`net`, which is first built for inputs like `x` if need be, without running it."""
    # A subclass with a `build` of its own can count as built before its layers are.
    if not net.built or not (is_graph(net) or all(layer.built for layer in walk(net))):

        def symbolic(a: Any) -> keras.KerasTensor:
            return keras.KerasTensor((None, *a.shape[1:]), tf.as_dtype(a.dtype).name)

        # Only in a graph, since `init_scope` also stops a layer's own gradient tapes.
        with TRACING, contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
            net(arrays.for_network(keras.tree.map_structure(symbolic, x)))
    return net
