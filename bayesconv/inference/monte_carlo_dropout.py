"""Monte Carlo dropout (Gal and Ghahramani 2016)."""

import warnings

import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import WeightSource
from bayesconv.inference import noise_scale, subjects
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import dropout as masks
from bayesconv.network import structure
from bayesconv.predictors.draws import Draws
from bayesconv.predictors.predictor import with_schema
from bayesconv.utils import limits
from bayesconv.utils.types import Network, Tensors
from bayesconv.weights.noise import as_seed


def dropout(
    model: Network,
    likelihood: LikelihoodArgument | None = None,
    draws: int = 32,
    seed: int | None = None,
) -> Draws:
    """Monte Carlo dropout: draws in which a trained model's own dropout stays on.

    That covers Keras's dropout layers, and the dropout inside its recurrent and attention layers.
    It also covers a layer of your own that is random in training, such as stochastic depth, unless
    that comes before any weights, as augmentation does. All else runs as at inference, so batch
    normalisation uses its stored statistics.

    Args:
        model: A trained ordinary model. A Bayesian one has its weights drawn too.
        likelihood: A name or a `Likelihood`. A `BayesianModel` has its own.
        draws: How many draws.
        seed: Fixes the masks.

    Returns:
        Draws that each have one set of masks.

    Raises:
        ValueError: If the model calls no dropout.

    References:
        Gal and Ghahramani (2016). Dropout as a Bayesian approximation.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> layers = [keras.Input((3,)), keras.layers.Dropout(0.2), keras.layers.Dense(2)]
        >>> len(bc.inference.dropout(keras.Sequential(layers), "categorical", seed=0))
        32
    """
    count, seed = limits.draws(draws), int(as_seed(seed))
    subject = subjects.prepare(model, likelihood, lambda _: [], allow_members=True)
    specs = structure.input_specs(subject.network)
    places = masks.places(subject.network) | _custom_places(subject.network, specs)
    program = Program(subject.network, places)
    trace = None if specs is None else program.trace(specs)
    if not (places if trace is None else trace.is_random):
        raise ValueError(
            "`model` must call a dropout layer, or a recurrent or attention layer with dropout, "
            f"whatever `training` is. Received: '{model.name}', whose draws would all be equal"
        )
    if trace is not None and (idle := places - set(trace.called)):
        names = [x.name for x, place in structure.walk(subject.network).items() if place in idle]
        warnings.warn(
            f"The model does not call {names} at inference, so their dropout stays off. Call them "
            "whatever `training` is, and hand them the flag.",
            stacklevel=2,
        )
    noise_scale.warn_if_missing(subject, "Call `calibrate` on the result")
    snapshot = Snapshot.take(program, WeightSource.drawing(program.own, count, seed), seed=seed)
    return with_schema(subject.draws(snapshot), subjects.schema_of(model))


def _custom_places(net: Network, specs: Tensors | None) -> frozenset[str]:
    """The places of custom layers that are random in training, from the first kernel on."""
    candidates = frozenset(at for x, at in structure.walk(net).items() if masks.is_custom(x))
    if specs is None or not candidates:
        return frozenset()
    places = structure.walk((program := Program(net, candidates)).net)

    def look(x: Tensors) -> frozenset[str]:
        calls, graph = program.calls(x, needs_gradients=False)[1], tf.compat.v1.get_default_graph()
        weighted = (call for call in calls if _has_kernel(call.layer))
        first, drawing = next(weighted, calls[0]).ops.start, set()
        for index, op in enumerate(graph.get_operations()[first:], first):
            # Calls are listed as they begin, so the last one around an op is the one that made it.
            if "Random" in op.type and (around := [c for c in calls if index in c.ops]):
                drawing.add(places[around[-1].layer])
        return candidates & drawing

    return program.inspect(look, specs, 2)


def _has_kernel(layer: Network) -> bool:
    return any(variable.ndim > 1 for variable in structure.direct_variables(layer).values())
