"""The Laplace approximation (MacKay 1992)."""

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
from bayesconv.inference.curvature import kronecker, linear_views
from bayesconv.inference.curvature import prior_precision as precisions
from bayesconv.inference.curvature.gauss_newton import Block, PerExample, Summand
from bayesconv.inference.curvature.linear_views import LinearView
from bayesconv.inference.curvature.training_data import TrainingData
from bayesconv.inference.gaussian import gaussian_draws
from bayesconv.inference.subjects import Subject
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import stateful, structure, table
from bayesconv.prediction.sampling import Sampling
from bayesconv.predictors.draws import Draws, sampled_as
from bayesconv.predictors.predictor import adjusted, with_schema
from bayesconv.utils import checks, data, limits
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data, Network, Params
from bayesconv.weights.noise import Noise, as_seed

# How many draws show whether a prior is too wide.
_TRIAL_DRAWS = 8
# Up to so many weights, the full matrix costs little.
_SMALL = 1024
# Those of the fixed point between the noise scale and the prior.
_ROUNDS = 5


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
    training = TrainingData(*schema.arranged(x, y), sample_weight)
    held_out = _held_out(schema.arranged_set(validation_data))
    subject = subjects.prepare(model, likelihood, _replaced(subset, curvature), training.first.x)
    stateful.refuse(subject.network, "`laplace`")
    program = Program(subject.network)
    is_given = [each.has_given_scale for each in subject.outputs.likelihoods]
    fits_noise = noise_scale.is_missing(subject.outputs) and subject.outputs.single and not held_out
    subject = _with_noise(subject, program, training, held_out)
    outputs = subject.outputs

    summands, is_linear = _summands(subject, program, subset, curvature, training.first.x, seed)
    with progress(None, "Laplace", verbose) as bar:
        for examples in training.examples(program, outputs, size):
            for summand in summands:
                summand.add(examples)
            bar.update(data.count(examples.x))
    factor = (dataset_size or training.count) / training.count
    gaussian = _LaplacePosterior(program, summands, factor, is_linear, seed)

    if _is_determined(program, outputs, training, factor):
        # The approximation is good here, so the marginal likelihood can be trusted.
        if fits_noise:
            wider = gaussian.allow_for_overfitting(training.targets * factor, prior_precision)
            subject = subject._replace(likelihood=outputs.likelihoods[0].calibrated(wider))
        precision = prior_precision or gaussian.precision_of_most_evidence()
        if prior_precision is None and not is_linear:
            # As in the search below, a network that cannot be linearised is refused at once.
            gaussian.snapshot(precision)(data.take(training.first.x, slice(1)))
    elif prior_precision is not None:
        precision = prior_precision
    else:
        least, sample = gaussian.precision_of_most_evidence(), training.sample.rows
        precision = precisions.harmless(least, outputs, lambda at: gaussian.snapshot(at)(sample))

    def fit(value: float) -> list[fitting.Fit]:
        collected = fitting.collect([gaussian.snapshot(value, draws)], outputs, held_out, verbose)
        pairs = zip(collected, is_given, strict=True)
        return [fitting.best_temperature(rows, is_free=not given) for rows, given in pairs]

    fits: list[fitting.Fit] = []
    if held_out and prior_precision is None:
        precision, fits = precisions.of_least_nll(precision, fit)
    elif held_out:
        fits = fit(precision)
    result = Draws(subject.network, gaussian.snapshot(precision, draws), subject.likelihood)
    result = with_schema(result, schema)
    sampled_as(result, Sampling.of_pairs(draws)).diagnostics["prior_precision"] = precision
    return adjusted(result, [each.adjustment for each in fits]) if fits else result


def _held_out(given: Data | tuple[Arrays, ...] | None) -> list[data.Batch]:
    """`validation_data` in memory, since each precision is scored on it."""
    if given is None:
        return []
    is_arrays = isinstance(given, tuple | list) and len(given) in (2, 3)
    batches = list(data.labelled(*given if is_arrays else [given]))
    if batches[0].y is None:
        rule = "be `(x, y)`, `(x, y, sample_weight)` or a dataset of those"
        raise checks.refuse("validation_data", rule, type(given))
    return batches


def _replaced(subset: str, curvature: str) -> Callable[[Network], list[Network]]:
    """The ordinary layers that ours replace, so that examples or draws can share a pass."""
    if subset == "last":
        return lambda model: selection.linear_layers(model)[-1:]
    is_factored = curvature == "kronecker"
    kinds = selection.batch_normalizations if is_factored else subjects.with_normalizations
    return lambda model: [layer for layer in kinds(model) if layer.trainable_weights]


def _with_noise(
    subject: Subject, program: Program, training: TrainingData, held_out: list[data.Batch]
) -> Subject:
    """Fits any missing noise scale to the plain network's errors."""
    if not noise_scale.is_missing(subject.outputs):
        return subject
    if not held_out and training.first.y is None:
        rule = (
            "hold the targets, to which a noise scale is fitted; or else pass `validation_data`, "
            "or give the scale, as in `Gaussian(0.1)`"
        )
        raise checks.refuse("y", rule, None)
    batches = held_out or training.batches(again=True)
    likelihoods = noise_scale.fitted(
        Snapshot.at_means(program), subject.outputs, batches, not held_out
    )
    return subject._replace(likelihood=likelihoods)


def _is_determined(
    program: Program, outputs: Outputs, training: TrainingData, factor: float
) -> bool:
    """Whether the model is small and linear, and its data settles the weights."""
    free = table.trainable(program.whole)
    size, sample = table.size(free), training.sample.rows
    if not (outputs.single and 0 < size <= _SMALL and linearity.is_linear(program, free, sample)):
        return False
    (y,) = outputs.flat(Snapshot.at_means(program)(sample))
    return precisions.has_enough(outputs.likelihoods[0], y[0], training.targets * factor, size)


def _of_shared(program: Program, outputs: Outputs, view: LinearView, seed: int) -> Summand:
    """The gradients of a layer's calls can cancel, which Kronecker factors would miss."""
    free = {key: program.whole[key] for key in view.keys}
    return PerExample(program, outputs, free, seed, table.size(free) <= _SMALL, view.keys[0])


def _summands(
    subject: Subject, program: Program, subset: str, curvature: str, x: Arrays, seed: int
) -> tuple[list[Summand], bool]:
    """What sums the curvature, and whether the outputs are known to be linear in those weights."""
    outputs, full, x = subject.outputs, curvature == "full", data.take(x, slice(2))
    outputs.check(program.trace(x).heads)
    if subset == "all":
        free, views = subjects.trained(program), []
        if curvature == "kronecker":
            candidates = linear_views.find(subject.network, program, x).values()
            views = [view for view in candidates if view and set(view.keys) <= set(free)]
        summands = [_of_shared(program, outputs, view, seed) for view in views if view.is_shared]
        if single := [view for view in views if not view.is_shared]:
            summands.append(kronecker.Layers(program, outputs, single, seed))
        covered = {key for view in views for key in view.keys}
        if rest := {key: weight for key, weight in free.items() if key not in covered}:
            summands.append(PerExample(program, outputs, rest, seed, full))
        return summands, False
    if not outputs.single:
        raise checks.refuse("subset", "be 'all' for a network with several outputs", subset)
    place, view = [(None, None), *linear_views.find(subject.network, program, x).items()][-1]
    if view is None:
        names = [layer.name for layer, at in structure.walk(program.net).items() if at == place]
        raise ValueError(
            "`subset` must be 'all' unless the last linear layer is a plain dense, convolutional, "
            "transposed or depthwise one, outside any loop. Received: subset='last', with "
            + (f"'{names[0]}' last" if names else "no such layer")
        )
    is_output = kronecker.is_output(program, outputs, view, x)
    if is_output and curvature != "diagonal":
        # With one output, the full matrix is no larger than the patches' factor.
        full |= view.shape[2] == 1 and view.shape[1] <= _SMALL
        return [kronecker.OutputLayer(program, outputs, view, full)], True
    if curvature == "kronecker" and view.is_shared:
        return [_of_shared(program, outputs, view, seed)], False
    if curvature == "kronecker":
        return [kronecker.Layers(program, outputs, [view], seed)], False
    free = {key: program.whole[key] for key in view.keys}
    return [PerExample(program, outputs, free, seed, full)], is_output


class _LaplacePosterior:
    """The approximate posterior, under a prior of any precision."""

    def __init__(
        self, program: Program, summands: list[Summand], factor: float, is_linear: bool, seed: int
    ) -> None:
        self._program, self._is_linear, self._seed = program, is_linear, seed
        self._keys = [key for summand in summands for key in summand.keys]
        self._entries = program.table_for(self._keys)
        self._means = table.means(self._entries)
        self._blocks = {
            name: Block(np.maximum(block.eigenvalues, 0) * factor, block.rotate)
            for summand in summands
            for name, block in summand.finish().items()
        }

    def precision_of_most_evidence(self) -> float:
        norm = sum(np.square(np.asarray(self._means[key], "float64")).sum() for key in self._keys)
        return precisions.of_most_evidence([b.eigenvalues for b in self._blocks.values()], norm)

    def allow_for_overfitting(self, targets: float, precision: float | None) -> float:
        """Widens a noise scale that was fitted in training, and returns the factor (MacKay 1992).

        Each direction that the data determines takes up the error of one of the `targets`.
        """
        blocks, ratio = self._blocks, 1.0
        for _ in range(_ROUNDS):
            prior = precision or self.precision_of_most_evidence()
            used = sum(
                np.sum(b.eigenvalues / (b.eigenvalues + prior)) for b in self._blocks.values()
            )
            ratio = targets / (targets - used)
            self._blocks = {
                k: b._replace(eigenvalues=b.eigenvalues / ratio) for k, b in blocks.items()
            }
        return math.sqrt(ratio)

    def snapshot(self, precision: float, draws: int = _TRIAL_DRAWS) -> Snapshot:
        parts = [
            (name, tf.constant(np.float32((block.eigenvalues + precision) ** -0.5)), block.rotate)
            for name, block in self._blocks.items()
        ]

        def deviations(noise_of: Callable[[str], Noise]) -> Params:
            each = (rotate(s * noise_of(name).normal(list(s.shape))) for name, s, rotate in parts)
            return {key: value for part in each for key, value in part.items()}

        source = gaussian_draws(self._entries, self._means, deviations, draws, self._seed, True)
        return Snapshot.take(self._program, source, centre=None if self._is_linear else self._means)
