"""Gives any variables of an ordinary model a posterior, with no change to its layers."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.engine.scope import Substitution
from bayesconv.interop.patching import traced_methods
from bayesconv.layers.owner import WeightOwner, serialize_part
from bayesconv.network import structure, table
from bayesconv.utils import checks, config
from bayesconv.utils.types import Network, Tensors
from bayesconv.weights import posteriors, priors
from bayesconv.weights.current_pass import Pass, current_pass
from bayesconv.weights.random_weight import RandomWeight

_PARTS = ("posterior", "prior", "bias_posterior", "bias_prior")


@config.register
class RandomVariables(WeightOwner, structure.Transparent):
    """A built model, some of whose variables are drawn for each call. `convert` makes these.

    Without members, each of those variables goes on as its posterior's mean.

    Args:
        base: The model, which this one takes over.
        keys: The variables that are to be random.
        statistics: The variables that have no prior, but a value for each member or draw.
        posterior: As for our layers, and so are the other arguments.
    """

    def __init__(
        self,
        base: Network,
        keys: Sequence[str],
        statistics: Sequence[str] = (),
        *,
        posterior: posteriors.PosteriorArgument = None,
        prior: priors.PriorArgument = None,
        bias_posterior: posteriors.PosteriorArgument = None,
        bias_prior: priors.PriorArgument = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        # The inputs reach `base` as they are given, for it to cast.
        super().__init__(name=name or base.name, dtype="float32", autocast=False, **kwargs)
        self.base = base
        self._has_right_gradients = False  # Until the first direct call in training has checked.
        self._posterior, self._prior = posteriors.get(posterior), priors.get(prior)
        if bias_posterior is None:
            bias_posterior = self._posterior.for_bias()
        self._bias_posterior = posteriors.get(bias_posterior, "bias_posterior")
        self._bias_prior = priors.get(bias_prior, "bias_prior")
        variables = table.ordinary_variables(base)
        if unknown := [key for key in (*keys, *statistics) if key not in variables]:
            raise checks.refuse("keys", f"name variables of '{base.name}', once built", unknown)
        for key in keys:
            self._add(key, variables[key], *self._parts_for(key, variables[key]))
        for key in statistics:
            self._add(key, variables[key], posteriors.Point(), None)
        self.built = True

    def _parts_for(self, key: str, variable: keras.Variable) -> tuple[Any, Any]:
        if table.spec_of(key, variable).is_bias:
            return self._bias_posterior, self._bias_prior
        needs_matrix = isinstance(self._posterior, posteriors.RankOne) and variable.ndim < 2
        return self._bias_posterior if needs_matrix else self._posterior, self._prior

    def _add(self, key: str, target: keras.Variable, posterior: Any, prior: Any) -> None:
        def add_weight(name: str, **options: Any) -> keras.Variable:
            # A variable's name cannot hold a slash.
            place = key.removesuffix(spec.name).replace("/", ".")
            return self.add_weight(name=place + name, **options)

        spec = table.spec_of(key, target)
        weight = RandomWeight(spec, posterior, prior, self.members, target)
        with tf.init_scope():
            starts = [tf.convert_to_tensor(target)] * (self.members or 1)
            weight.create(add_weight, starts, target.trainable)
        self.hold(key, weight, target.regularizer, target.constraint)

    def _in_use(self, variables: list[keras.Variable]) -> list[keras.Variable]:
        """`variables` without the targets that the members' own means have replaced."""
        weights = getattr(self, "random_weights", {}).values()
        for weight in weights:
            # Freezing a layer of `base` freezes its posteriors.
            weight.set_trainable(weight.target.trainable)
        idle = {id(weight.target) for weight in weights if weight.members}
        return [variable for variable in variables if id(variable) not in idle]

    @property
    def weights(self) -> list[keras.Variable]:
        return self._in_use(super().weights)

    @property
    def variables(self) -> list[keras.Variable]:
        return self._in_use(super().variables)

    @property
    def layers(self) -> list[keras.Layer]:
        """The layers of `base`, so that `get_layer` and `summary` show them."""
        return getattr(self.base, "layers", [self.base])

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        if current_pass.get() is not None:
            return self.base(inputs)
        self.check_direct_call(keras.tree.flatten(inputs)[0].shape[0], training)
        if training and not self._has_right_gradients:
            (program := Program(self)).require_gradients(inputs, program.own)
            self._has_right_gradients = True
        return self._under_a_fresh_draw(inputs, bool(training))

    def _under_a_fresh_draw(self, inputs: Tensors, training: bool) -> Tensors:
        """Deals the examples to the members in turn, as our layers do."""
        count, base = self.members or 1, self.base
        if training and count > 1 and any(w.prior is None for w in self.random_weights.values()):
            raise ValueError(
                f"Model '{self.name}' has members={self.members}, whose statistics can be trained "
                "only through `bayesconv.BayesianModel`."
            )
        if any(map(traced_methods, structure.walk(base))):
            base = Program(self).net.base
        drawn, _ = table.fresh_draws([("", self)], count)
        outputs = []
        for member in range(count):
            values = {weight: drawn[key][member] for key, weight in self.random_weights.items()}
            current = Pass(values, needs_gradients=training)
            with Substitution(current=current, keeps="none") as scope:
                outputs.append(base(inputs))
            for weight, value in scope.written_weights().items():
                weight.store(value)
            self.add_loss([loss / count for loss in scope.losses])
        return outputs[0] if count == 1 else keras.tree.map_structure(_in_turns, *outputs)

    def get_config(self) -> dict[str, Any]:
        weights = self.random_weights.items()
        return {
            **structure.Transparent.get_config(self),
            "keys": [key for key, weight in weights if weight.prior is not None],
            "statistics": [key for key, weight in weights if weight.prior is None],
            **{part: serialize_part(getattr(self, f"_{part}")) for part in _PARTS},
            **self.owner_config(),
        }


def _in_turns(*outputs: tf.Tensor) -> tf.Tensor:
    """Row `j` of output `j mod E`."""
    rows = tf.range(tf.shape(outputs[0])[0])
    return tf.gather(tf.stack(outputs, 1), rows % len(outputs), batch_dims=1)
