"""One random weight: its posterior, its prior and their variables."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, cast

import keras
import tensorflow as tf

from bayesconv.interop.copying import SharedWithVariables
from bayesconv.ops.axes import Size, shape_of, static
from bayesconv.utils.types import Params
from bayesconv.weights.noise import Noise, is_compiled
from bayesconv.weights.posteriors import MeanField, Point, Posterior
from bayesconv.weights.priors import Prior
from bayesconv.weights.spec import WeightSpec
from bayesconv.weights.units import Units


class RandomWeight(SharedWithVariables):
    """Ties private copies of a posterior and a prior to variables of a layer.

    With `members`, every variable has a leading axis of that size. A weight with no prior, such as
    a batch statistic, adds no KL.

    Attributes:
        target: The ordinary variable for which this weight's draws stand in. None for a weight of
            one of our layers, which asks for its draws itself.
        units: Set by `create`, for a weight with a prior.
    """

    units: Units

    def __init__(
        self,
        spec: WeightSpec,
        posterior: Posterior,
        prior: Prior | None,
        members: int | None = None,
        target: keras.Variable | None = None,
    ) -> None:
        self.spec, self.members, self.target = spec, members, target
        self.posterior, self.prior = copy.copy(posterior), copy.copy(prior)
        self.posterior.spec = spec
        self.variables: dict[str, keras.Variable] = {}
        if self.prior is not None:
            self.prior.spec, self.prior.params = spec, {}

    @property
    def home(self) -> keras.Variable:
        """The variable that an ordinary layer would have in this weight's place."""
        return self.variables["mean"] if self.target is None else self.target

    def _initial_values(self, part: Posterior | Prior, starts: list[tf.Tensor]) -> Params:
        built = [part.build(tf.cast(start, self.spec.dtype)) for start in starts]
        values = {
            name: tf.stack([tf.convert_to_tensor(b[name], self.spec.dtype) for b in built])
            for name in built[0]
        }
        return values if self.members else {name: value[0] for name, value in values.items()}

    def _parts(self) -> list[tuple[str, Any, dict[str, keras.Variable]]]:
        """The prefix of each part's variable names, the part, and where its variables are kept."""
        parts: list[Any] = [(self.spec.name, self.posterior, self.variables)]
        if self.prior is not None:
            parts.append((f"{self.spec.name}_prior", self.prior, self.prior.params))
        return parts

    def create(
        self, add_weight: Callable[..., keras.Variable], starts: list[Any], trainable: bool
    ) -> None:
        """Makes the variables through a layer's `add_weight`, from one start per member.

        Without members, the `target` itself serves as the mean.
        """
        if self.prior is not None:
            self.units = self.posterior.units = self.prior.units = Units()
        for prefix, part, variables in self._parts():
            with tf.init_scope():
                values = self._initial_values(part, starts)
            for name, value in values.items():
                is_mean = part is self.posterior and name == "mean"
                if is_mean and self.target is not None and not self.members:
                    self.target.assign(value)
                    variables[name] = self.target
                    continue
                variables[name] = add_weight(
                    name=f"{prefix}_{name}",
                    shape=tuple(value.shape),
                    dtype=self.spec.dtype,
                    initializer=lambda shape, dtype=None, value=value: value,
                    trainable=trainable and name not in part.fixed,
                    autocast=False,
                )
        if "mean" not in self.variables:
            raise ValueError(
                f"`build` of a posterior must return a 'mean'. Received: {list(self.variables)} "
                f"from {type(self.posterior).__name__}"
            )

    def restart(self, starts: list[Any]) -> None:
        """Sets all the variables as if the initialiser had given `starts`, one per member."""
        for _, part, variables in self._parts():
            for name, value in self._initial_values(part, starts).items():
                variables[name].assign(value)

    def with_prior(self, prior: Prior) -> "RandomWeight":
        """This weight under another prior. Any parameters that the prior builds are constants."""
        new = RandomWeight(self.spec, self.posterior, prior, self.members, self.target)
        new.variables, own = self.variables, cast(Prior, new.prior)
        mean = self.posterior.mean(self.params())
        built = new._initial_values(own, tf.unstack(mean) if self.members else [mean])
        own.params = getattr(prior, "params", built)
        return new

    def all_variables(self) -> list[keras.Variable]:
        """The posterior's variables, then the prior's."""
        return [variable for _, _, variables in self._parts() for variable in variables.values()]

    def own_variables(self) -> list[keras.Variable]:
        """The variables that `create` made."""
        return [variable for variable in self.all_variables() if variable is not self.target]

    def set_trainable(self, trainable: bool) -> None:
        """Frees or freezes all the variables that training may move."""
        for _, part, variables in self._parts():
            for name, variable in variables.items():
                if variable.trainable != (wanted := trainable and name not in part.fixed):
                    variable.trainable = wanted

    def narrow(self, factor: float | tf.Tensor) -> None:
        """Multiplies each entry's standard deviation by `factor`."""
        for name, value in self.posterior.narrowed(self.params(), factor).items():
            self.variables[name].assign(value)

    def store(self, per_draw: tf.Tensor) -> None:
        """Sets a statistic to the mean of its draws' values; each member's to that of its own."""
        mean = self.variables["mean"]
        if self.prior is not None:
            raise ValueError(
                "A layer must not assign to a variable that is random, as `SpectralNormalization` "
                "does: leave that layer out, through `layers=` of `convert`. Received: an "
                f"assignment to '{mean.path}'"
            )
        mean.assign(tf.reduce_mean(tf.reshape(per_draw, [-1, *mean.shape]), 0))

    def params(self) -> Params:
        """The posterior's current parameters. Later assignments do not change them."""
        values = {name: tf.convert_to_tensor(v) for name, v in self.variables.items()}
        # Only a target can be of a narrower type.
        return values | {"mean": tf.cast(values["mean"], self.spec.dtype)}

    def draw(
        self, seed: tf.Tensor, key: str, start: Size, count: Size, params: Params | None = None
    ) -> tf.Tensor:
        """Draws `start` to `start + count`, as `[count] + shape`."""
        noise = Noise(seed, key, start, count, self.spec.dtype)
        return self.posterior.draw(params or self.params(), noise)

    def is_drawn_in_place(self, seed: tf.Tensor) -> bool:
        """Whether `draw` is known to need no more memory than its result."""
        is_simple = type(self.posterior) in (Point, MeanField) and not self.members
        return is_simple and is_compiled(seed, self.spec.dtype)

    def kl(self, seed: tf.Tensor, key: str, pull: tf.Tensor | None = None) -> tf.Tensor:
        """The KL divergence from the prior, which must exist; with members, the mean of theirs.

        `pull` changes its gradient and not its value: see `Posterior.pulled`.
        """
        count = self.members or 1
        noise = Noise(seed, f"{key}/kl", 0, count, self.spec.dtype)
        params = self.params() if pull is None else self.posterior.pulled(self.params(), pull)
        return self.posterior.kl(params, cast(Prior, self.prior), noise) / count


# A network's random weights by key.
Table = Mapping[str, RandomWeight]


def initial_values(initializer: Any, spec: WeightSpec, count: int) -> list[tf.Tensor]:
    """`count` independent starts. A Keras initialiser repeats itself, even without a seed."""
    settings = initializer.get_config() if hasattr(initializer, "get_config") else {}
    each = [initializer] * count
    if "seed" in settings:
        seed = settings["seed"]
        seeds = [seed + i if isinstance(seed, int) else None for i in range(1, count)]
        each[1:] = (type(initializer).from_config(settings | {"seed": s}) for s in seeds)
    with tf.init_scope():
        return [initialize(spec.shape, dtype=spec.dtype) for initialize in each]


def check_weights(weights: Mapping[str, Any], expected: Table) -> tuple[Params, list[Size]]:
    """A user's weights as tensors, and the batch shape that they share."""
    if not isinstance(weights, Mapping) or set(weights) != set(expected):
        got = sorted(weights) if isinstance(weights, Mapping) else type(weights).__name__
        raise ValueError(f"`weights` must have the keys {sorted(expected)}. Received: {got}")
    tensors: Params = {}
    batch: list[Size] = []
    for key, weight in expected.items():
        shape = weight.spec.shape
        value = tf.cast(
            tf.convert_to_tensor(weights[key], dtype_hint=weight.spec.dtype), weight.spec.dtype
        )
        if not tensors:
            batch = shape_of(value)[: max(value.shape.rank - len(shape), 0)]
        if not value.shape.is_compatible_with([*static(batch), *shape]):
            raise ValueError(
                f"`weights[{key!r}]` must have the shape {shape} after a batch shape that all the "
                f"weights share, here {tuple(static(batch))}. Received: shape {value.shape}"
            )
        tensors[key] = tf.ensure_shape(value, [*static(batch), *shape])
    return tensors, batch
