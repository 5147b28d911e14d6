"""The factor between a KL divergence and a loss."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from bayesconv.interop.copying import SharedWithVariables


class KLScale(SharedWithVariables):
    """A dataset size and a warm-up factor, in variables so that compiled steps follow them.

    Keras does not track them, on purpose: the size is saved in the config, so loading weights for
    fine-tuning does not bring back the size of the old data.
    """

    def __init__(self) -> None:
        self.dataset_size: int | None = None
        self.elements_per_example: int | None = None
        self._divisor: Any = None
        self.warmup: Any = None
        self._count = 0
        # The compiled model that last ran the layer, against whose loss the scale is checked.
        self.model: Callable[[], Any] = lambda: None
        with tf.init_scope():
            self.examples = tf.Variable(0.0, trainable=False)

    def set_examples(self, count: int) -> None:
        """Sets `examples`, which a layer's bounds follow. A `BayesianModel` sets only this."""
        if count != self._count:
            self._count = count
            with tf.init_scope():
                self.examples.assign(float(count))

    def set(self, dataset_size: int, elements_per_example: int | None = None) -> None:
        self.dataset_size, self.elements_per_example = dataset_size, elements_per_example
        self.set_examples(dataset_size)
        with tf.init_scope():
            if self._divisor is None:
                self._divisor = tf.Variable(1.0, trainable=False, dtype=tf.float64)
                self.warmup = tf.Variable(1.0, trainable=False)
            self._divisor.assign(float(dataset_size * (elements_per_example or 1)))

    def per_example(self, kl: tf.Tensor) -> tf.Tensor:
        """`kl` divided by the size of the data."""
        return kl / tf.cast(self._divisor, kl.dtype)

    def warmed(self, kl: tf.Tensor) -> tf.Tensor:
        """`kl` times the warm-up factor, which is 1 outside a warm-up."""
        return kl * tf.cast(self.warmup, kl.dtype)
