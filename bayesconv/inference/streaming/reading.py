"""Decides what a stream can serve: whether it fits the memory, and whether its folds are honest."""

import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.inference import copies, framing
from bayesconv.inference.framing import Framing, Needs
from bayesconv.inference.streaming import resuming, survey
from bayesconv.inference.streaming.stream import Stream
from bayesconv.inference.streaming.survey import Limits, Survey
from bayesconv.utils import checks, data
from bayesconv.utils.data import Batch
from bayesconv.utils.types import FilePath

# A first pass may take this share of the time that is left, and a look at a second this one.
_FIRST_SHARE, _SECOND_SHARE = 0.2, 0.05
# A sample is passed through a network several times. So many passes must fit the time.
_PASSES = 16
# A stream that goes round must show all its examples within so many times their number. One that
# does not has each example under so many times, on average.
_LATEST, _FEW_REPEATS = 1.5, 1.1
# An iterator, which can be read only once, is taken to be endless after so many bytes.
_MOST_BYTES = 2**32
# The frame of a stream is chosen on its first examples, of so many bytes in all.
_MEASURED_BYTES = 2**27


def _here(function: Callable[[], Any]) -> Any:
    return function()


class Reading(NamedTuple):
    """What reading must know of a call, beside its data.

    Attributes:
        deadline: When the call's result is due, by `time.monotonic`.
        keeps_batches: The user wants to train on a stream's own batches, however few they are.
        seconds_of: About how long one pass of one input like those given will take.
        by_chief: Runs a function on one of several workers, and gives them all its result.
    """

    needs: Needs = Needs()
    has_classes: bool = False
    groups: Any = None
    ordered: bool = False
    deadline: float = math.inf
    steps: int | None = None
    keeps_batches: bool = False
    checkpoint: FilePath | None = None
    verbose: bool = False
    seconds_of: Callable[[Any], float] = lambda x: 0.0
    by_chief: Callable[[Callable[[], Any]], Any] = _here

    @property
    def has_end(self) -> bool:
        return self.steps is not None or math.isfinite(self.deadline)

    def affordable(self, x: Any) -> float:
        """How many such inputs a sample may have, for the deadline to be kept."""
        if math.isinf(self.deadline):
            return math.inf
        return (self.deadline - time.monotonic()) / (_PASSES * self.seconds_of(x))

    def due(self, share: float) -> float:
        """The time at which this share of what is left will have gone."""
        return time.monotonic() + share * (self.deadline - time.monotonic())


def all_batches(stream: Stream, deadline: float) -> Iterator[Batch]:
    """Those of an iterator, which is refused unless it ends."""
    used = 0
    for count, batch in enumerate(stream.unframed()):
        used += data.nbytes(batch)
        if count >= survey.MOST_BATCHES or used > _MOST_BYTES or time.monotonic() > deadline:
            raise ValueError(
                f"`{stream.name}` must end within {survey.MOST_BATCHES:,} batches, "
                f"{_MOST_BYTES >> 30} GiB and any `budget`, since an iterator can be read only "
                "once. Pass a `tf.data.Dataset` or a `PyDataset`; or `validation_data` and a "
                f"`budget` or `steps`. Received: an iterator that went on after {count:,} batches"
            )
        yield batch


def as_examples(batches: list[Batch]) -> Batch:
    """Batches of unequal shapes, as a list of examples, and of masks if those are the targets."""
    if not all(isinstance(batch.x, np.ndarray) for batch in batches):
        rule = "give examples of one shape, where a network has several inputs"
        raise checks.refuse("x", rule, "batches of several shapes")
    x, y, weights = zip(*batches, strict=True)
    rows = [row for each in x for row in each]
    if len({np.shape(each)[1:] for each in y}) == 1:
        return Batch(list(map(framing.trimmed, rows)), *data.concatenate([b[1:] for b in batches]))
    by_row = (None if a[0] is None else [row for each in a for row in each] for a in (y, weights))
    return Batch(rows, *by_row)


def _framing(stream: Stream, how: Reading, limits: Limits) -> Framing:
    """By the first examples of a pass, and its largest."""
    batches, used, largest = list[Batch](), 0, 0
    for batch in itertools.islice(stream.unframed(), limits.batches or survey.MOST_BATCHES):
        size = data.numbers(batch.x)
        if used < _MEASURED_BYTES or size > largest:
            batches.append(batch if used < _MEASURED_BYTES else data.take(batch, [0]))
        used, largest = used + data.nbytes(batch), max(largest, size)
        is_late = time.monotonic() > limits.deadline or (
            stream.is_endless and used > _MEASURED_BYTES
        )
        if is_late and len({data.numbers(each.x) for each in batches}) > 1:
            break
    x, y, _ = as_examples(batches)
    return Framing(framing.chosen(x, y, how.needs, may_crop=False), how.needs.mask_value)


def _first_pass(stream: Stream, how: Reading, has_validation: bool) -> Survey:
    needs_keys = not (has_validation and stream.name == "x")
    share = 1 / 2 if has_validation else 1
    steps = how.steps if stream.name == "x" else None
    limits = Limits(
        how.due(_FIRST_SHARE),
        steps,
        how.has_classes,
        needs_keys,
        share,
        how.verbose,
        how.affordable,
    )
    try:
        found = survey.of(stream, limits)
    except survey.Unequal:
        if stream.is_used_up or stream.framing or stream.name != "x":
            rule = "give examples of one shape, unless `x` is a dataset whose shapes differ too"
            raise checks.refuse(stream.name, rule, "batches of several shapes") from None
        stream.framing = _framing(stream, how, limits._replace(deadline=how.due(_SECOND_SHARE)))
        found = survey.of(stream, limits._replace(deadline=how.due(_FIRST_SHARE)))
    if stream.is_used_up:
        found.known_share = float(found.is_whole)
    else:
        found.compare_passes(how.due(_SECOND_SHARE))
    return found


def surveyed(stream: Stream, how: Reading, has_validation: bool) -> Survey:
    """The stream's survey: that of an earlier call with this checkpoint, or a new one."""
    if stream.is_endless and not (how.has_end and stream.name == "x"):
        remedy = ", or come with a `budget` or `steps`" * (stream.name == "x")
        raise ValueError(
            f"`{stream.name}` must end{remedy}. Received: a dataset that repeats for ever"
        )

    def made() -> tuple[Survey, Framing | None]:
        path = Path(how.checkpoint, f"survey_{stream.name}.h5") if how.checkpoint else None
        if path and path.exists():
            found = resuming.load(stream, path)
        else:
            found = _first_pass(stream, how, has_validation)
            _check_sample(found, how, has_validation)
            if not has_validation:
                _check_folds(found, how)
            if path and not (found.is_whole and found.keeps_order):
                resuming.save(found, path)
        return dataclasses.replace(found, stream=None), stream.framing  # type: ignore[arg-type]

    found, stream.framing = how.by_chief(made)
    return dataclasses.replace(found, stream=stream)


def _ask_for_validation(fault: str) -> ValueError:
    return ValueError(
        f"`validation_data` must be given beside a stream that {fault}, since no part of it can be "
        "held out honestly. Received: validation_data=None"
    )


def new_examples() -> ValueError:
    return _ask_for_validation("yields new examples on each pass, as by augmentation or patches")


def refuse_mixed_labels(y: Any) -> None:
    """Smoothed labels have two values. More come from mixup or CutMix, which blend examples."""
    if not isinstance(y, np.ndarray) or y.dtype.kind != "f":
        return
    if len(np.unique(y[(y > 0) & (y < 1)].round(4))) > 2:
        raise _ask_for_validation("mixes labels")


def _check_sample(found: Survey, how: Reading, has_validation: bool) -> None:
    """Refuses a stream whose sample would not stand for it."""
    y, name = keras.tree.flatten(found.sample.y)[0], found.stream.name
    if not found.is_complete and (found.is_sorted or (how.has_classes and np.all(y == y[0]))):
        raise ValueError(
            f"`{name}` must be shuffled where the `budget` or `steps` let only a part be read. "
            f"Received: a stream whose first {found.examples:,} examples are in the order of `y`"
        )
    is_scored = name != "x" or not has_validation
    if is_scored and not found.is_whole and copies.are_common(found.sample.x, found.examples):
        raise ValueError(
            "`validation_data` must be given, as arrays, where inputs have so few values that "
            f"different examples share them. Received: such inputs in the stream `{name}`"
        )


def _check_folds(found: Survey, how: Reading) -> None:
    """Refuses a stream of which no example can be held out honestly."""
    if how.has_classes:
        refuse_mixed_labels(found.sample.y)
    repeats = found.examples / len(found.seen.keys) if found.knows_all_keys else 1
    # Where a pass was cut short, a shuffle explains new examples, unless that pass had repeats too.
    is_shuffle = not found.is_complete and found.known_share > 0 and repeats < _FEW_REPEATS
    if found.known_share < 1 and not is_shuffle:
        raise new_examples()
    # A dataset that only repeats shows all its examples early. Random flips go on turning up.
    has_late_ones = found.knows_all_keys and found.seen.places.max() > _LATEST * len(
        found.seen.keys
    )
    if found.stream.is_endless:
        is_unclear = has_late_ones or not found.is_complete
    else:
        is_unclear = (
            has_late_ones and repeats > 2 and not copies.are_common(found.sample.x, found.examples)
        )
    if is_unclear:
        raise _ask_for_validation("goes round, and was not seen to repeat itself exactly")
    if how.ordered and not found.is_whole:
        raise _ask_for_validation("is `ordered`, and does not fit the memory")
    if found.known_share < 1:
        warnings.warn(
            f"The `budget` or `steps` let only {found.examples:,} examples of `x` be read, and it "
            f"shuffles or makes up new ones. So that `held_out` is honest, only "
            f"{len(found.keys):,} are used. Pass `validation_data` to train on the whole stream.",
            stacklevel=8,
        )


def goes_on(found: Survey, how: Reading, has_validation: bool) -> bool:
    """Whether the stream will be read again. Else its sample stands for it."""
    is_repeated = found.known_share == 1
    if found.stream.name == "x" and has_validation:
        has_batches = how.keeps_batches and not found.stream.is_used_up
        return has_batches or not (found.is_whole and is_repeated)
    return is_repeated and not found.is_whole
