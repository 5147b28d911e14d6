"""What Keras does not tell of a recipe: a schedule, what is spared from decay, `loss_weights`."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def _without_schedule(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Its config. A user's own schedule often has none, so a constant stands in its place."""
    stand_in, rate = object.__new__(type(optimizer)), optimizer._learning_rate
    vars(stand_in).update(vars(optimizer), _learning_rate=None if callable(rate) else rate)
    return stand_in.get_config()


def settings_of(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Its config, with some values of any schedule."""
    rate = optimizer._learning_rate
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    rates = [f"{float(rate(tf.constant(10**n, tf.int64))):.3e}" for n in range(6 * is_schedule)]
    return _without_schedule(optimizer) | {"rates": rates}


def fresh_copy(
    optimizer: keras.Optimizer, theirs: Sequence[keras.Variable], ours: Sequence[keras.Variable]
) -> keras.Optimizer:
    """An optimiser at its first step, which treats `ours` as `optimizer` would treat `theirs`."""
    schedule = {"learning_rate": rate} if callable(rate := optimizer._learning_rate) else {}
    new = type(optimizer).from_config(_without_schedule(optimizer) | schedule)
    spared = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    new.exclude_from_weight_decay(
        [b for a, b in zip(theirs, ours, strict=True) if optimizer._var_key(a) in spared],
        pattern and [pattern.pattern],
    )
    new.build(list(ours))
    return new


def has_loss_weights(model: keras.Model) -> bool:
    """Whether a model was compiled with any."""
    return getattr(model._compile_loss, "_user_loss_weights", None) is not None
