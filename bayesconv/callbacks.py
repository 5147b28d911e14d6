"""Keras callbacks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from bayesconv.interop.patching import around_next_step
from bayesconv.network import structure, table
from bayesconv.utils import checks

__all__ = ["KLWarmup"]


class KLWarmup(keras.callbacks.Callback):
    """Raises a factor on the training KL from 0 to 1, and logs it as `kl_warmup`.

    It serves a `BayesianModel`, where it multiplies `kl_weight`, and a plain network after
    `set_dataset_size`. Progress is the optimiser's step count, so a resumed run goes on where it
    stopped, and a new warm-up needs a new optimiser.

    Args:
        epochs: The length of the warm-up. Give this or `steps`.
        steps: Its length in training steps.

    Raises:
        ValueError: Unless exactly one of `epochs` and `steps` is given.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> model = bc.BayesianModel(net)
        >>> model.compile("adam")
        >>> x, y, warmup = np.ones((8, 3)), np.zeros(8), bc.callbacks.KLWarmup(epochs=2)
        >>> model.fit(x, y, epochs=3, callbacks=[warmup], verbose=0).history["kl_warmup"]
        [0.0, 0.5, 1.0]
    """

    def __init__(self, epochs: float | None = None, *, steps: int | None = None) -> None:
        super().__init__()
        if (epochs is None) == (steps is None):
            raise ValueError(
                f"Give one of `epochs` and `steps`. Received: epochs={epochs}, steps={steps}"
            )
        self.epochs: Any = None if epochs is None else checks.positive(epochs, "epochs")
        self.steps = checks.optional_integer(steps, "steps")
        self._scales: list[Any] = []
        self._epoch, self._factor = 0, 1.0

    def _set(self, factor: float) -> None:
        for scale in self._scales:
            if scale.warmup is not None:
                scale.warmup.assign(factor)

    @contextlib.contextmanager
    def _warmed(self, history: Any) -> Iterator[None]:
        """The factor holds only inside a step, and only in the `fit` that has this history."""
        try:
            self._set(self._factor if getattr(self.model, "history", None) is history else 1.0)
            yield
        finally:
            self._set(1.0)

    def on_train_begin(self, logs: Any = None) -> None:
        wrapped = isinstance(self.model, structure.NetworkWrapper)
        layers = table.require_owners(self.model, built=False)
        owners = [self.model] if wrapped else [layer for _, layer in layers]
        self._scales, self._factor = [owner.kl_scale for owner in owners], 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._factor == 1:
            return
        length = self.steps or (self.params.get("steps") or 0) * self.epochs
        # Where the length of an epoch is unknown, the factor rises once per epoch.
        done = self._steps_taken() / length if length else self._epoch / self.epochs
        self._factor = min(done, 1.0)
        around_next_step(self.model, self._warmed(getattr(self.model, "history", None)))

    def _steps_taken(self) -> int:
        """Where gradients accumulate, the optimiser counts its updates, and not the batches."""
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        return int(optimizer.iterations) * (optimizer.gradient_accumulation_steps or 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["kl_warmup"] = self._factor
