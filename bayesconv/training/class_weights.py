"""The `class_weight` of `fit` and `train_on_batch`, which applies to each element."""

from typing import Any

import tensorflow as tf

from bayesconv.likelihoods import targets


class ClassWeights:
    """Holds the weights in variables, so that new ones need no new trace of the step.

    Attributes:
        table: The weights by class, or None where there are none.
    """

    def __init__(self) -> None:
        self.table: dict[str, float] | None = None
        self._vectors: dict[int, tf.Variable] = {}

    def set(self, given: Any) -> None:
        table = targets.class_weights(given, "class_weight")
        if table is not None:
            for classes, vector in self._vectors.items():
                vector.assign(targets.class_vector(table, classes))
        self.table = table

    def __call__(self, classes: int) -> tf.Variable:
        """One weight for each of so many classes."""
        if classes not in self._vectors:
            with tf.init_scope():
                values = targets.class_vector(self.table or {}, classes)
                self._vectors[classes] = tf.Variable(values, trainable=False, dtype=tf.float64)
        return self._vectors[classes]

    def __repr__(self) -> str:
        return repr(self.table)
