"""A predictor that is a weighted mixture of others."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import keras
import numpy as np

from bayesconv.likelihoods import Likelihood, Likelihoods
from bayesconv.metrics.scores import scored
from bayesconv.prediction.prediction import Prediction, meaning
from bayesconv.predictors import comparison
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.mixture import held_out, stacking
from bayesconv.predictors.mixture.runner import Mixed, Part
from bayesconv.predictors.predictor import Predictor, with_schema
from bayesconv.storage import container
from bayesconv.utils import checks
from bayesconv.utils.types import Arrays, Network


def _check(parts: Any) -> None:
    is_dict = isinstance(parts, Mapping) and all(isinstance(name, str) for name in parts)
    if not (is_dict and parts and all(isinstance(p, Predictor) for p in parts.values())):
        raise checks.refuse("parts", "be a dict from a name to a predictor", parts)
    if uncounted := [name for name, part in parts.items() if not hasattr(part, "__len__")]:
        raise checks.refuse("parts", "hold draws, Gaussian processes or mixtures", uncounted)
    kinds = {
        name: keras.tree.map_structure(
            lambda one: (meaning(one), one._temperature), part.likelihood
        )
        for name, part in parts.items()
    }
    if len(set(map(repr, kinds.values()))) > 1:
        raise checks.refuse("parts", "have the same likelihood, but for its noise scale", kinds)
    if len(frames := {part._schema.frame for part in parts.values()}) > 1:
        raise checks.refuse("parts", "bring examples of unequal sizes into one frame", frames)


def _shared(each: Sequence[Any], draws: Sequence[int], repeats: Sequence[int]) -> Likelihood:
    """The parts' likelihoods as one, under which each draw keeps its own noise scale."""
    if not each[0].has_one_scale:
        return each[0]
    scales = []
    for one, count, times in zip(each, draws, repeats, strict=True):
        factors = np.ones((1, *one.scale.shape)) if one.draw_factors is None else one.draw_factors
        scales += [(factors * np.asarray(one.scale))[np.arange(count) % len(factors)]] * times
    widest = max(each, key=lambda one: one.outputs or 0)
    shape = tuple(widest.scale.shape)
    return widest.sampled(
        np.concatenate([s.reshape(len(s), *[-1] * len(shape)) * np.ones(shape) for s in scales])
    )


class Mixture(Predictor):
    """A weighted mixture of predictors, which may have different networks. `mix` makes these.

    It has the methods of `Draws`, but for `map` and `rollout`. Its draws are those of its parts,
    each computed once, and repeated as often as its part's weight asks.

    Args:
        parts: By name, draws, Gaussian processes or mixtures, with the same inputs and outputs.
        weights: By name, each one's weight. Only their ratios count. A part with none is not run.

    Attributes:
        parts: The predictors, by name.
        weights: Their weights, as near to the given ones as whole draws allow. They sum to 1.
        held_out: The mixture of the parts' own. It is not saved or pickled.
        held_out_targets: Its targets.

    Raises:
        ValueError: If the parts' likelihoods differ by more than a noise scale.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> parts = {name: bc.Draws(net, bc.draw_weights(net, 4)) for name in "ab"}
        >>> bc.Mixture(parts, {"a": 3, "b": 1}).weights
        {'a': 0.75, 'b': 0.25}
    """

    _has_network = False

    def __init__(self, parts: Mapping[str, Predictor], weights: Mapping[str, float]) -> None:
        _check(parts)
        if set(weights) != set(parts) or not any(weights.values()):
            raise checks.refuse(
                "weights", f"hold one for each of {list(parts)}, not all 0", weights
            )
        shares = np.array(
            [checks.positive(weights[name], "weights", or_zero=True) for name in parts]
        )
        draws = [len(part) for part in parts.values()]  # type: ignore[arg-type]
        self._assemble(parts, stacking.repeats(shares / shares.sum(), draws))

    def _assemble(
        self, parts: Mapping[str, Any], repeats: list[int], likelihood: Any = None
    ) -> None:
        self.parts, self._repeats = dict(parts), repeats
        sizes = np.multiply([len(part) for part in parts.values()], repeats)
        self.weights = dict(zip(parts, (sizes / sizes.sum()).tolist(), strict=True))
        used = [(p, count) for p, count in zip(parts.values(), repeats, strict=True) if count]
        # The first one speaks for the inputs, which a network of the user's declares best.
        used.sort(key=lambda pair: not isinstance(pair[0], Draws))
        runner = Mixed.of([Part(p._runner, p._adjustments, n) for p, n in used], int(sizes.sum()))
        each, counts = zip(*used, strict=True)
        by_output = zip(*(part._outputs.likelihoods for part in each), strict=True)
        shared = [_shared(own, list(map(len, each)), counts) for own in by_output]
        super().__init__(runner.program.net, likelihood or each[0]._outputs.pack(shared), runner)
        self.is_joint = all(part.is_joint for part in each)
        with_schema(self, each[0]._schema)

    def __len__(self) -> int:
        return self._runner.size

    def __repr__(self) -> str:
        return f"<Mixture: {', '.join(f'{w:.0%} {name}' for name, w in self.weights.items())}>"

    def __getattr__(self, name: str) -> Any:
        hint = ", which only its `parts` of the class `Draws` have" * hasattr(Draws, name)
        raise AttributeError(f"A mixture has no attribute {name!r}{hint}.")

    @property
    def network(self) -> Network:
        """That of the part with the most weight among those that are `Draws`, as for `Novelty`."""
        return leading_draws(self).network

    def _custom_objects(self) -> dict[str, Any]:
        return {k: v for part in self.parts.values() for k, v in part._custom_objects().items()}

    def _write(self, file: container.Writer) -> None:
        file.json("mixture", {"names": list(self.parts), "repeats": self._repeats})
        for index, part in enumerate(self.parts.values()):
            file.array(f"parts/{index}", np.frombuffer(container.packed(part.save), "uint8"))

    @classmethod
    def _read(
        cls, file: container.Reader, network: Network, likelihood: Likelihoods, budget: int
    ) -> Self:
        with file.reading():
            names, repeats = (file.json("mixture")[key] for key in ("names", "repeats"))
        load: Any = partial(Draws.load, memory_budget=budget, **file.keras_options)
        parts = {name: load(file.array(f"parts/{i}").tobytes()) for i, name in enumerate(names)}
        are_counts = all(checks.is_integer(n) and 0 <= n <= 2**16 for n in repeats) and any(repeats)
        file.require(
            are_counts and len(repeats) == len(parts), "its `repeats` are not of its parts"
        )
        (new := object.__new__(cls))._assemble(parts, repeats, likelihood)
        return new


def _among(predictor: Any) -> list[Draws]:
    """The predictor if it is `Draws`; else those of any parts, with the most weight first."""
    if isinstance(predictor, Draws):
        return [predictor]
    names = sorted(getattr(predictor, "parts", ()), key=lambda name: -predictor.weights[name])
    return [draws for name in names for draws in _among(predictor.parts[name])]


def leading_draws(predictor: Any) -> Draws:
    """The `Draws` whose network stands for a predictor that may be a mixture."""
    if not (found := _among(predictor)):
        raise ValueError(f"This needs a predictor that holds `Draws`. Received: {predictor}")
    return found[0]


def _log_probs(p: Prediction, y: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """Those of the targets that count; and their weights, which sum to the number of examples."""
    weights = scored(p, y, mask)[1]
    counts = weights * (weights.reshape(len(p), -1).any(1).sum() / weights.sum())
    return p.log_prob(y, mask=mask)[weights > 0], counts[weights > 0]


def mix(parts: Mapping[str, Predictor], y: Arrays, *, mask: Arrays | None = None) -> Mixture:
    """Mixes predictors, with the weights under which their held-out predictions do best.

    Methods that err differently gain the most, such as a Gaussian process and trained networks. On
    few examples the weights stay near to equal. A part that would get under 5% is not run.

    Args:
        parts: By name, results of `fit`, `inference.gaussian_process` or `mix`, on the same
            examples.
        y: The targets of their `held_out`.
        mask: A weight per example or per element. Zero ignores a target.

    Returns:
        A predictor with a `held_out` of its own.

    Raises:
        ValueError: If a part has no `held_out`, or one of other targets, or another likelihood.

    References:
        Yao et al. (2018). Using stacking to average Bayesian predictive distributions.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> y = np.where(x[:, 0] > 0, "high", "low")
        >>> head = bc.inference.gaussian_process(None, x, y, seed=0)
        >>> draws = bc.fit(bc.models.mlp(3, 2), x, y, methods=[], seed=0, verbose=False)
        >>> both = bc.mix({"head": head, "networks": draws}, y)
        >>> both.likelihood.classes[both.predict_distribution([[2.0, 0, 0]]).labels].tolist()
        ['high']
    """
    _check(parts)
    if lacking := [name for name, part in parts.items() if part.held_out is None]:
        rule = "each have a `held_out`, which is not saved; else give weights to `Mixture`"
        raise checks.refuse("parts", rule, f"{lacking}, which have none")
    by_part = [comparison.held_out_of(name, part, y, mask) for name, part in parts.items()]
    scores = [zip(*(_log_probs(*output) for output in each), strict=True) for each in by_part]
    log_probs, counts = zip(*(map(np.concatenate, each) for each in scores), strict=True)
    shares = stacking.weights(np.array(log_probs, float), counts[0])
    new = Mixture(parts, dict(zip(parts, shares.tolist(), strict=True)))

    shares = np.array(list(new.weights.values()))
    used = [[p for p, *_ in each] for each, share in zip(by_part, shares, strict=True) if share]
    pairs = zip(new._outputs.likelihoods, zip(*used, strict=True), strict=True)
    new.held_out = new._outputs.pack([held_out.mixed(*pair, shares[shares > 0]) for pair in pairs])
    new.held_out_targets = next(iter(parts.values())).held_out_targets
    new.diagnostics["weights"] = new.weights
    return new
