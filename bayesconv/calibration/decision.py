"""What sets, intervals, masks and thresholds have in common: they are saved, and served."""

from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Likelihood
from bayesconv.metrics.scores import require
from bayesconv.ops.axes import product, shape_of
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction, present
from bayesconv.storage import container
from bayesconv.utils import checks
from bayesconv.utils.types import FilePath

# What every decision keeps of the held-out prediction, to refuse a new one of another meaning.
_FACTS = "classes", "columns", "_channels", "_are_elements"


class Summary(NamedTuple):
    """What a decision reads of a prediction, as tensors, here or inside an export.

    Attributes:
        total: The uncertainty of each element; for a regression, its variance.
        logs: For classes, their log-probabilities as `[all the elements, classes]`.
    """

    likelihood: Likelihood
    mean: tf.Tensor
    total: tf.Tensor
    logs: tf.Tensor | None

    @classmethod
    def of(cls, p: Prediction) -> Self:
        logs = p.class_log_probs if p.is_classification else None
        flat = None if logs is None else tf.constant(logs.reshape(-1, logs.shape[-1]))
        return cls(p.likelihood, tf.constant(p.mean), tf.constant(p.total), flat)

    def by_channel(self, values: tf.Tensor, channels: int, classes: int = 1) -> tf.Tensor:
        """Values in the order of `mean`, each with any classes, as `[_, channels, _, classes]`.

        TFLite broadcasts over at most four axes.
        """
        if channels == 1 or self.likelihood.axis == -1:
            return tf.reshape(values, [-1, channels, 1, classes])
        examples, _, *positions = shape_of(self.mean)
        return tf.reshape(values, [examples, channels, product(positions), classes])


def _named(names: Any) -> list[str]:
    """The names as text; none if they are only positions."""
    texts = [] if names is None else list(map(str, names))
    return [] if texts == list(map(str, range(len(texts)))) else texts


class Decision:
    """Fitted on a held-out prediction, and then applied to new ones from the same predictor.

    Attributes:
        classes: The name of each class, or else its number; None for real values.
        columns: The names of the targets' columns, if a table was fitted.
    """

    # The attributes that a file holds, beside `_FACTS`.
    _saved: tuple[str, ...]
    _has_classes = True

    def __init__(self, p: Prediction) -> None:
        self.classes: Any = np.array(channels.classes(p)) if self._has_classes else None
        self.columns: Any = p.likelihood.columns and np.array(p.likelihood.columns)
        self._channels: int | None = channels.count(p)
        self._are_elements = channels.are_elements(p)

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)}" for name in self._saved if name[0] != "_")
        return f"<{type(self).__name__}: {', '.join(shown)}>"

    def _require_like(self, p: Prediction) -> None:
        require(p, self._has_classes)
        if self._are_elements != channels.are_elements(p):
            kind = "a yes or no for each label" if self._are_elements else "one class of several"
            raise checks.refuse("p", f"give {kind}, as the held-out prediction did", p)
        if self._channels is None:
            return
        if self._channels != channels.count(p):
            raise checks.refuse("p", f"have the held-out prediction's {self._channels} channels", p)
        classes = channels.classes(p) if self._has_classes else None
        pairs = {
            "classes": (self.classes, classes),
            "columns": (self.columns, p.likelihood.columns),
        }
        for what, both in pairs.items():
            if (own := _named(both[0])) and (given := _named(both[1])) and own != given:
                raise checks.refuse("p", f"have the held-out {what}, {own}", given)

    def _decided(self, summary: Summary) -> dict[str, tf.Tensor]:
        """The outputs of an export, by name, in ops that every format has."""
        raise NotImplementedError

    def _answers(self, p: Prediction) -> dict[str, np.ndarray]:
        self._require_like(p)
        return {name: a.numpy() for name, a in self._decided(Summary.of(p)).items()}

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole.

        Args:
            path: Where to write, such as `"sets.h5"`.
        """
        names = *_FACTS, *self._saved
        settings = {name.lstrip("_"): np.asarray(getattr(self, name)).tolist() for name in names}
        with container.writing(path, type(self).__name__) as file:
            file.json("settings", settings)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Reads a file that `save` wrote, in this release or an earlier one.

        Args:
            path: The file.

        Returns:
            An object that decides exactly as the saved one did.

        Raises:
            ValueError: If the file is damaged, of another class, or from a later release.
        """
        file, new = container.Reader(path, cls.__name__), cls.__new__(cls)
        with file.reading():
            settings = file.json("settings")
            for name in (*_FACTS, *cls._saved):
                value = settings[name.lstrip("_")]
                setattr(new, name, np.array(value) if isinstance(value, list) else value)
        return new


class ByClass(Decision):
    """Says yes to each channel of `p.mean` whose probability reaches that channel's `threshold`."""

    # Minus the logarithm of each threshold, which keeps the digits of a probability near 0 or 1.
    _limit: np.ndarray
    # Whether it is for a label at each position, and the tool for the other kind of prediction.
    _has_positions: bool
    _other: str

    def __init__(self, p: Prediction) -> None:
        super().__init__(p)
        self._require_like(p)

    def _require_like(self, p: Prediction) -> None:
        super()._require_like(p)
        if (p.mean.ndim > 2) != self._has_positions:
            rule = f"have {'a' if self._has_positions else 'no'} label at each position"
            raise checks.refuse("p", f"{rule}; else use `{self._other}`", p)

    @property
    def threshold(self) -> np.ndarray:
        """For each channel, the least probability that gets a yes."""
        return np.exp(-self._limit)

    def _logs(self, summary: Summary) -> tf.Tensor:
        """The logarithm of `mean`, in its order but not in its shape."""
        logs, likelihood = summary.logs, summary.likelihood
        if not likelihood.joins_channels:
            logs = logs[:, 1]  # type: ignore[index]
        elif likelihood.axis == 1:
            examples, *positions = shape_of(summary.total)
            shape = [examples, product(positions), self._channels]
            logs = tf.transpose(tf.reshape(logs, shape), [0, 2, 1])
        return logs

    def _margins(self, logs: tf.Tensor, summary: Summary) -> tf.Tensor:
        """At least 0 where the answer is yes."""
        return summary.by_channel(logs, len(self._limit)) + self._limit[:, None, None]

    def _decided(self, summary: Summary) -> dict[str, tf.Tensor]:
        is_in = self._margins(self._logs(summary), summary) >= 0
        return {"set": tf.reshape(is_in, shape_of(summary.mean))}

    def _flags(self, p: Prediction) -> np.ndarray:
        """Padding gets no yes, and has no say in those of other positions."""
        self._require_like(p)
        summary, inside = Summary.of(p), present(p)
        logs = tf.where(inside.reshape(-1, 1), summary.logs, -np.inf)
        flags = self._decided(summary._replace(logs=logs))["set"].numpy()
        return flags & (inside if self._are_elements else np.expand_dims(inside, p.likelihood.axis))
