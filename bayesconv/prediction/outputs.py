"""Pairs a network's outputs with their likelihoods."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.layers.base import fold, unfold
from bayesconv.likelihoods import Categorical, Likelihood
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.classification import Classification
from bayesconv.ops.axes import shape_of
from bayesconv.runtime.tracing import Trace, example_bytes
from bayesconv.utils import checks
from bayesconv.utils.types import Network


class Outputs:
    """A network's likelihood, or its dict or list of them, seen as a flat list."""

    def __init__(self, net: Network, likelihood: Any) -> None:
        self._net = net
        self.single = isinstance(likelihood, Likelihood)
        self._names = list(likelihood) if isinstance(likelihood, Mapping) else None
        self.likelihoods: list[Likelihood] = (
            [likelihood] if self.single else [likelihood[k] for k in self._keys(likelihood)]
        )

    def _keys(self, likelihood: Any) -> Any:
        return self._names or range(len(likelihood))

    def flat(self, values: Any, name: str = "the network's outputs") -> list[Any]:
        """Outputs, targets or weights in the order of `likelihoods`."""
        count = len(self.likelihoods)
        if values is None:
            return [None] * count
        if self._names and isinstance(values, Mapping):
            if set(values) == set(self._names) or name == "sample_weight":
                return [values.get(key) for key in self._names]
        elif len(leaves := keras.tree.flatten(values)) == count:
            order = list(getattr(self._net, "output_names", None) or [])
            if self._names is None or count == 1:
                return leaves
            if sorted(order) == sorted(self._names):
                return [leaves[order.index(key)] for key in self._names]
        elif name == "sample_weight" and len(leaves) == 1:
            return leaves * count
        got = sorted(values) if isinstance(values, Mapping) else len(keras.tree.flatten(values))
        raise ValueError(
            f"`likelihood` must have one entry for each of {name}, under the same names. "
            f"Received: likelihoods {self._names or count} for {got}"
        )

    def order(self, y: Any) -> list[int]:
        """For each likelihood, the index of its output among the leaves of `y`."""
        indices = list(range(len(keras.tree.flatten(y))))
        return self.flat(keras.tree.pack_sequence_as(y, indices))

    def named(self, values: list[dict[str, Any]]) -> dict[str, Any]:
        """One dict from one per likelihood. Among several, keys begin with the output's name."""
        prefixes = [""] if self.single else [f"{key}_" for key in self._keys(values)]
        pairs = zip(prefixes, values, strict=True)
        return {prefix + key: value for prefix, each in pairs for key, value in each.items()}

    def pack(self, values: list[Any]) -> Any:
        """One value per likelihood, in the structure that the user gave."""
        if self._names:
            return dict(zip(self._names, values, strict=True))
        return values[0] if self.single else values

    def check(self, trace: Trace) -> None:
        """Refuses a network that ends in a softmax, or the like, where logits are expected."""
        for likelihood, op in zip(self.likelihoods, self.flat(trace.last_ops), strict=True):
            if op in likelihood.refused_ops:
                raise ValueError(
                    f"The {type(likelihood).__name__} likelihood applies its own link, so the "
                    "network must end in logits: drop its last activation, or use `convert(model, "
                    f"logits=True)`. Received: a network that ends in {op.lower()}"
                )

    def parameters(self, outputs: Any, temperature: float = 1.0) -> list[tf.Tensor]:
        """Outputs `[draws, n, ...]` as each likelihood's `[draws, n] + elements + [p]`."""
        params = [
            unfold(likelihood.parameters(widen(fold(output))), shape_of(output)[0])
            for likelihood, output in zip(self.likelihoods, self.flat(outputs), strict=True)
        ]
        if checks.positive(temperature, "temperature") == 1:
            return params
        logits = [isinstance(likelihood, Classification) for likelihood in self.likelihoods]
        if not any(logits):
            raise checks.refuse("temperature", "be 1 without logits to scale", temperature)
        return [p / temperature if scaled else p for p, scaled in zip(params, logits, strict=True)]

    def observe(self, params: list[tf.Tensor], y: Any, sample_weight: Any = None) -> list[Observed]:
        """Each likelihood's targets."""
        if y is None:
            raise ValueError("`y` must hold the targets. Received: y=None")
        given = self.flat(y, "the targets `y`"), self.flat(sample_weight, "sample_weight")
        return [
            likelihood.observe(target, p[0], weight)
            for likelihood, p, target, weight in zip(self.likelihoods, params, *given, strict=True)
        ]

    @property
    def ignores_labels(self) -> bool:
        return any(likelihood.ignore_label is not None for likelihood in self.likelihoods)

    def for_keras(self, y: Any, observed: list[Observed]) -> tuple[Any, Any]:
        """Targets and sample weights with which Keras's losses and metrics skip ignored labels."""
        targets, weights = [], []
        for likelihood, target, seen in zip(
            self.likelihoods, self.flat(y, "`y`"), observed, strict=True
        ):
            target = widen(target)
            targets.append(tf.where(likelihood.is_ignored(target), tf.zeros_like(target), target))
            # Keras scores a position's channels together, so it counts only if they all do.
            per_channel = not isinstance(likelihood, Categorical) and seen.weights.shape.rank > 1
            weights.append(
                tf.reduce_min(seen.weights, likelihood.axis) if per_channel else seen.weights
            )
        return self.pack(targets), self.pack(weights)

    def log_likelihood(
        self,
        params: list[tf.Tensor],
        observed: list[Observed],
        class_weights: Any = None,
        mixes: bool = False,
    ) -> tf.Tensor:
        """`[draws, n]`: weighted, and summed over each example's elements and outputs.

        With `mixes`, `[1, n]`: each element is scored under the mixture of the draws.
        """
        total = 0
        for likelihood, p, seen in zip(self.likelihoods, params, observed, strict=True):
            terms = likelihood.log_prob(p, seen.values)
            if mixes:
                draws = tf.cast(tf.shape(terms)[0], terms.dtype)
                terms = tf.reduce_logsumexp(terms, 0, keepdims=True) - tf.math.log(draws)
            terms *= likelihood.training_weights(seen, class_weights)
            total += tf.reduce_sum(terms, list(range(2, terms.shape.rank)))
        return total

    def check_targets(self, trace: Trace, y: Any, sample_weight: Any = None) -> None:
        """Refuses arrays of targets that have the wrong shape or impossible values."""
        self.check(trace)
        specs = self.flat(trace.outputs)
        given = self.flat(y, "the targets `y`"), self.flat(sample_weight, "sample_weight")
        for likelihood, spec, target, weight in zip(self.likelihoods, specs, *given, strict=True):
            if None in spec.shape[1:]:
                continue
            step = max(1, 2**24 // example_bytes(spec))
            for start in range(0, len(target), step):
                part = np.asarray(target[start : start + step])
                params = likelihood.parameters(tf.zeros([len(part), *spec.shape[1:]]))
                mask = None if weight is None else np.asarray(weight[start : start + step])
                checked(likelihood, part, params, mask, start)


def widen(x: tf.Tensor) -> tf.Tensor:
    """`x` in at least float32."""
    return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)


def check_sample_weight(weights: Any) -> None:
    weights = np.asarray(weights, "float64")
    if not np.all(valid := np.isfinite(weights) & (weights >= 0)):
        raise checks.refuse("sample_weight", "be finite and at least 0", weights[~valid][0].item())


def checked(
    likelihood: Likelihood, y: Any, params: tf.Tensor, mask: Any = None, offset: int = 0
) -> Observed:
    """`likelihood.observe` on values that are at hand, with an error for an impossible target."""
    y = np.asarray(y)
    if y.dtype.kind not in "biuf":
        raise ValueError(f"`y` must be numeric. Received: y.dtype={y.dtype}")
    if mask is not None:
        check_sample_weight(mask)
    observed = likelihood.observe(y, params, mask)
    if not np.all(observed.valid):
        row = int(np.argwhere(~np.asarray(observed.valid))[0, 0])
        values = np.array2string(np.unique(y[row]), threshold=8)
        raise ValueError(
            f"`y` must {likelihood.support}. Received: {values} in example {row + offset}, "
            f"for parameters of shape {tuple(params.shape[1:])}"
        )
    return observed
