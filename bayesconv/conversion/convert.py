"""From an ordinary Keras model to a Bayesian one."""

from collections.abc import Callable
from typing import Any, Literal

import keras

from bayesconv.conversion import old_files, rebuild, selection
from bayesconv.conversion.logits import with_logits
from bayesconv.conversion.random_variables import RandomVariables
from bayesconv.conversion.selection import Choice, Selection
from bayesconv.interop.copying import Copier
from bayesconv.layers import namesakes
from bayesconv.network import structure, table
from bayesconv.utils import checks, limits
from bayesconv.utils.types import Network
from bayesconv.weights import posteriors, priors
from bayesconv.weights.posteriors import PosteriorArgument
from bayesconv.weights.priors import PriorArgument


def convert(
    model: Network,
    layers: Selection = None,
    *,
    include: Literal["all"] | None = None,
    last: int | None = None,
    logits: bool = False,
    posterior: PosteriorArgument = None,
    prior: PriorArgument = None,
    centre_prior: bool = False,
    members: int | None = None,
    keep_weights: bool = True,
    split_statistics: bool = False,
    **options: Any,
) -> Network:
    """Makes a Bayesian copy of a built Keras model, which is left untouched.

    In a Sequential or Functional model, ours replace the convolutional and dense layers, and a
    warning names the other layers that have weights. Frozen layers stay exact.

    Args:
        model: The trained model.
        layers: Which layers to convert: names, or a predicate on the layer. By default all. A
            frozen layer is converted only by name.
        include: `"all"` reaches every trainable floating variable, whatever layer holds it. It is
            the default for a subclassed model.
        last: Only the last so many of the chosen layers.
        logits: Drop a final softmax or sigmoid, as `BayesianModel` needs.
        posterior: By default `MeanField(1e-4, relative_scale=0.05, bound=1.0)`: scales in
            proportion to the weights (MOPED, Krishnan et al. 2020), with a floor.
        prior: As for a layer; by default `Normal(1.0, relative=True)`.
        centre_prior: Use the default prior, centred on the trained weights.
        members: Make an ensemble of this size.
        keep_weights: If False, the converted layers start afresh, each member on its own.
        split_statistics: Give each draw its own batch statistics; members always have theirs.
        **options: Further arguments of the layers, such as `bias_prior` or `estimator`.

    Returns:
        A Keras model with random weights, to wrap in a `BayesianModel` and fine-tune.

    Raises:
        ValueError: If the model is not built, or none of the chosen layers can be converted.

    References:
        Krishnan et al. (2020). Specifying weight priors in Bayesian deep neural networks with
        empirical Bayes.

    Examples:
        >>> import bayesconv as bc
        >>> net = bc.models.mlp(3, 2)  # Stands for a trained model.
        >>> sorted(bc.mean_weights(bc.convert(net, last=1)))
        ['2/bias', '2/kernel']
    """
    if include is not None:
        checks.one_of(include, "include", ["all"])
    model = built(model)
    if centre_prior:
        if prior is not None:
            raise checks.refuse("prior", "be None with `centre_prior`", prior)
        prior = priors.Normal(loc="initial", relative=True)
        options.setdefault("bias_prior", prior)
    options |= {
        "posterior": posterior or posteriors.MeanField(1e-4, relative_scale=0.05, bound=1.0),
        "prior": priors.get(prior),
        "members": None if members is None else limits.members(members),
    }
    reaches_all = include == "all" or not structure.is_graph(model)
    choose = selection.everything if reaches_all else selection.ordinary_layers
    choice = choose(model, layers, last, bool(members or split_statistics))
    if not choice.layers and options.get("estimator", "reparameterization") != "reparameterization":
        rule = f"be the default, since ours can replace none of the layers of '{model.name}'"
        raise checks.refuse("estimator", rule, options["estimator"])
    link = with_logits if logits and reaches_all else None
    net, sources = carry_out(model, choice, options, logits, link)
    if keep_weights:
        copy_values(net, sources, [model] * (members or 1))
    else:
        _start_afresh(net, sources, model, choice)
    return net


def built(model: Network) -> Network:
    """`model`, or a copy of it in which all the layers that a call needs are built."""
    model = structure.unwrap(model)
    if not model.built:
        raise ValueError(
            "`model` must be built: give it a `keras.Input`, or call it on some data. Received: "
            f"'{model.name}', of class {type(model).__name__}, unbuilt"
        )
    specs = structure.input_specs(model)
    if specs is None or structure.is_graph(model) or all(x.built for x in structure.walk(model)):
        return model
    copy = Copier()(model)
    structure.built_for(copy, specs)
    return model if len(copy.weights) == len(model.weights) else copy


def carry_out(
    model: Network,
    choice: Choice,
    options: dict[str, Any],
    logits: bool,
    finish: Callable[[Network], Network] | None = None,
) -> tuple[Network, dict[str, str]]:
    """A copy of `model` in which `choice` is random. The layers that were replaced start afresh.

    It also returns, for each key of the copy, the key of the variable that it came from. `options`
    are our layers' arguments, and `logits` drops a link that is the graph's last step. `finish` is
    applied to the copy before its variables are taken over.
    """
    copier = Copier()

    def ours(old: Network) -> Network:
        is_linear = isinstance(old, namesakes.LINEAR)
        return namesakes.ours(old, **options if is_linear else {"members": options.get("members")})

    net = rebuild.rebuild(model, copier, lambda x: ours(x) if x in choice.layers else None, logits)
    for old in choice.frozen:
        old_files.accept_random_weights(copier(old), ours)
    net = finish(net) if finish else net
    old_keys = {id(variable): key for key, variable in table.ordinary_variables(model).items()}
    new_keys = {id(variable): key for key, variable in table.ordinary_variables(net).items()}
    sources = {
        new_keys[id(copier(variable))]: old_keys[id(variable)]
        for variable in model.weights
        if id(variable) in old_keys and variable in copier
    }
    places = structure.walk(net)
    for old in choice.layers:
        for name, weight in copier(old).random_weights.items():
            variable = getattr(old, name)
            sources[places[copier(old)] + name] = old_keys[id(variable)]
            weight.set_trainable(variable.trainable)
    if choice.variables or choice.statistics:
        drawn = [new_keys[id(copier(variable))] for variable in choice.variables]
        split = [new_keys[id(copier(variable))] for variable in choice.statistics]
        shared = {name: value for name, value in options.items() if name != "estimator"}
        net = RandomVariables(net, drawn, split, **shared)
    return net, sources


def copy_values(net: Network, sources: dict[str, str], models: list[Network]) -> None:
    """Starts each member of a converted network from the variables of one of `models`."""
    variables = {model: table.ordinary_variables(model) for model in set(models)}
    for key, weight in table.entries(table.owners(net)).items():
        if key in sources:
            weight.restart([variables[model][sources[key]] for model in models])


def _start_afresh(net: Network, sources: dict[str, str], model: Network, choice: Choice) -> None:
    """Restarts the chosen variables. Our layers are new, and so have fresh values already."""
    old, count = table.ordinary_variables(model), table.members(table.owners(net)) or 1

    def sources_of(variables: list[keras.Variable]) -> dict[str, str]:
        wanted = set(map(id, variables))
        return {key: source for key, source in sources.items() if id(old[source]) in wanted}

    if not choice.is_everything:
        # Under layers that keep their weights, the normalisations are still right.
        norms = [v for x in choice.layers if not isinstance(x, namesakes.LINEAR) for v in x.weights]
        copy_values(net, sources_of(norms + choice.statistics), [model] * count)
    if fresh := choice.variables + (choice.statistics if choice.is_everything else []):
        copy_values(net, sources_of(fresh), [_untrained(model) for _ in range(count)])


def _untrained(model: Network) -> Network:
    """A new model of the same architecture. Only its own code knows how its variables start."""
    try:
        with keras.saving.custom_object_scope(structure.custom_objects([model])):
            config = _unseeded(keras.saving.serialize_keras_object(model))
            rebuilt = keras.saving.deserialize_keras_object(config, safe_mode=False)
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            "`keep_weights` must be True for a model that cannot be made anew from its config: "
            f"give its classes a `get_config`. Received: keep_weights=False for '{model.name}'"
        ) from error
    if (specs := structure.input_specs(model)) is not None:
        structure.built_for(rebuilt, specs)
    return rebuilt


def _unseeded(config: Any) -> Any:
    """`config` with no seeds for its initialisers, which would start all members alike."""
    if isinstance(config, dict):
        return {key: None if key == "seed" else _unseeded(value) for key, value in config.items()}
    return list(map(_unseeded, config)) if isinstance(config, list) else config
