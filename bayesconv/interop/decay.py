"""Keeps an optimiser's weight decay to the means.

Other variables hold logarithms or factors, and decay would pull each scale towards 1.
"""

import warnings
from collections.abc import Iterable

import keras

from bayesconv.interop.internals import callers

_MARK = "_bayesconv_spared"


def spare(optimizer: keras.Optimizer | None, variables: Iterable[keras.Variable]) -> None:
    """Adds `variables` to those that `optimizer` does not decay, which it settles when built."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(inner, keras.optimizers.Optimizer):
        return
    spared = vars(inner).setdefault(_MARK, set())
    new = [variable for variable in variables if id(variable) not in spared and variable.trainable]
    spared.update(map(id, new))
    if new and inner.built and inner.weight_decay:
        warnings.warn(
            "The optimiser was built before it met this network, so its `weight_decay` acts on the "
            "posteriors' scales too, unless you have excluded them. Compile with a new optimiser.",
            stacklevel=2,
        )
    elif new and not inner.built:
        # Keras's method forgets what the user has excluded, so that is merged back in.
        before = dict(vars(inner))
        inner.exclude_from_weight_decay(var_list=new)
        for name, old in before.items():
            if (now := vars(inner)[name]) is not old:
                vars(inner)[name] = {*old, *now} if isinstance(old, set) else old


def optimizer_in_use() -> keras.Optimizer | None:
    """That of the model whose step is being made. Keras tells a layer nothing of it."""
    models = (f.f_locals.get("self") for f in callers() if f.f_code.co_name == "compute_loss")
    return getattr(next(models, None), "optimizer", None)
