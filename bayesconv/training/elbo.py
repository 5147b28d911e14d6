"""The evidence lower bound as Keras's training and test steps."""

import contextlib
import itertools
import math
import types
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv import likelihoods
from bayesconv.engine import live, passes
from bayesconv.engine.executor import Chunk, Executor, State
from bayesconv.engine.program import Program
from bayesconv.engine.tracing import specs_of
from bayesconv.layers import BatchNormalization
from bayesconv.layers.masks import read as read_masks
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure, table
from bayesconv.ops import execution
from bayesconv.ops.axes import product, shape_of
from bayesconv.training import guard, update
from bayesconv.training.class_weights import ClassWeights
from bayesconv.training.noise import NoiseTracker
from bayesconv.training.scoring import NO_LOSS, KerasScores
from bayesconv.training.unseen import KeptBack
from bayesconv.training.views import KerasView, completed
from bayesconv.utils import arrays, checks, data, limits
from bayesconv.utils.context import setting
from bayesconv.utils.data import Batch
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import kl_in_losses
from bayesconv.weights.kl_scale import KLScale
from bayesconv.weights.noise import as_seed
from bayesconv.weights.posteriors import Point

# At first the signal fades with depth, and so does the likelihood's gradient. The prior would then
# shrink a deep network to nothing before it starts to learn, so its pull comes in over these steps.
_PULL_STEPS = 1000
# The network whose last call made the losses of a step, while that step collects them.
_called: ContextVar[Network | None] = ContextVar("called", default=None)
# Whether a step is being traced by Keras's own loop, to run here and without XLA.
_is_private: ContextVar[bool] = ContextVar("is_private", default=False)


class _Terms(NamedTuple):
    """One batch's loss, already divided among the replicas, and what went into it."""

    loss: tf.Tensor
    kl_factor: tf.Tensor
    nll: tf.Tensor
    kl: tf.Tensor
    x: Tensors
    views: list[KerasView]
    passed: dict[str, tf.Tensor]
    params: list[tf.Tensor]
    observed: list[Observed]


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


class ElboSteps(KerasScores):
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
        self.draws = limits.members(draws, "draws")
        self.validation_draws = limits.draws(validation_draws, "validation_draws")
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
        self._noise = NoiseTracker(self._outputs.likelihoods)
        self._kept_back = KeptBack(self._outputs)
        self._fitting = _Switch()
        self._class_weights = ClassWeights()
        # The `loss_weights` that weigh the likelihoods, out of reach of Keras's tracking.
        self._output_weights = types.SimpleNamespace(given=None)
        # The last program, its inputs' specs, and each test step's with its trace's identity.
        self._seen = types.SimpleNamespace(program=None, inputs=None, tested=[])
        self._nll_tracker = keras.metrics.Mean(name="nll")
        self._kl_tracker = keras.metrics.Mean(name="kl")

    def _members(self) -> int:
        return table.members(table.require_owners(self.network, built=False)) or 1

    def build(self, input_shape: Any) -> None:
        if not self.network.built:
            self.network(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))

    def _build_for(self, x: Tensors | None) -> None:
        """Keras notes the shapes, and gives a SavedModel's default signature those."""
        self.build(x if x is None else keras.tree.map_structure(lambda a: (None, *a.shape[1:]), x))

    def _present_program(self) -> Program:
        """The program of the network as it is now."""
        if (program := self._seen.program) is None or not program.serves(self.network):
            program = self._seen.program = Program(self.network)
        return program

    def _program(self, x: Arrays) -> Program:
        """Builds the model for inputs like `x`, and checks the network against the likelihood."""
        structure.built_for(self.network, x)
        program = self._present_program()
        self._outputs.check(program.trace(x).heads)
        self._seen.inputs = program.like
        if not self.built:
            self._build_for(x)
        return program

    def _forward(self, program: Program, x: Tensors, training: bool) -> tuple[Any, Tensors | None]:
        """The likelihoods' parameters, and any masks. One draw serves all the calls of a layer."""
        draws, trace = self._whole_rounds(self.draws), program.trace(x)
        if training:
            _refuse_shared_statistics(program, trace.called)
        drawn, seeds = table.fresh_draws(program.owners, draws)
        for _, owner in program.owners:
            # Noise drawn for a layer's outputs cannot be the same function in two calls.
            is_local = getattr(owner, "estimator", "") == "local"
            for weight in owner.random_weights.values():
                if not training or (is_local and weight in trace.repeated):
                    del seeds[weight]
        noted: list[Tensors] | None = [] if trace.is_masked else None
        y = live.run(program, program.own, x, drawn, draws, False, training, seeds, noted)
        return self._outputs.parameters(y), read_masks(noted[0]) if noted else None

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
        state = State([tf.convert_to_tensor(variable) for variable in executor.ordinary], {})
        run, params = executor.per_draw(x, state), {k: w.params() for k, w in program.own.items()}

        def one(i: tf.Tensor) -> Tensors:
            weights = {k: w.draw(seed, k, i, 1, params[k])[0] for k, w in program.own.items()}
            return run(Chunk(weights, tf.stack([seed, tf.cast(i, tf.int64)])))

        return self._outputs.parameters(passes.looped(one, count, program.trace(x).outputs))

    def _bound_scales(self) -> None:
        if (size := self.kl_scale.dataset_size) is not None:
            for _, owner in table.owners(self.network):
                owner.kl_scale.set_examples(size)

    def _means(self, params: list[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(self._outputs.likelihoods, params, strict=True)
        return [each.in_output_layout(tf.reduce_mean(each.mean(p), 0)) for each, p in pairs]

    def _whole_rounds(self, draws: int) -> int:
        return math.ceil(draws / self._members()) * self._members()

    @property
    def losses(self) -> list[tf.Tensor]:
        """Keras's regularisation losses. The KL is not among them: the steps add it."""
        with setting(kl_in_losses, False):
            given = (_called.get() or self.network).losses
        terms = [*(loss for loss in given if tf.is_tensor(loss) or loss), 0.0]
        # Keras adds them to its own loss without a cast.
        is_wide = self.variable_dtype == "float64" and self.loss in (None, NO_LOSS)
        return [tf.cast(loss, "float64" if is_wide else keras.config.floatx()) for loss in terms]

    def _pull(self, training: bool) -> tf.Tensor | None:
        """The share of its gradient with which the prior pulls at the means in this step."""
        if not training:
            return None
        return tf.minimum(tf.cast(self.optimizer.iterations, tf.float32) / _PULL_STEPS, 1) ** 2

    def _terms(self, program: Program, batch: Batch, training: bool) -> _Terms:
        (x, y, sample_weight), outputs = batch, self._outputs
        predictive = None
        if not training and self._varies(program, x):
            count = self._whole_rounds(self.validation_draws)
            predictive = self._predictive(program, x, count, as_seed(0))
        # In validation this pass still gives the layers' own losses and metrics.
        params, masks = self._forward(program, x, training)
        params = predictive or params
        self.target_size = sum(math.prod(size or 1 for size in p.shape[2:-1]) for p in params)
        observed = outputs.observe(params, y, outputs.under_masks(sample_weight, masks))
        has_class_weights = training and self._class_weights.table is not None
        class_weights = self._class_weights if has_class_weights else None
        factors = self._output_weights.given
        factors = None if factors is None else outputs.flat(factors, "`loss_weights`")
        terms = outputs.log_likelihood(params, observed, class_weights, not training, factors)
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
        given = outputs.flat(y), self._means(params), outputs.flat(sample_weight, "sample_weight")
        each = map(KerasView, outputs.likelihoods, *given), outputs.flat(masks), observed
        views = [completed(*parts, class_weights) for parts in zip(*each, strict=True)]
        replicas = self.distribute_strategy.num_replicas_in_sync
        with setting(_called, program.live(x, program.own, training)):
            added = tf.cast(self._keras_loss(x, views, training), nll.dtype)
        loss = (nll + tf.cast(kl_weight * kl, nll.dtype)) / replicas + self._weighed(added, params)
        passed = {
            "inputs": guard.all_finite(x),
            "sample_weight": guard.are_weights(sample_weight),
            "targets": tf.reduce_all([tf.reduce_all(seen.valid) for seen in observed]),
            "kl": guard.all_finite(kl),
            "loss": guard.all_finite(loss),
        }
        return _Terms(loss, kl_factor, nll, kl, x, views, passed, params, observed)

    def _weighed(self, added: tf.Tensor, params: list[tf.Tensor]) -> tf.Tensor:
        """Keras's part of the loss, at the weight that it has beside a plain model's own loss.

        That loss is a mean over an example's elements, where `nll` is a sum. Under a learned noise
        scale it is the squared error, so the gradient is also divided by twice the variance.
        """
        elements = tf.reduce_max([product(shape_of(p)[2:-1]) for p in params])
        added *= tf.cast(elements, added.dtype)
        if (variance := self._noise.variance()) is None:
            return added
        held = tf.stop_gradient(added)
        return held + (added - held) / tf.stop_gradient(tf.cast(2 * variance, added.dtype))

    def _log(self, terms: _Terms) -> dict[str, Any]:
        size = tf.shape(keras.tree.flatten(terms.x)[0])[0]
        (loss_tracker,) = (metric for metric in self.metrics if metric.name == "loss")
        loss_tracker.update_state(terms.loss * self.distribute_strategy.num_replicas_in_sync, size)
        self._nll_tracker.update_state(terms.nll, size)
        self._kl_tracker.update_state(terms.kl, size)
        return self._keras_metrics(terms.x, terms.views)

    def train_step(self, batch: Any) -> dict[str, Any]:
        program = self._program((batch := _unpacked(batch)).x)
        self._bound_scales()
        statistics = guard.read(_moving(self.network))
        with tf.GradientTape() as tape, execution.kernel_allowed(_is_private.get()):
            terms = self._terms(program, self._kept_back.weighted(batch), training=True)
        step = update.TapedStep(tape, terms.loss, program.owners, terms.kl_factor)
        variables = self.trainable_weights
        gradients = update.rule_of(self.optimizer).gradients(step, self.optimizer, variables)
        gradients = self._noise.damped(gradients, variables)
        if self.distribute_strategy.num_replicas_in_sync > 1:
            gradients = guard.cleared_if_empty(batch.x, gradients)
        # Loss scaling overflows on purpose, and skips such steps itself.
        if not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            terms.passed["gradients"] = guard.all_finite(gradients)
        good = self._guard.record(batch.y, **terms.passed)
        with self._noise.following(terms.params, terms.observed, good):
            if variables:
                guard.apply_if(good, self.optimizer, gradients, variables)
        if statistics and self.distribute_strategy.num_replicas_in_sync > 1:
            guard.pool(statistics, tf.shape(keras.tree.flatten(batch.x)[0])[0])
        is_finite = guard.all_finite([variable.value for variable, _ in statistics])
        guard.restore_unless(good & is_finite, statistics)
        return self._log(terms)

    def test_step(self, batch: Any) -> dict[str, Any]:
        program = self._program((batch := _unpacked(batch)).x)
        if not tf.executing_eagerly():
            trace = program.trace(batch.x)
            self._seen.tested.append((specs_of(batch.x, [trace.batch_size]), trace.identity))
        with execution.kernel_allowed(_is_private.get()):
            terms = self._terms(program, batch, training=False)
        self._guard.record(batch.y, **{name: terms.passed[name] for name in guard.OF_DATA})
        return self._log(terms)

    def _watched(self, step: Any, training: bool) -> Any:
        support = " or ".join(dict.fromkeys(each.support for each in self._outputs.likelihoods))
        is_private = not self.jit_compile and self.distribute_strategy.num_replicas_in_sync == 1

        def marked(*arguments: Any) -> Any:
            with setting(_is_private, is_private):
                return step(*arguments)

        return self._guard.watch(marked, support, training)


def _unpacked(batch: Any) -> Batch:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    dense = (
        None if a is None else arrays.map_arrays(arrays.to_tensor, a) for a in (y, sample_weight)
    )
    return Batch(data.to_tensors(x), *dense)


def _refuse_shared_statistics(program: Program, called: list[str]) -> None:
    """Each member would train on batch statistics of its own, and predict with their average."""
    layers = {place: layer for layer, place in reversed(structure.walk(program.net).items())}
    split = {id(weight.target) for weight in program.own.values() if weight.members}
    in_order = (layers[place] for place in called)
    for layer in itertools.dropwhile(lambda each: not getattr(each, "members", None), in_order):
        is_shared = isinstance(layer, BatchNormalization) and not layer.members
        if isinstance(layer, keras.layers.BatchNormalization):
            is_shared = id(layer.moving_mean) not in split
        if is_shared and layer.trainable:
            rule = (
                f"be {table.members(program.owners)} in '{layer.name}' too, as a "
                "`bayesconv.layers.BatchNormalization`: each member needs statistics of its own"
            )
            raise checks.refuse("members", rule, None)


def _moving(net: Network) -> list[Any]:
    """The variables that a forward pass in training mode may change."""
    frozen = {id(v) for layer in structure.walk(net) if not layer.trainable for v in layer.weights}
    return [variable for variable in net.non_trainable_weights if id(variable) not in frozen]
