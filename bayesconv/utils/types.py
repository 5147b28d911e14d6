"""Names for the kinds of value that users pass in and get back."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

# Any Keras model or layer.
Network: TypeAlias = keras.Layer
Array: TypeAlias = np.ndarray | tf.Tensor
# One array, or a dict or list of them, as a network with several inputs or outputs has.
Arrays: TypeAlias = Array | Mapping[str, Array] | Sequence[Array]
# Arrays that hold the examples, or something that yields batches of them.
Data: TypeAlias = Arrays | tf.data.Dataset | keras.utils.PyDataset | Iterator[Arrays]
# Tensors, or their specs, in the structure of a network's inputs or outputs.
Tensors: TypeAlias = tf.Tensor
FilePath: TypeAlias = str | os.PathLike[str]
