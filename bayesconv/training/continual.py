"""Learning from more data, with the posterior so far as the prior (Nguyen et al. 2018).

The loss is the new examples' summed NLL plus the KL to that prior. The means are found by L-BFGS
under a few fixed draws, in units of the prior's scales, so there is no learning rate to choose. At
the optimum each precision is the prior's plus the new data's curvature.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.engine import live
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import stateful, table
from bayesconv.ops import execution
from bayesconv.utils import arrays, checks, data
from bayesconv.utils.data import Batch
from bayesconv.utils.types import Arrays, Data, Params
from bayesconv.weights.noise import as_seed

# A pass takes so many draws for each member, and their mirror images.
_PAIRS = 2
# The most iterations for the means, and the passes that estimate the curvature.
_ITERATIONS, _CURVATURE_PASSES = 50, 16
# The most examples in one pass.
_MAX_BATCH = 4096


def read(
    x: Data, y: Arrays | None, sample_weight: Arrays | None, replay: tuple[Arrays, ...] | None
) -> tuple[list[Batch], list[Batch]]:
    """The new examples and the replayed ones, in memory."""
    if replay is not None and not (isinstance(replay, tuple | list) and len(replay) in (2, 3)):
        raise checks.refuse("replay", "be `(x, y)` or `(x, y, sample_weight)`", type(replay))
    new = list(data.labelled(x, y, sample_weight))
    if new[0].y is None:
        raise checks.refuse("y", "hold the targets, unless a dataset yields them", None)
    return new, list(data.labelled(*replay)) if replay else []


class Update:
    """One update of a program's Gaussian posteriors.

    Its vectors hold all the free weights, and count from the prior's means in units of its scales.
    """

    def __init__(
        self, program: Program, outputs: Outputs, kl_weight: float, seed: int | None
    ) -> None:
        stateful.refuse(program.net, "`update`")
        self._program, self._outputs, self._kl_weight = program, outputs, kl_weight
        self._free = {
            key: weight
            for key, weight in program.own.items()
            if weight.home.trainable and weight.posterior.narrowed(weight.params(), 1.0)
        }
        if not self._free:
            raise ValueError(
                "`update` needs a trainable MeanField or LowRank `posterior`, which remembers the "
                "old data. Otherwise `fit` on the old and the new examples together. Received: "
                f"'{program.net.name}', with none"
            )
        self._members = table.members(program.owners) or 1
        self._means = table.means(program.own)
        self._scales = {k: tf.sqrt(w.posterior.variance(w.params())) for k, w in self._free.items()}
        self._sizes = [math.prod(w.spec.shape) * (w.members or 1) for w in self._free.values()]
        self._random = np.random.default_rng(int(as_seed(seed)))
        self._traced = execution.current().traced(self._nll_and_gradients, reduce_retracing=True)

    def _apart(self, rows: tf.Tensor) -> Params:
        """`[count, size]` as `[count] + shape` for each free weight, with any members."""
        parts = zip(self._scales.items(), tf.split(rows, self._sizes, -1), strict=True)
        return {
            key: tf.cast(tf.reshape(part, [-1, *scale.shape]), scale.dtype)
            for (key, scale), part in parts
        }

    def _weights(self, rows: tf.Tensor) -> Params:
        """A draw for each row and member, with the members taking turns."""
        moves, count, drawn = self._apart(rows), rows.shape[0], {}
        for key, weight in self._program.own.items():
            mean = self._means[key] + (self._scales[key] * moves[key] if key in moves else 0)
            shape = weight.spec.shape
            each = tf.reshape(mean, [-1, weight.members or 1, *shape])
            each = tf.broadcast_to(each, [count, self._members, *shape])
            drawn[key] = tf.reshape(each, [count * self._members, *shape])
        return drawn

    def _nll_and_gradients(self, rows: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(rows)
            weights, draws = self._weights(rows), rows.shape[0] * self._members
            y = live.run(self._program, self._program.own, batch.x, weights, draws)
            params = self._outputs.parameters(y)
            observed = self._outputs.observe(params, batch.y, batch.sample_weight)
            terms = self._outputs.log_likelihood(params, observed)
            nll = -tf.reduce_sum(tf.cast(terms, tf.float64)) / self._kl_weight
        return nll, tape.gradient(nll, rows)

    def _pieces(self, blocks: list[Batch]) -> Iterator[Batch]:
        plain = Snapshot.at_means(self._program)
        for x, y, sample_weight in blocks:
            room = execution.current().gradient_bytes // (_PAIRS * self._members)
            size = self._program.batch_size(self._program.trace(x), room, _MAX_BATCH)
            weights = self._outputs.under_masks(sample_weight, plain.masks(x))
            for batch in Batch(x, y, weights).split(size):
                rest = (
                    None if a is None else arrays.map_arrays(arrays.to_tensor, a) for a in batch[1:]
                )
                yield Batch(data.to_tensors(batch.x), *rest)

    def _summed(self, rows: np.ndarray, batches: list[Batch]) -> tuple[float, np.ndarray]:
        """The NLL, summed over examples and rows, and each row's gradient."""
        nll, gradients = 0.0, np.zeros(rows.shape)
        for batch in batches:
            value, gradient = self._traced(tf.constant(rows, tf.float32), batch)
            nll, gradients = nll + float(value), gradients + gradient.numpy()
        return nll, gradients

    def _signs(self) -> np.ndarray:
        """Draws of plus and minus one, which leave no error where the loss is a sum of squares."""
        half = self._random.choice([-1.0, 1.0], (_PAIRS, sum(self._sizes)))
        return np.concatenate([half, -half])

    def _best_move(self, batches: list[Batch]) -> np.ndarray:
        from scipy.optimize import minimize

        signs = self._signs()

        def loss(move: np.ndarray) -> tuple[float, np.ndarray]:
            nll, gradients = self._summed(move + signs, batches)
            return nll / len(signs) + move @ move / 2, gradients.mean(0) + move

        start, options = np.zeros(signs.shape[1]), {"maxiter": _ITERATIONS}
        return minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x

    def _curvature(self, move: np.ndarray, batches: list[Batch]) -> np.ndarray:
        """The mean of the NLL's second derivatives under the prior's noise, by Stein's lemma."""
        each = (self._signs() for _ in range(_CURVATURE_PASSES))
        total = sum(np.mean(signs * self._summed(move + signs, batches)[1], 0) for signs in each)
        return np.maximum(total / _CURVATURE_PASSES, 0)

    def _count(self, batches: list[Batch]) -> float:
        """The number of examples, each counted by the mean weight of its targets."""
        plain, total = Snapshot.at_means(self._program), 0.0
        for batch in batches:
            observed = self._outputs.observe(self._outputs.parameters(plain(batch.x)), *batch[1:])
            total += data.count(batch.x) * np.mean([np.mean(seen.weights) for seen in observed])
        return total

    def _pool_noise(self, batches: list[Batch], share: float) -> None:
        """Gives the new errors this `share` in each learned noise scale."""
        snapshot = Snapshot.of_posterior(self._program, 8 * self._members, seed=0)
        sums: list[Any] = [0.0] * len(self._outputs.likelihoods)
        for batch in batches:
            params = self._outputs.parameters(snapshot(batch.x))
            observed = self._outputs.observe(params, batch.y, batch.sample_weight)
            for index, one in enumerate(self._outputs.likelihoods):
                if one.learns_scale:
                    sums[index] += one.squared_errors(params[index], observed[index]).numpy()
        for one, totals in zip(self._outputs.likelihoods, sums, strict=True):
            if one.learns_scale:
                old = np.array(one.scale**2, "float64")
                new = np.divide(totals[0], totals[1], old.copy(), where=totals[1] > 0)
                one.set_scale(np.sqrt((1 - share) * old + share * new))

    @execution.full_precision
    def learn(self, new: list[Batch], replayed: list[Batch], known: int) -> int:
        """Returns how many examples were new.

        Replayed examples guide the means alone: the `known` ones are in the scales already.
        """
        batches = list(self._pieces(new))
        move = self._best_move([*batches, *self._pieces(replayed)])
        factors = (1 + self._curvature(move, batches)) ** -0.5
        if not np.isfinite([move, factors]).all():
            raise FloatingPointError(
                "The loss on the new examples is not finite, so the model is left as it was. "
                "Likely cause: they are far larger than those it was trained on."
            )
        both = self._apart(tf.constant(np.stack([move, factors])))
        for key, weight in self._free.items():
            mean = weight.variables["mean"]
            moved = weight.params()["mean"] + self._scales[key] * both[key][0]
            mean.assign(moved if mean.constraint is None else mean.constraint(moved))
            weight.narrow(both[key][1])
        count = self._count(batches)
        if any(one.learns_scale for one in self._outputs.likelihoods):
            self._pool_noise(batches, count / (known + count))
        return round(count)
