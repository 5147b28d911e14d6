"""Distils draws into one network (Korattikara et al. 2015; Malinin et al. 2020)."""

import math
from typing import Any

import keras
import numpy as np

from bayesconv.calibration.adjustment import Adjustment
from bayesconv.conversion import convert, scaling, starts
from bayesconv.conversion.to_keras import to_keras
from bayesconv.engine.tracing import specs_of
from bayesconv.engine.work import multiply_adds
from bayesconv.inference import agreement, layouts, subjects
from bayesconv.inference.distillation import soft_targets, training, transfer
from bayesconv.inference.distillation.heads import with_heads
from bayesconv.interop.copying import Copier
from bayesconv.layers.scaling import ToRawUnits
from bayesconv.likelihoods import Likelihood, distilled
from bayesconv.network import stateful, structure, table
from bayesconv.predictors.draws import Draws, under_views
from bayesconv.predictors.gaussian_process import GaussianProcess
from bayesconv.predictors.mixture.predictor import Mixture, leading_draws
from bayesconv.predictors.predictor import adjusted, with_schema
from bayesconv.predictors.student import Student
from bayesconv.utils import checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.schema import Schema
from bayesconv.utils.standardization import ChannelStatistics
from bayesconv.utils.types import Arrays, Data, Network
from bayesconv.weights.noise import as_seed

# The inputs that are made up, and the given ones that are used, are at most so many, hold so many
# numbers, and take the teacher so many multiply-adds. They are never fewer than the last number.
_MOST_INPUTS, _MOST_NUMBERS, _TEACHER_WORK, _LEAST_INPUTS = 20_000, 2**26, 2e12, 256
# The given inputs make up at least this share of all, and this share of them is held out.
_GIVEN_SHARE, _HELD_SHARE = 0.15, 0.1
# A run is at most so many steps, and takes so many multiply-adds; but never has fewer steps.
_MOST_STEPS, _STUDENT_WORK, _LEAST_STEPS = 6000, 4e12, 500
# The result is compared with its teacher on about so many outputs, which bounds that memory.
_JUDGED_NUMBERS = 2**20
# A student does not start from a draw that is so many times further from the others than is usual,
# on so many inputs. Such a member may be dead, and could learn nothing.
_OUTLYING, _COMPARED_INPUTS = 3, 32


Teacher = Draws | Mixture | GaussianProcess


def _member(draws: Draws, x: Arrays) -> Network:
    """The network under its first typical draw, as an ordinary Keras model."""
    y = keras.tree.flatten(under_views(draws, ())(data.take(x, slice(_COMPARED_INPUTS))))[0].numpy()
    distances = np.square(y - np.median(y, 0)).reshape(len(y), -1).sum(1)
    index = int(np.argmax(distances <= _OUTLYING * np.median(distances)))
    weights = draws._runner.state.centre or data.take(draws._runner.source.take(index, 1), 0)
    return to_keras(draws.network, weights) if weights else Copier()(draws.network)


def _new_student(head: GaussianProcess) -> Network:
    """The network that `fit` would have trained beside a head on random features."""
    if (layout := head.diagnostics.get("features")) not in layouts.NAMES:
        rule = "be given, since a new network could not learn a pretrained one's features from `x`"
        raise checks.refuse("student", rule, None)
    net = head._runner.program.net
    # The head's network gives a mean and a deviation for each output.
    return layouts.network(layout, net.input_shape[1:], net.output_shape[-1] // 2)


def _given_student(
    given: Network, draws: Teacher, x: Arrays, taught: list[np.ndarray]
) -> tuple[Network, bool]:
    """A copy of the user's student that takes raw data, and whether it is yet to be trained."""
    if table.owners(given):
        raise checks.refuse("student", "be an ordinary Keras model", given.name)
    ordinary = convert.built(given if given.built else structure.built_for(Copier()(given), x))
    subject = subjects.prepare(ordinary, draws.likelihood, lambda _: [], x)
    net, program, specs = subject.network, subject.program, draws._runner.trace(x).outputs
    wanted, actual = map(keras.tree.flatten, (specs, program.trace(x).outputs))
    theirs, ours = ([tuple(spec.shape) for spec in each] for each in (wanted, actual))
    if ours != theirs:
        raise checks.refuse("student", f"have outputs of the teacher's shapes, {theirs}", ours)
    if starts.is_pretrained(ordinary):
        return net, False
    before = scaling.direct_layers(scaling.of_inputs(program, x))
    each = zip(draws._outputs.by_leaf(), taught, strict=True)
    after = [None if one.has_classes else _units_of(one, target) for one, target in each]
    return scaling.wrapped(net, before, after), True


def _units_of(likelihood: Likelihood, target: np.ndarray) -> Network:
    means = ChannelStatistics.of(np.split(target, 2, -1)[0], np.ones(()), -1)
    return ToRawUnits(
        means.mean.tolist(), means.deviation.tolist(), likelihood.axis, dtype=means.dtype
    )


def _likelihood(likelihood: Any) -> Likelihood:
    """The student's likelihood for one of the teacher's, with a typical draw's noise scale."""
    if likelihood.has_classes:
        return distilled.for_student(likelihood)
    if likelihood.has_one_scale:
        return likelihood.sampled(np.asarray(likelihood.scale)[None])
    return likelihood


def _inputs(
    draws: Teacher, x: Data, schema: Schema, random: np.random.Generator
) -> tuple[Arrays, Arrays, float]:
    """Inputs to learn from and others to hold out, given ones first; and the work of a pass."""
    kept, runner = Reservoir(), draws._runner
    for given, *_ in schema.framed(draws._inputs, x):
        given = schema.frame.part(given, random) if schema.frame else given
        block = structure.with_channel(runner.program.net, given)
        if kept.rows is None:
            work = multiply_adds(runner.program, block)
            room = min(_MOST_INPUTS, _MOST_NUMBERS / data.numbers(block))
            count = int(max(min(room, _TEACHER_WORK / (work * len(draws))), _LEAST_INPUTS))
        kept.add(block, count)
    if (size := data.count(x := kept.rows)) < 2:
        raise checks.refuse("x", "hold two examples or more, to hold one out", f"{size} example")
    parts = []
    held, rest = np.split(random.permutation(size), [math.ceil(_HELD_SHARE * size)])
    for rows, wanted in [(rest, count), (held, math.ceil(_HELD_SHARE * count))]:
        copies = [data.take(x, rows)] * math.ceil(_GIVEN_SHARE * wanted / len(rows))
        new = transfer.invented(draws, copies[0], wanted, random)
        parts.append(data.concatenate([*copies, new]))
    return parts[0], parts[1], work


def _agreement(student: Student, teacher: Teacher, held: data.Batch) -> dict[str, float]:
    x = data.take(held.x, slice(None, None, -(-sum(map(np.size, held.y)) // _JUDGED_NUMBERS)))
    figures = agreement.figures(student, teacher, x, verbose=False)
    for each in figures:
        del each["equivalent_draws"]
    return teacher._outputs.named(figures)


def distill(
    draws: Teacher,
    x: Data,
    *,
    student: Network | None = None,
    steps: int | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Student:
    """Trains one network to give the mean, `epistemic` and `aleatoric` of some draws, in one pass.

    It needs no labels. It learns from `x`, and from views, mixtures and noisy copies of `x`, on
    which the draws disagree. A tenth of `x` is held out, to stop it and to judge it.

    Args:
        draws: The teacher, such as an ensemble, chains, views or the result of `bayesconv.fit`.
        x: Inputs like those to come: arrays or a dataset. The training inputs will do, and others
            are better still.
        student: An ordinary Keras model with the teacher's inputs and outputs, such as a smaller
            one. It is left untouched. By default the teacher's network, under a typical draw;
            of a mixture, its `network`; and of a Gaussian process on random kernels, the network
            that `bayesconv.fit` would choose. One on a pretrained network needs a `student`.
        steps: The most steps of training; by default 6,000, or fewer for a large network.
        seed: Fixes the result.
        verbose: Show a progress bar on long runs.

    Returns:
        A predictor. Its `diagnostics` compare it with the teacher on the held-out inputs and their
        variations: the `mean_error`, and for `epistemic` the `epistemic_ratio` of the means, the
        `epistemic_error` as a share of the teacher's mean, and the `rank_correlation`.

    Raises:
        ValueError: If the teacher has a single draw, or `student` has other inputs or outputs.

    References:
        Hinton et al. (2015). Distilling the knowledge in a neural network.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> student = bc.inference.distill(bc.BayesianModel(net).draw(), x, steps=100, seed=0)
        >>> student.predict_distribution(x).epistemic.shape
        (100,)
    """
    if not isinstance(draws, Teacher) or len(draws) < 2:
        rule = "be `Draws` of two draws or more, a `GaussianProcess` or a `Mixture`"
        raise checks.refuse("draws", rule, draws)
    if isinstance(draws, GaussianProcess) and student is None:
        student = _new_student(draws)
    steps = checks.optional_integer(steps, "steps", training.ROUNDS)
    random = np.random.default_rng(int(as_seed(seed)))
    stateful.refuse(draws._runner.program.net, "a student")
    schema = subjects.schema_of(draws, x)
    *inputs, work = _inputs(draws, x, schema, random)
    outputs, few = draws._outputs, data.take(inputs[1], slice(_LEAST_INPUTS))
    some = soft_targets.of(draws, few)
    if student is None:
        base, is_new = _member(leading_draws(draws), few), False
    else:
        base, is_new = _given_student(student, draws, few, some)

    likelihoods = outputs.by_leaf()
    net = with_heads(base, specs_of(few), likelihoods, some, random)
    with progress(sum(map(data.count, inputs)), "Asking the teacher", verbose) as bar:
        train, held = (data.Batch(each, soft_targets.of(draws, each, bar)) for each in inputs)
    affordable = _STUDENT_WORK / (work * training.batch_size(some))
    steps = steps or int(np.clip(affordable, _LEAST_STEPS, _MOST_STEPS))
    losses = list(map(soft_targets.loss_for, likelihoods, some))
    steps = training.train(net, losses, (train, held), steps, is_new, random, verbose)

    result = Student(net, outputs.pack(list(map(_likelihood, outputs.likelihoods))))
    # The targets hold the teacher's calibration, but for what a user's likelihood applies itself.
    own = [Adjustment(temperature=one._temperature) for one in outputs.likelihoods]
    if any(one.temperature != 1 for one in own):
        result = adjusted(result, own)
    result.diagnostics |= _agreement(result, draws, held) | {"steps": steps}
    return with_schema(result, schema)
