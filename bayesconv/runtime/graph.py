"""Reads the graph of a Sequential or Functional model, to cut off the part that no draw changes."""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from bayesconv.runtime import absorption, structure
from bayesconv.runtime.structure import Layer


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
    """One call in a graph, with its symbolic inputs and outputs."""

    operation: Any
    arguments: tuple[Any, Any]
    outputs: list[Any]

    @property
    def inputs(self) -> list[Any]:
        return _symbolic(self.arguments)


def _symbolic(tree: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(tree) if isinstance(leaf, keras.KerasTensor)]


def _functional(net: Layer) -> Any:
    """A bare Functional model with the graph of `net`: no subclass and no optimiser."""
    if isinstance(net, keras.Sequential):
        inputs, outputs = (t[0] if len(t) == 1 else t for t in (net.inputs, net.outputs))
        return keras.Model(inputs, outputs, name=net.name)
    return keras.Model(net.input, net.output, name=net.name)


def rewrite(net: Layer, call: Callable[..., Any]) -> Any:
    """A Functional model made by `call(operation, *args, **kwargs)` for each step of `net`."""
    return keras.models.clone_model(
        _functional(net), clone_function=lambda layer: layer, call_function=call
    )


def steps(net: Layer) -> tuple[Any, list[Step]]:
    """A model that computes what `net` does, with the same layers, and its steps in order."""
    found = []

    def record(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = _StandIn(lambda: operation)(*args, **kwargs)
        found.append(Step(operation, (args, kwargs), _symbolic(outputs)))
        return outputs

    return rewrite(net, record), found


def _in_training(step: Step) -> bool:
    """Whether the model pins the step to training mode, as for dropout that is to stay on."""
    args, options = step.arguments
    return bool(options.get("training")) or any(arg is True for arg in args)


def _with_training(layer: Layer, args: Any, options: Any, training: bool) -> dict[str, Any]:
    """`options` with Keras's flag, which a model hands down: some layers default to True."""
    positional = list(inspect.signature(layer.call).parameters)[: len(args)]
    return options if "training" in positional else options | {"training": training}


def _varies(step: Step) -> bool:
    """Whether a step has to run for every draw. Masks would not survive a fold, so they do too."""
    operation = step.operation
    if _in_training(step):
        return True
    return isinstance(operation, keras.layers.Layer) and any(
        isinstance(layer, structure.RandomLayer | keras.layers.Masking)
        or getattr(layer, "mask_zero", False)
        for layer in structure.walk(operation).values()
    )


def _absorbing(found: list[Step], outputs: list[Any]) -> list[Step]:
    """The steps, with each convolution and the batch normalisation that alone reads it as one."""
    readers = collections.Counter(map(id, outputs + [t for step in found for t in step.inputs]))
    merged: dict[int, Step] = {}
    for step in found:
        source = id(step.inputs[0]) if len(step.inputs) == 1 else 0
        before = merged.get(source) if readers[source] == 1 else None
        if (
            before is not None
            and absorption.possible(before.operation, step.operation)
            and not any(_in_training(each) for each in (before, step))
        ):
            del merged[source]
            both = functools.partial(absorption.run, before.operation, step.operation)
            step = Step(both, (before.inputs, {}), step.outputs)
        merged[id(step.outputs[0])] = step
    return list(merged.values())


def split(net: Layer) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A trunk that is the same for all draws, and a head. Together they are `net` at inference."""
    whole = (lambda x, training: x), net
    # A Sequential model with a layer of unknown output shape has no graph to read.
    if not structure.is_graph(net) or not hasattr(net, "outputs"):
        return whole
    model, found = steps(net)
    varying: set[int] = set()
    crossing: list[Any] = []
    for step in found:
        if any(id(t) in varying for t in step.inputs) or _varies(step):
            crossing += step.inputs
            varying.update(map(id, step.outputs))
    border = list({id(t): t for t in crossing + model.outputs if id(t) not in varying}.values())
    found = [step for step in found if any(id(t) in varying for t in step.outputs)]
    plan = _absorbing(found, model.outputs)
    nothing_fixed = {id(t) for t in border} <= {id(t) for t in model.inputs}
    nothing_gained = nothing_fixed and len(plan) == len(found)
    if nothing_gained or any(not t.shape or t.shape[0] is not None for t in border):
        return whole
    trunk = keras.Model(model.input, border, name="trunk")

    def head(features: Any, training: bool) -> Any:
        values = dict(zip(map(id, border), keras.tree.flatten(features), strict=True))

        def value(leaf: Any) -> Any:
            return values[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf

        for step in plan:
            args, kwargs = keras.tree.map_structure(value, step.arguments)
            if isinstance(step.operation, keras.layers.Layer) and not _in_training(step):
                kwargs = _with_training(step.operation, args, kwargs, training)
            results = keras.tree.flatten(step.operation(*args, **kwargs))
            results = [result for result in results if result is not None]
            values.update(zip(map(id, step.outputs), results, strict=True))
        return keras.tree.map_structure(value, model.output)

    return trunk, head
