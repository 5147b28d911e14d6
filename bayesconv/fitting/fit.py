"""From an ordinary Keras model and raw data to calibrated draws, in one call."""

import math
import time
from collections.abc import Collection

from numpy.typing import ArrayLike

from bayesconv.fitting import examples, setups
from bayesconv.fitting.checkpoint import Checkpoint, saved_call
from bayesconv.fitting.job import Job, Options
from bayesconv.fitting.rules import Rule
from bayesconv.fitting.selection import METHODS, Selection
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import structure
from bayesconv.predictors.draws import Draws
from bayesconv.utils import checks, data, limits
from bayesconv.utils.types import Arrays, Data, FilePath, Network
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


def fit(
    network: Network,
    x: Data,
    y: Arrays | None = None,
    likelihood: LikelihoodArgument = "categorical",
    *,
    sample_weight: Arrays | None = None,
    validation_data: Data | tuple[Arrays, ...] | None = None,
    groups: ArrayLike | None = None,
    ordered: bool = False,
    budget: float | None = None,
    checkpoint: FilePath | None = None,
    methods: Collection[str | type[Rule]] | None = None,
    members: int | None = None,
    batch_size: int | None = None,
    pretrained: bool | None = None,
    unseen: bool = False,
    standardize: bool | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    """Trains a network by several Bayesian methods, and returns the best on held-out examples.

    Each of ten members leaves out a different fifth of the examples, and all train in one batched
    run. Their predictions of what they left out stop the training, choose the method, and fit the
    temperature or the noise scale. So no validation data is needed. Copies of one example are left
    out together.

    Args:
        network: An ordinary Keras model, which is left untouched. It may end in logits, a softmax
            or a sigmoid. Its frozen layers stay as they are.
        x: The inputs in their raw units: an array `[n, ...]` or a table, a dict or list of them, or
            a batched dataset that yields the targets too. A dataset is read once, and held in
            memory.
        y: The targets of arrays, `[n, ...]`, in their raw units. Classes may be text.
        likelihood: `"categorical"` or `"bernoulli"` for classes; `"gaussian"`, `"heteroscedastic"`
            or `"student_t"` for real values; `"poisson"` for counts; or a `Likelihood`. For several
            outputs, a dict or list of these.
        sample_weight: A weight for each example or each target. Only their ratios count.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, of examples that the
            network has never been trained on. They replace the folds: every member trains on all
            of `x`, and `held_out` predicts these.
        groups: Each row's group, such as its patient, for arrays. A group is left out as a whole.
        ordered: The examples follow one another in time, so members leave out unbroken stretches.
        budget: The seconds after which to return the best so far. Making the graphs and a first
            step take a few seconds, whatever the budget.
        checkpoint: A folder in which to keep the progress. The same call goes on from there.
        methods: Which to try beside the ensemble, whatever they cost: any of `"chains"`, `"ivon"`,
            `"dropout"`, `"mixture"` and `"views"`. By default all that the size of the job allows.
            It also takes subclasses of `bayesconv.fitting.rules.Rule`.
        members: By default 10, or 5 for large data or a large network; at most one for each group.
        batch_size: Each member's. By default about the root of the number of examples.
        pretrained: Whether to start from the network's weights. By default any that were trained
            or assigned are tried beside fresh ones. Weights that predict `y` already may have
            learned it by heart, so they need `validation_data` or `unseen`.
        unseen: Your word that no layer of the network was ever trained on these examples.
        standardize: By default the targets are standardised, and so are the inputs. Where the
            network is pretrained or prepares its inputs, both ways are tried. True forces all
            inputs; False, nothing.
        seed: Fixes the result, unless the budget cuts the run short.
        verbose: Show the progress, and print the `diagnostics` at the end.

    Returns:
        Draws that take raw inputs and answer in the targets' units, as their files and exports do.
        Their `held_out` predicts each example by members that never trained on it, and their
        `network` holds the weights of the first draw.

    Raises:
        ValueError: For inputs that are not finite, targets that the likelihood cannot have, fewer
            than 10 examples, a stream that does not end, or a checkpoint of another call.

    References:
        Lakshminarayanan et al. (2017). Simple and scalable predictive uncertainty estimation using
        deep ensembles.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> y = np.where(x[:, 0] > 0, "high", "low")
        >>> draws = bc.fit(bc.models.mlp(3, 2), x, y, methods=[], seed=0, verbose=False)
        >>> p = draws.predict_distribution(np.array([[2.0, 0.0, 0.0]]))
        >>> draws.likelihood.classes[p.labels].tolist()
        ['high']
    """
    began = time.monotonic()
    deadline = math.inf if budget is None else began + checks.positive(budget, "budget")
    methods = None if methods is None else _checked(methods)
    if groups is not None and (ordered or validation_data is not None):
        raise checks.refuse("groups", "be None beside `ordered` or `validation_data`", type(groups))
    if groups is not None and data.is_stream(x):
        rule = "come with arrays, since a dataset may yield its rows in any order"
        raise checks.refuse("groups", rule, f"groups beside a {type(x).__name__}")
    if ordered:
        examples.refuse_shuffling(x)
    structure.refuse_list_of_examples(structure.unwrap(network), x)
    saved_seed, saved_setup = (None, None) if checkpoint is None else saved_call(checkpoint)
    options = Options(
        groups=groups,
        ordered=ordered,
        members=None if members is None else limits.members(checks.integer(members, "members", 2)),
        batch_size=checks.optional_integer(batch_size, "batch_size"),
        pretrained=pretrained,
        unseen=unseen,
        standardize=standardize,
        seed=int(as_seed(saved_seed if seed is None else seed)),
    )
    given = examples.read(x, y, sample_weight, validation_data, deadline)
    job = Job(network, given, likelihood, options)
    first, tried = setups.choose(job, deadline, saved_setup)
    ready, saved = first.method.task, None
    if checkpoint is not None:
        settings = [options.seed, ready.batch_size, ready.target.size, methods is None]
        call = [[a for a in given.batch if a is not None], ready.folds[:3], settings]
        saved = Checkpoint(checkpoint, call, first.scorer.held_out.gradients)
    draws = Selection(first, methods, deadline, saved, verbose).result()
    draws.held_out_targets = data.take(given.batch.y, slice(ready.folds.held_out[0], None))
    draws.diagnostics |= {
        "members": ready.members,
        "draws": len(draws),
        "pretrained": bool(ready.learned),
        **setups.described(job, ready, tried),
        "seconds": time.monotonic() - began,
    }
    if verbose:
        print(draws.diagnostics)
    return draws
