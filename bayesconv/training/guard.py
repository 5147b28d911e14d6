"""Stops training at a bad step, and leaves the model as the last good step left it."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.interop.internals import run_if

_SKIPPED = " The step was skipped, so the weights are those of the last good step."
OF_DATA = ("inputs", "sample_weight", "targets")
# In the order of cause and effect: the first one that applies is reported.
_FAULTS: dict[str, tuple[type[Exception], str]] = {
    "inputs": (ValueError, "`x` must be finite. Received: a batch with NaN or infinity."),
    "sample_weight": (
        ValueError,
        "`sample_weight` must be finite and at least 0. Received: a batch where it is not.",
    ),
    "targets": (ValueError, "`y` must {support}. Received: a batch that ranges from {0} to {1}."),
    "kl": (
        FloatingPointError,
        "The KL is not finite. Likely cause: a posterior scale overflowed because the learning "
        "rate is too high, or the prior gives some weights no density.",
    ),
    "loss": (
        FloatingPointError,
        "The loss is not finite. Likely cause: the learning rate is too high, or the inputs or "
        "targets are so large that the outputs overflow; lower it, or standardise them.",
    ),
    "gradients": (
        FloatingPointError,
        "The gradients of the loss are not finite. Likely cause: the learning rate is too high, "
        "or a custom layer or loss takes a root or logarithm at zero.",
    ),
}


def all_finite(values: Any) -> tf.Tensor:
    """Whether every floating tensor in `values` is finite."""
    tensors = [
        v.values if isinstance(v, tf.IndexedSlices) else v for v in keras.tree.flatten(values)
    ]
    # One pass over each tensor: NaN and infinity both survive a sum.
    sums = collections.defaultdict[tf.DType, list[tf.Tensor]](list)
    for tensor in (t for t in tensors if t is not None and t.dtype.is_floating):
        total = tf.reduce_sum(tensor if tensor.dtype.size > 2 else tf.cast(tensor, tf.float32))
        sums[total.dtype].append(total)
    flags = [tf.reduce_all(tf.math.is_finite(each)) for each in sums.values()]
    return functools.reduce(tf.logical_and, flags) if flags else tf.constant(True)


def are_weights(values: Any) -> tf.Tensor:
    """Whether every number in `values` is finite and at least 0."""
    given = (tf.cast(each, tf.float32) for each in keras.tree.flatten(values) if each is not None)
    return tf.reduce_all([all_finite(values), *(tf.reduce_all(each >= 0) for each in given)])


def cleared_if_empty(x: Any, gradients: list[Any]) -> list[Any]:
    """On a replica without examples, an ordinary normalisation has NaN where zero is meant."""
    is_empty = tf.shape(keras.tree.flatten(x)[0])[0] == 0
    return [
        tf.where(is_empty & tf.math.is_nan(g), tf.zeros_like(g), g)
        if isinstance(g, tf.Tensor)
        else g
        for g in gradients
    ]


class Guard:
    """Notes a fault in a compiled step, where XLA would drop an assertion, to raise it after."""

    def __init__(self) -> None:
        # The fault's number, counted from 1, then the lowest and the highest target.
        with tf.init_scope():
            self._state = tf.Variable(
                tf.zeros(3),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def record(self, y: Any, **passed: tf.Tensor) -> tf.Tensor:
        """Returns whether all checks passed, on every replica and in every step so far."""
        code = tf.constant(0.0)
        for number, name in reversed(list(enumerate(_FAULTS, 1))):
            if name in passed:
                code = tf.where(passed[name], code, float(number))
        flat = tf.concat(
            [tf.reshape(tf.cast(t, "float32"), [-1]) for t in keras.tree.flatten(y)], 0
        )
        states = tf.stack([self._state, [code, tf.reduce_min(flat), tf.reduce_max(flat)]])
        if tf.distribute.has_strategy():
            states = tf.distribute.get_replica_context().all_gather(states, axis=0)
        # Not a subscript, which XLA would treat as a constant and compile again on every step.
        state = tf.gather(states, tf.argmax(tf.sign(states[:, 0])))
        self._state.assign(state)
        return state[0] == 0

    def watch(self, step: Callable[..., Any], support: str, training: bool) -> Callable[..., Any]:
        """`step`, followed by the error for any fault that it noted."""

        def watched(*args: Any) -> Any:
            logs = step(*args)
            code, low, high = self._state.numpy()
            if code:
                self._state.assign(tf.zeros(3))
                error, message = list(_FAULTS.values())[int(code) - 1]
                raise error(message.format(low, high, support=support) + _SKIPPED * training)
            return logs

        return watched


def read(variables: Sequence[Any]) -> list[tuple[Any, tf.Tensor]]:
    """Each floating or counting variable with its value now, for `restore_unless`."""
    return [(variable, tf.identity(variable.value)) for variable in variables]


def restore_unless(good: tf.Tensor, saved: list[tuple[Any, tf.Tensor]]) -> None:
    for variable, before in saved:
        variable.assign(tf.where(good, variable.value, before))


def pool(saved: list[tuple[Any, tf.Tensor]], examples: tf.Tensor) -> None:
    """Moves each floating variable by the replicas' mean change since `read`, by their `examples`.

    Keras leaves each replica its own statistics, so workers would end with different models.
    """
    everyone = tf.distribute.get_replica_context()
    examples = tf.cast(examples, tf.float32)  # GPUs cannot sum int32 across devices.
    share = examples / everyone.all_reduce("SUM", examples)
    saved = [(variable, before) for variable, before in saved if before.dtype.is_floating]
    # Without examples, an ordinary normalisation has statistics that are not numbers.
    changes = [tf.math.multiply_no_nan(v.value - b, tf.cast(share, b.dtype)) for v, b in saved]
    for (variable, before), change in zip(saved, everyone.all_reduce("SUM", changes), strict=True):
        variable.assign(before + change)


def apply_if(good: tf.Tensor, optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    """One step of the optimiser, or none."""
    if not optimizer.built:
        optimizer.build(variables)
    if tf.distribute.has_strategy():
        # Replicas cannot exchange gradients inside a `cond`, so a bad step is undone instead.
        saved = read([*variables, *optimizer.variables])
        optimizer.apply(gradients, variables)
        restore_unless(good, saved)
        return

    def step() -> None:
        optimizer.apply(gradients, variables)

    if tf.executing_eagerly() or len(tf.config.list_logical_devices()) > 1:
        tf.cond(good, step, lambda: None)
    else:
        run_if(good, step)
