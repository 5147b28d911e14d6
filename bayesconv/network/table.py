"""A network as a table from key to random weight.

The table's *own* entries are those of our layers and of `convert`. Any other floating variable can
join them for one inference method, as a point with the default prior.
"""

import math
from collections.abc import Iterable, Mapping

import keras
import tensorflow as tf

from bayesconv.layers.base import RandomLayer
from bayesconv.layers.owner import WeightOwner
from bayesconv.network import structure
from bayesconv.utils import checks
from bayesconv.utils.types import Network, Params
from bayesconv.weights import gaussian_kl, posteriors, priors
from bayesconv.weights.random_weight import RandomWeight, Table
from bayesconv.weights.spec import WeightSpec

Owners = list[tuple[str, WeightOwner]]


def owners(net: Network) -> Owners:
    """The layers that hold random weights, each after its place."""
    places = structure.walk(structure.unwrap(net)).items()
    return [(place, layer) for layer, place in places if isinstance(layer, WeightOwner)]


def require_owners(net: Network, built: bool = True) -> Owners:
    """`owners`, of which there must be some. With `built`, only those that have weights."""
    net = structure.unwrap(net)
    layers = owners(net)
    if not layers:
        raise ValueError(
            "`network` must hold a layer from `bayesconv.layers`; `bayesconv.convert` turns an "
            f"ordinary model into one that does. Received: '{net.name}', which holds none"
        )
    if built and not (net.built and any(layer.built for _, layer in layers)):
        raise ValueError(
            "`network` must be built: give it a `keras.Input`, or call it on some data. "
            f"Received: '{net.name}', which has no weights yet"
        )
    return [(place, layer) for place, layer in layers if layer.built or not built]


def entries(found: Owners) -> dict[str, RandomWeight]:
    """The owners' weights by key."""
    return {place + name: w for place, owner in found for name, w in owner.random_weights.items()}


def members(found: Owners) -> int | None:
    """The number of ensemble members, on which the owners that have any must agree."""
    counts = {owner.members: owner.name for _, owner in found if owner.members}
    if len(counts) > 1:
        raise checks.refuse("members", "be the same in every layer that has it", counts)
    return next(iter(counts), None)


def ordinary_variables(net: Network) -> dict[str, keras.Variable]:
    """The variables that no entry of the network's own table covers, by key."""
    seen = {id(weight.target) for weight in entries(owners(net)).values()}
    variables = {}
    for layer, place in structure.walk(net).items():
        if not isinstance(layer, RandomLayer | structure.Transparent):
            for name, variable in structure.direct_variables(layer).items():
                if id(variable) not in seen:
                    seen.add(id(variable))
                    variables[place + name] = variable
    return variables


def is_floating(variable: keras.Variable) -> bool:
    return tf.as_dtype(variable.dtype).is_floating


def spec_of(key: str, variable: keras.Variable) -> WeightSpec:
    """Describes an ordinary variable to its prior and posterior."""
    shape = tuple(variable.shape)
    # One row of an embedding feeds an output; elsewhere all but the last axis do.
    fan_in = 1 if key.endswith("embeddings") else math.prod(shape[:-1])
    dtype = "float64" if variable.dtype == "float64" else "float32"
    return WeightSpec(key.rpartition("/")[2], shape, dtype, fan_in)


def ordinary_entries(net: Network) -> dict[str, RandomWeight]:
    """An entry for each floating ordinary variable."""
    weights = {}
    for key, variable in ordinary_variables(net).items():
        if is_floating(variable):
            spec = spec_of(key, variable)
            weights[key] = RandomWeight(spec, posteriors.Point(), priors.Normal(), target=variable)
            weights[key].variables["mean"] = variable
    return weights


def all_entries(net: Network) -> dict[str, RandomWeight]:
    """The entries of a network's random weights, and of its ordinary variables."""
    return entries(owners(net)) | ordinary_entries(net)


def trainable(table: Table) -> dict[str, RandomWeight]:
    """The entries that training moves."""
    return {key: weight for key, weight in table.items() if weight.home.trainable}


def size(table: Table) -> int:
    """How many numbers one draw of the entries holds."""
    return sum(math.prod(weight.spec.shape) for weight in table.values())


def priors_from(table: Table) -> dict[str, priors.Prior]:
    """The prior of each weight that has one."""
    return {key: weight.prior for key, weight in table.items() if weight.prior is not None}


def with_priors(table: Table, given: Mapping[str, priors.Prior]) -> dict[str, RandomWeight]:
    """The same weights, over the same variables, with the `given` priors in place of the old."""
    return {key: w.with_prior(given[key]) if key in given else w for key, w in table.items()}


def means(table: Table) -> Params:
    """The posterior means; with members, `[members] + shape`."""
    return {key: weight.posterior.mean(weight.params()) for key, weight in table.items()}


def first_means(table: Table) -> Params:
    """The posterior means; of an ensemble, those of the first member."""
    return {key: mean[0] if table[key].members else mean for key, mean in means(table).items()}


def _has_priors(owner: WeightOwner) -> bool:
    """False for an owner whose weights are all points, such as a batch normalisation."""
    return any(weight.prior is not None for weight in owner.random_weights.values())


def fresh_draws(found: Owners, count: int) -> tuple[Params, dict[RandomWeight, tf.Tensor]]:
    """`count` draws of each weight from its owner's generator, and the seeds that made them."""
    drawn, seeds, unused = {}, {}, tf.constant(0, tf.int64)
    for place, owner in found:
        seed = owner.next_seed(place) if _has_priors(owner) else unused
        for name, weight in owner.random_weights.items():
            drawn[place + name], seeds[weight] = weight.draw(seed, place + name, 0, count), seed
    return drawn, seeds


def total_kl(
    found: Owners, seed: tf.Tensor | None = None, pull: tf.Tensor | None = None
) -> tf.Tensor:
    """The sum of `RandomWeight.kl`. Without a `seed`, estimates use the owners' generators."""
    terms, gaussian = [], list[RandomWeight]()
    for place, owner in (each for each in found if _has_priors(each[1])):
        weights = {place + k: w for k, w in owner.random_weights.items() if w.prior is not None}
        gaussian += filter(gaussian_kl.covers, weights.values())
        if others := {key: w for key, w in weights.items() if not gaussian_kl.covers(w)}:
            own = owner.next_seed(place) if seed is None else seed
            terms += [weight.kl(own, key, pull) for key, weight in others.items()]
        elif seed is None:
            owner.skip_seed()
    terms.append(gaussian_kl.total(gaussian, pull) if gaussian else tf.zeros([]))
    widest = max((term.dtype for term in terms), key=lambda dtype: dtype.size)
    return tf.add_n([tf.cast(term, widest) for term in terms])


def bytes_per_draw(weights: Iterable[RandomWeight]) -> int:
    """The size of one value of every weight, and at least 1."""
    return sum(math.prod(w.spec.shape) * tf.as_dtype(w.spec.dtype).size for w in weights) or 1
