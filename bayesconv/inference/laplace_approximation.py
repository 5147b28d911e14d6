"""The Laplace approximation (MacKay 1992)."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bayesconv.calibration import fitting
from bayesconv.conversion import selection
from bayesconv.engine import linearity
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.inference import noise_scale, subjects
from bayesconv.inference.curvature import gauss_newton, kronecker, linear_views
from bayesconv.inference.curvature import prior_precision as precisions
from bayesconv.inference.curvature.gauss_newton import Block, Summand
from bayesconv.inference.curvature.training_data import TrainingData
from bayesconv.inference.gaussian import gaussian_draws
from bayesconv.inference.subjects import Subject
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import stateful, structure, table
from bayesconv.ops import execution
from bayesconv.prediction.sampling import Sampling
from bayesconv.predictors.draws import Draws, sampled_as
from bayesconv.predictors.predictor import adjusted, with_schema
from bayesconv.utils import checks, data, limits
from bayesconv.utils.types import Arrays, Data, Network, Params
from bayesconv.weights.noise import Noise, as_seed

# So many draws run in each trial of whether a prior is too wide.
_TRIAL_DRAWS = 8
# Up to so many weights, the full matrix takes at most 8 MiB.
_SMALL = 1024
# The rounds of the fixed-point iteration between the noise scale and the prior.
_ROUNDS = 5


@execution.full_precision
def laplace(
    model: Network,
    x: Data,
    y: Arrays | None = None,
    *,
    likelihood: LikelihoodArgument | None = None,
    subset: str | None = None,
    curvature: str = "kronecker",
    validation_data: Data | tuple[Arrays, ...] | None = None,
    sample_weight: Arrays | None = None,
    prior_precision: float | None = None,
    draws: int = 32,
    seed: int | None = None,
    dataset_size: int | None = None,
    batch_size: int = 128,
    verbose: bool = True,
) -> Draws:
    """The Laplace approximation: draws from a Gaussian around the trained weights.

    The draws run through the network linearised about the mode: that is the model whose posterior
    this is, and the real network would underfit (Immer et al. 2021). They come in opposite pairs,
    so the mean of their outputs is the plain network's.

    Args:
        model: A trained ordinary model, a Bayesian network, or a `BayesianModel`.
        x: The training inputs: arrays, or a batched dataset, which may yield targets and weights.
        y: The targets of arrays. They fit a noise scale that is neither given nor trained, and tell
            which labels the likelihood ignores or weights.
        likelihood: Needed unless `model` is a `BayesianModel`.
        subset: The `"last"` dense or convolutional layer, or `"all"` the trainable variables. By
            default the last, except with the diagonal.
        curvature: `"kronecker"`, `"full"` or `"diagonal"`. Kronecker factors serve the dense and
            convolutional layers, and leave other variables a diagonal. A layer that is called more
            than once gets its own full matrix, or a diagonal if it is large.
        validation_data: Held-out `(x, y)`, `(x, y, sample_weight)` or a dataset of those. Their NLL
            then picks the prior's precision, and a temperature or any noise scale not given.
        sample_weight: The weights that training gave to the arrays' examples or elements.
        prior_precision: Of a zero-mean Gaussian prior, which replaces the layers' own. By default
            that of highest marginal likelihood. For a network it is raised until the draws leave
            the predictions on `x` nearly as they are. It is in the result's `diagnostics`.
        draws: How many draws.
        seed: Fixes them, and any random probes of the curvature.
        dataset_size: Where `x` is a sample of the training data, the size of the whole.
        batch_size: The most examples per step.
        verbose: Show a progress bar on long runs.

    Returns:
        The draws, calibrated if there is `validation_data`.

    Raises:
        ValueError: If a regression has neither a noise scale nor targets, or a `"full"` curvature
            has more than 10,000 weights.

    References:
        Daxberger et al. (2021). Laplace redux: effortless Bayesian deep learning.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = bc.models.mlp(3, 2)  # Stands for a trained model.
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> bc.inference.laplace(net, x, likelihood="categorical", seed=0).predict_distribution(x)
        <Prediction: Categorical, mean of shape (100, 2), 32 draws>
    """
    checks.one_of(curvature, "curvature", ["kronecker", "full", "diagonal"])
    default = "all" if curvature == "diagonal" else "last"
    subset = checks.one_of(default if subset is None else subset, "subset", ["last", "all"])
    draws, size = limits.draws(draws), checks.integer(batch_size, "batch_size")
    dataset_size, seed = checks.optional_integer(dataset_size, "dataset_size"), int(as_seed(seed))
    if prior_precision is not None:
        prior_precision = checks.positive(prior_precision, "prior_precision")
    schema = subjects.schema_of(model, x, y)
    training = TrainingData(*schema.weighted(x, y, sample_weight))
    held_out = []
    if validation_data is not None:
        held_out = list(subjects.validation_batches(validation_data, schema))
    subject = subjects.prepare(model, likelihood, _replaced(subset, curvature), training.first.x)
    stateful.refuse(subject.network, "`laplace`")
    is_given = [each.has_given_scale for each in subject.outputs.likelihoods]
    if lacked_noise := noise_scale.is_missing(subject):
        if not held_out and training.first.y is None:
            rule = (
                "hold the targets, to which a noise scale is fitted; or else pass "
                "`validation_data`, or give the scale, as in `Gaussian(0.1)`"
            )
            raise checks.refuse("y", rule, None)
        batches = held_out or training.batches(again=True)
        noise_scale.fit(subject, Snapshot.at_means(subject.program), batches, not held_out)
    program, outputs = subject.program, subject.outputs

    keys, summands, is_linear = _summands(subject, subset, curvature, training.first.x, seed)
    blocks = gauss_newton.summed(summands, training.examples(program, outputs, size), verbose)
    factor = (dataset_size or training.count) / training.count
    gaussian = _LaplacePosterior(program, keys, blocks, factor, is_linear, seed)
    targets, sample = training.targets * factor, training.sample.rows

    # Where the approximation is good, the marginal likelihood can be trusted.
    is_trusted = _is_determined(subject, sample, targets)
    if is_trusted and lacked_noise and not held_out:
        wider = gaussian.allow_for_overfitting(targets, prior_precision)
        subject.likelihood = outputs.likelihoods[0].calibrated(wider)
    precision = prior_precision or gaussian.precision_of_most_evidence()
    if prior_precision is None and not is_trusted:
        precision = precisions.harmless(precision, outputs, lambda p: gaussian.snapshot(p)(sample))
    elif prior_precision is None and not is_linear:
        # As in that search, a network that cannot be linearised is refused at once.
        gaussian.snapshot(precision)(data.take(sample, slice(1)))

    @functools.cache
    def fit(value: float) -> list[fitting.Fit]:
        collected = fitting.collect([gaussian.snapshot(value, draws)], outputs, held_out, verbose)
        pairs = zip(collected, is_given, strict=True)
        return [fitting.best_temperature(rows, is_free=not given) for rows, given in pairs]

    if held_out and prior_precision is None:
        precision = precisions.of_least_nll(precision, fit)
    result = with_schema(subject.draws(gaussian.snapshot(precision, draws)), schema)
    sampled_as(result, Sampling.of_pairs(draws)).diagnostics["prior_precision"] = precision
    return adjusted(result, [each.adjustment for each in fit(precision)]) if held_out else result


def _replaced(subset: str, curvature: str) -> Callable[[Network], list[Network]]:
    """The ordinary layers that ours replace, so that examples or draws can share a pass."""
    if subset == "last":
        return lambda model: selection.linear_layers(model)[-1:]
    is_factored = curvature == "kronecker"
    kinds = selection.batch_normalizations if is_factored else subjects.with_normalizations
    return lambda model: [layer for layer in kinds(model) if layer.trainable_weights]


def _is_determined(subject: Subject, x: Arrays, targets: float) -> bool:
    """Whether the model is small and linear, and so many targets settle its weights."""
    program, outputs = subject.program, subject.outputs
    size = table.size(free := table.trainable(program.whole))
    if not (outputs.single and 0 < size <= _SMALL and linearity.is_linear(program, free, x)):
        return False
    (y,) = outputs.flat(Snapshot.at_means(program)(x))
    return precisions.has_enough(outputs.likelihoods[0], y[0], targets, size)


def _last_layer(subject: Subject, x: Arrays) -> linear_views.LinearView:
    if not subject.outputs.single:
        raise checks.refuse("subset", "be 'all' for a network with several outputs", "last")
    place, view = [(None, None), *linear_views.find(subject, x).items()][-1]
    if view is None:
        names = [layer.name for layer, at in structure.walk(subject.network).items() if at == place]
        raise ValueError(
            "`subset` must be 'all' unless the last linear layer is a plain dense, convolutional, "
            "transposed or depthwise one, outside any loop. Received: subset='last', with "
            + (f"'{names[0]}' last" if names else "no such layer")
        )
    return view


def _summands(
    subject: Subject, subset: str, curvature: str, x: Arrays, seed: int
) -> tuple[list[str], list[Summand], bool]:
    """The weights' keys and curvature, and whether the outputs are known to be linear in them."""
    program, outputs, x = subject.program, subject.outputs, data.take(x, slice(2))
    outputs.check(program.trace(x).heads)
    full, is_factored, is_output = curvature == "full", curvature == "kronecker", False
    if subset == "all":
        free = subjects.trained(program)
        candidates = linear_views.find(subject, x).values() if is_factored else ()
        views = [view for view in candidates if view and set(view.keys) <= set(free)]
    else:
        last = _last_layer(subject, x)
        is_output = kronecker.is_output(program, outputs, last, x)
        if is_output and curvature != "diagonal":
            # With one output, the full matrix is no larger than the patches' factor.
            full |= last.shape[2] == 1 and last.shape[1] <= _SMALL
            return last.keys, [kronecker.output_layer(program, outputs, last, full)], True
        free, views = {key: program.whole[key] for key in last.keys}, [last] * is_factored
    per_example = functools.partial(gauss_newton.per_example, program, outputs, seed=seed)
    # The gradients of a layer's several calls can cancel, which Kronecker factors would miss.
    shared = {view.name: {key: free[key] for key in view.keys} for view in views if view.is_shared}
    summands = [per_example(w, full=table.size(w) <= _SMALL, name=k) for k, w in shared.items()]
    if single := [view for view in views if not view.is_shared]:
        summands.append(kronecker.layers(program, outputs, single, seed))
    if rest := {key: w for key, w in free.items() if not any(key in view.keys for view in views)}:
        summands.append(per_example(rest, full=full))
    return list(free), summands, is_output


class _LaplacePosterior:
    """The approximate posterior, under a prior of any precision. `factor` scales the curvature."""

    def __init__(
        self,
        program: Program,
        keys: list[str],
        blocks: dict[str, Block],
        factor: float,
        is_linear: bool,
        seed: int,
    ) -> None:
        self._program, self._is_linear, self._seed = program, is_linear, seed
        self._entries, self._blocks = program.table_for(keys), blocks
        self._means = table.means(self._entries)
        self._norm = sum(np.square(self._means[key], dtype=float).sum() for key in keys)
        self._eigenvalues = [np.maximum(b.eigenvalues, 0) * factor for b in blocks.values()]

    def precision_of_most_evidence(self) -> float:
        return precisions.of_most_evidence(self._eigenvalues, self._norm)

    def allow_for_overfitting(self, targets: float, precision: float | None) -> float:
        """Widens a noise scale that was fitted in training, and returns the factor (MacKay 1992).

        Each of the γ directions that the data determines takes up the error of one of the `n`
        targets. So the noise's variance grows by `n / (n - γ)`, and the curvature falls as much.
        """
        first, ratio = self._eigenvalues, 1.0
        for _ in range(_ROUNDS):
            prior = precision or self.precision_of_most_evidence()
            ratio = targets / (targets - precisions.determined(self._eigenvalues, prior))
            self._eigenvalues = [values / ratio for values in first]
        return math.sqrt(ratio)

    def snapshot(self, precision: float, draws: int = _TRIAL_DRAWS) -> Snapshot:
        parts = [
            (name, tf.constant(np.float32((values + precision) ** -0.5)), block.rotate)
            for (name, block), values in zip(self._blocks.items(), self._eigenvalues, strict=True)
        ]

        def deviations(noise_of: Callable[[str], Noise]) -> Params:
            each = (rotate(s * noise_of(name).normal(list(s.shape))) for name, s, rotate in parts)
            return {key: value for part in each for key, value in part.items()}

        source = gaussian_draws(self._entries, self._means, deviations, draws, self._seed, True)
        return Snapshot.take(self._program, source, centre=None if self._is_linear else self._means)
