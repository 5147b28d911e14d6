"""A network, a fixed batch of weights and a likelihood: what every inference method yields."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.calibration.adjustment import Adjustments
from bayesconv.engine.functions import READINGS, program_for
from bayesconv.engine.runner import joined
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.likelihoods import LikelihoodArgument, Likelihoods
from bayesconv.prediction.sampling import Sampling
from bayesconv.predictors.predictor import Predictor
from bayesconv.predictors.rollout import Advance, trajectories
from bayesconv.predictors.views.view import View
from bayesconv.predictors.views.viewed import Viewed
from bayesconv.storage import container, draws_file
from bayesconv.utils import arrays, checks, data
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.types import Arrays, Data, Ints, Network, Params, Tensors
from bayesconv.weights.noise import as_seed
from bayesconv.weights.random_weight import check_weights

D = TypeVar("D", bound="Draws")


class Draws(Predictor):
    """A network under a fixed batch of weights: what `fit` and each inference method return.

    It is a snapshot, which no later training or change of the network reaches. It can be pickled,
    and any number of threads may predict from it at once. Calling it gives the draws' outputs.

    Args:
        network: A built network.
        weights: Each key's `[draws] + weight shape`, or `[draws, chains] + weight shape`. Beside
            the keys of the network's random weights, any ordinary variable's may be given.
        likelihood: A name or a `Likelihood`, as for `bayesconv.fit`.
        origin: For each draw, the chain or member that it came from.
        memory_budget: The bytes that weights and chunks of work may take.

    Attributes:
        diagnostics: Numbers that the inference method reports, such as `"r_hat"`.
        held_out: After `bayesconv.fit`, the prediction of each training example by members that
            never trained on it. It is not saved or pickled, and `calibrate` drops it.
        held_out_targets: Its targets, in the order in which any dataset gave them.

    Raises:
        ValueError: If `weights` lacks a key of the network, or its shapes do not fit.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> draws = bc.Draws(net, bc.draw_weights(net, 8, seed=0), "categorical")
        >>> draws.save("draws.h5")
        >>> bc.Draws.load("draws.h5").predict_distribution(np.ones((4, 3)))
        <Prediction: Categorical, mean of shape (4, 2), 8 draws>
    """

    _kind, _other_kinds = "Draws", ("Mixture", "GaussianProcess")
    _runner: Snapshot

    def __init__(
        self,
        network: Network,
        weights: Params | Snapshot,
        likelihood: LikelihoodArgument = "categorical",
        *,
        origin: ArrayLike | None = None,
        memory_budget: int = DEFAULT_BUDGET,
    ) -> None:
        chains, self._sampling = 1, Sampling(is_sample=True)
        if not isinstance(weights, Snapshot):
            program, table = program_for(network, weights, is_brief=False)
            weights, shape = check_weights(weights, table)
            chains = shape[-1] if len(shape) > 1 else 1
            if len(shape) > 1:
                self._sampling = Sampling.of_chains(math.prod(shape[:-1]), chains)
            flat = {k: tf.reshape(w, [-1, *w.shape[len(shape) :]]) for k, w in weights.items()}
            weights = Snapshot.take(program, WeightSource.holding(flat), budget=memory_budget)
        super().__init__(network, likelihood, weights.kept())
        self._runner.freeze()
        self.origin = np.arange(len(self)) % chains if origin is None else np.asarray(origin)
        if self.origin.shape != (len(self),):
            raise checks.refuse("origin", f"have one entry for each of {len(self)} draws", origin)

    def __len__(self) -> int:
        return self._runner.size

    def __repr__(self) -> str:
        return f"<Draws: {len(self)} of '{self._runner.program.net.name}'>"

    @cached_property
    def network(self) -> Network:
        """A copy of the network as it was when the draws were made.

        Under `bayesconv.apply` with `weights`, it is linearised and calibrated as the draws are.
        """
        net = (runner := self._runner).network()
        if runner.state.centre or self._adjustments.changes_outputs or views_of(self):
            READINGS[net] = set(runner.source.keys), partial(_reading, runner, self._adjustments)
        return net

    @property
    def weights(self) -> Params:
        """All the weights, `[draws] + weight shape`, whether or not they fit the budget.

        Linearisation, views and `calibrate` are not in them. Views may use each more than once.
        """
        return dict((source := self._runner.source).take(0, source.size))

    def map(
        self,
        fn: Callable[[Arrays], Arrays],
        x: Data,
        *,
        batch_size: int | None = None,
        tile: Ints | None = None,
        margin: Ints | None = None,
        verbose: bool = True,
    ) -> Arrays:
        """Gives the posterior of any function of the outputs, in bounded memory.

        Args:
            fn: Takes one draw's raw outputs for all of `x`, `[n, ...]`, as NumPy arrays. Any
                calibration is in them.
            x: Inputs, as for `predict_distribution`.
            batch_size: Examples per chunk; by default chosen for the device.
            tile: The spatial shape of the tiles in which to predict, if any.
            margin: How much of each tile's edge to discard; by default as far as the network sees.
            verbose: Show a progress bar on long runs.

        Returns:
            The results of `fn`, stacked as `[draws, ...]`.
        """
        x = data.concatenate(list(data.blocks(self._arranged(x))))
        results, size = list[Any](), 1
        run, _ = self._run(x, batch_size, tile, margin)
        with self._runner.bar(x, verbose) as bar:
            while len(results) < len(self):
                count = min(size, len(self) - len(results))
                pieces = run(self._runner.part(len(results), count), bar)
                y = keras.tree.map_structure(np.array, joined(pieces))
                results += [arrays.map_arrays(np.array, fn(data.take(y, i))) for i in range(count)]
                used = sum(a.nbytes for a in keras.tree.flatten(y)) // count
                # An eighth of the budget, since joining the pieces and `fn` make copies.
                size = max(1, self._runner.budget // (8 * used))
        return keras.tree.map_structure(lambda *values: np.stack(values), *results)

    def rollout(
        self,
        x: ArrayLike,
        steps: int,
        *,
        seed: int | None = None,
        noise: bool = True,
        advance: Advance | None = None,
    ) -> np.ndarray:
        """Forecasts by feeding predictions back in. Each trajectory keeps one draw throughout.

        Args:
            x: Windows `[n, time, c]`. The network predicts the next value, `[n, k]`, or the next
                at every step, `[n, time, k]`, of which the last is used.
            steps: How far to forecast.
            seed: Fixes the noise.
            noise: Sample each value from the likelihood; if False, take its mean.
            advance: `advance(windows, values, step)` gives the next windows `[draws, n, time, c]`
                from `values` `[draws, n, k]`. By default it appends them and drops the oldest.

        Returns:
            `[draws, n, steps, k]`.
        """
        first, steps = data.as_arrays(x), checks.integer(steps, "steps")
        random = np.random.default_rng(int(as_seed(seed))) if noise else None
        return trajectories(self._runner, self._adjustments, first, steps, random, advance)

    def __copy__(self) -> Self:
        new = super().__copy__()
        new.origin = self.origin.copy()
        vars(new).pop("network", None)
        return new

    def _write(self, file: container.Writer) -> None:
        draws_file.write(file, self._runner, self.origin[: self._runner.source.size])
        if views := views_of(self):
            file.json("views", [view.get_config() for view in views])
        file.json("sampling", self._sampling._asdict())

    @classmethod
    def _read(
        cls, file: container.Reader, network: Network, likelihood: Likelihoods, budget: int
    ) -> Self:
        snapshot = draws_file.read(file, network, budget)
        new = cls(network, snapshot, likelihood, origin=file.array("origin"))
        with file.reading():
            # The versions before 6 do not say, and corrected nothing.
            new._sampling = Sampling(**file.json("sampling", {}))
            views = [View.from_config(one, **file.keras_options) for one in file.json("views", [])]
        groups = new._sampling.groups
        file.require(groups is None or len(groups) == len(new), "its `sampling` is of other draws")
        return under_views(new, views) if views else new

    def _custom_objects(self) -> dict[str, Any]:
        own = (f for view in views_of(self) for f in (view.function, view.inverse) if f)
        return super()._custom_objects() | {keras.saving.get_registered_name(f): f for f in own}


def views_of(draws: Draws) -> tuple[View, ...]:
    return draws._runner.views if isinstance(draws._runner, Viewed) else ()


def under_views(draws: D, views: Sequence[View]) -> D:
    """A copy whose draws are shared out among these views, which replace any earlier ones."""
    new, count = copy.copy(draws), draws._runner.source.size
    new._runner, new._measured = Viewed.of(draws._runner, views), TraceCache()
    new.origin = np.resize(draws.origin[:count], len(new))
    if len(new) > count:
        new._sampling = Sampling()
    return new


def sampled_as(draws: Draws, sampling: Sampling) -> Draws:
    """Records in `draws` how its method made them depend on one another."""
    draws._sampling = sampling
    return draws


def _reading(
    snapshot: Snapshot, adjustments: Adjustments, x: Tensors, weights: Params, own_inputs: bool
) -> Tensors:
    """The outputs that a snapshot and its adjustments give under other weights."""
    other = replace(snapshot, source=WeightSource.holding(weights))
    adjustments.outputs.check(snapshot.trace(data.take(x, 0) if own_inputs else x).heads)
    return adjustments.beside(snapshot, other.under(0, other.size, own_inputs)(x), x, own_inputs)
