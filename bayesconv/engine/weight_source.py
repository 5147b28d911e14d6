"""Batches of weights that can be read piece by piece."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tensorflow as tf

from bayesconv.network.table import bytes_per_draw, first_means
from bayesconv.utils import data
from bayesconv.utils.arrays import example_bytes
from bayesconv.utils.types import Params
from bayesconv.weights.noise import as_seed
from bayesconv.weights.random_weight import Table

# The public default of `memory_budget`, in bytes.
DEFAULT_BUDGET = 2**30
# Draws that are to be held are made in chunks of so many bytes of their largest weight. Making them
# takes several times that, which TensorFlow's allocator never gives back.
_MAKING = 2**23


@dataclass(frozen=True)
class WeightSource:
    """`size` draws of the weights `keys`. `take(start, count)` gives some, the same each time."""

    keys: tuple[str, ...]
    size: int
    take: Callable[[int, int], Params]
    bytes_per_draw: int
    in_memory: bool = False
    # The bytes of one draw of the largest weight whose making needs temporaries, if that is known.
    largest: int = 0

    @classmethod
    def holding(cls, weights: Params) -> "WeightSource":
        size = next(iter(weights.values())).shape[0]
        # Without an op, values that came from a file would stay in the host's memory.
        weights = {key: tf.identity(value) for key, value in weights.items()}

        def take(start: int, count: int) -> Params:
            if count == size:
                return weights
            return {key: value[start : start + count] for key, value in weights.items()}

        return cls(tuple(weights), size, take, sum(map(example_bytes, weights.values())), True)

    @classmethod
    def drawing(cls, table: Table, size: int, seed: int | tf.Tensor | None) -> "WeightSource":
        """Draws from the posteriors as they are now, whatever training does to them later."""
        seed, params = as_seed(seed), {key: weight.params() for key, weight in table.items()}

        def take(start: int, count: int) -> Params:
            return {key: w.draw(seed, key, start, count, params[key]) for key, w in table.items()}

        staged = (weight for weight in table.values() if not weight.is_drawn_in_place(seed))
        largest = max((bytes_per_draw([weight]) for weight in staged), default=1)
        return cls(tuple(table), size, take, bytes_per_draw(table.values()), largest=largest)

    @classmethod
    def at_means(cls, table: Table) -> "WeightSource":
        """A single draw, with each weight at its mean."""
        means = {key: mean[None] for key, mean in first_means(table).items()}
        return cls.holding(means) if means else cls.drawing({}, 1, 0)

    def part(self, first: int, size: int) -> "WeightSource":
        """Draws `first` to `first + size`."""
        return replace(self, size=size, take=lambda start, count: self.take(first + start, count))

    def chunk_size(self, budget: int) -> int:
        """How many draws to make at once: an eighth of `budget`, which leaves room for noise."""
        return self.size if self.in_memory else max(1, budget // (8 * self.bytes_per_draw))

    def kept(self, budget: int) -> "WeightSource":
        """The same draws, held in memory if they fit in half of `budget`."""
        if self.in_memory or not self.keys or 2 * self.size * self.bytes_per_draw > budget:
            return self
        most = max(_MAKING // (self.largest or self.bytes_per_draw), 1)
        spans = data.spans(self.size, min(most, self.chunk_size(budget)))
        chunks = [self.take(*span) for span in spans]
        return self.holding(
            {key: tf.concat([c.pop(key) for c in chunks], 0) for key in [*chunks[0]]}
        )
