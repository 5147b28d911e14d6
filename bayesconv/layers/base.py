"""What all our layers share: they run under the draws of the pass in progress, all at once."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.layers.owner import WeightOwner
from bayesconv.ops.axes import Size, shape_of
from bayesconv.utils import arrays, checks, limits, versions
from bayesconv.utils.types import Distribution, Params
from bayesconv.weights.current_pass import Pass, current_pass
from bayesconv.weights.noise import as_seed
from bayesconv.weights.posteriors import Posterior
from bayesconv.weights.priors import Prior
from bayesconv.weights.random_weight import RandomWeight, initial_values
from bayesconv.weights.spec import WeightSpec

# Keras's `<weight>_initializer`, `<weight>_regularizer` and `<weight>_constraint` arguments.
_OPTIONS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


def batch_shape(shape: int | Sequence[int]) -> list[int]:
    """A number of draws, or a shape of them, as a list."""
    sizes = list(shape) if isinstance(shape, Sequence | tf.TensorShape) else [shape]
    if not all(checks.is_integer(size) and size >= 1 for size in sizes):
        raise checks.refuse("shape", "be a number of draws or a tuple of them, each >= 1", shape)
    limits.draws(math.prod(map(int, sizes)), "shape")
    return [int(size) for size in sizes]


class RandomLayer(WeightOwner):
    """A layer whose weights come from the pass in progress, or else from a fresh draw."""

    # The constructor's arguments that the config saves: Keras's objects, and plain values.
    option_names: tuple[str, ...] = ()
    setting_names: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        homes = {name: _OPTIONS[name.rpartition("_")[2]] for name in self.option_names}
        # An initializer takes its seed here, before the layer takes its own.
        options = {name: homes[name].get(versions.readable(kwargs.pop(name))) for name in homes}
        super().__init__(**kwargs)
        for name, value in options.items():
            setattr(self, name, value)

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
        weight = RandomWeight(spec, posterior, prior, self.members)
        starts = initial_values(initializer, spec, self.members or 1)
        weight.create(self.add_weight, starts, trainable)
        self.hold(name, weight, regularizer, constraint)

    def _draw(self, seed: tf.Tensor, count: Size) -> Params:
        return {name: w.draw(seed, name, 0, count) for name, w in self.random_weights.items()}

    def weights_in(self, current: Pass) -> Params:
        """This layer's weights in a pass, by name."""
        return {name: current.read(weight) for name, weight in self.random_weights.items()}

    def require_built(self) -> None:
        if not self.built:
            raise ValueError(
                f"Layer '{self.name}' has no weights yet: call it, or its `build`, first."
            )

    def draw_weights(self, shape: int | Sequence[int], seed: int | None = None) -> Params:
        """Draws a batch of this layer's weights.

        Args:
            shape: The number of draws, or their batch shape.
            seed: Fixes them; by default they follow the layer's own seed.

        Returns:
            Each weight by name, as `shape + weight shape`.
        """
        self.require_built()
        sizes = batch_shape(shape)
        seed = self.next_seed() if seed is None else as_seed(seed)
        drawn = self._draw(seed, math.prod(sizes))
        return {name: tf.reshape(w, [*sizes, *w.shape[1:]]) for name, w in drawn.items()}

    @property
    def posteriors(self) -> dict[str, Distribution]:
        """Each weight's posterior as a TFP distribution. Members are its batch axis."""
        self.require_built()
        return {
            name: w.posterior.distribution(w.params()) for name, w in self.random_weights.items()
        }

    @property
    def priors(self) -> dict[str, Distribution]:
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
        return self.run_in_pass(inputs, training)

    def rematerialized_call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Opts out of a `keras.RematScope`, which would run the layer again under another draw."""
        return fn

    def run_in_pass(self, x: tf.Tensor, training: bool | None, **kwargs: Any) -> tf.Tensor:
        current, own = current_pass.get(), self.random_weights.values()
        x, given, training = arrays.to_tensor(x), training, bool(training)
        if current is None:
            self.check_direct_call(x.shape[0], given)
            seed, count = self.next_seed(), self.members or 1
            drawn = dict(zip(own, self._draw(seed, count).values(), strict=True))
            seeds = dict.fromkeys(own, seed) if training else {}
            current = Pass(drawn, count, seeds=seeds, updates=True, needs_gradients=training)
            if count > 1:
                return self._run_interleaved(x, current, training)
        elif not all(weight in current.weights for weight in own):
            raise ValueError(
                f"Layer '{self.name}' was called but has no weights in this pass. Build it first, "
                "and keep it in an attribute of its parent (a list or dict will do)."
            )
        return self.run(x, current, training, **kwargs)

    def _run_interleaved(self, x: tf.Tensor, current: Pass, training: bool) -> tf.Tensor:
        """Deals the examples to the members in turn, so that layers with no pass agree."""

        def swap(values: tf.Tensor, outer: Size, inner: Size) -> tf.Tensor:
            rest = shape_of(values)[1:]
            values = tf.reshape(values, [outer, inner, *rest])
            values = tf.transpose(values, [1, 0, *range(2, len(rest) + 2)])
            return tf.reshape(values, [outer * inner, *rest])

        n, members = shape_of(x)[0], current.draws
        rows = (n + members - 1) // members
        x = tf.pad(x, [(0, rows * members - n), *[(0, 0)] * (x.shape.rank - 1)])
        return swap(self.run(swap(x, rows, members), current, training), members, rows)[:n]

    def get_config(self) -> dict[str, Any]:
        homes = {name: _OPTIONS[name.rpartition("_")[2]] for name in self.option_names}
        settings = {name: home.serialize(getattr(self, name)) for name, home in homes.items()}
        settings |= {name: getattr(self, name) for name in self.setting_names}
        return super().get_config() | settings | self.owner_config()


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
    """A constructor's `locals()`, less its `own` arguments, to pass to its base class.

    Each layer spells out its namesake's signature, so that arguments can be given by position.
    """
    skipped = ("self", "__class__", "kwargs", *own)
    return {name: value for name, value in scope.items() if name not in skipped} | scope["kwargs"]


def refuse_options(kwargs: dict[str, Any], *names: str) -> None:
    """Removes options of a Keras namesake that have no counterpart here, if they are off."""
    for name in names:
        if value := kwargs.pop(name, None):
            raise checks.refuse(name, "be off: bayesconv's layer does not support it", value)
