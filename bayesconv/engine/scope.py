"""Gives Keras variables other values for the length of a call."""

from collections.abc import Iterable

import keras
import tensorflow as tf

from bayesconv.interop.scope import Scope, is_seed_state
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.noise import hash_name
from bayesconv.weights.random_weight import RandomWeight


class Substitution(Scope):
    """Inside it, variables have the given values, or those of a pass's draw.

    Args:
        values: Pairs of a variable and the value that it is to have.
        current: A pass, whose weights stand in for their targets.
        seed: Two int64s. If given, seed generators yield what follows from these, and do not move.
        keeps: Which other assignments to keep in `written`, and away from their variables:
            `"all"`, `"floats"` or `"none"`.

    Attributes:
        written: Each variable that was assigned and kept, with its last value, by its `id`.
        seed_reads: How often a seed generator has followed `seed`.
    """

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, tf.Tensor]] = (),
        current: Pass | None = None,
        seed: tf.Tensor | None = None,
        keeps: str = "all",
    ) -> None:
        super().__init__(collect_losses=True)
        self._values = {id(variable): value for variable, value in values}
        self._pass, self._seed, self._keeps = current, seed, keeps
        weights = current.weights if current else {}
        self._targets = {id(w.target): w for w in weights if w.target is not None}
        # Inside a layer, `dtype` is the one that the variable is cast to.
        self._dtypes = {id(w.target): w.target.dtype for w in weights if w.target is not None}
        self.written: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        self.seed_reads = 0

    def written_weights(self) -> dict[RandomWeight, tf.Tensor]:
        """The last value assigned to each target of the pass that had one."""
        return {w: self.written[key][1] for key, w in self._targets.items() if key in self.written}

    def written_variables(self) -> dict[int, tuple[keras.Variable, tf.Tensor]]:
        """The entries of `written` for variables that are not targets of the pass."""
        return {key: update for key, update in self.written.items() if key not in self._targets}

    def read(self, variable: keras.Variable) -> tf.Tensor | None:
        key = id(variable)
        if is_seed_state(variable) and self._seed is not None:
            self.seed_reads += 1
            salt = tf.constant([hash_name(f"generator#{self.seed_reads}"), 0], tf.int64)
            seed = tf.bitwise.bitwise_xor(self._seed, salt)
            # Below 2**30, the numbers fit a state of 32 bits, whether signed or not.
            state = tf.random.stateless_uniform([2], seed, 0, 2**30, tf.int32)
            return tf.cast(state, variable.dtype)
        if key in self.written:
            return self.written[key][1]
        if key in self._targets and self._pass is not None:
            return tf.cast(self._pass.read(self._targets[key]), self._dtypes[key])
        return self._values.get(key)

    def catch(self, variable: keras.Variable, value: tf.Tensor) -> bool:
        if is_seed_state(variable):
            return self._seed is not None
        kept = {"all": True, "floats": value.dtype.is_floating, "none": False}[self._keeps]
        if kept or id(variable) in self._targets or id(variable) in self._values:
            self.written[id(variable)] = variable, value
        if id(variable) in self._targets and self._pass is not None:
            self._pass.writes[self._targets[id(variable)]] += 1
        return id(variable) in self.written
