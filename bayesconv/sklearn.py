"""`bayesconv.fit` as scikit-learn estimators. They need the extra `bayesconv[sklearn]`."""

import math
from collections.abc import Callable, Collection
from typing import Any, Self, cast

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from bayesconv import likelihoods
from bayesconv.fitting.fit import fit
from bayesconv.inference.examples import LEAST_EXAMPLES
from bayesconv.interop.copying import Copier
from bayesconv.network import structure
from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import arrays, checks

__all__ = ["BayesianClassifier", "BayesianRegressor"]

Shape = tuple[int, ...]
Builder = Callable[[Shape, int], keras.Model]

_HANDED_ON = ("budget", "methods", "members", "ordered", "unseen", "verbose")


def _built(builder: Builder, shape: Shape, outputs: int) -> keras.Model:
    """A function that refuses the shape of a row is offered it as that of a signal."""
    try:
        return builder(shape, outputs)
    except ValueError:
        if len(shape) > 1:
            raise
        return builder((*shape, 1), outputs)


def _as_given(values: np.ndarray, given: ArrayLike) -> Any:
    """The checked values, under the names of the given table's columns, for the draws' schema."""
    if not arrays.is_table(given):
        return values
    table: Any = given
    return type(table)(dict(zip(table.columns, values.T, strict=True)))


def _output_width(network: keras.Model, x: np.ndarray) -> int:
    if not structure.is_graph(network):
        network = Copier()(network)
        return math.prod(network(keras.KerasTensor((None, *x.shape[1:]))).shape[1:])
    return math.prod(network.outputs[0].shape[1:])


def _weights(sample_weight: ArrayLike | None, examples: int) -> np.ndarray | None:
    weights = None if sample_weight is None else np.asarray(sample_weight, float)
    if weights is not None and weights.shape != (examples,):
        raise checks.refuse("sample_weight", f"have the shape {(examples,)}", weights.shape)
    return weights


class _Estimator(BaseEstimator):
    def __init__(
        self,
        network: keras.Model | Builder | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        budget: float | None = None,
        methods: Collection[str] | None = None,
        members: int | None = None,
        ordered: bool = False,
        unseen: bool = False,
        verbose: bool = False,
    ) -> None:
        """Stores the settings. Nothing is checked before `fit`.

        Args:
            network: A Keras model with an output for each class or target, or a function that makes
                one from an example's shape and the number of outputs. By default none:
                `bayesconv.fit` then mixes a Gaussian process with a network that suits the data.
            random_state: Fixes the result, unless the budget cuts the run short.
            budget: The seconds after which to return the best so far.
            methods: Which to try beside the ensemble, as for `bayesconv.fit`.
            members: The size of the ensemble; by default 10, or 5 for a large job.
            ordered: Whether the rows follow one another in time.
            unseen: Your word that the network was never trained on the examples to be fitted.
            verbose: Show the progress, and print the diagnostics.
        """
        self.network, self.random_state, self.budget = network, random_state, budget
        self.methods, self.members, self.ordered, self.verbose = methods, members, ordered, verbose
        self.unseen = unseen

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array, tags.non_deterministic = True, self.budget is not None
        return tags

    def _checked(self, x: ArrayLike, y: ArrayLike, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        arrays.refuse_unequal(x)
        return validate_data(
            self, x, y, allow_nd=True, ensure_min_samples=LEAST_EXAMPLES, **options
        )

    def _network(self, shape: Shape, outputs: int) -> keras.Model | None:
        if self.network is None or isinstance(self.network, keras.Layer):
            return self.network
        if not callable(self.network):
            rule = "be a Keras model, or a function of an input shape and a number of outputs"
            raise checks.refuse("network", rule, self.network)
        return _built(self.network, shape, outputs)

    def _fit(self, network: Any, x: Any, y: Any, likelihood: Any, **options: Any) -> None:
        options |= {key: getattr(self, key) for key in _HANDED_ON}
        options["seed"] = int(check_random_state(self.random_state).randint(2**31))
        self.draws_ = fit(network, x, y, likelihood, **options)

    def predict_distribution(self, X: ArrayLike, **options: Any) -> Prediction:
        """Predicts with uncertainty.

        Args:
            X: Inputs with the columns, or the shape of an example, that `fit` was given.
            **options: Those of `Draws.predict_distribution`.

        Returns:
            The whole `Prediction`, for scores, conformal sets and intervals.
        """
        check_is_fitted(self, "draws_")
        arrays.refuse_unequal(X)
        given = self.draws_.schema.inputs.shape
        if len(given) > 1 and np.ndim(X) == len(given) + 1 and np.shape(X)[1:-1] != given[:-1]:
            rule = f"have the fitted size, as from `datasets.stack(scans, size={given[:-1]})`"
            raise checks.refuse("X", rule, f"shape {np.shape(X)}")
        x = validate_data(self, X, reset=False, allow_nd=True)
        if np.squeeze(x[0]).shape != tuple(size for size in given if size > 1):
            rule = f"have examples of the fitted shape, {given}"
            raise checks.refuse("X", rule, f"shape {x.shape}")
        x, options = x.reshape(len(x), *given), {"verbose": self.verbose} | options
        return cast(Prediction, self.draws_.predict_distribution(x, **options))


class BayesianClassifier(ClassifierMixin, _Estimator):
    """A classifier over `bayesconv.fit`, for tables, signals, images and volumes.

    Attributes:
        classes_: The labels, in the order of the probabilities. For several labels, a row of
            each one's no and yes.
        draws_: The result of `bayesconv.fit`, with its `diagnostics` and `held_out`.

    Examples:
        >>> import numpy as np
        >>> from bayesconv.sklearn import BayesianClassifier
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> y = np.where(x[:, 0] > 0, "high", "low")
        >>> model = BayesianClassifier(methods=[], random_state=0).fit(x, y)
        >>> model.predict([[2.0, 0.0, 0.0]]).tolist()
        ['high']
    """

    # The type of the 0 and 1 of several labels; None for one class of several.
    _flag_type: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_labels(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Self:
        x, flags = self._checked(X, y.toarray() if sparse.issparse(y) else y, multi_output=True)
        if not (is_flag := np.isin(flags, (0, 1))).all():
            raise checks.refuse("y", "hold only 0 and 1 for several labels", flags[~is_flag][:1])
        flags = flags.astype(int) if flags.dtype == object else flags
        options = {"sample_weight": _weights(sample_weight, len(x)), "groups": groups}
        network = self._network(x.shape[1:], flags.shape[1])
        self._fit(network, _as_given(x, X), _as_given(flags, y), "bernoulli", **options)
        # Scorers would read the indices of two labels as a yes and a no.
        self.classes_ = np.array([[0, 1]] * flags.shape[1], flags.dtype)
        self._flag_type = flags.dtype
        return self

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Trains the network, and chooses a method on held-out examples.

        Args:
            X: A table or signals `[n, columns]`, or an array `[n, ..., channels]`, in raw units.
            y: Labels of any type, `[n]`; or for several at once, 0 or 1 in `[n, labels]`.
            sample_weight: A weight for each example, `[n]`. Only their ratios count.
            groups: Each example's group, such as its patient, `[n]`. A group is held out as a
                whole.

        Returns:
            This estimator.

        Raises:
            ValueError: For values that are not finite, one class, or fewer than 10 examples.
        """
        if sparse.issparse(y) or math.prod(np.asarray(y).shape[1:]) > 1:
            return self._fit_labels(X, y, sample_weight, groups)
        x, labels = self._checked(X, y)
        check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        weights = _weights(sample_weight, len(x))
        if len(present := np.unique(labels if weights is None else labels[weights != 0])) == 1:
            raise checks.refuse("y", "hold more than one class whose weight is not zero", present)
        network = self._network(x.shape[1:], len(classes))
        width = len(classes) if network is None else _output_width(network, x)
        # A network may have outputs for classes that these examples lack.
        is_index = classes.dtype.kind in "iuf" and np.isin(classes, range(width)).all()
        self._columns = classes.astype(int) if is_index and width > 1 else np.arange(len(classes))
        if max(width, 2) < len(classes):
            rule = f"have an output for each of the {len(classes)} classes"
            raise checks.refuse("network", rule, f"{width} outputs")
        kind = likelihoods.Bernoulli if width == 1 else likelihoods.Categorical
        likelihood = kind(classes=classes.tolist() if classes.dtype.kind in "OU" else None)
        options = {"sample_weight": weights, "groups": groups}
        self._fit(network, _as_given(x, X), self._columns[numbers], likelihood, **options)
        self.classes_, self._flag_type, fitted = classes, None, cast(Any, self.draws_)
        if classes.dtype.kind in "iuf" and (classes != self._columns).any():
            # From here on, scores and calibrators read the user's numbers, and not indices.
            fitted.likelihood.labels = fitted.held_out.likelihood.labels = classes
            fitted.held_out_targets = labels
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predicts each class's probability.

        Args:
            X: Inputs with the columns, or the shape of an example, that `fit` was given.

        Returns:
            `[n, classes]`, in the order of `classes_`. For several labels, each one's own.
        """
        logs = self.predict_distribution(X).class_log_probs
        if self._flag_type is not None:
            return softmax(logs.astype(float), -1)[..., 1]
        return softmax(logs.reshape(len(logs), -1)[:, self._columns].astype(float), 1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predicts the most probable labels.

        Args:
            X: Inputs with the columns, or the shape of an example, that `fit` was given.

        Returns:
            `[n]` or `[n, labels]`, of the type that `fit` was given.
        """
        probs = self.predict_proba(X)
        if self._flag_type is not None:
            return (probs > 0.5).astype(self._flag_type)
        return self.classes_[probs.argmax(1)]


class BayesianRegressor(RegressorMixin, _Estimator):
    """A regressor over `bayesconv.fit`, with Gaussian noise of its own scale for each target.

    Attributes:
        draws_: The result of `bayesconv.fit`, with its `diagnostics` and `held_out`.

    Examples:
        >>> import numpy as np
        >>> from bayesconv.sklearn import BayesianRegressor
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> model = BayesianRegressor(methods=[], random_state=0).fit(x, 20 + x[:, 0])
        >>> mean, std = model.predict([[1.0, 0.0, 0.0]], return_std=True)
        >>> mean.round().tolist()
        [21.0]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Trains the network, and chooses a method on held-out examples.

        Args:
            X: A table or signals `[n, columns]`, or an array `[n, ..., channels]`, in raw units.
            y: The targets, `[n]` or `[n, targets]`, in raw units.
            sample_weight: A weight for each example, `[n]`. Only their ratios count.
            groups: Each example's group, such as its patient, `[n]`. A group is held out as a
                whole.

        Returns:
            This estimator.

        Raises:
            ValueError: For values that are not finite, or fewer than 10 examples.
        """
        x, targets = self._checked(X, y, y_numeric=True, multi_output=True)
        columns = np.asarray(targets, float).reshape(len(x), -1)
        weights = _weights(sample_weight, len(x))
        network = self._network(x.shape[1:], columns.shape[1])
        given = _as_given(x, X), _as_given(columns, y)
        self._fit(network, *given, "gaussian", sample_weight=weights, groups=groups)
        self._target_shape = targets.shape[1:]
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predicts the mean of each target.

        Args:
            X: Inputs with the columns, or the shape of an example, that `fit` was given.
            return_std: Also return its standard deviation, noise included.

        Returns:
            An array shaped as the targets, or a pair of them.
        """
        p = self.predict_distribution(X, keep_draws=False)
        mean, variance = np.array([p.mean, p.variance], float).reshape(2, -1, *self._target_shape)
        return (mean, np.sqrt(variance)) if return_std else mean
