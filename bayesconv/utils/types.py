"""Names for the kinds of value that users pass in and get back."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from tensorflow_probability.python.distributions import Distribution as TFPDistribution

# Any Keras model or layer.
Network: TypeAlias = keras.Layer
Array: TypeAlias = np.ndarray | tf.Tensor
# One array, or a dict or list of them, as a network with several inputs or outputs has.
Arrays: TypeAlias = Array | Mapping[str, Array] | Sequence[Array]
# Arrays that hold the examples, or something that yields batches of them.
Data: TypeAlias = Arrays | tf.data.Dataset | keras.utils.PyDataset | Iterator[Arrays]
# Tensors, or their specs, in the structure of a network's inputs or outputs.
Tensors: TypeAlias = tf.Tensor
# Weights, or the parameters of a posterior, by key or by name.
Params: TypeAlias = dict[str, tf.Tensor]
# One integer for all the spatial axes, or one for each.
Ints: TypeAlias = int | Sequence[int]
Strategy: TypeAlias = tf.distribute.Strategy
FilePath: TypeAlias = str | os.PathLike[str]
# What `tf.convert_to_tensor` takes.
TensorLike: TypeAlias = ArrayLike | tf.Tensor | tf.Variable | keras.Variable
# Sizes, of which any may be unknown or a scalar tensor.
Shape: TypeAlias = Sequence[int | tf.Tensor | None] | tf.TensorShape | tf.Tensor
# Quoted, since TFP is imported only on first use.
Distribution: TypeAlias = "TFPDistribution"

# The arguments of a layer: an object of Keras's, a function, a name, or None.
Activation: TypeAlias = str | Callable[[tf.Tensor], tf.Tensor] | None
Initializer: TypeAlias = str | keras.initializers.Initializer | Callable[..., tf.Tensor]
Regularizer: TypeAlias = str | keras.regularizers.Regularizer | Callable[..., tf.Tensor] | None
Constraint: TypeAlias = str | keras.constraints.Constraint | Callable[..., tf.Tensor] | None
