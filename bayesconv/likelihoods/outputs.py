"""Pairs a network's outputs with their likelihoods."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.layers import masks
from bayesconv.likelihoods.base import Likelihood, Observed
from bayesconv.utils import arrays, checks, data
from bayesconv.utils.types import Network

# The keys that lead to one array in a structure.
Label = tuple[Any, ...]


class Heads(NamedTuple):
    """Each output's spec, the type of its last op, and whether its channels are first."""

    specs: Any
    last_ops: Any
    channels_first: Any


class Outputs:
    """A network's likelihood, or its dict or list of them, seen as a flat list."""

    def __init__(self, net: Network | None, likelihood: Any) -> None:
        self.net = net
        self.single = isinstance(likelihood, Likelihood)
        self._names = list(likelihood) if isinstance(likelihood, Mapping) else None
        self.likelihoods: list[Likelihood] = self.unpack(likelihood)
        # The network's outputs, in their structure, once `check` has seen them.
        self._specs: Any = None

    def _keys(self, likelihood: Any) -> Any:
        return self._names or range(len(likelihood))

    def _indices(self, labels: list[Label]) -> list[int] | None:
        """Which of the network's outputs each label names, by its key or by its layer's name."""
        by_layer = [(name,) for name in getattr(self.net, "output_names", None) or []]
        for known in (_labels(self._specs), by_layer):
            if set(labels) <= set(known) and len(set(known)) == len(self.likelihoods):
                return [known.index(label) for label in labels]
        return None

    def flat(self, values: Any, name: str = "the network's outputs") -> list[Any]:
        """Outputs, targets or weights in the order of `likelihoods`.

        A dict is matched by name, and a list is in the order of the network's outputs. Sample
        weights and losses may leave outputs out, or be one for all.
        """
        count, leaves = len(self.likelihoods), keras.tree.flatten(values)
        is_named, is_partial = isinstance(values, Mapping), name in ("sample_weight", "loss")
        if values is None or (len(leaves) == 1 and (count == 1 or (is_partial and not is_named))):
            return leaves * count
        if len(leaves) == count or (is_partial and is_named):
            if is_named and self._names and set(values) <= set(self._names):
                return [values.get(key) for key in self._names]
            theirs = self._indices(_labels(values)) if is_named else range(count)
            ours = self._indices([(key,) for key in self._names]) if self._names else range(count)
            if theirs is not None and ours is not None:
                return list(map(dict(zip(theirs, leaves, strict=True)).get, ours))
        known: Any = list(self._specs) if isinstance(self._specs, Mapping) else None
        known = known or list(getattr(self.net, "output_names", None) or []) or "unnamed ones"
        raise ValueError(
            f"`likelihood` must have one entry for each of {name}, under the same names. Received: "
            f"likelihoods {self._names or count} for {list(values) if is_named else len(leaves)}, "
            f"where the network's outputs are {known}"
        )

    def targets(self, y: Any, sample_weight: Any) -> tuple[list[Any], list[Any]]:
        """The targets and their weights, each in the order of `likelihoods`."""
        return self.flat(y, "the targets `y`"), self.flat(sample_weight, "sample_weight")

    def like_outputs(self, values: list[Any]) -> Any:
        """One value per likelihood, in the structure of the network's outputs."""
        if len(values) == 1:
            return values[0] if self.single or not self._names else self.pack(values)
        return keras.tree.pack_sequence_as(self._specs, self.like_leaves(values, self._specs))

    def like_leaves(self, values: list[Any], y: Any) -> list[Any]:
        """One value per likelihood, in the order of the leaves of the outputs `y`."""
        indices = keras.tree.pack_sequence_as(y, list(range(len(keras.tree.flatten(y)))))
        by_leaf = dict(zip(self.flat(indices), values, strict=True))
        return [by_leaf[index] for index in range(len(values))]

    def under_masks(self, sample_weight: Any, output_masks: Any) -> Any:
        """The sample weights, with zeros where the outputs' Keras masks, if any, mark padding."""
        if output_masks is None:
            return sample_weight
        weights = self.flat(sample_weight, "sample_weight")
        return self.pack(list(map(masks.applied, weights, self.flat(output_masks))))

    def named(self, values: list[dict[str, Any]]) -> dict[str, Any]:
        """One dict from one per likelihood. Among several, keys begin with the output's name."""
        prefixes = [""] if self.single else [f"{key}_" for key in self._keys(values)]
        pairs = zip(prefixes, values, strict=True)
        return {prefix + key: value for prefix, each in pairs for key, value in each.items()}

    def name_columns(self, targets: Any) -> None:
        """Tells each likelihood the columns of its targets, from the `targets` of a `Schema`."""
        for likelihood, field in zip(self.likelihoods, self.flat(targets, "`y`"), strict=True):
            likelihood.columns = field and field.columns
            if names := _classes_if_permuted(likelihood, likelihood.columns):
                rule = f"have its columns in the order of the likelihood's classes, {names}"
                raise checks.refuse("y", rule, list(field.columns))

    def one_hot_by_name(self, y: Any) -> Any:
        """The targets, with the columns of any one-hot table in the order of its classes."""
        leaves = keras.tree.flatten(y)
        if len(leaves) != len(self.likelihoods) or not any(map(arrays.is_table, leaves)):
            return y
        each = map(_one_hot_by_name, self.like_leaves(self.likelihoods, y), leaves)
        return keras.tree.pack_sequence_as(y, list(each))

    def pack(self, values: list[Any]) -> Any:
        """One value per likelihood, in the structure that the user gave."""
        if self._names:
            return dict(zip(self._names, values, strict=True))
        return values[0] if self.single else values

    def unpack(self, packed: Any) -> list[Any]:
        """The inverse of `pack`."""
        return [packed] if self.single else [packed[key] for key in self._keys(packed)]

    def of(self, heads: Heads) -> "Outputs":
        """Notes the structure of the network's outputs, by which names are matched."""
        self._specs = heads.specs
        return self

    def by_leaf(self) -> list[Likelihood]:
        """The likelihoods in the order of the network's outputs."""
        return self.like_leaves(self.likelihoods, self._specs)

    def check(self, heads: Heads) -> None:
        """Refuses outputs that the likelihoods would misread, and notes their structure."""
        self.of(heads)
        endings = self.flat(heads.last_ops), self.flat(heads.channels_first)
        for likelihood, op, is_channels_first in zip(self.likelihoods, *endings, strict=True):
            if is_channels_first and likelihood.joins_channels and likelihood.axis == -1:
                raise ValueError(
                    "`likelihood` must be told that the network's channels come first, as in "
                    f"`bayesconv.likelihoods.{type(likelihood).__name__}(axis=1)`. "
                    "Received: axis=-1"
                )
            if op in likelihood.refused_ops:
                raise ValueError(
                    f"The {type(likelihood).__name__} likelihood applies its own link, so the "
                    "network must end in logits: drop its last activation, or use `convert(model, "
                    f"logits=True)`. Received: a network that ends in {op.lower()}"
                )

    def parameters(self, outputs: Any, first: int = 0) -> list[tf.Tensor]:
        """Outputs `[draws, n, ...]` as each likelihood's `[draws, n] + elements + [p]`."""
        pairs = zip(self.likelihoods, self.flat(outputs), strict=True)
        return [likelihood.read_outputs(tf.convert_to_tensor(y), first) for likelihood, y in pairs]

    def observe(self, params: list[tf.Tensor], y: Any, sample_weight: Any = None) -> list[Observed]:
        """Each likelihood's targets."""
        if y is None:
            raise ValueError("`y` must hold the targets. Received: y=None")
        given = self.targets(y, sample_weight)
        return [
            likelihood.observe(target, p[0], weight)
            for likelihood, p, target, weight in zip(self.likelihoods, params, *given, strict=True)
        ]

    def log_likelihood(
        self,
        params: list[tf.Tensor],
        observed: list[Observed],
        class_weights: Any = None,
        mixes: bool = False,
        factors: list[float] | None = None,
    ) -> tf.Tensor:
        """`[draws, n]`: weighted, and summed over each example's elements and outputs.

        With `mixes`, `[1, n]`: each element is scored under the mixture of the draws. `factors`
        weigh the outputs.
        """
        total = 0
        each = self.likelihoods, params, observed, factors or [1] * len(params)
        for likelihood, p, seen, factor in zip(*each, strict=True):
            terms = likelihood.log_prob(p, seen.values)
            if mixes:
                draws = tf.cast(tf.shape(terms)[0], terms.dtype)
                terms = tf.reduce_logsumexp(terms, 0, keepdims=True) - tf.math.log(draws)
            terms *= likelihood.training_weights(seen, class_weights)
            total += factor * tf.reduce_sum(terms, list(range(2, terms.shape.rank)))
        return total

    def check_targets(self, heads: Heads, y: Any, sample_weight: Any = None) -> None:
        """Refuses arrays of targets that have the wrong shape or impossible values."""
        self.check(heads)
        specs = self.flat(heads.specs)
        y, sample_weight = (None if a is None else data.to_numpy(a) for a in (y, sample_weight))
        given = self.targets(y, sample_weight)
        for likelihood, spec, target, weight in zip(self.likelihoods, specs, *given, strict=True):
            if None in spec.shape[1:]:
                continue
            step = max(1, 2**24 // arrays.example_bytes(spec))  # At most 16 MiB of outputs.
            for start in range(0, len(target), step):
                part = target[start : start + step]
                params = likelihood.parameters(tf.zeros([len(part), *spec.shape[1:]]))
                mask = None if weight is None else weight[start : start + step]
                checked(likelihood, part, params, mask, start)


def _labels(values: Any) -> list[Label]:
    return [path for path, _ in keras.tree.flatten_with_path(values)]


def _classes_if_permuted(likelihood: Likelihood, columns: Sequence[str] | None) -> list[Any] | None:
    """The names of the classes, if the columns are those in another order."""
    names, given = likelihood.class_names or [], list(columns or ())
    return names if given != names and set(given) == set(names) else None


def _one_hot_by_name(likelihood: Likelihood, y: Any) -> Any:
    return arrays.in_columns(y, _classes_if_permuted(likelihood, arrays.column_names(y)), "y")


def check_sample_weight(weights: Any) -> None:
    weights = np.asarray(weights, "float64")
    if not np.all(valid := np.isfinite(weights) & (weights >= 0)):
        raise checks.refuse("sample_weight", "be finite and at least 0", weights[~valid][0].item())


def checked(
    likelihood: Likelihood, y: Any, params: tf.Tensor, mask: Any = None, offset: int = 0
) -> Observed:
    """`likelihood.observe` on values that are at hand, with an error for an impossible target."""
    y = arrays.in_columns(_one_hot_by_name(likelihood, y), likelihood.columns, "y")
    y = likelihood.numbered(arrays.to_numpy(y))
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
