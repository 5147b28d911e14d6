"""What an export asks of a file format, and the SavedModel."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from bayesconv.utils.types import Arrays, Tensors

# A file, once it is opened: from a batch of inputs to the outputs by name.
Served = Callable[[Arrays], dict[str, np.ndarray]]
SCHEMA_NAME = "schema.json"


class Format:
    """Writes a module's function `serve`, and runs the file as its users will.

    Attributes:
        name: As `export` takes it.
        unrolls: Whether each draw needs a branch of its own, in the place of one loop.
        needs_float32: Whether it lacks the ops of mixed precision.
        typical: Real inputs that it was given, by which it rounds its numbers; or None.
    """

    name: str
    unrolls = needs_float32 = False
    typical: Arrays | None = None

    def held(self, numbers: Tensors) -> Tensors:
        """The weights, as a module is to hold them."""
        return keras.tree.map_structure(lambda value: tf.Variable(value, trainable=False), numbers)

    def write(self, module: tf.Module, schema: str, path: str) -> None:
        raise NotImplementedError

    def open(self, module: tf.Module, path: str) -> Served:
        raise NotImplementedError

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"`format` must be 'saved_model' for this predictor, since {cause}. "
            f"Received: format='{self.name}'"
        )


class SavedModel(Format):
    name = "saved_model"

    def write(self, module: tf.Module, schema: str, path: str) -> None:
        module.read = list(module.serve.get_concrete_function().variables)
        tf.saved_model.save(module, path, signatures=module.serve)
        (extra := Path(path, "assets.extra")).mkdir()
        (extra / SCHEMA_NAME).write_text(schema)

    def open(self, module: tf.Module, path: str) -> Served:
        loaded = tf.saved_model.load(path)
        return lambda x: {name: a.numpy() for name, a in loaded.serve(x).items()}


def input_names(module: tf.Module) -> list[str]:
    """The names under which a converted file takes the arrays of `x`, in their order."""
    count = len(keras.tree.flatten(module.serve.input_signature))
    return [tensor.op.name for tensor in module.serve.get_concrete_function().inputs[:count]]
