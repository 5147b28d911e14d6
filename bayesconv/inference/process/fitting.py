"""Fits a Gaussian process on fixed features, in closed form."""

import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv import likelihoods
from bayesconv.calibration.by_example import is_clearly_under
from bayesconv.conversion import convert, starts
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.inference import copies, examples, reader, subjects
from bayesconv.inference.examples import Examples
from bayesconv.inference.framing import Needs
from bayesconv.inference.process import features, observations, readout, settings, streamed
from bayesconv.inference.process.covariance import (
    LEAST_VARIANCE,
    PRIOR_VARIANCE,
    Covariances,
    Posterior,
)
from bayesconv.inference.process.features import Features
from bayesconv.inference.process.observations import Observations
from bayesconv.inference.process.readout import Targets, Unsuited
from bayesconv.inference.process.regression import Regression
from bayesconv.inference.process.settings import Settings
from bayesconv.inference.streaming.held import Held, joined
from bayesconv.inference.streaming.reading import Reading
from bayesconv.likelihoods import Likelihood, LikelihoodArgument
from bayesconv.network import stateful
from bayesconv.ops import execution
from bayesconv.prediction.accumulator import Accumulator
from bayesconv.prediction.prediction import Prediction, reused
from bayesconv.predictors import points
from bayesconv.predictors.gaussian_process import GaussianProcess
from bayesconv.predictors.predictor import with_schema
from bayesconv.utils import checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data, Network
from bayesconv.weights.noise import as_seed

# The features and their settings are chosen on so many examples, since each try is a decomposition.
_TRIED = 300
# The most inducing examples, and the most numbers in all their features: a file of 64 MB.
_MOST_INDUCING, _MOST_NUMBERS = 2048, 12_000_000
# Many examples get fewer, down to the first number, so that their covariances take about a GB.
_LEAST_INDUCING, _MOST_COVARIANCES = 256, 2**27
# For each second that is left, `n m²` may be so large. That takes about a quarter of it on one
# core.
_WORK_A_SECOND = 2e9
# A head is not given up for so few seconds, since members would need as many to start.
_LEAST_SECONDS = 3.0
# The features of so many examples are held at once.
_BLOCK = 256
# A network predicts the targets already if its outputs go with them by so many standard errors.
_ERRORS = 3


class Request(NamedTuple):
    """The arguments of `gaussian_process` beside the model and the data, and three for `fit`.

    Attributes:
        width: The number of outputs; by default as many as the targets need.
        standardize: Whether a network's inputs are standardised; by default both ways are tried.
        deadline: When to give up, by `time.monotonic`.
    """

    ordered: bool
    unseen: bool
    seed: int
    verbose: bool
    width: int | None = None
    standardize: bool | None = None
    deadline: float = math.inf


def output_shapes(network: Network, x: Arrays) -> list[tuple[int, ...]]:
    """Those of one example, for each output."""
    specs = Program(network).trace(examples.as_declared(x, network)).outputs
    return [tuple(spec.shape[1:]) for spec in keras.tree.flatten(specs)]


def _refuse_trained_on(model: Network, program: Program, x: Arrays, values: np.ndarray) -> None:
    """Features that have learned these labels by heart would make `held_out` a lie."""
    if starts.has_new_head(model) or output_shapes(model, x) not in ([values.shape[1:]], [(1,)]):
        return
    y = keras.tree.flatten(Snapshot.at_means(program)(x))[0][0].numpy().astype(float)
    agreement = np.sum((y - y.mean(0)) * (values - values.mean(0))[:, -y.shape[1] :], 1)
    if agreement.mean() > _ERRORS * agreement.std() / len(agreement) ** 0.5:
        raise Unsuited(
            "`model` must not have been trained on the examples that are left out, and it predicts "
            "these already. Pass `validation_data` that it has never been trained on; or "
            "`unseen=True`, if it was trained on other examples only. "
            "Received: validation_data=None"
        )


def _best(
    candidates: Iterable[Features], x: Arrays, seen: Observations, has_classes: bool
) -> tuple[Features, Settings, list[tf.Tensor]]:
    """The first features, unless others are clearly better; their settings; and those of `x`."""
    best: Any = None
    for candidate in candidates:
        blocks = candidate(x)
        if not all(np.isfinite(block).all() for block in blocks):
            raise FloatingPointError("The network's features are not finite on these inputs.")
        own = Settings.chosen(blocks, seen, has_classes)
        if best is None or is_clearly_under(own.errors, best[1].errors):
            best = candidate, own, blocks
    return best


def _inducing(examples: int, features: int, seconds: float) -> int:
    """The most inducing examples that the file, the memory and the time allow."""
    affordable = min(_MOST_COVARIANCES / examples, math.sqrt(_WORK_A_SECOND * seconds / examples))
    return int(min(_MOST_INDUCING, _MOST_NUMBERS // features + 1, max(affordable, _LEAST_INDUCING)))


def _covariances(
    chosen: Features,
    own: Settings,
    known: list[tf.Tensor],
    x: Arrays,
    order: np.ndarray,
    streamed: int,
    request: Request,
) -> tuple[Covariances, np.ndarray]:
    """The layer, and the covariances `[n, m]` of all the examples with the first `m` of `order`.

    `known` holds the features of the first few. So many `streamed` examples will follow.
    """
    size, count = data.count(x), data.count(known)
    left = max(request.deadline - time.monotonic(), 0)
    inducing = min(len(order), _inducing(size + streamed, data.numbers(known), left))
    with progress(size, "Features", request.verbose) as bar:
        more = [chosen(data.take(x, order[count:inducing]))] if inducing > count else []
        blocks = data.take(data.concatenate([known, *more]), slice(inducing))
        layer = Covariances.of(blocks, *own[:3])
        covariances = np.empty((size, inducing), "float32")
        covariances[order[:inducing]] = layer(blocks)
        bar.update(inducing)
        others = np.setdiff1d(np.arange(size), order[:inducing])
        for start, count in data.spans(len(others), _BLOCK):
            rows, began = others[start : start + count], time.monotonic()
            covariances[rows] = layer(chosen(data.take(x, rows)))
            bar.update(count)
            # The first block's time includes a trace.
            needed = (time.monotonic() - began) * (len(others) - start - count) / count
            if start and needed > max(request.deadline - time.monotonic(), _LEAST_SECONDS):
                raise Unsuited("out of time")
    return layer, covariances


def _prediction(likelihood: Likelihood, moments: tf.Tensor) -> Prediction:
    outputs = points.spread(*tf.split(moments, 2, 1))
    sums = Accumulator(likelihood, len(outputs), len(moments), None)
    sums.add_outputs(0, slice(0, len(moments)), outputs)
    return Prediction(likelihood, len(outputs), *sums.finish(), is_joint=False)


@execution.full_precision
def fitted(
    model: Network | None, read: Examples, likelihood: Any, request: Request
) -> tuple[GaussianProcess, Held]:
    """`gaussian_process`, on data that has been read; and the examples that it has held out."""
    (x, y, weights), random = read.batch, np.random.default_rng(request.seed)
    given = Targets.of(likelihood, y, weights, request.width)
    seen = observations.of(read, given.values, given.weights, request.ordered)
    order = observations.shuffled(seen, given.likelihood.has_classes, random)
    units = given.units(seen.weights)
    seen = seen._replace(targets=(seen.targets - units.mean) / units.deviation)
    validated = random.permutation(np.flatnonzero(seen.scores * (seen.weights == 0)))
    tried = np.r_[order[:_TRIED], validated[:_TRIED]]
    if model is None:
        sizes = None if given.likelihood.has_classes else seen.targets.mean(1)
        candidates = features.of_prior(examples.single_array(x), order, sizes, random)
    else:
        stateful.refuse(model, "`gaussian_process`")
        x, program = examples.as_declared(x, model), Program(model)
        scalings = features.scalings(program, x, request.standardize)
        for layers in () if request.unseen or len(validated) else scalings.values():
            scaled = features.scaled(data.take(x, tried), layers)
            scaled = keras.tree.map_structure(np.asarray, scaled)
            _refuse_trained_on(model, program, scaled, given.values[tried])
        candidates = features.of_network(model, program, x, scalings)
    some, their_targets = data.take([x, seen], tried)
    chosen, own, known = _best(candidates, some, their_targets, given.likelihood.has_classes)

    known = data.take(known, slice(min(len(order), _TRIED)))
    layer, covariances = _covariances(chosen, own, known, x, order, streamed.count(read), request)

    def covariances_of(x: Arrays) -> np.ndarray:
        return layer(chosen(x if model is None else examples.as_declared(x, model))).numpy()

    held, rows = read.held(), np.arange(read.training * read.has_validation, len(y))
    repeats = len(rows) / len(np.unique(copies.numbers(*data.take([x, y], slice(rows[0], None)))))
    if more := streamed.further(read, covariances_of, request.deadline, request.verbose):
        covariances, y, weights = data.joined([data.Batch(covariances, y, weights), more.batch])
        rows = np.r_[rows, len(seen.weights) + np.flatnonzero(more.is_held)]
        held = Held(np.r_[held.places, more.places], *data.take([y, weights], rows))
        given = Targets.of(given.likelihood, y, weights, given.values.shape[1])
        seen = more.added_to(seen, (given.values - units.mean) / units.deviation, given.weights)
    regression = Regression(covariances, order[: covariances.shape[1]], PRIOR_VARIANCE, seen)
    mean, variance = regression.left_out(ridge := settings.best_ridge(regression)[0])
    left_out = np.c_[mean, np.sqrt(variance[:, None] + LEAST_VARIANCE) + 0 * mean]
    to_outputs, likelihood = readout.calibrated(given, units, left_out, ridge, seen.scores)
    coefficients, root = regression.solved(ridge)
    posterior = Posterior.holding({"coefficients": coefficients, "root": root})
    network = keras.Model(chosen.inputs, to_outputs(posterior(layer(chosen.blocks))), name="head")

    head = with_schema(GaussianProcess(network, likelihood), read.schema)
    p = _prediction(head._outputs.likelihoods[0], to_outputs(left_out[rows]))
    head.diagnostics |= {"features": chosen.name, "inducing": len(root), "ridge": ridge}
    head.diagnostics |= {"sharpness": own.sharpness, "block_weights": own.weights.tolist()}
    return head, joined([held._replace(prediction=reused(p, repeats))])


def gaussian_process(
    model: Network | None,
    x: Data,
    y: Arrays | None = None,
    likelihood: LikelihoodArgument = "categorical",
    *,
    sample_weight: Arrays | None = None,
    validation_data: Data | tuple[Arrays, ...] | None = None,
    groups: ArrayLike | None = None,
    ordered: bool = False,
    unseen: bool = False,
    seed: int | None = None,
    verbose: bool = True,
) -> GaussianProcess:
    """Fits a Gaussian process on a network's features, or on those of random kernels, in seconds.

    Nothing is trained. The posterior has a closed form, and so has each example's prediction from
    all the others, which fixes the settings and the calibration. Beyond a thousand or two examples,
    that many stand for the rest in the covariance, and the cost grows linearly.

    Args:
        model: A pretrained Keras model, with or without its head, which is read at four depths. Or
            None, for kernels from the prior. `x` may then hold a table, signals, images or volumes,
            with their channels last, first or left out.
        x: The inputs in their raw units: an array `[n, ...]` or a table, several for a `model` with
            several inputs; a list of examples, whose sizes may differ; or a batched dataset that
            yields the targets too, and is read as by `bayesconv.fit`.
        y: The targets of arrays, `[n]` or `[n, outputs]`, in their raw units. Classes may be text.
        likelihood: `"categorical"`, `"bernoulli"` for several labels, `"gaussian"` or
            `"student_t"`; or one of their objects.
        sample_weight: A weight for each example. Only their ratios count.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, of examples that `model`
            has never been trained on. They fix the settings instead, and `held_out` predicts them.
        groups: Each row's group, such as its patient, for arrays. A group is left out as a whole,
            as copies of one example are.
        ordered: The examples follow one another in time, so unbroken stretches are left out, with
            a window's rows on each side.
        unseen: Your word that `model` was never trained on these examples, though it predicts them.
            A model without its head cannot be checked, and is taken to come from other data.
        seed: Fixes the result.
        verbose: Show a progress bar on long runs.

    Returns:
        A predictor that takes raw inputs. Its `held_out` predicts each example from all the others.

    Raises:
        ValueError: For another likelihood, targets with positions, fewer than 10 examples, or a
            `model` that may have been trained on them.

    References:
        Rasmussen and Williams (2006). Gaussian processes for machine learning.
        Dempster et al. (2020). ROCKET: exceptionally fast and accurate time series classification
        using random convolutional kernels.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(40, 50))
        >>> x[20:] = x[20:].cumsum(1) / 5
        >>> head = bc.inference.gaussian_process(None, x, ["noise"] * 20 + ["walk"] * 20, seed=0)
        >>> head.likelihood.classes[head.held_out.labels[[0, -1]]].tolist()
        ['noise', 'walk']
    """
    examples.check_order(x, groups, ordered, validation_data)
    if not (model is None or isinstance(model, keras.Layer)):
        raise checks.refuse("model", "be a Keras model or None", model)
    network = None if model is None else convert.built(model)
    likelihood = reader.with_class_names(likelihoods.get(likelihood), x, None)
    has_classes = getattr(likelihood, "has_classes", False)
    how = Reading(Needs.of(network, False), has_classes, groups, ordered, verbose=verbose)
    read = reader.read(
        *subjects.schema_of(model).weighted(x, y, sample_weight), validation_data, how
    )
    head, held = fitted(
        network, read, likelihood, Request(ordered, unseen, int(as_seed(seed)), verbose)
    )
    head.held_out, head.held_out_targets = held.prediction, held.y
    return head
