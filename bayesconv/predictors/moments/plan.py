"""A Sequential or Functional network as a flat list of nodes, rewritten to cost less."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.shortcuts import absorption
from bayesconv.layers import namesakes
from bayesconv.layers.base import RandomLayer
from bayesconv.layers.linear import LinearLayer
from bayesconv.layers.normalization import as_affine, weight_names
from bayesconv.likelihoods import Likelihoods
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import graph, structure, table
from bayesconv.predictors.moments import rules
from bayesconv.predictors.moments.nodes import Corrected, Fixed, Linear, Node, Ruled, Scale, Widen
from bayesconv.predictors.moments.rules import OpCall, Slot
from bayesconv.utils import arrays, checks
from bayesconv.utils.types import Network, Tensors
from bayesconv.weights.random_weight import RandomWeight
from bayesconv.weights.spec import Moments


class Plan:
    """The nodes of a network that nothing will change.

    Attributes:
        axes: Once there are corrections, the axis of each output's channels.
        nodes: In the order in which they run.
        inputs: The numbers of the network's input tensors.
        outputs: The numbers of its output tensors, in their structure.
        random: The numbers of all the tensors that a random weight reaches.
    """

    def __init__(self, net: Network) -> None:
        owners = table.require_owners(net)
        if members := table.members(owners):
            raise checks.refuse("members", "be None for `moments`; use `model.draw()`", members)
        entries = table.entries(owners)
        for key, weight in entries.items():
            if not weight.posterior.factorized:
                rule = f"be mean-field for `moments`, that of '{key}' too; use `model.draw()`"
                raise checks.refuse("posterior", rule, weight.posterior)
        self._drawn = {id(w.target): w for w in entries.values() if w.target is not None}
        self.dtype = (
            "float64" if any(w.spec.dtype == "float64" for w in entries.values()) else "float32"
        )
        self.network, self.nodes, self.axes = net, list[Node](), list[int]()
        self.random: set[int] = set()
        self._numbers = itertools.count()
        if not structure.is_graph(base := structure.innermost(net)):
            raise rules.missing(f"'{net.name}', a subclassed {type(base).__name__}")
        self._entrance = graph.entrance(base)
        self.inputs = [self.new() for _ in base.inputs]
        self.outputs = keras.tree.map_structure(self._widened, self._inline(base, self.inputs))
        self._merge(self._absorb_normalization)
        self._merge(self._pool_first)

    def new(self, is_random: bool = False) -> int:
        """The number of a new tensor."""
        number = next(self._numbers)
        if is_random:
            self.random.add(number)
        return number

    def readers(self) -> collections.Counter[int]:
        read = [number for node in self.nodes for number in node.inputs]
        return collections.Counter(read + keras.tree.flatten(self.outputs))

    def _inline(self, net: Network, inputs: list[int]) -> Any:
        model, steps = graph.read(net)
        known = dict(zip(map(id, model.inputs), inputs, strict=True))
        for step in steps:
            made = self._step(step, [known[id(tensor)] for tensor in step.inputs])
            known.update(zip(map(id, step.outputs), made, strict=True))
        return keras.tree.map_structure(lambda tensor: known[id(tensor)], model.output)

    def _step(self, step: graph.Step, inputs: list[int]) -> list[int]:
        operation = step.operation
        if step.pinned:
            raise rules.missing(f"'{operation.name}' with `training=True`")
        arguments = keras.tree.map_structure(
            lambda a: Slot if isinstance(a, keras.KerasTensor) else a, step.arguments
        )
        has_noise = isinstance(operation, keras.Layer) and (
            table.owners(operation) or any(id(each) in self._drawn for each in operation.weights)
        )
        if not has_noise and self.random.isdisjoint(inputs):
            outputs = [self.new() for _ in step.outputs]
            self.nodes.append(Fixed(inputs, outputs, OpCall(operation, arguments)))
            return outputs
        if structure.is_graph(operation):
            return keras.tree.flatten(self._inline(operation, inputs))
        inputs = list(map(self._widened, inputs))
        if type(operation) in absorption.NORMALIZATIONS:
            return [self._normalization(operation, inputs[0])]
        if type(operation) in namesakes.ORDINARY or namesakes.has_namesake(operation):
            return [self._linear(operation, step.inputs[0].shape, inputs[0])]
        if has_noise:
            raise rules.missing(
                f"the {type(operation).__name__} '{operation.name}', with random weights"
            )
        if type(operation) is keras.layers.Activation:
            return [self._activation(operation.activation, inputs[0])]
        kwargs = {k: v for k, v in arguments[1].items() if k not in ("training", "mask")}
        return [self._ruled(OpCall(operation, (arguments[0], kwargs)), inputs)]

    def _add(self, kind: Callable[..., Node], inputs: list[int], *settings: Any) -> int:
        """Appends a node with one output, and returns the output's number."""
        node = kind(inputs, [], *settings)
        is_random = getattr(node, "is_random", False) or not self.random.isdisjoint(inputs)
        node.outputs = [self.new(is_random)]
        self.nodes.append(node)
        return node.outputs[0]

    def _widened(self, number: int) -> int:
        return number if number in self.random else self._add(Widen, [number], self.dtype)

    def _ruled(self, call: OpCall, inputs: list[int]) -> int:
        if rules.is_idle(call.operation):
            return inputs[0]
        if self.random.isdisjoint(inputs):
            return self._add(Fixed, inputs, call)
        return self._add(Ruled, inputs, call, rules.rule_for(call.operation))

    def _activation(self, function: Callable[..., Any], number: int) -> int:
        return self._ruled(OpCall(function, ((Slot,), {})), [number])

    def _weight(self, layer: Network, name: str) -> Moments:
        """The moments of a weight of our layer's or of an ordinary one's, as arrays."""
        weight: RandomWeight | None
        if isinstance(layer, RandomLayer):
            weight = layer.random_weights[name]
        elif (weight := self._drawn.get(id(variable := getattr(layer, name)))) is None:
            mean = np.asarray(tf.cast(variable, self.dtype))
            return Moments(mean, np.zeros_like(mean))
        moments = weight.posterior.mean(weight.params()), weight.posterior.variance(weight.params())
        return Moments(*(np.asarray(each, self.dtype) for each in moments))

    def _linear(self, layer: Network, shape: tuple[int | None, ...], number: int) -> int:
        namesake = layer
        if not isinstance(layer, LinearLayer):
            (namesake := namesakes.ours(layer, posterior="point")).build(shape)
        for name in namesake.kernel_names:
            kernel = self._weight(layer, name)
            depth = namesake.output_depth(namesake.input_depth)
            depth = np.prod(kernel.mean.shape[-2:]) if name == "depthwise_kernel" else depth
            bias = Moments(*np.zeros((2, depth), self.dtype))
            if namesake.use_bias and name == namesake.kernel_names[-1]:
                bias = self._weight(layer, "bias")
            axis = 1 if namesake.channels_first else -1
            number = self._add(Linear, [number], axis, namesake, name, kernel, bias, layer)
        return self._activation(layer.activation, number)

    def _normalization(self, layer: Network, number: int) -> int:
        weights = {name: self._weight(layer, name) for name in weight_names(layer)}
        if any(each.variance.any() for each in weights.values()):
            raise rules.missing(f"the BatchNormalization '{layer.name}', with random weights")
        means = {name: each.mean for name, each in weights.items()}
        return self._add(Scale, [number], layer.axis, *as_affine(means, layer.epsilon))

    def _merge(self, rewrite: Callable[[Node, Node], list[Node] | None]) -> None:
        """Offers `rewrite` each pair of nodes of which the second is the first's only reader."""
        readers, makers = self.readers(), dict[int, Node]()
        for node in list(self.nodes):
            before = makers.get(node.inputs[0]) if len(node.inputs) == 1 else None
            both = before and readers[node.inputs[0]] == 1 and rewrite(before, node)
            if before and both:
                self.nodes.remove(before)
                index = self.nodes.index(node)
                self.nodes[index : index + 1] = both
            makers |= {number: each for each in both or [node] for number in each.outputs}

    @staticmethod
    def _absorb_normalization(first: Node, second: Node) -> list[Node] | None:
        if not (isinstance(first, Linear) and isinstance(second, Scale)):
            return None
        if second.axis not in ([1] if first.axis == 1 else [-1, first.layer.rank + 1]):
            return None
        first.absorb(second)
        return [first]

    @staticmethod
    def _pool_first(first: Node, second: Node) -> list[Node] | None:
        """Swaps a rising activation and a maximum pooling, so that fewer entries are activated."""
        if not (isinstance(first, Ruled) and isinstance(second, Ruled)):
            return None
        if not (
            rules.never_falls(first.call.operation) and rules.is_max_pooling(second.call.operation)
        ):
            return None
        first.call, second.call = second.call, first.call
        first.rule, second.rule = second.rule, first.rule
        return [first, second]

    def add_corrections(self, likelihood: Likelihoods) -> None:
        """Puts a correction after each pooling, and at each random output."""
        outputs = Outputs(self.network, likelihood)
        self.axes = outputs.like_leaves([each.axis for each in outputs.likelihoods], self.outputs)
        for node in list(self.nodes):
            if isinstance(node, Ruled) and rules.is_pooling(operation := node.call.operation):
                keeps_channels_first = getattr(operation, "data_format", None) == "channels_first"
                index, (number,) = self.nodes.index(node), node.outputs
                node.outputs = [self.new(is_random=True)]
                added = Scale(node.outputs, [number], 1 if keeps_channels_first else -1)
                self.nodes.insert(index + 1, added)
        numbers = [
            self._add(Scale, [number], axis) if number in self.random else number
            for number, axis in zip(keras.tree.flatten(self.outputs), self.axes, strict=True)
        ]
        self.outputs = keras.tree.pack_sequence_as(self.outputs, numbers)

    @property
    def corrected(self) -> list[Corrected]:
        """The nodes that have a correction to fit."""
        return [n for n in self.nodes if isinstance(n, Corrected) and n.inputs[0] in self.random]

    def moments(self, inputs: list[Moments]) -> dict[int, Moments]:
        """`run` under moments, with each convolution and the pooling that alone reads it as one."""
        readers, done = self.readers(), set[Node]()
        poolings = {
            node.inputs[0]: (node, window)
            for node in self.nodes
            if isinstance(node, Ruled) and rules.is_max_pooling(node.call.operation)
            if (window := absorption.window_of(node.call.operation))
            and readers[node.inputs[0]] == 1
        }

        def step(node: Node, given: list[Moments]) -> list[Moments]:
            if isinstance(node, Linear) and node.outputs[0] in poolings:
                pooling, window = poolings[node.outputs[0]]
                if (pooled := node.pooled(given[0], window)) is not None:
                    done.add(pooling)
                    return [pooled]
            return given if node in done else node.moments(given)

        return self.run(inputs, step)

    def in_order(self, x: Tensors) -> list[tf.Tensor]:
        """A user's inputs as the network's own: in its order, and of its ranks and types."""
        return keras.tree.flatten(self._entrance(arrays.for_network(x)))

    def run(
        self, inputs: list[Any], step: Callable[[Node, list[Any]], list[Any]]
    ) -> dict[int, Any]:
        """All the tensors by number, where `step(node, its inputs)` gives a node's outputs."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            made = step(node, [values[number] for number in node.inputs])
            values.update(zip(node.outputs, made, strict=True))
        return values
