"""Undoes a final softmax or sigmoid that a model applies in its own code."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.layers import masks
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure
from bayesconv.network.links import IN_PLACE, TO_PROBABILITIES, source_of
from bayesconv.utils import config
from bayesconv.utils.arrays import widen
from bayesconv.utils.types import Arrays, Network, Tensors


@config.register
class Logits(structure.Transparent):
    """A built model whose probabilities come out as logits. `convert(logits=True)` makes these.

    Args:
        base: The model.
        links: For each of its outputs `"Softmax"`, `"Sigmoid"`, or None to leave it as it is.
    """

    def __init__(self, base: Network, links: Sequence[str | None], name: str | None = None) -> None:
        super().__init__(name=name or base.name, dtype="float32", autocast=False)
        self.base, self.links = base, tuple(links)
        self.built = True

    def call(self, inputs: Tensors) -> Tensors:
        outputs = self.base(inputs)
        pairs = zip(self.links, keras.tree.flatten(outputs), strict=True)
        flat = [
            y if link is None else masks.marked(_inverse(link, y), masks.read(y))
            for link, y in pairs
        ]
        return keras.tree.pack_sequence_as(outputs, flat)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"links": list(self.links)}


def _inverse(link: str, probs: tf.Tensor) -> tf.Tensor:
    """The logits of `probs`. A graph still has the link's input, whose digits `probs` has lost."""
    if tf.is_symbolic_tensor(probs) and (op := source_of(probs, IN_PLACE).op).type == link:
        logits = op.inputs[0]
        return tf.cast(tf.nn.log_softmax(logits) if link == "Softmax" else logits, probs.dtype)
    # A softmax's logits are log p up to a constant, and a sigmoid's are log p - log(1 - p).
    wide = widen(probs)
    logs = [tf.math.log(tf.maximum(p, np.finfo("float32").tiny)) for p in (wide, 1 - wide)]
    return tf.cast(logs[0] if link == "Softmax" else logs[0] - logs[1], probs.dtype)


def with_logits(net: Network, x: Arrays | None = None, likelihood: Any = None) -> Network:
    """`net`, inside `Logits` if a trace on inputs like `x` shows that it ends in a link.

    Given its likelihoods, only the outputs for classes lose theirs.
    """
    x = structure.input_specs(net) if x is None else x
    if x is None:
        return net
    heads = Program(net).trace(x).heads
    links = [op if op in TO_PROBABILITIES else None for op in keras.tree.flatten(heads.last_ops)]
    if likelihood is not None:
        each = Outputs(net, likelihood).of(heads).by_leaf()
        links = [link if one.has_classes else None for link, one in zip(links, each, strict=True)]
    return Logits(net, links) if any(links) else net
