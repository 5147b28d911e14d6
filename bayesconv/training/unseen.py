"""Fits a regression's noise scale to examples that training never saw.

A network with more weights than its data can pin down fits part of the noise, so its errors in
training are too small. Without validation data, some rows are therefore kept from training. A hash
of its contents says whether a row is one of them. So they are the same in every epoch and every
`fit`, in arrays and in a shuffled stream, and the copies of a row go with it.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.calibration import fitting
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.interop import workers
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.training import errors
from bayesconv.utils import data
from bayesconv.utils.data import Batch
from bayesconv.utils.types import Strategy
from bayesconv.weights.random_weight import Table

# This share of the rows is kept back, but only about so many: they give a scale to within 5%.
_SHARE, _MOST_ROWS = 0.2, 200
# Fewer rows than this tell too little of a scale.
LEAST_ROWS = 5
# The weights' noise may account for this share of the squared errors on unseen rows.
_MOST_ADDED = 0.5
# The scale is fitted under as many draws as a prediction has by default.
_DRAWS = 32
# The multipliers of SplitMix64 (Steele et al. 2014), as signed numbers.
_MIXERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def _mixed(words: tf.Tensor) -> tf.Tensor:
    for multiplier in _MIXERS:
        words = tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, 29)) * multiplier
    return words


def _hashes(batch: Batch) -> tf.Tensor:
    """A number in [0, 1) for each row, from the bits of its inputs and targets in float32."""
    leaves = (tf.convert_to_tensor(a) for a in keras.tree.flatten([batch.x, batch.y]))
    numbers = (tf.cast(a, tf.float32) for a in leaves if a.dtype != tf.string)
    rows = [tf.reshape(a, [tf.shape(a)[0], tf.reduce_prod(tf.shape(a)[1:])]) for a in numbers]
    bits = tf.cast(tf.bitcast(tf.concat(rows, 1), tf.int32), tf.int64)
    columns = tf.range(tf.shape(bits, tf.int64)[1]) * 2**32
    total = _mixed(tf.reduce_sum(_mixed(bits + columns), 1))
    return tf.cast(tf.bitwise.right_shift(total, 32) % 2**24, tf.float32) / 2**24


class KeptBack:
    """The rows to which a `fit` gives no weight. It serves one output with a learned scale."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        with tf.init_scope():
            # A variable, so that compiled steps follow it. Keras does not save it.
            self._share = tf.Variable(0.0, trainable=False)

    @property
    def _serves(self) -> bool:
        first, *others = self._outputs.likelihoods
        return first.learns_scale and not others

    def split(self, rows: Batch, examples: int) -> tuple[Batch, Batch | None]:
        """Starts to keep rows back. Of `rows`, a sample of all `examples`, returns both kinds.

        None are kept from data that is mostly repeats, or of which the sample shows too little.
        """
        if not self._serves:
            return rows, None
        share, hashes = min(_SHARE, _MOST_ROWS / examples), _hashes(rows).numpy()
        different, first = np.unique(hashes, return_index=True)
        if 4 * len(different) < examples or np.sum(different < share) < LEAST_ROWS:
            return rows, None
        self._share.assign(share)
        return data.take(rows, hashes >= share), data.take(rows, first[different < share])

    def release(self) -> None:
        """From now on, steps learn from every row again."""
        self._share.assign(0.0)

    def weighted(self, batch: Batch) -> Batch:
        """The batch with no weight on the rows that are kept back. The others count for them."""
        if not self._serves:
            return batch
        ones = tf.ones(tf.shape(keras.tree.flatten(batch.y)[0])[:1])
        hashes = tf.cond(self._share > 0, lambda: _hashes(batch), lambda: ones)
        factors = tf.cast(hashes >= self._share, tf.float32) / (1 - self._share)
        (weights,) = self._outputs.flat(batch.sample_weight, "sample_weight")
        if weights is None:
            return batch._replace(sample_weight=factors)
        factors = tf.reshape(factors, [-1] + [1] * (weights.shape.rank - 1))
        return batch._replace(sample_weight=tf.cast(weights, tf.float32) * factors)


def fit_noise_scale(
    program: Program, outputs: Outputs, bounded: Table, rows: Batch, strategy: Strategy
) -> None:
    """Sets each learned scale to the likeliest for `rows`, as `bayesconv.fit` does on its folds.

    No scale could make up for weights that alone spread the draws too far, so those narrow first.
    """
    measured = errors.measure(program, outputs, rows, strategy)
    if not measured.are_finite:
        return
    errors.narrow(bounded, _MOST_ADDED * measured.squared, measured)
    members = table.members(program.owners) or 1
    draws = Snapshot.of_posterior(program, math.ceil(_DRAWS / members) * members, seed=0)
    # A scale from n errors is uncertain itself. That makes the next error Student's t, whose
    # variance is n / (n - 2) times as large.
    allowance = math.sqrt(data.count(rows.x) / (data.count(rows.x) - 2))
    for each in fitting.collect([draws], outputs, [rows]):
        likelihood: Any = each.likelihood
        if likelihood.learns_scale:
            factor = workers.mean(strategy, fitting.best_temperature(each).adjustment.temperature)
            likelihood.set_scale(likelihood.scale * (allowance * factor).astype("float32"))
