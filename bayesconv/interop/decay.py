"""Keeps an optimiser's weight decay to the means.

Other variables hold logarithms or factors, and decay would pull each scale towards 1. Keras lets
only the optimiser say what to leave out, and a layer never meets the optimiser of a user's own
loop. So importing this module wraps the one method through which Keras's optimisers decay.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras

_METHOD, _MARK = "_apply_weight_decay", "_bayesconv_spared"


def spare(variables: Iterable[keras.Variable]) -> None:
    """From now on no Keras optimiser decays these."""
    for variable in variables:
        setattr(variable, _MARK, True)


def is_spared(variable: Any) -> bool:
    """A loop may hand over TensorFlow's variable from inside Keras's, which has only its name."""
    return hasattr(variable, _MARK) or variable.name.endswith("_raw_scale:0")


def _sparing(decay: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(decay)
    def method(optimizer: keras.Optimizer, variables: list[Any]) -> None:
        decay(optimizer, [variable for variable in variables if not is_spared(variable)])

    return method


for _kind in {*keras.optimizers.SGD.__mro__, *keras.Optimizer.__subclasses__()}:
    if _METHOD in vars(_kind):
        setattr(_kind, _METHOD, _sparing(vars(_kind)[_METHOD]))
