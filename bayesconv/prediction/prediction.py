"""What a set of draws predicts, and how sure it is."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.classification import Classification
from bayesconv.prediction.outputs import checked
from bayesconv.runtime import masks
from bayesconv.utils import checks, lazy
from bayesconv.utils.types import Distribution

_BISECTIONS = 50


class Prediction:
    """The predictive distribution of `n` examples: an equal mixture over the draws.

    Summaries are NumPy arrays, with one value per element (an example, time step, pixel or
    regression channel). All are marginal: they ignore how elements vary together. Scores leave out
    the steps that the network masks.

    Attributes:
        likelihood: The observation model.
        num_draws: How many draws were mixed.
        mean: The mean class probabilities, or the mean target.
        epistemic_variance: The variance of `mean`'s entries across the draws.
    """

    # Whether each draw is one function, and so tells how the elements vary together.
    _is_joint = True

    def __init__(
        self,
        likelihood: Likelihood,
        num_draws: int,
        sums: dict[str, np.ndarray],
        params: np.ndarray | None,
    ) -> None:
        self.likelihood, self.num_draws = likelihood, num_draws
        self._sums, self._params = sums, params
        self.mean = likelihood.in_output_layout(sums["mean"])
        self.epistemic_variance = likelihood.in_output_layout(sums["spread"])

    def __repr__(self) -> str:
        name = type(self.likelihood).__name__
        return f"<Prediction: {name}, mean of shape {self.mean.shape}, {self.num_draws} draws>"

    @property
    def is_classification(self) -> bool:
        """Whether the likelihood is over classes."""
        return isinstance(self.likelihood, Classification)

    def _of_classes(self, name: str, wanted: str) -> np.ndarray:
        if not self.is_classification:
            raise AttributeError(f"`{wanted}` is for classification; use `variance` or `interval`.")
        return self._sums[name]

    @property
    def class_log_probs(self) -> np.ndarray:
        """The log of the mean probabilities, classes last. Finite where `mean` rounds to 0."""
        return self._of_classes("log_mean", "class_log_probs")

    @property
    def labels(self) -> np.ndarray:
        """The most probable class."""
        return self._of_classes("log_mean", "labels").argmax(-1)

    @property
    def entropy(self) -> np.ndarray:
        """The entropy of the mean probabilities, in nats."""
        return self._of_classes("entropy", "entropy")

    @property
    def expected_entropy(self) -> np.ndarray:
        """The mean of the draws' own entropies."""
        return self._of_classes("noise", "expected_entropy")

    @property
    def mutual_information(self) -> np.ndarray:
        """`entropy - expected_entropy`: how much the draws disagree."""
        return self._of_classes("information", "mutual_information")

    @property
    def variance(self) -> np.ndarray:
        """The variance of the target; for classes, that of each class's indicator."""
        if self.is_classification:
            return self.mean * (1 - self.mean)
        return self._sums["noise"] + self.epistemic_variance

    @property
    def aleatoric_variance(self) -> np.ndarray:
        """The mean of the draws' own noise variances."""
        if self.is_classification:
            return np.maximum(self.variance - self.epistemic_variance, 0)
        return self._sums["noise"]

    @property
    def total(self) -> np.ndarray:
        """All the uncertainty: `entropy` for classes, else `variance`."""
        return self.entropy if self.is_classification else self.variance

    @property
    def aleatoric(self) -> np.ndarray:
        """The noise in the data: `expected_entropy` or `aleatoric_variance`."""
        return self._sums["noise"]

    @property
    def epistemic(self) -> np.ndarray:
        """What more data would remove: `mutual_information` or `epistemic_variance`."""
        return self.mutual_information if self.is_classification else self.epistemic_variance

    @property
    def standard_error(self) -> np.ndarray:
        """The Monte Carlo error of `mean`, if the draws are independent. NaN for one draw."""
        return np.sqrt(self.epistemic_variance / (self.num_draws - 1 or np.nan))

    @property
    def draws(self) -> np.ndarray:
        """Each draw's likelihood parameters, `[draws, n] + elements + [p]`: logits, for classes."""
        if self._params is None:
            raise ValueError(
                "This needs the individual draws, which were not kept. Predict again with "
                "`keep_draws=True`."
            )
        return self._params

    @cached_property
    def _wide_draws(self) -> tf.Tensor:
        return tf.constant(self.draws, tf.float64)

    def observe(self, y: ArrayLike, mask: ArrayLike | None = None) -> Observed:
        """Targets in any accepted spelling, checked and laid out by element, as arrays."""
        elements = self._sums["noise"].shape
        width = self._sums["mean"].shape[len(elements) :] or (1,)
        like = np.broadcast_to(0.0, elements + width)
        mask = masks.applied(mask, self._sums.get("mask"))
        observed = checked(self.likelihood, y, tf.constant(like), mask)
        return Observed(*map(np.asarray, observed))

    def log_prob(
        self, y: ArrayLike, *, joint: bool = False, mask: ArrayLike | None = None
    ) -> np.ndarray:
        """The log predictive probability of the targets; 0 for an ignored or masked one.

        Args:
            y: The targets.
            joint: By default the result is marginal, one value per element. With `joint` it is one
                value per example, for all its elements under the same draw.
            mask: Zero or False, per example or per element, where a target is to be ignored.
        """
        if joint and not self._is_joint:
            rule = (
                "be False for moments, which hold only each element's own distribution: use draws"
            )
            raise checks.refuse("joint", rule, joint)
        values, weights, _ = self.observe(y, mask)
        if self.is_classification and not joint:
            return (values * self.class_log_probs).sum(-1) * (weights > 0)
        terms = np.where(weights > 0, self.likelihood.log_prob(self._wide_draws, values), 0)
        if joint:
            terms = terms.reshape(*terms.shape[:2], -1).sum(-1)
        return np.logaddexp.reduce(terms, 0) - np.log(self.num_draws)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """The mixture's probability of at most `y`, which broadcasts against `mean`."""
        if self.is_classification:
            raise ValueError("Classes have no order: use `calibration.ConformalSets` for sets.")
        y = tf.constant(np.broadcast_to(y, self.mean.shape), tf.float64)
        return np.asarray(self.likelihood.cdf(self._wide_draws, y)).mean(0)

    def quantile(self, q: float) -> np.ndarray:
        """The mixture's own `q` quantile, not that of a Gaussian fitted to it."""
        q = checks.fraction(q, "q")
        # By Cantelli's inequality the quantile is within these bounds, whatever the mixture.
        mean, deviation = np.float64(self.mean), np.sqrt(np.float64(self.variance))
        reach = 1.01 * deviation / np.sqrt(min(q, 1 - q)) + self.likelihood.discrete
        found = _bisect(lambda y: self.cdf(y) >= q, mean - reach, mean + reach)
        return (np.round(found) if self.likelihood.discrete else found).astype(self.mean.dtype)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of the central interval that holds `level` of the mixture."""
        tail = (1 - checks.fraction(level, "level")) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def distribution(self) -> Distribution:
        """The marginal predictive as a TFP distribution, whose batch shape is the elements'."""
        tfd = lazy.tfd()
        if self.is_classification:
            logs = self.class_log_probs
            binary = self.mean.shape != self.likelihood.in_output_layout(logs).shape
            return self.likelihood.distribution(np.diff(logs) if binary else logs)
        params = tf.constant(np.moveaxis(self.draws, 0, -2))
        equal = tfd.Categorical(logits=tf.zeros(self.num_draws, params.dtype))
        return tfd.MixtureSameFamily(equal, self.likelihood.distribution(params))


# For a network with several outputs, one per likelihood, in the likelihoods' structure.
Predictions = Prediction | dict[str, Prediction] | list[Prediction]


def _bisect(above: Callable[[np.ndarray], np.ndarray], low: Any, high: Any) -> np.ndarray:
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_above = above(middle)
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return high
