"""What all our layers share: weights that are drawn, a KL in `losses`, and saving."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.ops.axes import Size, shape_of
from bayesconv.utils import checks, config
from bayesconv.weights import current_pass as context
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.kl_scale import KLScale
from bayesconv.weights.noise import as_seed, hash_name
from bayesconv.weights.posteriors import Posterior
from bayesconv.weights.priors import FromTFP, Prior
from bayesconv.weights.random_weight import RandomWeight
from bayesconv.weights.spec import Params, WeightSpec

# Keras's `<weight>_initializer`, `<weight>_regularizer` and `<weight>_constraint` arguments.
_OPTIONS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


def batch_shape(shape: Any) -> list[int]:
    """A number of draws, or a shape of them, as a list."""
    sizes = list(shape) if isinstance(shape, Sequence | tf.TensorShape) else [shape]
    if not all(checks.is_integer(size) and size >= 1 for size in sizes):
        raise checks.refuse("shape", "be a number of draws or a tuple of them, each >= 1", shape)
    return [int(size) for size in sizes]


class RandomLayer(keras.layers.Layer):
    """A layer whose weights come from the pass in progress, or else from a fresh draw."""

    def __init__(
        self, *, members: int | None = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        config.check_format(kwargs.pop("format_version", config.FORMAT_VERSION))
        scaling = kwargs.pop("kl_scaling", None)
        options = {
            name: _OPTIONS[name.rpartition("_")[2]].get(kwargs.pop(name))
            for name in self.option_names
        }
        super().__init__(**kwargs)
        for name, value in options.items():
            setattr(self, name, value)
        self.members = checks.optional_integer(members, "members")
        self.seed = checks.optional_integer(seed, "seed", 0)
        self.seed_generator = keras.random.SeedGenerator(None if seed is None else seed % 2**31)
        self.random_weights: dict[str, RandomWeight] = {}
        self.kl_scale = KLScale()
        self.place = ""
        self._prior_variables: list[keras.Variable] = []
        if scaling is not None:
            self.set_scaling(**scaling)

    option_names: tuple[str, ...] = ()

    def set_scaling(self, dataset_size: int, elements_per_example: int, place: str) -> None:
        """Readies the layer for plain Keras training. `place` parts layers with equal seeds."""
        self.kl_scale.set(dataset_size, elements_per_example)
        self.place = place

    def option_prefix(self, name: str) -> str:
        """How the arguments that belong to weight `name` begin."""
        return name.removesuffix("_kernel")

    def add_random_weight(
        self,
        name: str,
        shape: Sequence[int],
        posterior: Posterior,
        prior: Prior | None,
        fan_in: int = 1,
        trainable: bool = True,
    ) -> None:
        """Adds a weight, with the initialiser, regulariser and constraint named after it."""
        dtype = "float64" if self.variable_dtype == "float64" else "float32"
        spec = WeightSpec(name, tuple(shape), dtype, fan_in)
        initializer, regularizer, constraint = (
            getattr(self, f"{self.option_prefix(name)}_{option}", None) for option in _OPTIONS
        )
        weight = self.random_weights[name] = RandomWeight(spec, posterior, prior, self.members)
        weight.create(self.add_weight, initializer, trainable)
        mean = weight.variables["mean"]
        if regularizer is not None or prior is not None:
            mean.regularizer = _Penalty(self, weight, regularizer)
        if constraint is not None:
            mean.constraint = _PerMember(constraint) if self.members else constraint
        if isinstance(prior, FromTFP):
            known = self._prior_variables
            known.extend([v for v in prior.variables if not any(v is k for k in known)])

    def next_seed(self, place: str | None = None) -> tf.Tensor:
        """A new seed, which differs by replica and by the layer's place in its network."""
        base, count = tf.unstack(tf.cast(self.seed_generator.next(), tf.int64))
        replica = tf.distribute.get_replica_context()
        if replica is not None:
            base += tf.cast(replica.replica_id_in_sync_group, tf.int64) * 1_000_003
        return tf.bitwise.bitwise_xor(base * 2**32 + count, hash_name(place or self.place))

    def draw(self, seed: tf.Tensor, place: str, start: Size, count: Size) -> Params:
        """Draws `start` to `start + count` of each weight, for the layer at `place`."""
        return {
            name: weight.draw(seed, place + name, start, count)
            for name, weight in self.random_weights.items()
        }

    def require_built(self) -> None:
        if not self.built:
            raise ValueError(
                f"Layer '{self.name}' has no weights yet: call it, or its `build`, first."
            )

    def draw_weights(self, shape: Any, seed: int | None = None) -> Params:
        """Draws of each weight by name, as `shape + weight shape`."""
        self.require_built()
        sizes = batch_shape(shape)
        seed = self.next_seed() if seed is None else as_seed(seed)
        drawn = self.draw(seed, "", 0, math.prod(sizes))
        return {name: tf.reshape(w, [*sizes, *w.shape[1:]]) for name, w in drawn.items()}

    @property
    def posteriors(self) -> dict[str, Any]:
        """Each weight's posterior as a TFP distribution. Members are its batch axis."""
        self.require_built()
        return {
            name: w.posterior.distribution(w.params()) for name, w in self.random_weights.items()
        }

    @property
    def priors(self) -> dict[str, Any]:
        """Each weight's prior as a TFP distribution."""
        self.require_built()
        return {
            name: weight.prior.distribution([self.members] if self.members else [])
            for name, weight in self.random_weights.items()
            if weight.prior is not None
        }

    def __dir__(self) -> list[str]:
        # Keras reads every attribute when it saves, and these would import TFP.
        hidden = {"posteriors", "priors", "kernel_posterior", "kernel_prior", "kernel_names"}
        return [name for name in super().__dir__() if name not in hidden]

    def run(self, x: tf.Tensor, current: Pass, training: bool, **kwargs: Any) -> tf.Tensor:
        """The layer's output under `current`, whose draws are folded into the first axis of `x`."""
        raise NotImplementedError

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.run_in_pass(inputs, bool(training))

    def run_in_pass(self, x: tf.Tensor, training: bool, **kwargs: Any) -> tf.Tensor:
        current = context.current_pass.get()
        if current is None:
            seed, count = self.next_seed(), self.members or 1
            seeds = {self: seed} if training else {}
            current = Pass({self: self.draw(seed, "", 0, count)}, count, seeds, updates=True)
            if count > 1:
                return self._run_interleaved(x, current, training)
        elif self not in current.weights:
            raise ValueError(
                f"Layer '{self.name}' was called but has no weights in this pass. Build it first, "
                "and keep it in an attribute of its parent (a list or dict will do)."
            )
        if current.inputs is not None:
            current.inputs.setdefault(self, []).append(x)
        return self.run(x, current, training, **kwargs)

    def _run_interleaved(self, x: tf.Tensor, current: Pass, training: bool) -> tf.Tensor:
        """Gives example `j` to member `j mod E`: the one rule on which lone layers all agree."""

        def swap(values: tf.Tensor, outer: Size, inner: Size) -> tf.Tensor:
            rest = shape_of(values)[1:]
            values = tf.reshape(values, [outer, inner, *rest])
            values = tf.transpose(values, [1, 0, *range(2, len(rest) + 2)])
            return tf.reshape(values, [outer * inner, *rest])

        n, members = shape_of(x)[0], current.draws
        rows = (n + members - 1) // members
        x = tf.pad(x, [(0, rows * members - n)] + [(0, 0)] * (x.shape.rank - 1))
        return swap(self.run(swap(x, rows, members), current, training), members, rows)[:n]

    def variables_by_name(self) -> dict[str, keras.Variable]:
        own = [v for v in self.weights if not any(v is p for p in self._prior_variables)]
        shared = {f"tfp_prior_{i}": v for i, v in enumerate(self._prior_variables)}
        return {variable.name: variable for variable in own} | shared

    def save_own_variables(self, store: Any) -> None:
        # By name, so that the order in which variables are made is no part of the format.
        for name, variable in self.variables_by_name().items():
            store[name] = variable

    def load_own_variables(self, store: Any) -> None:
        variables, saved = self.variables_by_name(), sorted(store.keys())
        if sorted(variables) != saved:
            raise ValueError(
                f"Layer '{self.name}' has the variables {sorted(variables)}, and the file must "
                f"have the same: is the layer built, with the same posterior? Received: {saved}"
            )
        for name, variable in variables.items():
            variable.assign(store[name])

    def get_config(self) -> dict[str, Any]:
        settings = {
            name: _OPTIONS[name.rpartition("_")[2]].serialize(getattr(self, name))
            for name in self.option_names
        }
        if self.kl_scale.dataset_size is not None:
            settings["kl_scaling"] = {
                "dataset_size": self.kl_scale.dataset_size,
                "elements_per_example": self.kl_scale.elements_per_example,
                "place": self.place,
            }
        settings |= {"members": self.members, "seed": self.seed}
        return super().get_config() | settings | {"format_version": config.FORMAT_VERSION}


class _Penalty(keras.regularizers.Regularizer):
    """A weight's scaled KL, plus the user's regulariser on its mean.

    Unlike `add_loss`, a regulariser counts once for a shared layer and runs outside autocasting.
    """

    def __init__(self, layer: RandomLayer, weight: RandomWeight, regularizer: Any) -> None:
        self._layer, self._weight, self._regularizer = layer, weight, regularizer

    def __call__(self, mean: Any) -> tf.Tensor:
        layer, weight = self._layer, self._weight
        total = tf.zeros([], weight.spec.dtype)
        if self._regularizer is not None:
            means = tf.unstack(tf.convert_to_tensor(mean)) if weight.members else [mean]
            total += tf.cast(sum(map(self._regularizer, means)), total.dtype) / len(means)
        if weight.prior is None or not context.kl_in_losses.get():
            return total
        if layer.kl_scale.dataset_size is None:
            raise ValueError(
                f"The KL of layer '{layer.name}' cannot enter a loss before the size of the "
                "training data is known. Call `bayesconv.set_dataset_size(network, n)`, or train "
                "through `bayesconv.BayesianModel`."
            )
        kl = weight.kl(layer.next_seed(), weight.spec.name)
        return total + layer.kl_scale.warmed(layer.kl_scale.per_example(kl))


class _PerMember(keras.constraints.Constraint):
    """Applies a constraint, whose axes refer to one weight, to each member's."""

    def __init__(self, constraint: Any) -> None:
        self._constraint = constraint

    def __call__(self, means: Any) -> tf.Tensor:
        return tf.stack([self._constraint(m) for m in tf.unstack(tf.convert_to_tensor(means))])


def option_names(*weights: str) -> tuple[str, ...]:
    """The names of the initialiser, regulariser and constraint arguments of `weights`."""
    return tuple(f"{weight}_{option}" for weight in weights for option in _OPTIONS)


def unfold(x: tf.Tensor, draws: Size) -> tf.Tensor:
    """`[draws * n, ...]` as `[draws, n, ...]`."""
    size, *rest = shape_of(x)
    return tf.reshape(x, [draws, size // draws, *rest])


def fold(x: tf.Tensor) -> tf.Tensor:
    """`[draws, n, ...]` as `[draws * n, ...]`."""
    draws, size, *rest = shape_of(x)
    return tf.reshape(x, [draws * size, *rest])


def arguments(scope: dict[str, Any], *own: str) -> dict[str, Any]:
    """A constructor's `locals()`, less those that it keeps, for its base class.

    Each layer spells out its namesake's signature, so that arguments can be given by position.
    """
    skipped = ("self", "__class__", "kwargs", *own)
    return {name: value for name, value in scope.items() if name not in skipped} | scope["kwargs"]


def refuse_options(kwargs: dict[str, Any], *names: str) -> None:
    """Removes options of a Keras namesake that have no counterpart here, if they are off."""
    for name in names:
        if value := kwargs.pop(name, None):
            raise checks.refuse(name, "be off: bayesconv's layer does not support it", value)
