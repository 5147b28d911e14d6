"""Checks the arguments of `fit`, deals the folds, and makes a `Task` of them."""

import contextlib
import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.conversion import convert, scaling, starts
from bayesconv.conversion.starts import Origin
from bayesconv.engine.program import Program
from bayesconv.engine.work import multiply_adds
from bayesconv.fitting import augmentation, folds
from bayesconv.fitting.feed import Access, Feed
from bayesconv.fitting.folds import Folds
from bayesconv.fitting.recipe import Recipe
from bayesconv.fitting.task import Setup, Task, is_large_data
from bayesconv.fitting.team import Team
from bayesconv.inference import copies, examples, subjects
from bayesconv.inference.examples import Examples
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.inference.training_set import TrainingSet
from bayesconv.interop.copying import Copier
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import stateful, structure, table
from bayesconv.ops import execution
from bayesconv.utils import checks, data
from bayesconv.utils.types import FilePath, Network

# Large data gets fewer members. So does a network of so many trainable weights, or whose batch
# takes so many multiply-adds.
LARGE_SIZE, _LARGE_STEP = 5_000_000, 1.5e7
# Five get most of an ensemble's gain (Lakshminarayanan et al. 2017).
_MEMBERS, _FEWER_MEMBERS = 10, 5
# A member's batch holds at most so many examples, so many targets, and an activation of this size.
_MOST_EXAMPLES, _MOST_TARGETS, _MOST_BYTES = 128, 2**15, 2**25
# Batch statistics have to keep up with a run of a few hundred steps.
_MOST_MOMENTUM = 0.9
# Examples with a wild value are not scored, unless they are so large a share that more will come.
_MOST_WILD = 0.02
# The multiply-adds of one core in a second. For each number of an input, about those of a default
# convnet, and those that take as long as measuring its scale.
_WORK_A_SECOND, _DEFAULT_WORK, _LEAST_WORK = 1.5e10, 5000, 500


_LATE_FAULT = (
    "This came from the stream, beyond the sample that its first pass kept. If it is a class that "
    "was not read in time, name all of them by `bayesconv.likelihoods.Categorical(classes=...)`."
)


class Options(NamedTuple):
    """The checked arguments of `fit`, beside the network and the data.

    Attributes:
        deadline: When the result is due, by `time.monotonic`.
        nll_of_head: The held-out NLL of any closed-form head, with which the members will be mixed.
        keeps_inputs: That head found the network's features no better on standardised inputs.
        has_weights: Whether the user may have given sample weights.
    """

    seed: int
    ordered: bool = False
    members: int | None = None
    batch_size: int | None = None
    pretrained: bool | None = None
    unseen: bool = False
    standardize: bool | None = None
    augment: augmentation.Augment = None
    methods: Any = None
    thin: bool = True
    checkpoint: FilePath | None = None
    deadline: float = math.inf
    verbose: bool = False
    may_use_muon: bool = True
    nll_of_head: float = math.inf
    keeps_inputs: bool = False
    has_weights: bool = False
    recipe: Recipe = Recipe()
    team: Team = Team()


def ordinary(network: Network, x: Any) -> Network:
    """The user's network, or a copy of it that is built."""
    if table.owners(network := structure.unwrap(network)):
        rule = "be an ordinary Keras model; `bayesconv.to_keras` makes one of a Bayesian network"
        raise checks.refuse("network", rule, network.name)
    if not network.built:
        network = structure.built_for(Copier()(network), data.take(x, slice(1)))
    stateful.refuse(network, "`fit`, which shuffles the examples")
    return convert.built(network)


def work_of_pass(network: Network | None, x: Any) -> float:
    """About the multiply-adds of one example like those of `x`."""
    is_table = all(a.ndim <= 2 for a in keras.tree.flatten(x))
    is_convnet = network is None and not is_table
    work: float = data.numbers(x) * (_DEFAULT_WORK if is_convnet else _LEAST_WORK)
    # Inputs that it refuses may yet be brought to its size. Else they are refused later.
    with contextlib.suppress(ValueError):
        if network is not None:
            net = ordinary(network, x)
            work = max(work, multiply_adds(Program(net), examples.as_declared(x, net)))
    return work


def seconds_of_pass(network: Network | None, x: Any) -> float:
    """A rough guess for one example, from before anything has been timed."""
    return work_of_pass(network, x) / (_WORK_A_SECOND * execution.threads())


def _batch_size(target: LogPosterior, examples: int, targets: float) -> int:
    """About the root of the number of examples."""
    size = min(2 ** round(math.log2(examples) / 2), _MOST_EXAMPLES)
    fitting = min(_MOST_TARGETS // targets, _MOST_BYTES // target.data.trace.activation_bytes)
    return int(max(min(max(size, 8), fitting), 2))


def _window(x: Any) -> int:
    """The longest sequence among the inputs: so many neighbours in a series share its values."""
    return max(a.shape[1] if a.ndim == 3 else 0 for a in keras.tree.flatten(x))


def _private(
    network: Network, likelihood: LikelihoodArgument, x: Any, recipe: Recipe
) -> tuple[Program, Outputs, dict[int, Origin]]:
    """A copy that ends in logits, its likelihoods, and by `id` the origins of its variables."""
    subject = subjects.prepare(network, likelihood, subjects.unfrozen, x)
    for layer in structure.walk(subject.network):
        if hasattr(layer, "moving_mean_initializer") and recipe.optimizer is None:
            layer.momentum = min(layer.momentum, _MOST_MOMENTUM)
    program = Program(subject.network)
    outputs = Outputs(subject.network, Copier()(subject.likelihood))
    outputs.check(program.trace(x).heads)
    theirs, sources = starts.origins(network), subject.sources
    return program, outputs, {id(w.home): theirs[sources[key]] for key, w in program.whole.items()}


class Job:
    """The checked arguments of `fit`, from which a `Task` is made for each `Setup`.

    Attributes:
        given_weights: The variables of the user's network that were trained or assigned.
        is_frozen: Whether it has frozen layers.
        inputs: How it uses each of its inputs.
    """

    def __init__(
        self, network: Network, read: Examples, likelihood: LikelihoodArgument, options: Options
    ) -> None:
        self.options, self._examples, self._likelihood = options, read, likelihood
        self._ordinary = net = ordinary(network, read.batch.x)
        x, self._size = examples.as_declared(read.batch.x, net), data.count(read.batch.x)
        self._spare_copies = [_private(net, likelihood, x, options.recipe)]
        program, outputs, _ = self._spare_copies[0]
        outputs, self._batch = examples.numbered(outputs, read.batch._replace(x=x))
        self._likelihoods = outputs.pack(outputs.likelihoods)
        self._observed = scaling.observed(program, outputs, self._batch)
        self._weights = np.sum([self._by_row(seen.weights).sum(1) for seen in self._observed], 0)
        self._has_target = self._weights > 0
        examples.require_enough(self._has_target[: read.training], "x")
        if self.has_validation:
            examples.require_enough(self._has_target[read.training :], "validation_data")
        first = self._observed[0]
        self._means = np.average(self._by_row(first.values), 1, self._by_row(first.weights) + 1e-30)
        self._has_classes = outputs.likelihoods[0].has_classes
        self.inputs = scaling.of_inputs(
            program, x, self._has_target, None if self._has_classes else self._means
        )
        self.given_weights, self.is_frozen = (
            starts.given_weights(net),
            starts.has_frozen_layers(net),
        )
        self.is_masking = any(isinstance(x, keras.layers.Masking) for x in structure.walk(net))
        self._folds: Folds | None = None

    @property
    def has_validation(self) -> bool:
        return self._examples.has_validation

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self._size, -1)

    @cached_property
    def _copies(self) -> np.ndarray:
        if (frame := self._examples.schema.frame) and frame.is_patch:
            return np.arange(self._size)  # Blank patches are equal, and yet link no two scans.
        return copies.numbers(self._batch.x, self._batch.y)

    def _dealt(self, members: int, x: Any) -> Folds:
        """The folds, stratified by the mean target of the first output."""
        random, gap = np.random.default_rng([self.options.seed, 0]), 0
        together = copies.left_out_together(self._copies, self._examples.groups)
        if self.has_validation:
            copies.refuse_shared(together, self._examples.training)
            validators = folds.of_validation(members, self._size, self._examples.training)
        elif self.options.ordered:
            members = min(members, different := together.max() + 1)
            validators = folds.in_order(members, different)[:, together]
            gap = min(_window(x), different // (2 * members))
        else:
            members = min(members, together.max() + 1)
            validators = folds.stratified(members, self._means, together, random)
        values = self._by_row(self._observed[0].values)
        # A stream's sample does not tell which classes a member sees.
        has_labels = self._has_classes and values.shape[1] == 1 and not self._examples.of_training
        labels = values[:, 0] if has_labels else None
        wild = [each.standardization.is_wild for each in self.inputs if each.standardization]
        is_wild = np.any([np.zeros(self._size, bool), *wild], 0)
        is_wild &= is_wild.sum() <= max(_MOST_WILD * self._size, 1)
        # Far out, one wrong value would bend a regression. For classes it may mark a rare one.
        counts = self._has_target & (self._has_classes | ~is_wild)
        dealt = folds.from_validators(validators, counts, ~is_wild, labels, together, gap, random)
        if not (stream := self._examples.of_held_out) or not (count := len(stream.others)):
            return dealt
        if self.has_validation:
            return dealt._replace(of_others=folds.of_validation(members, count, 0))
        return dealt._replace(
            of_others=folds.stratified(members, np.zeros(count), np.arange(count), random)
        )

    def as_declared(self, x: Any) -> Any:
        return examples.as_declared(x, self._ordinary)

    def _prepared(self, held: TrainingSet, unit: float, batch: data.Batch) -> data.Batch:
        """A batch of the stream, as the examples in memory are."""
        try:
            x, y, weights = examples.numbered(held.outputs, batch)[1]
            if weights is not None:
                weights = keras.tree.map_structure(lambda w: w / unit, weights)
            batch = data.Batch(self.as_declared(x), y, weights)
            return data.Batch(data.to_tensors(batch.x), *held.checked_targets(batch))
        except ValueError as error:
            error.add_note(_LATE_FAULT)
            raise

    def _feed(self, dealt: Folds, held: TrainingSet, unit: float, batch_size: int) -> Feed | None:
        """Under the user's optimiser, with no folds, the members take a stream's own batches."""
        if (stream := self._examples.of_training) is None:
            return None
        options, members = self.options, np.arange(len(dealt.trained))[:, None, None]
        if self.has_validation:
            keys = self._examples.validation_keys
            access = Access(keys, np.ones((len(members), len(keys)), bool))
        else:
            keys, firsts = np.unique(np.r_[stream.keys, stream.others], return_index=True)
            access = Access(
                keys, (np.c_[dealt.validators, dealt.of_others][:, firsts] == members).any(1)
            )
        is_own = self.has_validation and options.recipe.optimizer and not options.batch_size
        is_own = is_own and not (stream.stream.is_indexed and stream.is_sorted)
        passes = None if stream.is_complete else options.recipe.epochs
        prepared, size = partial(self._prepared, held, unit), None if is_own else batch_size
        return Feed(stream, access, not self.has_validation, size, prepared, passes, options.seed)

    def _in_raw_units(self, outputs: Outputs, setup: Setup) -> tuple[Network, Any]:
        """The network inside its standardisation, and the likelihoods to start from."""
        pairs = zip(self.inputs, setup.standardized, strict=True)
        before = [each.layer() if is_so else None for each, is_so in pairs]
        after, likelihoods = scaling.of_outputs(
            outputs.net, before, outputs, self._batch.x, self._observed
        )
        after = [None] * len(after) if self.options.standardize is False else after
        return scaling.wrapped(outputs.net, before, after), outputs.pack(likelihoods)

    def task(self, setup: Setup) -> Task:
        """Makes a private network that takes the data raw."""
        options, (x, y, weights) = self.options, self._batch
        private = self._spare_copies.pop() if self._spare_copies else None
        program, own, by_id = private or _private(
            self._ordinary, self._likelihood, x, options.recipe
        )
        outputs = Outputs(own.net, Copier()(self._likelihoods)).of(program.trace(x).heads)

        # A bias that was set by hand stays in any case. One that was trained goes with its kernel.
        keeps = setup.keeps_weights or not any(origin.is_kernel for origin in self.given_weights)
        given = {id(origin.variable) for origin in self.given_weights}
        random = np.random.default_rng(options.seed)
        for weight in program.whole.values():
            if not keeps and id((origin := by_id[id(weight.home)]).variable) in given:
                weight.home.assign(origin.afresh(random))
        net, likelihoods = self._in_raw_units(outputs, setup)

        counts = [
            np.count_nonzero(seen.weights) / self._has_target.sum() for seen in self._observed
        ]
        targets = sum(counts)
        unit = self._weights[self._has_target].mean() / targets
        if weights is not None:
            weights = keras.tree.map_structure(lambda w: w / unit, weights)
        target = LogPosterior(net, x, y, likelihood=likelihoods, sample_weight=weights)
        # A frozen layer needs no gradient of its own, and a frozen trunk does not run again at all.
        frozen = 0 if target.data.skips_trunk else 1 / 3
        work = max(multiply_adds(target.data.program, x, frozen), target.size)
        stream, recipe = self._examples.of_training, options.recipe
        unread = stream.examples - self._examples.training if stream else 0
        usual_batch = _batch_size(target, self._examples.training + unread, targets)
        if self._folds is None:
            is_costly = target.size > LARGE_SIZE or usual_batch * work > _LARGE_STEP
            is_large = is_costly or is_large_data(self._size + unread, work, targets)
            members = options.members or (_FEWER_MEMBERS if is_large else _MEMBERS)
            self._folds = self._dealt(members, x)

        # A user's optimiser was tuned for their dataset's batches.
        theirs = options.batch_size or (self._examples.batch_size if recipe.optimizer else None)
        entries, batch_size = table.all_entries(net), theirs or usual_batch
        origins = {k: by_id[id(entries[target.sources.get(k, k)].home)] for k in target.data.free}
        kept = {key for key, origin in origins.items() if keeps and id(origin.variable) in given}
        # A forecast's answer moves with any change, and a change would move the padding's value.
        is_fixed = options.augment == "auto" and (options.ordered or self.is_masking)
        augment = None if is_fixed else options.augment
        frame = self._examples.schema.frame
        is_padded = bool(frame and frame.has_masks and not options.has_weights)
        feed = self._feed(self._folds, target.data, unit, batch_size)
        per_epoch = (
            feed.steps_per_epoch if feed else max(map(len, self._folds.trained)) / batch_size
        )
        is_counted, members = not stream or stream.is_complete, len(self._folds.trained)
        # An epoch of the user's counts the held-out examples too, as their schedule will have.
        epoch = math.ceil((self._examples.training + unread) / batch_size)
        epoch = math.ceil(per_epoch) if feed and self.has_validation else epoch
        length = recipe.epochs * epoch if recipe.epochs and is_counted else None
        # A single member is the user's own network, from its own first weights.
        started = set(origins) if members == 1 and keeps else kept
        return Task(
            setup=setup,
            schema=self._examples.schema,
            target=target,
            source=augmentation.source(
                augment, is_padded, feed, target.data, self._folds.trained, batch_size, options.seed
            ),
            folds=self._folds,
            origins=origins,
            starts=starts.first_values(origins, started, members, options.seed),
            kept=kept,
            learned=kept if setup.keeps_weights else set(),
            work=work,
            targets=targets,
            factors=[targets / count for count in counts] if recipe.optimizer else None,
            copies=len(held := self._folds.held_out) / len(np.unique(self._copies[held])),
            batch_size=batch_size,
            examples=self._size + unread,
            steps_per_epoch=per_epoch,
            length=recipe.steps or length,
            is_streamed=feed is not None,
            is_open=not is_counted,
            is_ordered=options.ordered,
            recipe=recipe,
            team=options.team,
            nll_of_head=options.nll_of_head,
            seed=options.seed,
        )
