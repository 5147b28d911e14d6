"""From an ordinary Keras model and raw data to calibrated draws, in one call."""

import math
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import keras
from numpy.typing import ArrayLike

from bayesconv import likelihoods
from bayesconv.fitting import augmentation
from bayesconv.fitting.checkpoint import saved_call
from bayesconv.fitting.job import Options, seconds_of_pass, work_of_pass
from bayesconv.fitting.portfolio import Portfolio
from bayesconv.fitting.recipe import Recipe, warn_of_compiled
from bayesconv.fitting.rules import Rule
from bayesconv.fitting.selection import METHODS
from bayesconv.fitting.team import Team
from bayesconv.inference import examples, reader
from bayesconv.inference.framing import Needs
from bayesconv.inference.streaming.reading import Reading
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import structure
from bayesconv.ops import execution
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.gaussian_process import GaussianProcess
from bayesconv.predictors.mixture.predictor import Mixture
from bayesconv.utils import checks, data, limits
from bayesconv.utils.types import Arrays, Data, FilePath, Ints, Network, Strategy
from bayesconv.weights.noise import as_seed


def _checked(methods: Collection[str | type[Rule]]) -> list[str | type[Rule]]:
    """A rule needs a name of its own, since that is also the name of its checkpoint."""
    checked, taken = list[str | type[Rule]](), set(METHODS)
    for method in [methods] if isinstance(methods, str) else methods:
        if not (isinstance(method, type) and issubclass(method, Rule)):
            checked.append(checks.one_of(method, "methods", METHODS))
        elif (name := getattr(method, "name", None)) and name not in taken:
            checked.append(method)
            taken.add(name)
        else:
            raise checks.refuse("methods", "hold only rules with a `name` of their own", name)
    return checked


def _networks(network: Any) -> list[Network]:
    named = network if isinstance(network, Mapping) else {"": network}
    is_valid = all(isinstance(k, str) and isinstance(v, keras.Layer) for k, v in named.items())
    if network is not None and not (named and is_valid):
        raise checks.refuse("network", "be a Keras model, a dict of them by name, or None", network)
    return [] if network is None else list(map(structure.unwrap, named.values()))


def fit(
    network: Network | Mapping[str, Network] | None,
    x: Data,
    y: Arrays | None = None,
    likelihood: LikelihoodArgument = "categorical",
    *,
    sample_weight: Arrays | None = None,
    validation_data: Data | tuple[Arrays, ...] | None = None,
    groups: ArrayLike | None = None,
    ordered: bool = False,
    augment: augmentation.Augment = "auto",
    optimizer: keras.Optimizer | str | None = None,
    loss: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    patch: Ints | None = None,
    strategy: Strategy | None = None,
    budget: float | None = None,
    checkpoint: FilePath | None = None,
    methods: Collection[str | type[Rule]] | None = None,
    members: int | None = None,
    thin: bool = True,
    batch_size: int | None = None,
    pretrained: bool | None = None,
    unseen: bool = False,
    standardize: bool | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws | Mixture | GaussianProcess:
    """Makes a calibrated predictor of raw data, by the methods that held-out examples favour.

    With no network, or a pretrained one, it begins with `inference.gaussian_process`, which takes
    seconds, and returns the mixture of that head and of trained members.

    Each of ten members leaves out a different fifth of the examples, and all train in one batched
    run. Their predictions of what they left out stop the training, choose the augmentation and the
    method, and fit the temperature or the noise scale. So no validation data is needed. Copies of
    one example are left out together.

    Args:
        network: None, for one of `bayesconv.models` that suits the data. Or an ordinary Keras
            model, which is left untouched: it may end in logits, a softmax or a sigmoid, and its
            frozen layers stay as they are. Or a dict of models by name, which are all trained and
            mixed.
        x: The inputs in their raw units: an array `[n, ...]`, a memory map or a table; a dict or
            list of those for several inputs; a list of examples, whose sizes may differ; or a
            batched dataset that yields the targets too, and may be of any size.
        y: The targets of arrays, `[n, ...]`, in their raw units; or a list of masks. Classes may be
            text.
        likelihood: `"categorical"` or `"bernoulli"` for classes; `"gaussian"`, `"heteroscedastic"`
            or `"student_t"` for real values; `"poisson"` for counts; or a `Likelihood`. For several
            outputs, a dict or list of these.
        sample_weight: A weight for each example or each target. Only their ratios count.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, of examples that the
            network has never been trained on. They replace the folds: every member trains on all
            of `x`, and `held_out` predicts these. A dataset that makes up new examples on each
            pass, or mixes their labels, needs them.
        groups: Each row's group, such as its patient, for arrays. A group is left out as a whole.
        ordered: The examples follow one another in time, so members leave out unbroken stretches.
        augment: By default the members try shifts, zooms and mirroring, beside none, and keep what
            helps. Masks move with their inputs. Or None; or a Keras layer for the raw inputs; or a
            function from a batch `(x, y)` to a changed one. Held-out examples are never changed.
        optimizer: A Keras optimiser, with any schedule, which moves each member as it would move
            one network. It is left untouched. By default, or with `"auto"`, `fit` uses its own.
        loss: A Keras loss that is added to the NLL, or a dict or list of them. It sees the targets
            and the predictive mean, as in `BayesianModel`.
        epochs: Train for exactly so long, and answer with the weights at the end. By default the
            held-out examples stop the run.
        steps: The same as a number of steps, as for a stream that does not end.
        patch: Train on random patches of this spatial size, and predict masks by tiles. By default
            only large examples are cut up.
        strategy: A `tf.distribute` strategy, whose replicas share the members. Every worker must
            make the call, with the same data, and gets the whole result.
        budget: The seconds, reading included, after which to return the best so far. Making the
            graphs and a first step take a few seconds, whatever the budget.
        checkpoint: A folder in which to keep the progress. The same call goes on from there. Of a
            dataset that is large or shuffles, it also holds a sample.
        methods: Which to try beside the ensemble, whatever they cost: any of `"chains"`, `"ivon"`,
            `"dropout"`, `"mixture"`, `"views"` and a pretrained network's `"head"`. By default
            all that the size of the job allows, or only the head beside your own `optimizer`,
            `loss`, `epochs` or `steps`. It also takes subclasses of
            `bayesconv.fitting.rules.Rule`.
        members: By default 10, or 5 for large data or a large network; at most one for each
            group. A single one needs `validation_data`.
        thin: Keep only ten draws or fewer, if they predict the held-out examples within 1% of the
            NLL of all. Each draw costs a pass in every prediction.
        batch_size: Each member's. By default about the root of the number of examples.
        pretrained: Whether to start from the network's weights. By default any that were trained
            or assigned are tried beside fresh ones. Weights that predict `y` already may have
            learned it by heart, so they need `validation_data` or `unseen`.
        unseen: Your word that no layer of the network was ever trained on these examples.
        standardize: By default the targets are standardised, and so are the inputs. Where the
            network is pretrained or prepares its inputs, both ways are tried. True forces all
            inputs but those that it casts to integers; False, nothing.
        seed: Fixes the result, unless the budget cuts the run short.
        verbose: Show the progress, and print the `diagnostics` at the end.

    Returns:
        `Draws`; or a `Mixture`, where there is a head or more than one network. Either takes raw
        inputs and answers in the targets' units, as its files and exports do. Its `held_out`
        predicts each example without having learned from it, and its `network` is one trained
        member. A `budget` too short for members gives the head alone, a `GaussianProcess`.

    Raises:
        ValueError: For inputs that are not finite, targets that the likelihood cannot have, fewer
            than 10 examples, an endless stream with no `budget` or `steps`, or a checkpoint of
            another call.

    References:
        Lakshminarayanan et al. (2017). Simple and scalable predictive uncertainty estimation using
        deep ensembles.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> y = np.where(x[:, 0] > 0, "high", "low")
        >>> predictor = bc.fit(None, x, y, methods=[], seed=0, verbose=False)
        >>> p = predictor.predict_distribution(np.array([[2.0, 0.0, 0.0]]))
        >>> predictor.likelihood.classes[p.labels].tolist()
        ['high']
    """
    began = time.monotonic()
    deadline = math.inf if budget is None else began + checks.positive(budget, "budget")
    methods = None if methods is None else _checked(methods)
    examples.check_order(x, groups, ordered, validation_data)
    networks, team = _networks(network), Team(strategy)
    augmentation.check(augment)
    recipe = Recipe.checked(optimizer, loss, epochs, steps)
    if members is not None:
        members = limits.members(
            checks.integer(members, "members", 2 - (validation_data is not None))
        )
    if seed is None:
        seed = team.by_chief(lambda: int(as_seed(saved_call(checkpoint).seed)))
    options = Options(
        ordered=ordered,
        members=members,
        batch_size=checks.optional_integer(batch_size, "batch_size"),
        pretrained=pretrained,
        unseen=unseen,
        standardize=standardize,
        augment=augment,
        methods=methods,
        thin=thin,
        checkpoint=checkpoint,
        deadline=deadline,
        seed=int(as_seed(seed)),
        verbose=verbose,
        has_weights=sample_weight is not None or data.is_stream(x),
        recipe=recipe,
        team=team,
    )
    for each in networks:
        warn_of_compiled(each, optimizer, loss)
    first = next(iter(networks), None)
    likelihood = reader.with_class_names(likelihoods.get(likelihood), x, first)
    has_classes = getattr(likelihood, "has_classes", False)
    how = Reading(
        needs=Needs.of(first, has_classes and standardize is not False, patch),
        has_classes=has_classes,
        groups=groups,
        ordered=ordered,
        deadline=deadline,
        steps=recipe.steps,
        keeps_batches=recipe.optimizer is not None and batch_size is None,
        checkpoint=checkpoint,
        verbose=verbose,
        seconds_of=partial(seconds_of_pass, first),
        by_chief=team.by_chief,
    )
    given = reader.read(x, y, sample_weight, validation_data, how)
    team.require_same(given.batch)

    def work() -> float:
        each = (work_of_pass(one, given.batch.x) for one in networks or [None])
        return max(each) if team.is_alone else math.inf

    with execution.current().placing(work):
        result = Portfolio(given, likelihood, options).fitted(network)
    result.diagnostics["seconds"] = time.monotonic() - began
    if verbose:
        print(result.diagnostics)
    return result
