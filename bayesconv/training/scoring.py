"""Hands a step's targets and predictions to Keras's own losses and metrics."""

import contextlib
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure
from bayesconv.training.views import KerasView, channels_last, showing, warn_of_gaps
from bayesconv.utils import arrays
from bayesconv.utils.context import setting
from bayesconv.utils.types import Tensors

# The `loss` of a model that is compiled without one. Keras's scikit-learn wrappers want some value.
NO_LOSS = "nll"
# What the metrics are to be shown, while a step updates them.
_views: ContextVar[Sequence[KerasView]] = ContextVar("views", default=())


def for_probabilities(given: Any) -> Any:
    """Losses or metrics, with a copy of each that would take the predictive mean for logits."""

    def copied(one: Any) -> Any:
        config = one.get_config() if isinstance(one, keras.Loss | keras.Metric) else {}
        if not config.get("from_logits"):
            return one
        return type(one).from_config(config | {"from_logits": False})

    return keras.tree.map_structure(copied, given)


class KerasScores(structure.NetworkWrapper):
    """The part of `BayesianModel` that looks to `compile`'s arguments like the ordinary network."""

    _outputs: Outputs

    @property
    def output_names(self) -> list[str] | None:
        """The network's, by which Keras matches and names losses and metrics."""
        return getattr(self.network, "output_names", None)

    def _like_outputs(self, y: Any, y_pred: Any, sample_weight: Any) -> list[Any]:
        """All three in the structure of the network's outputs, as an ordinary model has them."""
        outputs = self._outputs
        weights = outputs.flat(sample_weight, "sample_weight")
        if len(weights) > 1 and any(each is not None for each in weights):
            ones = tf.ones(tf.shape(keras.tree.flatten(y_pred)[0])[:1])
            weights = [ones if each is None else each for each in weights]
        flat = outputs.flat(y, "the targets `y`"), outputs.flat(y_pred), weights
        return [None if each[0] is None else outputs.like_outputs(each) for each in flat]

    def compute_loss(
        self,
        x: Tensors = None,
        y: Tensors = None,
        y_pred: Tensors = None,
        sample_weight: Tensors = None,
        training: bool = True,
    ) -> tf.Tensor:
        """Keras's part of the loss: any `loss=` of `compile`, and the regularisers."""
        if self.loss in (None, NO_LOSS):
            # Keras would keep the loss of an earlier `compile`.
            return tf.nn.scale_regularization_loss(tf.add_n(list(map(tf.reduce_sum, self.losses))))
        return super().compute_loss(x, *self._like_outputs(y, y_pred, sample_weight), training)

    def compute_metrics(
        self, x: Tensors, y: Tensors, y_pred: Tensors, sample_weight: Tensors = None
    ) -> dict[str, Any]:
        y, y_pred, sample_weight = self._like_outputs(y, y_pred, sample_weight)
        outputs, views = self._outputs, _views.get()
        if all(v.is_plain for v in views) and all(one.axis == -1 for one in outputs.likelihoods):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        if not self._compiled_metrics():
            # Keras makes the metrics in its first update, and picks an "accuracy" by the last axes.
            each = zip(outputs.likelihoods, outputs.flat(y), outputs.flat(y_pred), strict=True)
            moved = [
                [channels_last(one, a, mean.shape.rank) for a in (target, mean)]
                for one, target, mean in each
            ]
            # A metric of the user's may refuse that layout. A real fault will show again below.
            with keras.StatelessScope(), contextlib.suppress(ValueError, tf.errors.OpError):
                super().compute_metrics(
                    x, *map(outputs.like_outputs, map(list, zip(*moved, strict=True)))
                )
        if not views:
            return self.get_metrics_result()
        with showing(views, self._compiled_metrics()):
            return super().compute_metrics(x, y, y_pred, sample_weight)

    def _compiled_metrics(self) -> list[keras.Metric]:
        return [metric for group in self.metrics for metric in getattr(group, "metrics", [])]

    def _arguments(self, x: Tensors, views: list[KerasView]) -> list[Any]:
        fields = ([getattr(view, name) for view in views] for name in ("y", "mean", "weights"))
        return [arrays.for_network(x), *map(self._outputs.pack, fields)]

    def _keras_loss(self, x: Tensors, views: list[KerasView], training: bool) -> tf.Tensor:
        if self.loss != NO_LOSS and any(view.has_gaps for view in views):
            warn_of_gaps("The `loss` of `compile`")
        return self.compute_loss(*self._arguments(x, views) + [training])

    def _keras_metrics(self, x: Tensors, views: list[KerasView]) -> dict[str, Any]:
        with setting(_views, views):
            return self.compute_metrics(*self._arguments(x, views))
