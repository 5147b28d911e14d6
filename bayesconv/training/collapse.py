"""Notices when training gives up the fit in return for a smaller KL."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

# Each epoch's logs come from a few draws, so they are judged by the median of this many epochs.
_WINDOW = 5
# The fit counts as lost once `nll` has given back this share of all that it had gained,
_SHARE = 2 / 3
# and this many nats for each element of a target.
_NATS = 0.2


class CollapseWarning(keras.callbacks.Callback):
    """Warns once if `nll` climbs back towards where it began, while the loss falls.

    `of_guess()` gives the `nll` of one element before any learning, or minus infinity if that is
    unknown. A regression learns so fast that even its first epoch's mean can lie far below it.
    """

    def __init__(self, of_guess: Callable[[], float]) -> None:
        super().__init__()
        self._of_guess = of_guess
        self._epochs: list[list[float]] = []
        self._best, self._best_held_out = np.full(3, np.inf), np.inf
        self._warned = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._warned or not {"nll", "kl"} <= logs.keys():
            return
        self._epochs.append([logs["nll"], logs["kl"], logs.get("val_nll", np.nan)])
        nll, kl, held_out = now = np.median(self._epochs[-_WINDOW:], 0)
        self._best = now if nll < self._best[0] else self._best
        self._best_held_out = np.fmin(self._best_held_out, held_out)
        best, rise = self._best[0], nll - self._best[0]
        least = _NATS * self.model.target_size
        start = max(self._epochs[0][0], self._of_guess() * self.model.target_size)
        is_lost = rise > max(_SHARE * (start - best), least)
        loss_fell = self.model.kl_weight.numpy() * (self._best[1] - kl) > rise
        # Noise that only undoes overfitting raises `nll` too, but leaves `val_nll` near its best.
        is_harmless = held_out < self._best_held_out + least / 2
        if is_lost and loss_fell and not is_harmless:
            self._warned = True
            warnings.warn(
                f"Training is losing the fit: by epoch {epoch + 1}, `nll` has risen from "
                f"{best:.3g} to {nll:.3g} while `loss` fell, since the KL outweighs the data. Keep "
                "the default posterior or give yours a `bound`, as in `MeanField(bound=1.0)`; "
                "widen a narrow prior; lower `kl_weight`; or stop early on `val_nll`.",
                stacklevel=1,
            )
