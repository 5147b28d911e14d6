"""TensorFlow Probability, imported on first use because the import takes seconds."""

import functools
from typing import Any

import tensorflow as tf


@functools.cache
def tfp() -> Any:
    """The `tensorflow_probability` module."""
    # The first use may come during a trace, and the import must not leave ops in that graph.
    with tf.init_scope():
        import tensorflow_probability

        tensorflow_probability.distributions.Normal  # noqa: B018 (its submodules load lazily too)
    return tensorflow_probability


def tfd() -> Any:
    """The `tensorflow_probability.distributions` module."""
    return tfp().distributions
