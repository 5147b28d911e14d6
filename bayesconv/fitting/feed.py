"""Deals a stream's examples to the members. Each is read once, whoever trains on it."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bayesconv.inference.streaming import reading
from bayesconv.inference.streaming.stream import Keyed
from bayesconv.inference.streaming.survey import Survey, find
from bayesconv.utils import data
from bayesconv.utils.data import Batch
from bayesconv.weights.noise import hash_name

# The members draw their batches from a pool of so many batches' examples.
_POOLED = 4
# A sorted stream is instead pooled in random parts of so many bytes, one from each pass.
_SORTED_BYTES = 2**28

Change = Callable[[Batch], Batch]


class Access(NamedTuple):
    """Who may train on which examples.

    Attributes:
        keys: Those of the examples that are held out, sorted.
        is_barred: `[members, keys]`: whether a member leaves each out.
    """

    keys: np.ndarray
    is_barred: np.ndarray

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        """`[members, keys]`: whether each member may train on each of these."""
        where, is_held = find(keys, self.keys)
        is_allowed = np.ones((len(self.is_barred), len(keys)), bool)
        is_allowed[:, is_held] = ~self.is_barred[:, where[is_held]]
        return is_allowed


class Feed:
    """The batches of a stream's steps. It reads on from where it was, so steps must come in turn.

    Args:
        survey: What the stream's first pass has found.
        access: Its folds.
        has_folds: Whether `access` holds examples out, so that no new ones may appear.
        batch_size: Each member's. With None, all the members take the stream's own batches.
        prepared: Checks a batch, and makes tensors of it as the network takes them.
        passes: After how many it ends, if that is not left to the count of steps.
    """

    def __init__(
        self,
        survey: Survey,
        access: Access,
        has_folds: bool,
        batch_size: int | None,
        prepared: Change,
        passes: int | None,
        seed: int,
    ) -> None:
        self._survey, self._access, self._has_folds = survey, access, has_folds
        self._batch_size, self._prepared = batch_size, prepared
        self._passes, self._seed = passes, seed
        self._next, self._steps = ("", 0), iter(list[tuple[Batch, np.ndarray]]())
        size = survey.examples * data.nbytes(survey.sample) / len(survey.keys)
        # Into how many random parts a sorted stream is cut; 0 for any other.
        is_sorted = batch_size and survey.is_complete and survey.is_sorted
        self._parts = math.ceil(size / _SORTED_BYTES) if is_sorted else 0
        share = 1 - access.is_barred.mean(0).sum() / survey.examples if has_folds else 1
        self.steps_per_epoch = (
            share * survey.examples / batch_size if batch_size else survey.batches
        )

    def _pass(self, number: int) -> Iterator[Keyed]:
        """The examples of one pass that some member may train on."""
        survey, new = self._survey, 0
        most = survey.batches if survey.stream.is_endless and self._parts else None
        batches: Iterator[Keyed] = itertools.islice(survey.stream, most)
        if survey.stream.is_used_up:
            # What the survey has taken from an iterator is in its sample.
            spans, sample = (
                data.spans(len(survey.keys), survey.batch_size),
                Keyed(survey.keys, survey.sample),
            )
            batches = itertools.chain(
                (data.take(sample, slice(a, a + n)) for a, n in spans), batches
            )
        for keyed in batches:
            is_used = self._access(keyed.keys).any(0)
            if self._has_folds and survey.is_complete:
                is_new = survey.are_new(keyed.keys)
                if (new := new + is_new.sum()) > survey.dropped and not survey.stream.is_endless:
                    raise reading.new_examples()
                is_used &= ~is_new
            if self._parts > 1:
                is_used &= keyed.keys % self._parts == number % self._parts
            if is_used.any():
                yield keyed if is_used.all() else data.take(keyed, is_used)

    def _pools(self, first: int) -> Iterator[Keyed]:
        """Examples among which every member finds some, from this epoch on."""
        each, size = max(self._parts, 1), _POOLED * (self._batch_size or 0)
        last = 1 if self._survey.stream.is_used_up else self._passes and self._passes * each
        parts, rows = list[Keyed](), 0
        for number in range(0 if last == 1 else first * each, last or 2**62):
            read = 0
            for keyed in self._pass(number):
                parts.append(keyed)
                rows, read = rows + len(keyed.keys), read + 1
                if rows >= size and not self._parts and self._serves_all(parts):
                    yield data.concatenate(parts)
                    parts, rows = [], 0
            if not read and not self._parts:
                return
            if parts and self._serves_all(parts):
                yield data.concatenate(parts)
                parts, rows = [], 0

    def _serves_all(self, parts: list[Keyed]) -> bool:
        return bool(self._access(np.concatenate([keys for keys, _ in parts])).any(1).all())

    def _dealt(self, keys: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A pool's rows, `[steps, members, batch]`."""
        is_allowed = self._access(keys)
        if self._batch_size is None:
            return np.tile(np.arange(len(keys)), [1, len(is_allowed), 1])
        steps = max(round(is_allowed.sum(1).mean() / self._batch_size), 1)
        own = (random.permutation(np.flatnonzero(each)) for each in is_allowed)
        return np.stack([np.resize(rows, [steps, self._batch_size]) for rows in own], 1)

    def _from(self, run: str, start: int, change: Change) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each step's pool and rows. A run that resumes reads past that part of its epoch."""
        is_known = self._survey.is_complete and not self._survey.stream.is_used_up
        epoch, skipped = divmod(start, math.ceil(self.steps_per_epoch)) if is_known else (0, 0)
        random = np.random.default_rng([self._seed, hash_name(run), start])
        for keys, batch in self._pools(epoch):
            steps = self._dealt(keys, random)
            steps, skipped = steps[skipped:], max(skipped - len(steps), 0)
            if len(steps):
                yield from zip(itertools.repeat(change(self._prepared(batch))), steps)

    def batches(self, run: str, start: int, stop: int, change: Change) -> Iterator[Batch]:
        """For each step, the members' examples one after another; fewer steps if the stream ends.

        `change` is applied once to each example, before it is dealt.
        """
        if self._next != (run, start):
            self._steps = self._from(run, start, change)
        self._next = run, stop
        for pool, rows in itertools.islice(self._steps, stop - start):
            yield data.gather(pool, rows.ravel())
