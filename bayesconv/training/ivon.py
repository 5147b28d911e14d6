"""Improved variational online Newton (Shen et al. 2024)."""

import math
from typing import Any

import keras
import tensorflow as tf

from bayesconv.interop.internals import variable_index
from bayesconv.network.table import entries
from bayesconv.training.ivon_update import MAX_RENEWAL, Momenta, natural_move, precision_growth
from bayesconv.training.update import TapedStep, UpdateRule
from bayesconv.utils import checks, config
from bayesconv.weights.posteriors import MeanField, Point

# How often the curvature is renewed in the course of a run.
_RENEWALS = 8.0
# The memory of a tensor's mean squared step.
_SIZE_MEMORY = 0.999
# The length of a run, for the one step after which a stream's can be worked out.
_FIRST_GUESS = 1000
# They would act on the scales' gradients too, which stand for curvatures.
_UNSERVED = ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm")


def warmup_steps(length: float | tf.Tensor) -> tf.Tensor:
    """A twentieth of a run. A deep network needs some 300, if the run can spare them."""
    return tf.clip_by_value(300.0, 0.05 * length, 0.4 * length)


@config.register
class IVON(UpdateRule, keras.optimizers.Optimizer):
    """Trains mean-field posteriors by natural gradients, in `BayesianModel.fit`.

    A weight's variance is the inverse of a running estimate of its curvature, and its mean moves in
    proportion to that variance. The first curvature is the one that the posterior's own scale
    implies. The learning rate warms up and then falls to zero along a cosine, over each `fit`.
    Other variables, such as an ordinary layer's, follow their gradient under the same schedule.

    Args:
        learning_rate: At the peak, about how far a step moves a tensor's typical entry, as for
            Adam. A `LearningRateSchedule` replaces the warm-up and the cosine.
        beta_1: The momentum.
        beta_2: The share of the curvature that a step keeps; by default from the run's length.
        steps: The length of the run, in updates, where that is not one call of `fit`.
        name: The optimiser's name.
        **kwargs: Those of any Keras optimiser, apart from clipping and `weight_decay`.

    Raises:
        ValueError: For clipping or `weight_decay`; and in `fit`, for a posterior or an estimator
            that it does not serve.

    References:
        Shen et al. (2024). Variational learning is effective for large deep networks.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> model = bc.BayesianModel(net)
        >>> model.compile(bc.optimizers.IVON(0.1))
        >>> nll = model.fit(x, x[:, 0] > 0, epochs=10, verbose=0).history["nll"]
        >>> nll[-1] < nll[0]
        True
    """

    def __init__(
        self,
        learning_rate: float | keras.optimizers.schedules.LearningRateSchedule = 0.01,
        *,
        beta_1: float = 0.9,
        beta_2: float | None = None,
        steps: int | None = None,
        name: str = "ivon",
        **kwargs: Any,
    ) -> None:
        for option in _UNSERVED:
            if kwargs.get(option) is not None:
                rule = "be None for IVON, which limits its own steps and decays by the prior"
                raise checks.refuse(option, rule, kwargs[option])
        if not callable(learning_rate):
            learning_rate = checks.positive(learning_rate, "learning_rate", or_zero=True)
        super().__init__(learning_rate=learning_rate, name=name, **kwargs)
        self._own_schedule = not callable(learning_rate)
        self.beta_1 = beta_1 if beta_1 == 0 else checks.fraction(beta_1, "beta_1")
        self.beta_2 = None if beta_2 is None else checks.fraction(beta_2, "beta_2")
        self.steps = checks.optional_integer(steps, "steps")
        self._roles = _Roles()

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._first_step = self.add_variable((), dtype="float32", name="first_step")
        self._length = self.add_variable((), dtype="float32", name="length")
        # The curvature needs no variable: a posterior's scale holds it.
        self._momenta, self._sizes = [], []
        for index, variable in enumerate(variables):
            shape = () if variable.name.endswith("_raw_scale") else variable.shape
            self._momenta.append(self.add_variable(shape, dtype=variable.dtype, name=f"m_{index}"))
            self._sizes.append(self.add_variable((), dtype=variable.dtype, name=f"size_{index}"))
        self.plan(0, self.steps or _FIRST_GUESS)

    def plan(self, done: float, length: float) -> None:
        """Lays the schedule over a run. `fit` calls this.

        Args:
            done: The updates that are already made.
            length: All the updates of the run.
        """
        with tf.init_scope():
            self._first_step.assign(tf.cast(self.iterations, tf.float32) - done)
            self._length.assign(float(length))

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [_Planner(self)]

    def check_outside_fit(self) -> None:
        if self.steps is None:
            raise checks.refuse("steps", "be given to IVON where `fit` cannot tell it", None)

    def gradients(
        self, step: TapedStep, optimizer: keras.Optimizer, variables: list[keras.Variable]
    ) -> list[tf.Tensor | None]:
        """The loss's own gradients; for a scale, in units in which they compare two curvatures.

        With `p` the precision that a scale stands for, and `q` this draw's estimate of the
        curvature plus the prior's precision, the gradient by the log-scale is in proportion to
        `q / p - 1`. That ratio is linear in the loss, so Keras can unscale it, and add it up over
        replicas and batches, as it does any gradient.

        Args:
            step: The tape and the loss of one training step.
            optimizer: This optimiser, or the one that wraps it.
            variables: The trainable variables.
        """
        served = _served(step)
        if not optimizer.built:
            optimizer.build(variables)
        gradients = super().gradients(step, optimizer, variables)
        for index, (variable, gradient) in enumerate(zip(variables, gradients, strict=True)):
            if gradient is None:
                continue
            gradients[index] = gradient = tf.convert_to_tensor(gradient)
            if (weight := served.get(id(variable))) is not None:
                is_mean = variable is weight.variables["mean"]
                roles = self._roles.means if is_mean else self._roles.scales
                roles[variable_index(self, variable)] = weight
                if not is_mean:
                    unit = step.kl_factor * weight.posterior.gain / (weight.members or 1)
                    gradients[index] = tf.math.divide_no_nan(
                        gradient, tf.cast(unit, gradient.dtype)
                    )
        return gradients

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        if not (self._roles.means or self._roles.scales):
            raise ValueError(
                "IVON must train a `bayesconv.BayesianModel`, through its `fit`. Received: "
                "gradients from a plain Keras model or a loop of your own"
            )
        index = variable_index(self, variable)
        done = tf.cast(self.iterations, tf.float32) - self._first_step
        cosine = (1 + tf.cos(math.pi * tf.minimum(done / self._length, 1))) / 2
        if index in self._roles.scales:
            renewal = tf.minimum(2 * _RENEWALS * cosine / self._length, MAX_RENEWAL)
            renewal = renewal if self.beta_2 is None else 1 - self.beta_2
            change = tf.cast(renewal, gradient.dtype) * gradient
            log_growth = tf.math.log1p(precision_growth(change))
            self.assign_sub(variable, log_growth / (2 * self._roles.scales[index].posterior.gain))
            return
        if self._own_schedule:
            learning_rate *= tf.minimum((done + 1) / warmup_steps(self._length), 1) * cosine
        move = self._direction(index, gradient)
        self.assign_sub(variable, tf.cast(learning_rate, move.dtype) * move)

    def _direction(self, index: int, gradient: tf.Tensor) -> tf.Tensor:
        """The move of one variable, whose running means it updates."""
        variance = tf.ones([], gradient.dtype)
        if (weight := self._roles.means.get(index)) is not None:
            variance = tf.cast(weight.posterior.variance(weight.params()), gradient.dtype)
            variance = tf.math.divide_no_nan(variance, tf.reduce_mean(variance))
        held, memories = (self._momenta[index], self._sizes[index]), (self.beta_1, _SIZE_MEMORY)
        old = Momenta(*map(tf.convert_to_tensor, held))
        move, new = natural_move(old, gradient, variance, self.iterations + 1, memories)
        for variable, value in zip(held, new, strict=True):
            self.assign(variable, value)
        return move

    def get_config(self) -> dict[str, Any]:
        own = {"beta_1": self.beta_1, "beta_2": self.beta_2, "steps": self.steps}
        return super().get_config() | own


class _Roles:
    """The mean-field weights, by the index of their variables. Keras would track plain dicts."""

    def __init__(self) -> None:
        self.means: dict[int, Any] = {}
        self.scales: dict[int, Any] = {}


def _served(step: TapedStep) -> dict[int, Any]:
    """The mean-field weights by the `id`s of their means and scales. Refuses other random ones."""
    for _, owner in step.owners:
        if (estimator := getattr(owner, "estimator", None)) not in (None, "reparameterization"):
            rule = f"be 'reparameterization' for IVON, in the layer '{owner.name}' too"
            raise checks.refuse("estimator", rule, estimator)
    served: dict[int, Any] = {}
    for key, weight in entries(step.owners).items():
        if isinstance(weight.posterior, MeanField) and weight.posterior.factorized:
            served |= {id(weight.variables[name]): weight for name in ("mean", "raw_scale")}
        elif not isinstance(weight.posterior, Point):
            rule = f"be MeanField or Point for IVON, that of '{key}' too"
            raise checks.refuse("posterior", rule, weight.posterior)
    if not any(weight.variables["raw_scale"].trainable for weight in served.values()):
        raise ValueError(
            "IVON needs a trainable MeanField `posterior`. Received: a network whose random "
            "weights are all Point or frozen"
        )
    return served


class _Planner(keras.callbacks.Callback):
    """Tells the optimiser how long a `fit` is, and how far into it a resumed one begins."""

    def __init__(self, optimizer: IVON) -> None:
        super().__init__()
        self._optimizer, self._epoch, self._is_planned = optimizer, 0, optimizer.steps is not None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.model.kl_weight.numpy() == 0:
            raise checks.refuse("kl_weight", "be positive for IVON, whose scales follow it", 0)
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._is_planned or not self._optimizer.built:
            return
        if not (self.params or {}).get("epochs"):
            # A user's own `CallbackList` need not know the length of the run.
            self._optimizer.check_outside_fit()
        batches = self.params.get("steps")
        if not (batches or batch):
            return
        if not batches:
            # A stream of unknown length: the batches so far tell how many the dataset fills.
            (seen,) = (metric.count for metric in self.model.metrics if metric.name == "nll")
            batches = math.ceil(self.model.dataset_size * batch / float(seen.numpy()))
        updates = 1 / (self._optimizer.gradient_accumulation_steps or 1)
        done = self._epoch * batches + batch
        self._optimizer.plan(done * updates, self.params["epochs"] * batches * updates)
        self._is_planned = True
