"""The evidence lower bound as Keras's training and test steps."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.likelihoods import LikelihoodArgument, targets
from bayesconv.prediction.outputs import Outputs
from bayesconv.runtime import passes, structure, table
from bayesconv.runtime.executor import Chunk, Executor, State
from bayesconv.runtime.program import Program, built_program
from bayesconv.training import guard, update
from bayesconv.utils import checks
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import kl_in_losses, setting
from bayesconv.weights.kl_scale import KLScale
from bayesconv.weights.noise import as_seed
from bayesconv.weights.posteriors import Point
from bayesconv.weights.spec import Params

# At first the signal fades with depth, and so does the likelihood's gradient. The prior would then
# shrink a deep network to nothing before it starts to learn, so its pull comes in over these steps.
_PULL_STEPS = 1000
# The network whose last call made the losses of a step, while that step collects them.
_called: ContextVar[Network | None] = ContextVar("called", default=None)


class _Terms(NamedTuple):
    """One batch's loss, already divided among the replicas, and what went into it."""

    loss: tf.Tensor
    data_loss: tf.Tensor
    kl_factor: tf.Tensor
    nll: tf.Tensor
    kl: tf.Tensor
    # What Keras's `compute_loss` and `compute_metrics` take: x, y, the mean and sample weights.
    scored: tuple[Any, Any, Any, Any]
    passed: dict[str, tf.Tensor]


class _Switch:
    """A flag that compiled steps follow, and that Keras does not save."""

    def __init__(self) -> None:
        with tf.init_scope():
            self.is_on = tf.Variable(False, trainable=False)

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self.is_on.assign(True)
        try:
            yield
        finally:
            self.is_on.assign(False)


class ElboSteps(structure.NetworkWrapper):
    """The part of `BayesianModel` that runs inside a compiled step."""

    def __init__(
        self,
        network: Network,
        likelihood: LikelihoodArgument,
        draws: int,
        validation_draws: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.network = structure.unwrap(network)
        self.likelihood = likelihoods.get(likelihood)
        self.draws = checks.integer(draws, "draws")
        self.validation_draws = checks.integer(validation_draws, "validation_draws")
        # How many elements an example's targets have, as far as the last traced step could tell.
        self.target_size = 1
        self._outputs = Outputs(self.network, self.likelihood)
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
        self._fitting = _Switch()
        self._class_weights: Any = None
        self._nll_tracker = keras.metrics.Mean(name="nll")
        self._kl_tracker = keras.metrics.Mean(name="kl")

    def _members(self) -> int:
        return table.members(table.require_owners(self.network, built=False)) or 1

    def build(self, input_shape: Any) -> None:
        if not self.network.built:
            self.network(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))

    def _program(self, x: Arrays) -> Program:
        """Builds the model for inputs like `x`, and checks the network against the likelihood."""
        program = built_program(self.network, x)
        self._outputs.check(program.trace(x))
        if not self.built:
            self.build(None)
        return program

    def _forward(
        self, program: Program, x: Tensors, training: bool
    ) -> tuple[Params, list[tf.Tensor]]:
        """Fresh draws, one for all the calls of a layer, and the likelihoods' parameters."""
        draws, repeated = self._whole_rounds(self.draws), program.trace(x).repeated
        drawn, seeds = table.fresh_draws(program.owners, draws)
        for _, owner in program.owners:
            # Noise drawn for a layer's outputs cannot be the same function in two calls.
            is_local = getattr(owner, "estimator", "") == "local"
            for weight in owner.random_weights.values():
                if not training or (is_local and weight in repeated):
                    del seeds[weight]
        y = passes.run(program, program.own, x, drawn, draws, training=training, seeds=seeds)
        return drawn, self._outputs.parameters(y)

    def _varies(self, program: Program, x: Arrays | None) -> bool:
        """Whether a member's second draw could differ from its first, on inputs like `x`."""
        points = all(isinstance(weight.posterior, Point) for weight in program.own.values())
        if points and not program.can_fold(program.own):
            x = structure.input_specs(self.network) if x is None else x
            return x is None or program.trace(x).is_random
        return not points

    def _predictive(
        self, program: Program, x: Tensors, count: int, seed: tf.Tensor
    ) -> list[tf.Tensor]:
        """The likelihoods' parameters at inference under `count` draws, made one at a time."""
        executor = Executor(program, program.own)
        state = State([tf.convert_to_tensor(variable) for variable in executor.stock], {})
        run, params = executor.per_draw(x, state), {k: w.params() for k, w in program.own.items()}

        def one(i: tf.Tensor) -> Tensors:
            weights = {k: w.draw(seed, k, i, 1, params[k])[0] for k, w in program.own.items()}
            return run(Chunk(weights, tf.stack([seed, tf.cast(i, tf.int64)])))

        return self._outputs.parameters(passes.looped(one, count, program.trace(x).outputs))

    def _bound_scales(self) -> None:
        if (size := self.kl_scale.dataset_size) is not None:
            for _, owner in table.owners(self.network):
                owner.kl_scale.set_examples(size)

    def _mean(self, params: list[tf.Tensor]) -> Any:
        pairs = zip(self._outputs.likelihoods, params, strict=True)
        return self._outputs.pack(
            [each.in_output_layout(tf.reduce_mean(each.mean(p), 0)) for each, p in pairs]
        )

    def _whole_rounds(self, draws: int) -> int:
        return math.ceil(draws / self._members()) * self._members()

    @property
    def losses(self) -> list[tf.Tensor]:
        """Keras's regularisation losses. The KL is not among them: the steps add it."""
        with setting(kl_in_losses, False):
            return [*(_called.get() or self.network).losses, tf.zeros([], self.variable_dtype)]

    def _pull(self, training: bool) -> tf.Tensor | None:
        """The share of its gradient with which the prior pulls at the means in this step."""
        if not training:
            return None
        return tf.minimum(tf.cast(self.optimizer.iterations, tf.float32) / _PULL_STEPS, 1) ** 2

    def _terms(self, program: Program, batch: Any, training: bool) -> tuple[Params, _Terms]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        x = keras.tree.map_structure(tf.convert_to_tensor, x)
        predictive = None
        if not training and self._varies(program, x):
            count = self._whole_rounds(self.validation_draws)
            predictive = self._predictive(program, x, count, as_seed(0))
        # In validation this pass still gives the layers' own losses and metrics.
        drawn, params = self._forward(program, x, training)
        params = predictive or params
        self.target_size = sum(math.prod(size or 1 for size in p.shape[2:-1]) for p in params)
        observed = self._outputs.observe(params, y, sample_weight)
        class_weights = self._class_weights() if training and self._class_weights else None
        terms = self._outputs.log_likelihood(params, observed, class_weights, mixes=not training)
        # A replica may get no example of an epoch's last batch.
        nll = -tf.reduce_sum(terms) / tf.cast(tf.maximum(tf.size(terms), 1), terms.dtype)
        kl = self.kl_scale.per_example(table.total_kl(program.owners, pull=self._pull(training)))
        kl_weight = tf.cast(self._kl_weight, kl.dtype)
        kl_factor = self.kl_scale.per_example(kl_weight)
        if training:
            kl_weight = self.kl_scale.warmed(kl_weight)
        else:
            # The KL says nothing of held-out data. With it, `val_loss` would fall in a collapse.
            kl_weight = tf.where(self._fitting.is_on, tf.zeros_like(kl_weight), kl_weight)
        seen = (
            self._outputs.for_keras(y, observed)
            if self._outputs.ignores_labels
            else (y, sample_weight)
        )
        scored = (x, seen[0], self._mean(params), seen[1])
        replicas = self.distribute_strategy.num_replicas_in_sync
        with setting(_called, program.live(x, program.own)):
            data_loss = nll / replicas + tf.cast(self.compute_loss(*scored, training), nll.dtype)
        loss = data_loss + tf.cast(kl_weight * kl, nll.dtype) / replicas
        passed = {
            "inputs": guard.all_finite(x),
            "sample_weight": guard.all_finite(sample_weight),
            "targets": tf.reduce_all([tf.reduce_all(seen.valid) for seen in observed]),
            "kl": guard.all_finite(kl),
            "loss": guard.all_finite(loss),
        }
        return drawn, _Terms(loss, data_loss, kl_factor, nll, kl, scored, passed)

    def _log(self, terms: _Terms) -> dict[str, Any]:
        size = tf.shape(keras.tree.flatten(terms.scored[0])[0])[0]
        (loss_tracker,) = (metric for metric in self.metrics if metric.name == "loss")
        loss_tracker.update_state(terms.loss * self.distribute_strategy.num_replicas_in_sync, size)
        self._nll_tracker.update_state(terms.nll, size)
        self._kl_tracker.update_state(terms.kl, size)
        return self.compute_metrics(*terms.scored)

    def train_step(self, batch: Any) -> dict[str, Any]:
        program = self._program(keras.utils.unpack_x_y_sample_weight(batch)[0])
        self._bound_scales()
        statistics = guard.read(_moving(self.network))
        with tf.GradientTape() as tape:
            drawn, terms = self._terms(program, batch, training=True)
        step = update.Step(
            tape, terms.loss, terms.data_loss, program.owners, program.own, drawn, terms.kl_factor
        )
        variables = self.trainable_weights
        gradients = update.rule_of(self.optimizer).gradients(step, self.optimizer, variables)
        # Loss scaling overflows on purpose, and skips such steps itself.
        if not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            terms.passed["gradients"] = guard.all_finite(gradients)
        good = self._guard.record(batch[1], **terms.passed)
        if variables:
            guard.apply_if(good, self.optimizer, gradients, variables)
        guard.restore_unless(good, statistics)
        return self._log(terms)

    def test_step(self, batch: Any) -> dict[str, Any]:
        program = self._program(keras.utils.unpack_x_y_sample_weight(batch)[0])
        _, terms = self._terms(program, batch, training=False)
        self._guard.record(batch[1], inputs=terms.passed["inputs"], targets=terms.passed["targets"])
        return self._log(terms)

    def _watched(self, step: Any, training: bool) -> Any:
        support = " or ".join(dict.fromkeys(each.support for each in self._outputs.likelihoods))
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


def _moving(net: Network) -> list[Any]:
    """The variables that a forward pass in training mode may change."""
    frozen = {id(v) for layer in structure.walk(net) if not layer.trainable for v in layer.weights}
    return [variable for variable in net.non_trainable_weights if id(variable) not in frozen]
