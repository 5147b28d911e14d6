"""Where the members' batches come from."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from bayesconv.inference.training_set import TrainingSet
from bayesconv.utils.data import Batch
from bayesconv.utils.types import Tensors
from bayesconv.weights.noise import hash_name

# The examples are shuffled for at least so many rows at a time.
_BLOCK = 4096
# The name of a run whose batches no augmentation changes, since a user's may never repeat itself.
UNCHANGED = "checkpoint"


class Source:
    """The batches of a run. What `steps` gives enters a graph, in which `batch` unpacks it.

    Attributes:
        end: The step at which a stream has run out, once it has.
    """

    end: int | None = None

    def steps(self, run: str, start: int, stop: int) -> Tensors:
        """Tensors `[steps, members, ...]` that stand for these steps of the run with this name.

        They depend on nothing else, so that a run can be cut anywhere and resumed.
        """
        raise NotImplementedError

    def blocks(self, run: str, start: int, stop: int) -> Iterator[Tensors]:
        """What the members train on. A stream has its own, in blocks that each have one shape."""
        yield self.steps(run, start, stop)

    def batch(self, step: Tensors) -> Batch:
        """Gathers the examples `[members, batch, ...]` of one step."""
        raise NotImplementedError


class ArraySource(Source):
    """Examples in memory, of which each member shuffles its own `rows` anew for each epoch."""

    def __init__(
        self, examples: TrainingSet, rows: list[np.ndarray], batch_size: int, seed: int
    ) -> None:
        self._examples, self._rows, self._batch_size, self._seed = examples, rows, batch_size, seed

    def steps(self, run: str, start: int, stop: int) -> tf.Tensor:
        """The indices of the examples, `[steps, members, batch]`."""
        size, by_member = self._batch_size, []
        for member, rows in enumerate(self._rows):
            epochs = np.tile(rows, [-(-_BLOCK // len(rows)), 1])
            first, skipped = divmod(start * size, epochs.size)
            seeds = (
                [self._seed, hash_name(run), member, block]
                for block in range(first, (stop * size - 1) // epochs.size + 1)
            )
            order = np.ravel([np.random.default_rng(s).permuted(epochs, axis=1) for s in seeds])
            by_member.append(order[skipped : skipped + (stop - start) * size].reshape(-1, size))
        return tf.constant(np.stack(by_member, 1))

    def batch(self, step: tf.Tensor) -> Batch:
        return Batch(self._examples.inputs(step), *self._examples.targets(step))
