"""All that the candidates share: the standardised network on its examples, and the folds."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.conversion import convert, scaling, starts
from bayesconv.conversion.starts import Origin
from bayesconv.crossfit import examples, folds
from bayesconv.crossfit.folds import Folds
from bayesconv.engine.program import Program
from bayesconv.engine.work import multiply_adds
from bayesconv.inference import subjects
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.interop.copying import Copier
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.likelihoods.base import Observed
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import stateful, structure, table
from bayesconv.utils import checks, data
from bayesconv.utils.types import Network

# Data is large once an epoch takes so many multiply-adds, and has so many targets.
_LARGE_WORK, _LARGE_TARGETS = 1e10, 8000
# It then gets fewer members. So does a network of so many trainable weights, or whose batch takes
# so many multiply-adds.
_LARGE_SIZE, _LARGE_STEP = 5_000_000, 1.5e7
_MEMBERS, _FEWER_MEMBERS = 10, 5
# A member's batch holds at most so many examples, so many targets, and an activation of this size.
_MOST_EXAMPLES, _MOST_TARGETS, _MOST_BYTES = 128, 2**15, 2**25
# Batch statistics have to keep up with a run of a few hundred steps.
_MOST_MOMENTUM = 0.9


class Options(NamedTuple):
    """The arguments of `fit` that shape the problem."""

    groups: Any
    ordered: bool
    members: int | None
    batch_size: int | None
    pretrained: bool | None
    standardize: bool | None
    seed: int


@dataclass
class Problem:
    """One call of `fit`, made ready.

    Attributes:
        target: The standardised network on its examples. A member is one of its states.
        origins: For each key of its weights, the variable of the user's network.
        starts: For each key, the first values, `[members] + shape`.
        learned: The keys of the weights that start from their trained values.
        work: The multiply-adds of one pass of one example.
        targets: How many an example has, on average.
    """

    target: LogPosterior
    folds: Folds
    origins: dict[str, Origin]
    starts: dict[str, np.ndarray]
    learned: set[str]
    work: float
    targets: float
    batch_size: int
    is_ordered: bool
    seed: int

    @property
    def members(self) -> int:
        return len(self.folds.trained)

    @property
    def is_large(self) -> bool:
        return _is_large(self.target.examples, self.work, self.targets)

    @property
    def epoch(self) -> float:
        """The number of steps in one."""
        return max(map(len, self.folds.trained)) / self.batch_size


def _is_large(examples: int, work: float, targets: float) -> bool:
    return examples * work > _LARGE_WORK and examples * targets > _LARGE_TARGETS


def _ordinary(network: Network, x: Any) -> Network:
    """The network, or a copy of it that is built."""
    if table.owners(network):
        rule = "be an ordinary Keras model; `bayesconv.to_keras` makes one of a Bayesian network"
        raise checks.refuse("network", rule, network.name)
    if not network.built:
        network = structure.built_for(Copier()(network), data.take(x, slice(1)))
    stateful.refuse(network, "`fit`, which shuffles the examples")
    return convert.built(network)


def _batch_size(target: LogPosterior, targets: float) -> int:
    """About the root of the number of examples."""
    size = min(2 ** round(math.log2(target.examples) / 2), _MOST_EXAMPLES)
    fitting = min(_MOST_TARGETS // targets, _MOST_BYTES // target.data.trace.activation_bytes)
    return int(max(min(max(size, 8), fitting), 2))


def _window(x: Any) -> int:
    """The longest sequence among the inputs: so many neighbours in a series share its values."""
    return max(a.shape[1] if a.ndim == 3 else 0 for a in keras.tree.flatten(x))


def _folds(
    options: Options,
    members: int,
    groups: np.ndarray,
    target: LogPosterior,
    first: Observed,
    counts: np.ndarray,
) -> Folds:
    """They are stratified by the mean target of the `first` output."""
    size, random = len(counts), np.random.default_rng([options.seed, 0])
    values, weights = (each.reshape(size, -1) for each in first[:2])
    has_labels = target.outputs.likelihoods[0].has_classes and values.shape[1] == 1
    if options.ordered:
        judges = folds.in_order(members, size)
        gap = min(_window(target.data.x), size // (2 * members))
    else:
        strata = np.average(values, 1, weights + 1e-30)
        judges, gap = folds.stratified(members, strata, groups, random), 0
    return folds.from_judges(judges, counts, values[:, 0] if has_labels else None, gap, random)


def _private(
    ordinary: Network, likelihood: LikelihoodArgument, x: Any
) -> tuple[Program, Outputs, dict[int, Origin]]:
    """A copy that ends in logits, its likelihoods, and by `id` the origins of its variables."""
    subject = subjects.prepare(ordinary, likelihood, subjects.unfrozen, x)
    for layer in structure.walk(subject.network):
        if hasattr(layer, "moving_mean_initializer"):
            layer.momentum = min(layer.momentum, _MOST_MOMENTUM)
    program = Program(subject.network)
    outputs = Outputs(subject.network, Copier()(subject.likelihood))
    outputs.check(program.trace(x).heads)
    theirs, sources = starts.origins(ordinary), subject.sources
    return program, outputs, {id(w.home): theirs[sources[key]] for key, w in program.whole.items()}


def prepare(
    network: Network, batch: data.Batch, likelihood: LikelihoodArgument, options: Options
) -> Problem:
    """Checks the data, and makes a private network that takes it raw."""
    ordinary = _ordinary(structure.unwrap(network), batch.x)
    x, size = examples.as_declared(batch.x, ordinary), data.count(batch.x)
    groups = folds.group_numbers(options.groups, size)
    program, outputs, by_id = _private(ordinary, likelihood, x)
    outputs, batch = examples.numbered(outputs, batch._replace(x=x))
    observed = examples.observed(program, outputs, batch)
    weights = np.sum([each.weights.reshape(size, -1).sum(1) for each in observed], 0)
    if (counts := weights > 0).sum() < folds.LEAST_EXAMPLES:
        rule = (
            f"hold at least {folds.LEAST_EXAMPLES} examples with targets whose weight is not zero"
        )
        raise checks.refuse("x", rule, f"{counts.sum()} examples")
    targets = sum(np.count_nonzero(each.weights) for each in observed) / counts.sum()

    pretrained = (
        starts.is_pretrained(ordinary) if options.pretrained is None else options.pretrained
    )
    net, before = outputs.net, [None] * len(keras.tree.flatten(x))
    if options.standardize or (options.standardize is None and not pretrained):
        before = scaling.of_inputs(program, x, counts, is_forced=bool(options.standardize))
    after, likelihoods = scaling.of_outputs(net, before, outputs, x, observed)
    net = scaling.wrapped(
        net, before, after if options.standardize is not False else [None] * len(after)
    )
    if (given := batch.sample_weight) is not None:
        given = keras.tree.map_structure(lambda w: w * (targets / weights[counts].mean()), given)
    target = LogPosterior(
        net, x, batch.y, likelihood=outputs.pack(likelihoods), sample_weight=given
    )

    # A frozen layer needs no gradient of its own, and a frozen trunk does not run again at all.
    frozen = 0 if target.data.skips_trunk else 1 / 3
    work = max(multiply_adds(target.data.program, x, frozen), target.size)
    usual_batch = _batch_size(target, targets)
    is_costly = target.size > _LARGE_SIZE or usual_batch * work > _LARGE_STEP
    is_large = is_costly or _is_large(size, work, targets)
    members = options.members or (_FEWER_MEMBERS if is_large else _MEMBERS)
    members = min(members, int(groups.max()) + 1)
    entries = table.all_entries(net)
    origins = {k: by_id[id(entries[target.sources.get(k, k)].home)] for k in target.data.free}
    learned = starts.learned(ordinary, origins) if pretrained else set()
    return Problem(
        target=target,
        folds=_folds(options, members, groups, target, observed[0], counts),
        origins=origins,
        starts=starts.first_values(origins, learned, members, options.seed),
        learned=learned,
        work=work,
        targets=targets,
        batch_size=options.batch_size or usual_batch,
        is_ordered=options.ordered,
        seed=options.seed,
    )
