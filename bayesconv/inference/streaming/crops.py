"""Patches of images or volumes that are too large to train on whole."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesconv.inference import framing
from bayesconv.inference.streaming import survey
from bayesconv.inference.streaming.stream import Keyed, Stream
from bayesconv.inference.streaming.survey import Seen, Survey
from bayesconv.utils import data, unequal
from bayesconv.utils.data import Batch
from bayesconv.utils.frame import Frame

# This share of the patches lies on a label other than the commonest (Isensee et al. 2021).
_RARE_SHARE = 1 / 3
# So many positions of each label are remembered in each example. So many numbers are read at once.
_POSITIONS, _NUMBERS = 256, 2**22
# The patches that are scored: at most so many, with at most so many positions in all.
_MOST_SCORED, _SCORED_POSITIONS = 2048, 2**24
# The patches in one batch.
_BATCH = 4


def _slabs(example: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start, count in data.spans(len(example), max(_NUMBERS // example[0].size, 1)):
        yield start, example[start : start + count]


def _moments(example: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation, as a `Frame` will measure them."""
    axes, count = tuple(range(rank)), math.prod(example.shape[:rank])
    mean = sum(slab.sum(axes, float) for _, slab in _slabs(example)) / count
    squares = sum(np.square(slab - mean).sum(axes) for _, slab in _slabs(example))
    return np.asarray(mean), np.sqrt(squares / count + 1e-30)


def _labels(mask: np.ndarray, rank: int) -> np.ndarray:
    """A number for each position. Among channels, it is that of the last one that is set."""
    channels = np.nan_to_num(mask.reshape(*mask.shape[:rank], -1))
    factors = np.arange(1, channels.shape[-1] + 1, dtype="int32")
    return (channels.round().astype("int32") * factors).max(-1)


class Crops(Stream):
    """Random patches. Those of one example have its group as their key, and so share a fold.

    Only a patch is ever read, so the examples may be memory maps.
    """

    def __init__(
        self, examples: Batch, groups: np.ndarray, frame: Frame, has_classes: bool, name: str
    ) -> None:
        self.name, self._examples, self._frame = name, examples, frame
        self._groups, self._random = groups.astype("uint64"), np.random.default_rng(0)
        rank = len(frame.size)
        self._units = [_moments(a, rank) for a in examples.x] if frame.standardizes else None
        self._volumes = np.array([math.prod(a.shape[:rank]) for a in examples.x], float)
        self.length = math.ceil(self._volumes.sum() / math.prod(frame.size) / _BATCH)
        self._places = self._of_rare_labels() if has_classes else []

    def _of_rare_labels(self) -> list[dict[int, np.ndarray]]:
        """For each label but the commonest, and each example that has it, some of its positions."""
        places: dict[int, dict[int, np.ndarray]] = collections.defaultdict(dict)
        counts = collections.Counter[int]()
        for index, mask in enumerate(self._examples.y):
            for start, slab in _slabs(mask):
                labels = _labels(slab, len(self._frame.size))
                for label in np.unique(labels).tolist():
                    flat = np.flatnonzero(labels == label)
                    counts[label] += len(flat)
                    some = flat[self._random.integers(len(flat), size=min(len(flat), _POSITIONS))]
                    found = np.stack(np.unravel_index(some, labels.shape), 1)
                    found[:, 0] += start
                    places[label][index] = np.r_[places[label].get(index, found[:0]), found]
        return [own for label, own in places.items() if label != counts.most_common(1)[0][0]]

    def _patch(self, index: int, around: np.ndarray | None) -> Keyed:
        """One that holds the position `around`, or any."""
        size, (x, y, weights) = np.array(self._frame.size), (a and a[index] for a in self._examples)
        shape = np.array(x.shape[: len(size)])
        around = self._random.integers(shape) if around is None else around
        start = np.clip(around - self._random.integers(size), 0, np.maximum(shape - size, 0))
        part = tuple(map(slice, start, start + size))
        x = data.as_arrays(x[part], self.name).astype(np.result_type(x.dtype, "float32"))
        if self._units:
            x = ((x - self._units[index][0]) / self._units[index][1]).astype(x.dtype)
        fill = np.reshape(self._frame.fill, x.shape[len(size) :])
        weights = weights if weights is None else [weights[part] if np.ndim(weights) else weights]
        masks = framing.masks(self._frame, [y[part]], weights)
        return Keyed(
            self._groups[[index]], Batch(unequal.stacked([x], self._frame.size, fill), *masks)
        )

    def _drawn(self, index: int | None = None) -> Keyed:
        """A patch of this example, or of any."""
        random, labels = (
            self._random,
            [own for own in self._places if index is None or index in own],
        )
        if labels and random.random() < _RARE_SHARE:
            places = labels[random.integers(len(labels))]
            index = int(random.choice(list(places))) if index is None else index
            return self._patch(index, random.choice(places[index]))
        any_example: Any = random.choice(len(self._volumes), p=self._volumes / self._volumes.sum())
        return self._patch(any_example if index is None else index, None)

    def __iter__(self) -> Iterator[Keyed]:
        for _ in range(self.length or 1):
            yield data.concatenate([self._drawn() for _ in range(_BATCH)])

    def surveyed(self, share: float) -> Survey:
        """With patches of each example in turn as its sample, and one of each rare label."""
        total, positions = _BATCH * (self.length or 1), math.prod(self._frame.size)
        count = np.clip(
            min(share * _SCORED_POSITIONS // positions, 2 * total), survey.FEWEST, _MOST_SCORED
        )
        turns = np.resize(self._random.permutation(len(self._volumes)), int(count))
        firsts = (next(iter(own.items())) for own in self._places)
        patches = [
            *map(self._drawn, turns.tolist()),
            *(self._patch(i, found[0]) for i, found in firsts),
        ]
        keys, sample = data.concatenate(patches)
        every = np.unique(self._groups)
        return Survey(
            stream=self,
            sample=sample,
            keys=keys,
            others=every[:0],
            seen=Seen(every, np.arange(len(every)), every),
            threshold=int(every.max()),
            examples=total,
            batches=total // _BATCH,
            batch_size=_BATCH,
            dropped=0,
            is_whole=False,
            is_complete=True,
        )
