"""What a set of draws predicts, and how sure it is."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv import likelihoods
from bayesconv.layers import masks
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.mixture import log_mean_exp
from bayesconv.likelihoods.outputs import checked
from bayesconv.ops import execution
from bayesconv.prediction.accumulator import Accumulator
from bayesconv.prediction.columns import columns
from bayesconv.storage import container
from bayesconv.utils import arrays, checks, data, lazy, unequal
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Distribution, FilePath
from bayesconv.weights.spec import Moments

# The settings of their likelihoods in which joined predictions may differ.
_FREE = (
    "name",
    "dtype",
    "trainable",
    "scale",
    "gain",
    "outputs",
    "draw_factors",
    "class_weights",
    "floor",
)
# The draws times the elements of one piece of a summary, whose arrays then stay in the cache.
_PIECE = 2**17
# NumPy lets threads run together only within its calls, so more of them would gain little.
_MOST_THREADS = 4


class Prediction:
    """The predictive distribution of `n` examples: an equal mixture over the draws.

    Summaries are NumPy arrays, with one value per element (an example, time step, pixel or
    regression channel). All are marginal: they ignore how elements vary together. Scores leave out
    the steps that the network masks.

    `len(p)` counts the examples. `p[rows]` is the prediction of some, for an index, a slice, an
    array of indices or a boolean mask; a single index keeps the axis of examples.

    A predictor's `predict_distribution` makes one, and so does `from_outputs`.

    Args:
        likelihood: The observation model.
        num_draws: How many draws were mixed.
        sums: The summaries over the draws, by name.
        params: Each draw's parameters, if they were kept.
        is_joint: Whether each draw is one whole network.

    Attributes:
        likelihood: The observation model.
        num_draws: How many draws were mixed.
        mean: The mean class probabilities, or the mean target.
        epistemic_variance: The variance of `mean`'s entries across the draws.
        is_joint: Whether each draw is one whole network, and so tells how elements vary together.
            False for a prediction by moments.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1]], [[0.5, 0.5]]])  # Two draws of one example.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> p.labels, p.mean.round(2), p.epistemic.round(2)
        (array([0]), array([[0.7, 0.3]]), array([0.1]))
    """

    def __init__(
        self,
        likelihood: Likelihood,
        num_draws: int,
        sums: dict[str, np.ndarray],
        params: np.ndarray | None,
        is_joint: bool = True,
    ) -> None:
        self.likelihood, self.num_draws, self.is_joint = likelihood, num_draws, is_joint
        self._sums, self._params = sums, params
        self.mean = likelihood.in_output_layout(sums["mean"])
        self.epistemic_variance = likelihood.in_output_layout(sums["spread"])

    def __repr__(self) -> str:
        name = type(self.likelihood).__name__
        return f"<Prediction: {name}, mean of shape {self.mean.shape}, {self.num_draws} draws>"

    @classmethod
    def from_outputs(
        cls, outputs: ArrayLike, likelihood: str | Likelihood, *, keep_draws: bool = True
    ) -> Self:
        """Makes a prediction from any model's outputs, for our metrics, plots and conformal tools.

        Args:
            outputs: Its raw outputs, `[draws, n, ...]`: logits, for classes. The draws may be an
                ensemble's members, or a single plain network.
            likelihood: How to read them, such as `"categorical"` or `Gaussian(0.1)`.
            keep_draws: Keep each draw's parameters, which a regression's intervals and scores need.

        Returns:
            The equal mixture over the draws.

        Raises:
            ValueError: If the outputs are not finite, or are probabilities.
        """
        y = _checked_outputs(outputs, one := likelihoods.single(likelihood))
        one.check_outputs(y.numpy())
        draws, examples = y.shape[:2]
        running = Accumulator(one, draws, examples, keep_draws)
        running.add_outputs(0, slice(0, examples), y)
        return cls(one, draws, *running.finish())

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, rows: int | slice | ArrayLike) -> Self:
        index: Any = rows
        if not isinstance(rows, slice):
            index = np.atleast_1d(rows)
            if (
                isinstance(rows, tuple)
                or index.ndim > 1
                or (index.size and index.dtype.kind not in "biu")
            ):
                rule = "pick examples: be an index, a slice, or a row of indices or of booleans"
                raise checks.refuse("rows", rule, rows)
            index = index if index.size else slice(0)
        params = None if self._params is None else self._params[:, index]
        sums = data.take(self._sums, index)
        return type(self)(self.likelihood, self.num_draws, sums, params, self.is_joint)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        # NumPy would otherwise index one prediction after another, without end.
        (holder := np.empty((), object))[()] = self
        return holder

    @classmethod
    def concatenate(cls, parts: Sequence["Prediction"]) -> Self:
        """Joins predictions of different examples.

        Args:
            parts: Predictions with one likelihood, number of draws and shape of an example.

        Returns:
            One prediction of all their examples, in order. It keeps the draws if all of them do.
        """
        parts = list(parts)
        if not parts or not all(isinstance(part, Prediction) for part in parts):
            raise checks.refuse("parts", "be one or more predictions", parts)
        if not all(map(parts[0]._agrees, parts[1:])):
            rule = "agree in their likelihood, their number of draws and their examples' shape"
            raise checks.refuse("parts", rule, parts)
        sums, params, first = [p._sums for p in parts], [p._params for p in parts], parts[0]
        if shapes := [each["mask"].shape[1:] for each in sums if "mask" in each]:
            sums = [{"mask": np.ones((len(p), *shapes[0]), bool)} | p._sums for p in parts]
        if any("copies" in each for each in sums):
            sums = [{"copies": np.ones(len(each["noise"]))} | each for each in sums]
        if any("error" in each for each in sums):
            sums = [each | {"error": p._squared_error} for each, p in zip(sums, parts, strict=True)]
        kept = data.concatenate(params, axis=1) if all(p is not None for p in params) else None
        return cls(first.likelihood, first.num_draws, data.concatenate(sums), kept, first.is_joint)

    def _agrees(self, other: "Prediction") -> bool:
        """Whether the two can be joined. Noise scales may differ, since the draws hold theirs."""
        shapes = {(p.num_draws, p.is_joint, p.mean.shape[1:]) for p in (self, other)}
        ours, theirs = self.likelihood, other.likelihood
        return len(shapes) == 1 and (ours is theirs or meaning(ours) == meaning(theirs))

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole.

        Args:
            path: Where to write, such as `"prediction.h5"`.
        """
        with container.writing(path, "Prediction") as file:
            file.likelihood(self.likelihood)
            file.json("mixture", {"num_draws": self.num_draws, "is_joint": self.is_joint})
            for name, values in self._sums.items():
                file.array(f"summaries/{name}", values)
            if self._params is not None:
                file.array("draws", self._params)

    @classmethod
    def load(cls, path: FilePath, *, custom_objects: dict[str, Any] | None = None) -> Self:
        """Reads a file that `save` wrote.

        Args:
            path: The file.
            custom_objects: A likelihood of your own, by name.

        Returns:
            The prediction.
        """
        file = container.Reader(path, "Prediction")
        likelihood = file.likelihood(custom_objects)
        file.require(not keras.tree.is_nested(likelihood), "it has several likelihoods")
        sums = {name: file.array(f"summaries/{name}") for name in file.names("summaries")}
        params = file.array("draws") if "draws" in file.shapes else None
        names = ["mean", "spread"] + ["log_mean", "entropy", "information"] * likelihood.has_classes
        with file.reading():
            draws, is_joint = (file.json("mixture")[key] for key in ("num_draws", "is_joint"))
            elements = sums["noise"].shape
            agree = all(sums[name].shape[: len(elements)] == elements for name in names)
        agree &= params is None or params.shape[:-1] == (draws, *elements)
        file.require(agree, "the shapes of its entries disagree")
        return cls(likelihood, draws, sums, params, is_joint)

    def columns(
        self, names: Sequence[str] | None = None, level: float = 0.9
    ) -> dict[str, np.ndarray]:
        """Lays the summaries out for `pandas.DataFrame`, with a row per example and position.

        Args:
            names: Those of the classes or outputs, as in `probability_cat`; by default their
                indices.
            level: The probability of a regression's interval.

        Returns:
            Columns by name. Classes give `label` and `probability`. A regression gives `mean`, and
            where the draws are kept, `low` and `high`. Both give `total`, `aleatoric` and
            `epistemic`. A summary with several channels has a column for each.
        """
        has_interval = not self.is_classification and self._params is not None
        return columns(self, names, self.interval(level) if has_interval else ())

    @property
    def is_classification(self) -> bool:
        """Whether the likelihood is over classes."""
        return self.likelihood.has_classes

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
        """How much the draws disagree: `entropy - expected_entropy`.

        Few random draws understate that, so for those it is corrected for their number.
        """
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
    def _squared_error(self) -> np.ndarray:
        error = self._sums.get("error")
        return self._sums["spread"] / (self.num_draws - 1 or np.nan) if error is None else error

    @property
    def standard_error(self) -> np.ndarray:
        """The Monte Carlo error of `mean`, for chains and paired draws too. NaN for one draw."""
        return self.likelihood.in_output_layout(np.sqrt(self._squared_error))

    @property
    def draws(self) -> np.ndarray:
        """Each draw's likelihood parameters, `[draws, n] + elements + [p]`: logits, for classes."""
        if self._params is None:
            raise ValueError(
                "This needs the individual draws, which were not kept. Predict again with "
                "`keep_draws=True`."
            )
        return self._params

    def observe(self, y: ArrayLike, mask: ArrayLike | None = None) -> Observed:
        """Checks targets in any accepted form, and lays them out by element.

        Args:
            y: The targets, `[n, ...]`.
            mask: A weight for each example or each element. Zero leaves a target out.

        Returns:
            The arrays `values`, `weights` and `valid`. Classes become one-hot rows.
        """
        elements = self._sums["noise"].shape
        like = tf.zeros(elements + (self._sums["mean"].shape[len(elements) :] or (0,)), tf.float64)
        if self._params is not None:
            like = self.likelihood.precise(self._params[0])
        if has_padding(self):
            y, mask = (unequal.padded_like(each, present(self)) for each in (y, mask))
        mask = arrays.weights_in_columns(mask, y, self.likelihood.columns)
        mask = masks.applied(mask, self._sums.get("mask"))
        observed = checked(self.likelihood, y, like, mask)
        return Observed(*map(np.asarray, observed))

    def log_prob(
        self, y: ArrayLike, *, joint: bool = False, mask: ArrayLike | None = None
    ) -> np.ndarray:
        """Computes the log predictive probability of the targets.

        Args:
            y: The targets.
            joint: By default the result is marginal, one value per element. With `joint` it is one
                value per example, for all its elements under the same draw.
            mask: Zero or False, per example or per element, where a target is to be ignored.

        Returns:
            One value per element, or per example; 0 for an ignored or masked target.
        """
        if joint and not self.is_joint:
            rule = (
                "be False for moments, which hold only each element's own distribution: use draws"
            )
            raise checks.refuse("joint", rule, joint)
        values, weights, _ = self.observe(y, mask)
        if self.is_classification and not joint:
            return (values * self.class_log_probs).sum(-1) * (weights > 0)
        if joint:
            wide = self.likelihood.precise(self.draws)
            terms = np.where(weights > 0, self.likelihood.log_prob(wide, values), 0)
            return log_mean_exp(terms.reshape(*terms.shape[:2], -1).sum(-1))
        log_probs = in_pieces(self, lambda mixture, y: log_mean_exp(mixture.log_probs(y)), values)
        return np.where(weights > 0, log_probs, 0)

    def _require_order(self) -> None:
        if self.is_classification:
            raise ValueError("Classes have no order: use `calibration.ConformalSets` for sets.")

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Computes a regression's probability of at most `y`.

        Args:
            y: Values that broadcast against `mean`.

        Returns:
            Probabilities, shaped as `mean`.
        """
        self._require_order()
        y = arrays.in_columns(y, self.likelihood.columns, "y")
        return in_pieces(self, lambda mixture, y: mixture.cdf(y), y)

    def quantile(self, q: float, *, verbose: bool = True) -> np.ndarray:
        """Finds a quantile of a regression's mixture, not of a Gaussian fitted to it.

        Args:
            q: A probability strictly between 0 and 1.
            verbose: Show a progress bar on long runs.

        Returns:
            Values shaped as `mean`.
        """
        self._require_order()
        q, bar = checks.fraction(q, "q"), "Quantiles" if verbose else None
        return in_pieces(self, lambda mixture: mixture.quantile(q), bar=bar).astype(self.mean.dtype)

    def interval(
        self, level: float = 0.9, *, verbose: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Finds the central interval of a regression's mixture.

        Args:
            level: The probability that it holds.
            verbose: Show a progress bar on long runs.

        Returns:
            The lower and the upper ends, each shaped as `mean`.

        Raises:
            ValueError: For classes, or if the draws were not kept.
        """
        tail = (1 - checks.fraction(level, "level")) / 2
        return self.quantile(tail, verbose=verbose), self.quantile(1 - tail, verbose=verbose)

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


def meaning(likelihood: Likelihood) -> str:
    """Equal for likelihoods that read outputs and targets alike, but for a noise scale."""
    settings = {k: v for k, v in likelihood.get_config().items() if k not in _FREE}
    return repr((type(likelihood), settings))


def contents(p: Prediction) -> tuple[int, dict[str, np.ndarray], np.ndarray | None, bool]:
    """The arguments beside the likelihood that make `p` again."""
    return p.num_draws, p._sums, p._params, p.is_joint


def reused(p: Prediction, copies: float) -> Prediction:
    """`p`, marked as of examples that have also served to stop the training and choose a method.

    `copies` is the mean number of rows that repeat one example.
    """
    sums = p._sums | {"copies": np.full(len(p), copies)}
    return Prediction(p.likelihood, p.num_draws, sums, p._params, p.is_joint)


def copies_if_reused(p: Prediction) -> float:
    """The `copies` that `reused` has recorded in `p`; else 0."""
    return float(np.mean(p._sums.get("copies", 0)))


def has_padding(p: Prediction) -> bool:
    """Whether a mask comes with it, which may mark some elements as padding."""
    return "mask" in p._sums


def present(p: Prediction) -> np.ndarray:
    """Which elements the network has not masked as padding."""
    shape, mask = p.aleatoric.shape, p._sums.get("mask", np.array(True))
    return np.broadcast_to(mask[(..., *[None] * (len(shape) - mask.ndim))], shape)


def in_pieces(
    p: Prediction, function: Callable[..., np.ndarray], *arrays: ArrayLike, bar: str | None = None
) -> np.ndarray:
    """`function(mixture, *arrays)` of a regression's elements, a few thousand at a time.

    The arrays broadcast against `p.mean`. A long run shows a progress bar with the title `bar`.
    """
    params = p.draws.reshape(p.num_draws, p.mean.size, p.draws.shape[-1])
    results = np.empty(p.mean.size)
    mean, variance, *flat = (
        np.broadcast_to(a, p.mean.shape).ravel() for a in (p.mean, p.variance, *arrays)
    )

    def fill(span: tuple[int, int]) -> int:
        part = slice(span[0], sum(span))
        mixture = p.likelihood.mixture(params[:, part], Moments(mean[part], variance[part]))
        results[part] = function(mixture, *(a[part].astype(float) for a in flat))
        return span[1]

    spans = data.spans(len(results), max(_PIECE // p.num_draws, 1))
    threads = min(execution.threads(), _MOST_THREADS)
    with progress(len(results), bar or "", bool(bar)) as shown, ThreadPoolExecutor(threads) as pool:
        for count in (pool.map if len(spans) > threads else map)(fill, spans):
            shown.update(count)
    return results.reshape(p.mean.shape)


def has_whole_values(p: Prediction) -> bool:
    """Whether the targets are whole numbers, as far as the likelihood and any draws tell."""
    if p._params is None:
        return p.likelihood.discrete
    return p.likelihood.is_discrete(p.likelihood.precise(p._params[0, :1]))


def _checked_outputs(outputs: Any, likelihood: Likelihood) -> tf.Tensor:
    """`[draws, n, ...]`, if they are finite numbers of such a shape."""
    y = np.asarray(outputs)
    if y.dtype.kind in "OSUc" or y.ndim < 2 + likelihood.joins_channels or not y.size:
        raise ValueError(
            "`outputs` must be numbers of the shape [draws, n, ...]; for one plain model, "
            f"`outputs[None]`. Received: {y.dtype} of shape {y.shape}"
        )
    if not np.isfinite(y).all():
        raise checks.refuse("outputs", "be finite", y[~np.isfinite(y)][0].item())
    return tf.constant(y if likelihood.has_closed_form else y.astype(likelihood.variable_dtype))
