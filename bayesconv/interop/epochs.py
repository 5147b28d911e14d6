"""Feeds arrays to Keras's `fit` as a dataset that never makes it wait."""

from typing import Any

import tensorflow as tf
from keras.src.trainers.data_adapters import array_slicing, get_data_adapter


def as_dataset(options: dict[str, Any], is_endless: bool) -> dict[str, Any]:
    """The arguments of `fit` on arrays, as those of a `fit` on a dataset of the same batches.

    An endless one saves the two iterators that Keras would make for each epoch.
    """
    options = dict(options)
    parts = options.pop("x"), options.pop("y"), options.pop("sample_weight", None)
    if (split := options.pop("validation_split", 0)) and options.get("validation_data") is None:
        parts, options["validation_data"] = array_slicing.train_validation_split(parts, split)
    size = options.pop("batch_size", None)
    batches = get_data_adapter(*parts, batch_size=size, shuffle=options.get("shuffle", True))
    # The autotuner sleeps between its rounds, and the end of `fit` would wait for it to wake.
    (untuned := tf.data.Options()).autotune.enabled = False
    dataset = batches.get_tf_dataset()
    if is_endless:
        dataset, options["steps_per_epoch"] = dataset.repeat(), batches.num_batches
    return options | {
        "x": dataset.with_options(untuned),
        "validation_batch_size": options.get("validation_batch_size") or size,
        "shuffle": False,
    }
