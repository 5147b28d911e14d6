"""What an export asks of a file format, and the SavedModel."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.runner import Style
from bayesconv.ops import execution
from bayesconv.utils.types import Arrays, Tensors

# Opens a written file as its users will, and runs it on a batch: gives the outputs by name.
Served = Callable[[Arrays], dict[str, np.ndarray]]
SCHEMA_NAME = "schema.json"


class Endpoint(NamedTuple):
    """What a file computes: `function(x, weights)`, for an `x` of this `signature`."""

    function: Callable[[Tensors, Tensors], dict[str, tf.Tensor]]
    signature: Tensors
    weights: Tensors
    lookup_tables: list[object]


class Format:
    """Writes an `Endpoint` to a file.

    Attributes:
        name: As `export` takes it.
        style: How it goes through the draws.
        needs_float32: Whether it lacks the ops of mixed precision.
        typical: Real inputs, whose range sets the scales of 8-bit numbers; or None.
    """

    name: str
    style: Style = "loop"
    needs_float32 = False
    typical: Arrays | None = None

    def write(self, endpoint: Endpoint, schema: str, path: str) -> Served:
        raise NotImplementedError

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"`format` must be 'saved_model' for this predictor, since {cause}. "
            f"Received: format='{self.name}'"
        )


class SavedModel(Format):
    name = "saved_model"

    def write(self, endpoint: Endpoint, schema: str, path: str) -> Served:
        save_module(endpoint, path)
        (extra := Path(path, "assets.extra")).mkdir()
        (extra / SCHEMA_NAME).write_text(schema)

        def run(x: Arrays) -> dict[str, np.ndarray]:
            loaded = tf.saved_model.load(path)
            return {name: a.numpy() for name, a in loaded.serve(x).items()}

        return run


def save_module(endpoint: Endpoint, path: str) -> list[str]:
    """Writes a SavedModel, and returns the names of its inputs, in the order of the arrays."""
    weights = keras.tree.map_structure(lambda a: tf.Variable(a, trainable=False), endpoint.weights)

    def serve(x: Tensors) -> dict[str, tf.Tensor]:
        return endpoint.function(x, weights)

    module = tf.Module()
    module.serve = execution.current().traced(serve, input_signature=[endpoint.signature])
    traced = module.serve.get_concrete_function()
    module.read, module.tables = list(traced.variables), endpoint.lookup_tables
    # A gradient in Python, as of swish, can hold tensors of a trace that is no longer at hand.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, path, signatures=module.serve, options=options)
    return [a.op.name for a in traced.inputs[: len(keras.tree.flatten(endpoint.signature))]]
