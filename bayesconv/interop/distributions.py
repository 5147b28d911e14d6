"""A TFP distribution over one weight, made from functions. Importing this imports TFP."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bayesconv.ops.axes import product
from bayesconv.utils import lazy
from bayesconv.weights.noise import Noise
from bayesconv.weights.spec import WeightSpec

tfd = lazy.tfd()


class WeightDistribution(tfd.Distribution):  # type: ignore[name-defined]
    """Offers those of `sample`, `log_prob`, `mean` and `variance` that it is given."""

    def __init__(
        self, spec: WeightSpec, batch: Sequence[int], name: str, **methods: Callable[..., tf.Tensor]
    ) -> None:
        self._spec, self._batch, self._methods = spec, list(batch), methods
        super().__init__(
            dtype=tf.as_dtype(spec.dtype),
            reparameterization_type=tfd.FULLY_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=True,
            parameters={},
            name=name,
        )

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {}

    def _method(self, name: str) -> Callable[..., tf.Tensor]:
        if name not in self._methods:
            raise NotImplementedError(f"{self.name} has no `{name}`.")
        return self._methods[name]

    def _batch_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._batch)

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.constant(self._batch, tf.int32)

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._spec.shape)

    def _event_shape_tensor(self) -> tf.Tensor:
        return tf.constant(self._spec.shape, tf.int32)

    def _sample_n(self, n: Any, seed: Any = None) -> tf.Tensor:
        seed = tf.bitcast(lazy.tfp().random.sanitize_seed(seed), tf.int64)
        noise = Noise(seed, self._spec.name, 0, n * product(self._batch), self._spec.dtype)
        return tf.reshape(self._method("sample")(noise), [n, *self._batch, *self._spec.shape])

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        return self._method("log_prob")(value)

    def _mean(self) -> tf.Tensor:
        return self._method("mean")()

    def _variance(self) -> tf.Tensor:
        return self._method("variance")()
