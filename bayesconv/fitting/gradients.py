"""The gradients of all the members, each on a batch of its own, from one call."""

import functools

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import passes
from bayesconv.engine.scope import Substitution
from bayesconv.fitting.recipe import AddedLoss
from bayesconv.fitting.task import Task
from bayesconv.layers.base import fold
from bayesconv.network import structure, table
from bayesconv.ops import execution
from bayesconv.utils import data
from bayesconv.utils.types import Params, Tensors
from bayesconv.weights.current_pass import Pass

# Each member's state, its statistics, its batch, and the seed of its network's randomness.
_Own = tuple[tf.Tensor, Params, data.Batch, tf.Tensor]
# In float16 small gradients would vanish. So the loss is scaled, until the sizes of its gradient by
# the outputs sum to this, which leaves a factor of 64 before a weight's could overflow.
_HALF_PRECISION_SUM = 1024.0


class Gradients:
    """Differentiates each member's loss per example: its NLL, the network's losses and the user's.

    Attributes:
        statistics: The first value of each variable that a pass in training assigns to, by key.
        momenta: For those that are a normalisation's moving statistics, the share of the old
            value that a pass keeps: its momentum, to the power of the layer's calls.
        shared: The likelihoods' trainable variables, other than their noise scales.
    """

    def __init__(self, task: Task) -> None:
        self.task, self._data = task, task.target.data
        program, outputs = self._data.program, self._data.outputs
        self.shared = [
            v for k in outputs.likelihoods if not k.has_one_scale for v in k.trainable_weights
        ]
        means = table.means(program.whole)
        writes = self._writes(means)
        self.statistics = {key: means[key] for key in writes}
        self.momenta = {
            key: layer.momentum ** writes[key]
            for layer, place in structure.walk(program.net).items()
            if hasattr(layer, "moving_mean_initializer") and not getattr(layer, "renorm", False)
            for key in self.statistics
            if key.startswith(place)
        }
        self._table = program.table_for([*self._data.free, *self.statistics])
        program.require_gradients(self._data.x, self._table)
        self._bytes = task.batch_size * self._data.trace.activation_bytes
        is_small = task.members * self._bytes <= execution.current().training_fold_bytes
        self._batches_members = is_small and program.can_fold(self._table, training=True)
        self._added = None if task.recipe.loss is None else AddedLoss(task.recipe.loss, outputs)
        self._is_half = any(x.compute_dtype == "float16" for x in structure.walk(program.net))
        self._traced = functools.cache(
            lambda xla: execution.current().traced(self._of_all, kernel=True, xla=xla)
        )

    def _writes(self, means: Params) -> dict[str, int]:
        """How often a pass in training assigns to each variable that it assigns to."""
        program, free = self._data.program, self._data.free

        def assigned(x: Tensors) -> dict[str, int]:
            current = Pass(passes.by_weight(program.whole, means))
            passes.one_draw(program.net, x, current, seed=tf.zeros(2, tf.int64), training=True)
            return {key: n for key, w in program.whole.items() if (n := current.writes[w])}

        writes = program.inspect(assigned, self._data.x, 2)
        if trained := [key for key in writes if key in free]:
            raise ValueError(
                "`network` must not assign to a trainable variable, as `SpectralNormalization` "
                f"does. Received: an assignment to '{trained[0]}'"
            )
        return writes

    def shared_values(self, vector: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each of the `shared` variables, with its part of a vector."""
        sizes = [int(np.prod(variable.shape)) for variable in self.shared]
        pairs = zip(self.shared, tf.split(vector, sizes) if sizes else [], strict=True)
        return [(v, tf.cast(tf.reshape(part, v.shape), v.dtype)) for v, part in pairs]

    def _penalty(self, weights: Params) -> tf.Tensor | float:
        """The sum over these members of what the user's regularisers add."""
        each = (
            (origin.variable.regularizer, weights[k]) for k, origin in self.task.origins.items()
        )
        return sum(penalty(one) for penalty, w in each if penalty for one in tf.unstack(w))

    def _nll(self, params: list[tf.Tensor], targets: list[Tensors]) -> tf.Tensor:
        """The sum over the members of each one's mean NLL. All are `[members, batch, ...]`."""
        outputs, size = self._data.outputs, params[0].shape[1]
        params = [fold(each)[None] for each in params]
        targets = keras.tree.map_structure(lambda a: a if a is None else fold(a), targets)
        observed = outputs.observe(params, *targets)
        return (
            -tf.reduce_sum(outputs.log_likelihood(params, observed, factors=self.task.factors))
            / size
        )

    def _of_some(self, own: _Own, shared: tf.Tensor) -> list:
        """The gradients of the members that run in one forward pass.

        A network that cannot be batched runs one member at a time.
        """
        (states, statistics, (x, *targets), seeds), target = own, self.task.target
        program, count = self._data.program, states.shape[0]
        net = program.chained or program.net
        if self._data.skips_trunk and program.split:
            net = program.split.rest
        with tf.GradientTape(self._is_half, watch_accessed_variables=False) as tape:
            tape.watch([states, shared])
            weights = target.unflatten(states) | statistics
            current = Pass(passes.by_weight(self._table, weights), count)
            if count == 1:
                y = passes.one_draw(net, data.take(x, 0), current, seed=seeds[0], training=True)
                y = passes.stack([y])
            else:
                with Substitution(seed=seeds[0]):
                    y = passes.folded(net, x, current, per_draw=True, training=True)
            with Substitution(self.shared_values(shared)):
                params = target.noise.applied(
                    target.outputs.parameters(y), target.split(states)[-1]
                )
            nll = self._nll(params, targets)
            added = [tf.reduce_sum(each) for each in (*current.losses, self._penalty(weights))]
            if self._added:
                added += [
                    self._added(data.take(params, slice(i, i + 1)), *data.take(targets, i))
                    for i in range(count)
                ]
            loss = nll + self.task.targets * sum(tf.cast(each, nll.dtype) for each in added)
        scale = _loss_scale(tape.gradient(loss, params), loss) if self._is_half else None
        both = tape.gradient(loss, [states, shared], scale, unconnected_gradients="zero")
        gradient, of_shared = both if scale is None else (each / scale for each in both)
        moved = {k: current.written.get(self._table[k], old) for k, old in statistics.items()}
        moved = {
            k: tf.reshape(tf.cast(moved[k], old.dtype), old.shape) for k, old in statistics.items()
        }
        return [gradient, moved, of_shared[None]]

    def _of_all(self, own: _Own, shared: tf.Tensor) -> list:
        if self._batches_members:
            return self._of_some(own, shared)

        def one(member: tf.Tensor) -> list:
            return data.take(self._of_some(data.gather(own, member[None]), shared), 0)

        here = execution.current()
        return here.mapped(one, tf.range(own[0].shape[0]), here.batch_bytes // self._bytes)

    def __call__(
        self,
        states: tf.Tensor,
        statistics: Params,
        shared: tf.Tensor,
        examples: Tensors,
        seed: list,
    ) -> tuple[tf.Tensor, Params, tf.Tensor]:
        """`of_batch`, for `examples` that are one step of the task's source."""
        return self.of_batch(states, statistics, shared, self.task.source.batch(examples), seed)

    def of_batch(
        self,
        states: tf.Tensor,
        statistics: Params,
        shared: tf.Tensor,
        batch: data.Batch,
        seed: list,
        xla: bool = False,
    ) -> tuple[tf.Tensor, Params, tf.Tensor]:
        """The gradient by the states, the new statistics, and the gradient by what is shared.

        The two int64s of `seed` fix the network's own randomness.
        """
        seeds = tf.random.stateless_uniform([states.shape[0], 2], seed, 0, 2**62, tf.int64)
        own = states, statistics, batch, seeds
        *by_member, of_shared = self.task.team.shared_out(self._traced(xla), own, shared)
        return *data.take(by_member, slice(states.shape[0])), tf.reduce_sum(of_shared, 0)


def _loss_scale(by_output: list[tf.Tensor], loss: tf.Tensor) -> tf.Tensor:
    total = tf.add_n([tf.cast(tf.reduce_sum(tf.abs(each)), loss.dtype) for each in by_output])
    return _HALF_PRECISION_SUM / tf.maximum(total, 1e-6)
