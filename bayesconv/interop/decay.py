"""Keeps an optimiser's weight decay to the means.

Other variables hold logarithms or factors, and decay would pull each scale towards 1. Keras lets
only the optimiser say what to leave out, and a layer never meets the optimiser of a user's own
loop. So when the first such variable is made, the one method through which Keras's optimisers decay
is wrapped. It leaves out the variables that were handed to `spare`, and no others.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras

_METHOD, _MARK = "_apply_weight_decay", "_bayesconv_spared"


def spare(variables: Iterable[keras.Variable]) -> None:
    """From now on no Keras optimiser decays these variables."""
    for variable in variables:
        _wrap_optimizers()
        setattr(variable, _MARK, True)
        _mark_contents(variable)


def _mark_contents(variable: Any) -> None:
    """Marks the `tf.Variable` inside, which a tape lists; if it is deferred, once it is made."""
    if variable._value is not None:
        setattr(variable._value, _MARK, True)
        return
    initialize = variable._deferred_initialize

    def marking() -> None:
        del variable._deferred_initialize
        initialize()
        _mark_contents(variable)

    variable._deferred_initialize = marking


def is_spared(variable: Any) -> bool:
    return hasattr(variable, _MARK)


def _sparing(decay: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(decay)
    def method(optimizer: keras.Optimizer, variables: list[Any]) -> None:
        decay(optimizer, [variable for variable in variables if not is_spared(variable)])

    return method


@functools.cache
def _wrap_optimizers() -> None:
    for kind in {*keras.optimizers.SGD.__mro__, *keras.Optimizer.__subclasses__()}:
        if _METHOD in vars(kind):
            setattr(kind, _METHOD, _sparing(vars(kind)[_METHOD]))
