"""The steps of a Sequential or Functional model, as data."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from bayesconv.utils import versions
from bayesconv.utils.types import Network


class _StandIn(keras.Operation):
    """Calls an operation without joining it to a new graph, which would alter the user's model."""

    def __init__(self, get: Callable[[], Any]) -> None:
        super().__init__(name=f"stand_in_{id(self)}")
        self._get = get

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        spec = self._get().compute_output_spec(*args, **kwargs)
        # An operation may hand back its input, but each step needs outputs of its own.
        return keras.tree.map_structure(
            lambda t: None if t is None else keras.KerasTensor(t.shape, t.dtype), spec
        )

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self._get()(*args, **kwargs)


class Step(NamedTuple):
    """One call in a graph.

    Attributes:
        operation: A layer, or an operation of `keras.ops`.
        arguments: The positional and the keyword ones, with symbolic tensors among them.
        outputs: The symbolic tensors that it makes.
    """

    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[keras.KerasTensor]

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return symbolic(self.arguments)

    @property
    def takes_flags(self) -> bool:
        """All but the ops of `keras.ops` do."""
        operation = self.operation
        return isinstance(operation, keras.Layer) or not isinstance(operation, keras.Operation)

    @property
    def flags(self) -> dict[str, Any]:
        """Any mode of its own, which outranks the model's, as in `base(x, training=False)`."""
        own = {} if versions.OVERRIDES_PINNED_FLAGS else self.arguments[1]
        return {"training": own["training"]} if "training" in own else {}

    @property
    def pinned(self) -> bool:
        """Whether the model runs the step in training mode, as for dropout that is to stay on."""
        return bool(self.arguments[1].get("training"))


class Graph(NamedTuple):
    """A model's steps in the order in which they run, and a Functional model made of them."""

    model: keras.Model
    steps: list[Step]


def symbolic(tree: Any) -> list[keras.KerasTensor]:
    return [leaf for leaf in keras.tree.flatten(tree) if isinstance(leaf, keras.KerasTensor)]


def _functional(net: Network) -> keras.Model:
    """A bare Functional model with the graph of `net`: no subclass and no optimiser."""
    if isinstance(net, keras.Sequential):
        inputs, outputs = (t[0] if len(t) == 1 else t for t in (net.inputs, net.outputs))
        return keras.Model(inputs, outputs, name=net.name)
    return keras.Model(net.input, net.output, name=net.name)


def entrance(net: Network) -> keras.Model:
    """A model that gives a user's inputs the order, ranks and types of those of `net`."""
    given = net.inputs[0] if isinstance(net, keras.Sequential) else net.input
    return keras.Model(given, net.inputs, name="entrance")


def rewrite(net: Network, call: Callable[..., Any]) -> keras.Model:
    """A Functional model made by `call(operation, *args, **kwargs)` for each step of `net`."""
    model = _functional(net)
    # Left to itself, `clone_model` would make every input a required one.
    layers = [op for op in model.operations if isinstance(op, keras.layers.InputLayer)]
    optional = {id(layer.output) for layer in layers if layer.optional}

    def fresh(x: keras.KerasTensor) -> keras.KerasTensor:
        is_optional = id(x) in optional
        return keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name, optional=is_optional)

    inputs = keras.tree.map_structure(fresh, model.input)
    return keras.models.clone_model(
        model, inputs, clone_function=lambda layer: layer, call_function=call
    )


def read(net: Network) -> Graph:
    """The graph of `net`, which is left as it is."""
    steps = []

    def record(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = _StandIn(lambda: operation)(*args, **kwargs)
        steps.append(Step(operation, (args, kwargs), symbolic(outputs)))
        return outputs

    return Graph(rewrite(net, record), steps)


def replay(
    steps: list[Step],
    inputs: list[Any],
    outputs: Any,
    given: Any,
    call: Callable[..., Any] = operator.call,
    **flags: Any,
) -> Any:
    """The values of `outputs` where `inputs` have the values `given`.

    Each step is run by `call(operation, ...)`. It gets the `flags`, unless it has its own.
    """
    values = dict(zip(map(id, inputs), keras.tree.flatten(given), strict=True))

    def value(leaf: Any) -> Any:
        return values[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf

    for step in steps:
        args, kwargs = keras.tree.map_structure(value, step.arguments)
        if step.takes_flags:
            kwargs |= flags | step.flags
        results = keras.tree.flatten(call(step.operation, *args, **kwargs))
        values.update(zip(map(id, step.outputs), results, strict=True))
    return keras.tree.map_structure(value, outputs)


def released_output_names(net: Network) -> list[str]:
    """Renames the last layers of a model of several outputs, and returns their old names.

    New last layers take these names, by which targets and likelihoods may find an output.
    """
    names = list(getattr(net, "output_names", []))
    if len(names) < 2 or len(set(names)) < len(names):
        return []
    for operation in net.operations:
        if operation.name in names:
            operation.name += "_inner"
    return names
