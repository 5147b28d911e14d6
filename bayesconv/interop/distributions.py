"""A TFP distribution over one weight, made from functions. Importing this imports TFP."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesconv.utils import lazy

tfd = lazy.tfd()


class WeightDistribution(tfd.Distribution):  # type: ignore[name-defined]
    """Offers those of `sample(n, seed)`, `log_prob`, `mean` and `variance` that it is given."""

    def __init__(
        self, batch: Sequence[int], event: Sequence[int], dtype: str, name: str, **methods: Any
    ) -> None:
        self._batch, self._event = list(batch), list(event)
        for public_name, method in methods.items():
            setattr(self, f"_{public_name}", method)  # TFP's `mean` calls `_mean`, and so on.
        super().__init__(
            dtype=tf.as_dtype(dtype),
            reparameterization_type=tfd.FULLY_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=True,
            parameters={},
            name=name,
        )

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {}

    def _batch_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._batch)

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._event)

    def _sample_n(self, n: Any, seed: Any = None) -> tf.Tensor:
        if not hasattr(self, "_sample"):
            raise NotImplementedError(f"{self.name} has no `sample`.")
        seed = tf.bitcast(lazy.tfp().random.sanitize_seed(seed), tf.int64)
        return tf.reshape(self._sample(n, seed), [n, *self._batch, *self._event])
