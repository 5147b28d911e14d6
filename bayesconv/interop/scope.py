"""Lets code of ours answer for the reads of Keras's variables, and catch their assignments."""

import keras
import tensorflow as tf


def is_seed_state(variable: keras.Variable) -> bool:
    """Whether it is the state of a `keras.random.SeedGenerator`."""
    return variable.name == "seed_generator_state"


class Scope(keras.StatelessScope):
    """A `keras.StatelessScope` that nests, and that can let assignments through."""

    def read(self, variable: keras.Variable) -> tf.Tensor | None:
        """The value that the variable is to have; None for the one that it has outside."""
        raise NotImplementedError

    def catch(self, variable: keras.Variable, value: tf.Tensor) -> bool:
        """Sees an assignment, and returns whether it is to be kept from the variable."""
        raise NotImplementedError

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if (value := self.read(variable)) is not None or self.original_scope is None:
            return value
        return self.original_scope.get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if not self.catch(*update):
            self.__exit__(None, None, None)
            try:
                update[0].assign(update[1])
            finally:
                self.__enter__()
