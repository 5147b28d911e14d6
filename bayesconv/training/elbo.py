"""The evidence lower bound as Keras's training and test steps."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.layers.base import unfold
from bayesconv.likelihoods import targets
from bayesconv.prediction.outputs import Heads
from bayesconv.runtime import passes, structure
from bayesconv.runtime.functions import total_kl
from bayesconv.runtime.structure import Layer
from bayesconv.runtime.tracing import Facts
from bayesconv.training import guard
from bayesconv.utils import checks
from bayesconv.weights import current_pass as context
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.kl_scale import KLScale


class _Terms(NamedTuple):
    """One batch's loss, already divided among the replicas, and what went into it."""

    loss: tf.Tensor
    nll: tf.Tensor
    kl: tf.Tensor
    # What Keras's `compute_loss` and `compute_metrics` take: x, y, the mean and sample weights.
    scored: tuple[Any, Any, Any, Any]
    passed: dict[str, tf.Tensor]


class ElboSteps(structure.NetworkWrapper):
    """The part of `BayesianModel` that runs inside a compiled step."""

    def __init__(self, network: Layer, likelihood: Any, draws: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.network = structure.unwrap(network)
        self.likelihood = likelihoods.get(likelihood)
        self.draws = checks.integer(draws, "draws")
        self._heads = Heads(self.network, self.likelihood)
        self._kl_weight = self.add_weight(
            shape=(),
            dtype="float32",
            trainable=False,
            name="kl_weight",
            autocast=False,
            initializer="ones",
            aggregation="only_first_replica",
        )
        self.kl_scale = KLScale()
        self._guard = guard.Guard()
        self._class_weights: Any = None
        self._nll_tracker = keras.metrics.Mean(name="nll")
        self._kl_tracker = keras.metrics.Mean(name="kl")

    def _members(self) -> int:
        return structure.members(structure.random_layers(self.network, built=False)) or 1

    def build(self, input_shape: Any) -> None:
        if not self.network.built:
            self.network(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))

    def _check(self, x: Any) -> Facts:
        """Builds the model for inputs like `x`, and checks the network against the likelihood."""
        facts = self._heads.check(x)
        if not self.built:
            self.build(None)
        return facts

    def _parameters(self, x: Any, draws: int, training: bool) -> list[tf.Tensor]:
        """Each likelihood's parameters under fresh draws, one for all the calls of a layer."""
        repeated = self._check(x).repeated
        current: dict[Any, Any] = {}
        seeds = {}
        for place, layer in structure.random_layers(self.network).items():
            seed = layer.next_seed(place)
            current[layer] = layer.draw(seed, place, 0, draws)
            # Noise drawn for a layer's outputs cannot be the same function in two calls.
            if training and not (layer in repeated and getattr(layer, "estimator", "") == "local"):
                seeds[layer] = seed
        y = passes.run_shared(self.network, x, Pass(current, draws, seeds, True), training)
        return self._heads.parameters(keras.tree.map_structure(lambda a: unfold(a, draws), y))

    def _mean(self, params: list[tf.Tensor]) -> Any:
        pairs = zip(self._heads.likelihoods, params, strict=True)
        return self._heads.pack(
            [h.in_output_layout(tf.reduce_mean(h.mean(p), 0)) for h, p in pairs]
        )

    def _whole_rounds(self, draws: int) -> int:
        return math.ceil(draws / self._members()) * self._members()

    @property
    def losses(self) -> list[tf.Tensor]:
        """Keras's regularisation losses. The KL is not among them: the steps add it."""
        with context.setting(context.kl_in_losses, False):
            return [*self.network.losses, tf.zeros([], self.variable_dtype)]

    def _terms(self, batch: Any, training: bool) -> _Terms:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        x = keras.tree.map_structure(tf.convert_to_tensor, x)
        params = self._parameters(x, self._whole_rounds(self.draws), training)
        observed = self._heads.observe(params, y, sample_weight)
        class_weights = self._class_weights() if training and self._class_weights else None
        terms = self._heads.log_likelihood(params, observed, class_weights)
        # A replica may get no example of an epoch's last batch.
        nll = -tf.reduce_sum(terms) / tf.cast(tf.maximum(tf.size(terms), 1), terms.dtype)
        kl = self.kl_scale.per_example(total_kl(structure.random_layers(self.network)))
        penalty = tf.cast(self._kl_weight, kl.dtype) * (
            self.kl_scale.warmed(kl) if training else kl
        )
        seen = (
            self._heads.for_keras(y, observed) if self._heads.ignores_labels else (y, sample_weight)
        )
        scored = (x, seen[0], self._mean(params), seen[1])
        loss = (nll + tf.cast(penalty, nll.dtype)) / self.distribute_strategy.num_replicas_in_sync
        loss += tf.cast(self.compute_loss(*scored, training), loss.dtype)
        passed = {
            "inputs": guard.all_finite(x),
            "sample_weight": guard.all_finite(sample_weight),
            "targets": tf.reduce_all([tf.reduce_all(seen.valid) for seen in observed]),
            "kl": guard.all_finite(kl),
            "loss": guard.all_finite(loss),
        }
        return _Terms(loss, nll, kl, scored, passed)

    def _log(self, terms: _Terms) -> dict[str, Any]:
        size = tf.shape(keras.tree.flatten(terms.scored[0])[0])[0]
        (loss_tracker,) = (metric for metric in self.metrics if metric.name == "loss")
        loss_tracker.update_state(terms.loss * self.distribute_strategy.num_replicas_in_sync, size)
        self._nll_tracker.update_state(terms.nll, size)
        self._kl_tracker.update_state(terms.kl, size)
        return self.compute_metrics(*terms.scored)

    def train_step(self, batch: Any) -> dict[str, Any]:
        self._check(batch[0] if isinstance(batch, tuple | list) else batch)
        statistics = guard.read(_moving(self.network))
        with tf.GradientTape() as tape:
            terms = self._terms(batch, training=True)
            scaled = self.optimizer.scale_loss(terms.loss)
        variables = self.trainable_weights
        gradients = tape.gradient(scaled, variables)
        # Loss scaling overflows on purpose, and skips such steps itself.
        if not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            terms.passed["gradients"] = guard.all_finite(gradients)
        good = self._guard.record(batch[1], **terms.passed)
        if variables:
            guard.apply_if(good, self.optimizer, gradients, variables)
        guard.restore_unless(good, statistics)
        return self._log(terms)

    def test_step(self, batch: Any) -> dict[str, Any]:
        terms = self._terms(batch, training=False)
        self._guard.record(batch[1], inputs=terms.passed["inputs"], targets=terms.passed["targets"])
        return self._log(terms)

    def _watched(self, step: Any, training: bool) -> Any:
        support = " or ".join(dict.fromkeys(head.support for head in self._heads.likelihoods))
        return self._guard.watch(step, support, training)

    @contextlib.contextmanager
    def _weighting(self, class_weight: Any) -> Iterator[None]:
        """Applies `class_weight` per element. Keras would read per-pixel labels as one-hot rows."""
        if class_weight is None:
            yield
            return
        table = targets.class_weights(class_weight, "class_weight")
        self._class_weights, self.train_function = (lambda: table), None
        try:
            yield
        finally:
            self._class_weights = self.train_function = None


def _moving(net: Layer) -> list[Any]:
    """The variables that a forward pass in training mode may change."""
    frozen = {
        id(v)
        for layer in structure.walk(net).values()
        if not layer.trainable
        for v in layer.weights
    }
    return [variable for variable in net.non_trainable_weights if id(variable) not in frozen]
