"""The evidence lower bound inside Keras's `fit`."""

import contextlib
import inspect
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv import (
    checks,
    config,
    context,
    data,
    files,
    guard,
    likelihoods,
    passes,
    structure,
    targets,
    tiling,
)
from bayesconv.context import Pass
from bayesconv.draws import Draws
from bayesconv.engine import Engine
from bayesconv.heads import Heads
from bayesconv.inspection import Facts
from bayesconv.kl_scale import KLScale
from bayesconv.layers.base import unfold
from bayesconv.network import snapshot, total_kl
from bayesconv.posteriors import Point
from bayesconv.sources import DEFAULT_BUDGET
from bayesconv.structure import Layer

DEFAULT_DRAWS = 32


class _Terms(NamedTuple):
    """One batch's loss, already divided among the replicas, and what went into it."""

    loss: tf.Tensor
    nll: tf.Tensor
    kl: tf.Tensor
    # What Keras's `compute_loss` and `compute_metrics` take: x, y, the mean and sample weights.
    scored: tuple[Any, Any, Any, Any]
    passed: dict[str, tf.Tensor]


@config.register
class BayesianModel(structure.NetworkWrapper):
    """Trains a network by variational inference, and predicts with uncertainty.

    `loss = nll + kl_weight * KL / dataset_size`, plus Keras's regularisers and any `loss=` given to
    `compile`. `nll` is summed over an example's elements, then averaged over examples and draws.
    That `loss=`, and `metrics=`, see the predictive mean of the step's draws.

    Args:
        network: Any Keras model that holds our layers, and that ends in logits for classes.
        likelihood: A name or a `Likelihood`; a dict of them for a network with several outputs.
        dataset_size: The number of training examples. `fit` infers it from arrays.
        draws: Weight draws per training step, rounded up to a multiple of the members.
        kl_weight: 1 is the true ELBO; less tempers the posterior.

    Attributes:
        network: The wrapped network.
    """

    def __init__(
        self,
        network: Layer,
        likelihood: Any = "categorical",
        dataset_size: int | None = None,
        draws: int = 1,
        kl_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        config.check_format(kwargs.pop("format_version", config.FORMAT_VERSION))
        inferred = kwargs.pop("inferred_size", None)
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
        self.kl_weight = kl_weight
        self.kl_scale = KLScale()
        self.set_dataset_size(dataset_size)
        if dataset_size is None and inferred is not None:
            self.kl_scale.set(inferred)
        self._guard = guard.Guard()
        self._class_weights: Any = None
        self._nll_tracker = keras.metrics.Mean(name="nll")
        self._kl_tracker = keras.metrics.Mean(name="kl")
        self._warn_of_pooled_statistics()
        if self.network.built:
            self.build(None)

    def _warn_of_pooled_statistics(self) -> None:
        pooled = [
            layer.name
            for layer in structure.walk(self.network).values()
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ]
        if self._members() > 1 and pooled:
            warnings.warn(
                f"The members share the batch statistics of {pooled}, so they are not independent. "
                "Use `bayesconv.layers.BatchNormalization(members=...)`.",
                stacklevel=3,
            )

    def _members(self) -> int:
        return structure.members(structure.random_layers(self.network, built=False)) or 1

    @property
    def kl_weight(self) -> keras.Variable:
        """A variable: set it, or `assign` to it, and even a compiled `fit` follows."""
        return self._kl_weight

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._kl_weight.assign(checks.positive(value, "kl_weight", or_zero=True))

    @property
    def dataset_size(self) -> int | None:
        """The size that was given, or else the one that the last `fit` inferred."""
        return self.kl_scale.dataset_size

    @dataset_size.setter
    def dataset_size(self, value: int | None) -> None:
        self.set_dataset_size(value)

    def set_dataset_size(self, n: int | None) -> None:
        """Fixes the number of training examples; None lets `fit` infer it again."""
        self._given_size = checks.optional_integer(n, "dataset_size")
        if self._given_size is not None:
            self.kl_scale.set(self._given_size)

    def _network_size(self) -> int | None:
        """The size that `set_dataset_size` gave the network, if any."""
        layers = structure.random_layers(self.network, built=False).values()
        return next(iter(layers)).kl_scale.dataset_size

    def _require_size(self, size: int | None) -> None:
        size = size or self._network_size()
        if size is None:
            raise ValueError(
                "The KL cannot be scaled without the number of training examples, which only `fit` "
                "on arrays can infer. Pass `dataset_size=` to `BayesianModel`, or call "
                "`bayesconv.set_dataset_size(model, n)`. Received: dataset_size=None"
            )
        if size != self.dataset_size:
            self.kl_scale.set(size)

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
        y = passes.run(
            self.network, passes.tile(x, draws), Pass(current, draws, seeds, True), training
        )
        return self._heads.parameters(keras.tree.map_structure(lambda a: unfold(a, draws), y))

    def _mean(self, params: list[tf.Tensor]) -> Any:
        pairs = zip(self._heads.likelihoods, params, strict=True)
        return self._heads.pack(
            [h.in_output_layout(tf.reduce_mean(h.mean(p), 0)) for h, p in pairs]
        )

    def _whole_rounds(self, draws: int) -> int:
        return math.ceil(draws / self._members()) * self._members()

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """The predictive mean: over the draws of one step in training, else over 32."""
        if training:
            return self._mean(self._parameters(inputs, self._whole_rounds(self.draws), True))
        self._heads.check(inputs)
        engine, count = Engine.of(self.network), self._default_draws()
        weights = {
            place + name: value
            for place, layer in engine.layers.items()
            for name, value in layer.draw(layer.next_seed(place), place, 0, count).items()
        }
        outputs = engine.forward(inputs, weights, engine.stock_values(), None)
        return self._mean(self._heads.parameters(outputs))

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

    def make_train_function(self, force: bool = False) -> None:
        self._require_size(self.dataset_size)
        if force or self.train_function is None:  # type: ignore[has-type]
            super().make_train_function(force=True)
            self.train_function: Any = self._watched(self.train_function, True)

    def make_test_function(self, force: bool = False) -> None:
        self._require_size(self.dataset_size)
        if force or self.test_function is None:  # type: ignore[has-type]
            super().make_test_function(force=True)
            self.test_function: Any = self._watched(self.test_function, False)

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

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `compile`. With an `ignore_label`, all metrics are weighted, to leave it out."""
        call = inspect.signature(keras.Model.compile).bind(self, *args, **kwargs)
        options = dict(list(call.arguments.items())[1:])
        if self._heads.ignores_labels and options.get("metrics"):
            if options.get("weighted_metrics"):
                rule = "be None beside `weighted_metrics` where labels are ignored"
                raise checks.refuse("metrics", rule, options["metrics"])
            options["weighted_metrics"] = options.pop("metrics")
        super().compile(**options)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras's own does nothing once `compile` is overridden, which would lose the optimiser.
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_weights)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`. It checks arrays first, and learns the dataset size from them."""
        call = inspect.signature(keras.Model.fit).bind(self, x, y, *args, **kwargs)
        options = dict(list(call.arguments.items())[3:])
        size = self._given_size
        if not data.is_stream(x):
            x = data.as_arrays(x)
            if y is None:
                raise ValueError("`y` must hold the targets of the arrays `x`. Received: y=None")
            y = data.map_arrays(np.asarray, y)
            data.count([x, y], "x` and `y")
            self._heads.check_targets(x, y, options.get("sample_weight"))
            split = 0 if options.get("validation_data") else options.get("validation_split") or 0
            size = size or max(1, math.floor(data.count(x) * (1.0 - split)))
        self._require_size(size)
        with self._weighting(options.pop("class_weight", None)):
            return super().fit(x, y, **options)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        **kwargs: Any,
    ) -> Any:
        with self._weighting(class_weight):
            return super().train_on_batch(x, y, sample_weight, **kwargs)

    def _default_draws(self) -> int:
        weights = Engine.of(self.network).weights.values()
        points = all(isinstance(weight.posterior, Point) for weight in weights)
        return self._whole_rounds(1 if points else DEFAULT_DRAWS)

    def draw(
        self,
        draws: int | None = None,
        seed: int | None = None,
        *,
        memory_budget: int = DEFAULT_BUDGET,
    ) -> Draws:
        """A snapshot of `draws` draws from the posterior.

        Args:
            draws: By default 32, rounded up so that each member has as many; for points, one each.
            seed: Gives the same draws as in `draw_weights` and `sample_outputs`.
            memory_budget: In bytes. Draws that do not fit in half of it are remade when needed.
        """
        count = self._default_draws() if draws is None else draws
        fixed = snapshot(self.network, count, seed, memory_budget)
        return Draws(
            self.network, fixed, self.likelihood, origin=np.arange(count) % self._members()
        )

    def predict_distribution(
        self,
        x: Any,
        draws: int | None = None,
        seed: int | None = None,
        *,
        memory_budget: int = DEFAULT_BUDGET,
        **options: Any,
    ) -> Any:
        """`self.draw(draws, seed).predict_distribution(x, **options)`."""
        if not self.built:
            first, x = data.peek(x)
            axis = self._heads.likelihoods[0].axis
            self._check(tiling.first_tile(first, options.get("tile"), axis))
        return self.draw(draws, seed, memory_budget=memory_budget).predict_distribution(
            x, **options
        )

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
        **options: Any,
    ) -> Any:
        """The predictive mean. Takes the options of `predict_distribution`, such as `seed`."""
        if callbacks:
            raise checks.refuse("callbacks", "be None: prediction does not run by steps", callbacks)
        if steps is not None:
            x = data.first_batches(x, steps, batch_size or 32)
        options = {
            "batch_size": batch_size,
            "verbose": bool(verbose),
            "keep_draws": False,
        } | options
        return keras.tree.map_structure(lambda p: p.mean, self.predict_distribution(x, **options))

    def predict_on_batch(self, x: Any) -> Any:
        return self.predict(x, verbose=False)

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Keras's `save`, except that a failure leaves an existing file whole."""
        local = isinstance(filepath, str | os.PathLike) and Path(filepath).is_file()
        if not local or not overwrite:
            self.get_config()
            super().save(filepath, overwrite, zipped, **kwargs)
            return
        with files.replacing(filepath) as draft:
            super().save(draft, True, zipped, **kwargs)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Refuses, since a served model should hold fixed draws: use `model.draw().export`."""
        raise ValueError(
            "A `BayesianModel` is served as a fixed set of draws. Call "
            f"`model.draw(32).export({str(filepath)!r})`."
        )

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        return {
            "name": self.name,
            "network": serialize(self.network),
            "likelihood": self._heads.pack(list(map(serialize, self._heads.likelihoods))),
            "dataset_size": self._given_size,
            "inferred_size": self.dataset_size,
            "draws": self.draws,
            "kl_weight": float(self._kl_weight.numpy()),
            "format_version": config.FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "BayesianModel":
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(**config | {"network": network})


def _moving(net: Layer) -> list[Any]:
    """The variables that a forward pass in training mode may change."""
    frozen = {
        id(v)
        for layer in structure.walk(net).values()
        if not layer.trainable
        for v in layer.weights
    }
    return [variable for variable in net.non_trainable_weights if id(variable) not in frozen]
