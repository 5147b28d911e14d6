"""What `calibrate` has fitted, and how it changes the draws' outputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import keras
import tensorflow as tf

from bayesconv.engine.runner import Piece, Portable, Runner, Style, mean_over_draws
from bayesconv.layers.base import fold, unfold
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.utils import checks, data
from bayesconv.utils.arrays import widen
from bayesconv.utils.progress import SILENT, Bar
from bayesconv.utils.types import Arrays, Tensors

# Yields a runner's outputs, in pieces, on inputs that the function has bound.
Run = Callable[[Runner, Bar], Iterator[Piece]]


class Adjustment(NamedTuple):
    """The calibration of one output. The defaults change nothing.

    Attributes:
        spread: Multiplies each draw's distance from the centre.
        temperature: Divides the logits, or multiplies a regression's noise scale. While it is being
            fitted, a tuple for a likelihood with a scale for each output.
        about_plain: Whether the centre is the plain network's output, or the draws' mean.
        shift: Is added to each channel's logits, before the temperature divides them; or is empty.
    """

    spread: float = 1.0
    temperature: Any = 1.0
    about_plain: bool = False
    shift: tuple[float, ...] = ()

    def get_config(self) -> dict[str, Any]:
        """The fields, under the names that saved files give them."""
        return dict(zip(("spread", "breadth", "about_plain", "shift"), self, strict=True))

    @classmethod
    def from_config(
        cls, spread: float, breadth: Any, about_plain: bool, shift: Sequence[float] = ()
    ) -> "Adjustment":
        return cls(spread, breadth, about_plain, tuple(shift))


class Adjustments(NamedTuple):
    """A network's likelihoods, and an adjustment for each."""

    outputs: Outputs
    each: list[Adjustment]

    @property
    def changes_outputs(self) -> bool:
        return any(one.spread != 1 or one.temperature != 1 or one.shift for one in self.each)

    def under(self, each: list[Adjustment]) -> tuple["Adjustments", dict[str, float]]:
        """A copy with other adjustments, and their figures by name."""
        likelihoods, kept, figures = [], [], []
        for old, one in zip(self.outputs.likelihoods, each, strict=True):
            likelihoods.append(new := old.calibrated(one.temperature))
            # A factor on a likelihood's own noise scale has gone into that scale.
            kept.append(one._replace(temperature=1.0) if new.has_given_scale else one)
            figures.append({"spread": one.spread} | new.figures(one.temperature))
        outputs = Outputs(self.outputs.net, self.outputs.pack(likelihoods))
        return Adjustments(outputs, kept), outputs.named(figures)

    def at(self, temperature: float) -> "Adjustments":
        """A copy that also divides any logits by `temperature`."""
        if checks.positive(temperature, "temperature") == 1:
            return self
        if not any(logits := [one.has_classes for one in self.outputs.likelihoods]):
            raise checks.refuse("temperature", "be 1 without logits to scale", temperature)
        pairs = zip(self.each, (temperature if is_so else 1 for is_so in logits), strict=True)
        return self._replace(
            each=[one._replace(temperature=one.temperature * t) for one, t in pairs]
        )

    def apply(self, y: Arrays, centre: Callable[[bool], Arrays]) -> Tensors:
        """Outputs `[draws, n, ...]` at their spread about `centre(about_plain)`, and tempered."""
        if not self.changes_outputs:
            return y
        leaves, pairs = keras.tree.flatten(y), zip(self.outputs.likelihoods, self.each, strict=True)
        for index, (likelihood, one) in enumerate(self.outputs.like_leaves(list(pairs), y)):
            own = widen(tf.convert_to_tensor(leaves[index]))
            if one.spread != 1:
                middle = tf.cast(keras.tree.flatten(centre(one.about_plain))[index], own.dtype)
                own = middle + one.spread * (own - middle)
            if one.shift:
                after = own.shape.rank - 3 if likelihood.axis == 1 else 0
                own += tf.constant(one.shift, own.dtype, [len(one.shift)] + [1] * after)
            if one.temperature != 1:
                own = likelihood.tempered(own, one.temperature)
            leaves[index] = own
        return keras.tree.pack_sequence_as(y, leaves)

    def applying(self, runner: Runner, run: Run) -> Run:
        """`run` with its outputs adjusted; for `runner` or any part of it."""
        centres = cache(lambda about_plain: _centre(runner, run, about_plain))

        def adjusted(first: int, rows: slice, y: Arrays) -> Piece:
            def centre(about_plain: bool) -> Arrays:
                if not about_plain and keras.tree.flatten(y)[0].shape[0] >= runner.size:
                    return mean_of(y)
                return data.take(centres(about_plain), rows)

            return first, rows, self.apply(y, centre)

        return lambda part, bar: (adjusted(*piece) for piece in run(part, bar))

    def portable(self, runner: Runner, style: Style) -> Portable:
        """`runner.portable`, with its outputs adjusted."""
        plain = runner.plain if any(one.about_plain for one in self.each) else None
        parts = [each.portable(style) for each in filter(None, [runner, plain])]

        def function(x: Tensors, flat: list[tf.Tensor]) -> Tensors:
            rest = iter(flat)
            raw = [run(x, [next(rest) for _ in numbers]) for numbers, run in parts]
            return self.apply(raw[0], lambda about_plain: mean_of(raw[about_plain]))

        return [number for numbers, _ in parts for number in numbers], function

    def beside(self, runner: Runner, y: Tensors, x: Tensors, own_inputs: bool) -> Tensors:
        """Outputs `y` of any weights on `x`, adjusted about the centre that `runner` gives."""

        def centre(about_plain: bool) -> Tensors:
            flat = keras.tree.map_structure(fold, x) if own_inputs else x
            central = _centre(runner, lambda each, _: each.pieces(flat), about_plain)
            draws = keras.tree.flatten(x)[0].shape[0] if own_inputs else 1
            return keras.tree.map_structure(lambda a: unfold(a, draws), central)

        return self.apply(y, centre)


def _centre(runner: Runner, run: Run, about_plain: bool) -> Tensors:
    return mean_over_draws(run(cast(Runner, runner.plain) if about_plain else runner, SILENT))


def mean_of(y: Arrays) -> Tensors:
    """The mean of outputs `[draws, n, ...]` over the draws."""
    return keras.tree.map_structure(lambda a: tf.reduce_mean(widen(tf.convert_to_tensor(a)), 0), y)
