"""What every holder of random weights has: their variables, a KL in `losses`, and saving."""

import weakref
from typing import Any

import keras
import tensorflow as tf

from bayesconv.interop import decay, running
from bayesconv.interop.internals import shared_config
from bayesconv.ops.axes import Size
from bayesconv.utils import checks, config, limits
from bayesconv.utils.types import Constraint, Regularizer
from bayesconv.weights.current_pass import kl_in_losses
from bayesconv.weights.kl_scale import KLScale
from bayesconv.weights.noise import hash_name
from bayesconv.weights.priors import FromTFP
from bayesconv.weights.random_weight import RandomWeight
from bayesconv.weights.units import Units


class _Visible(tf.Module):
    """Shows variables to TensorFlow's checkpoints and SavedModels, which go by attributes."""

    def show(self, name: str, variable: keras.Variable) -> None:
        setattr(self, name, variable)


class WeightOwner(keras.layers.Layer):
    """A layer that adds entries to its network's table of random weights.

    Attributes:
        random_weights: The entries by name. A key is the owner's place and then that name.
        prior_variables: The variables of a TFP prior, which layers may share.
    """

    def __init__(
        self, *, members: int | None = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        config.check_format(version := kwargs.pop("format_version", config.FORMAT_VERSION))
        scaling = kwargs.pop("kl_scaling", None)
        if scaling and version < 6 and scaling["elements_per_example"] == 1:
            scaling = scaling | {"elements_per_example": None}  # Then the default, not a choice.
        super().__init__(**kwargs)
        self.members = None if members is None else limits.members(members)
        self.seed = checks.optional_integer(seed, "seed", 0)
        # Keras holds a seed in an int32.
        self.seed_generator = keras.random.SeedGenerator(None if seed is None else seed % 2**31)
        self._visible = _Visible()
        self._visible.show("seed_state", self.seed_generator.state)
        self.random_weights: dict[str, RandomWeight] = {}
        self.kl_scale = KLScale()
        self.place = ""
        self.prior_variables: list[keras.Variable] = []
        if scaling is not None:
            self.set_scaling(**scaling)

    def set_scaling(self, dataset_size: int, elements_per_example: int | None, place: str) -> None:
        """Readies the layer for plain Keras training. `place` parts layers with equal seeds."""
        self.kl_scale.set(dataset_size, elements_per_example)
        self.place = place

    def hold(
        self, name: str, weight: RandomWeight, regularizer: Regularizer, constraint: Constraint
    ) -> None:
        """Takes on a weight whose variables exist. The other arguments act on its mean."""
        self.random_weights[name] = weight
        mean = weight.variables["mean"]
        for variable in weight.own_variables():
            self._visible.show(variable.name, variable)
        for variable in weight.all_variables():
            own = regularizer if variable is mean else None
            if own is not None or weight.prior is not None:
                variable.regularizer = Penalty(self, weight, variable, own)
        if constraint is not None:
            mean.constraint = _PerMember(constraint) if self.members else constraint
        with tf.init_scope():
            bounded = weight.posterior.ceilings(weight.params(), tf.zeros([]))
        for part in bounded:
            weight.variables[part].constraint = _Ceiling(weight, part, self.kl_scale)
        if isinstance(weight.prior, FromTFP):
            known = self.prior_variables
            known.extend([v for v in weight.prior.variables if not any(v is k for k in known)])
        decay.spare([v for v in weight.own_variables() if v is not mean] + self.prior_variables)

    def next_seed(self, place: str | None = None) -> tf.Tensor:
        """A new seed, which differs by replica and by the layer's place in its network."""
        base, count = tf.unstack(tf.cast(self.seed_generator.next(), tf.int64))
        replica = tf.distribute.get_replica_context()
        if replica is not None and replica.num_replicas_in_sync > 1:
            # A large step, so that a replica does not take the seed of a layer seeded just above.
            base += tf.cast(replica.replica_id_in_sync_group, tf.int64) * 1_000_003
        place = place or self.place
        if not place and self.seed is not None:
            place = str(running.index_of(self) or "")
        return tf.bitwise.bitwise_xor(base * 2**32 + count, hash_name(place))

    def skip_seed(self) -> None:
        """Advances the generator as `next_seed` would, so that later seeds do not change."""
        self.seed_generator.next()

    def check_direct_call(self, examples: Size, training: bool | None) -> None:
        """Refuses a call outside any pass that would not serve each member."""
        model, count = running.model(), self.members or 1
        if model is not None and model.compiled:
            self.kl_scale.model = weakref.ref(model)
        if count > 1 and model is not None and (model.compiled if training else training is False):
            raise ValueError(
                f"Layer '{self.name}' has members={count}, but in Keras's own `fit`, `evaluate` "
                "and `predict` each example would meet only one of them. Wrap the network in "
                "`bayesconv.BayesianModel`, or get all the members' outputs from "
                f"`bayesconv.sample_outputs`. Received: a call with training={training}"
            )
        if training and isinstance(examples, int) and 0 < examples < count:
            raise ValueError(
                f"A batch must hold an example for each of the {count} members of '{self.name}', "
                "unless a `bayesconv.BayesianModel` or `bayesconv.apply` runs them. Received: "
                f"{examples} examples"
            )

    def variables_by_name(self) -> dict[str, keras.Variable]:
        """The variables that this layer saves."""
        own = [v for weight in self.random_weights.values() for v in weight.own_variables()]
        shared = {f"tfp_prior_{i}": v for i, v in enumerate(self.prior_variables)}
        return {variable.name: variable for variable in own} | shared

    def _units(self) -> dict[str, Units]:
        """Each weight's units, by the name under which they are saved."""
        weights = ((k, w) for k, w in self.random_weights.items() if w.prior is not None)
        return {f"{key.replace('/', '.')}_units": weight.units for key, weight in weights}

    def save_own_variables(self, store: Any) -> None:
        # By name, so that the order in which variables are made is no part of the format.
        for name, variable in self.variables_by_name().items():
            store[name] = variable
        for name, units in self._units().items():
            if (units.read() != 1).any():
                store[name] = units.read()

    def load_own_variables(self, store: Any) -> None:
        variables, units, names = self.variables_by_name(), self._units(), set(store.keys())
        saved = sorted(names - set(units))
        if sorted(variables) != saved:
            raise ValueError(
                f"Layer '{self.name}' has the variables {sorted(variables)}, and the file must "
                f"have the same: is the layer built, with the same posterior? Received: {saved}"
            )
        for name, variable in variables.items():
            variable.assign(store[name])
        for name, each in units.items():
            each.set(*store[name] if name in names else (1, 1))

    def owner_config(self) -> dict[str, Any]:
        """The part of `get_config` that this class reads back."""
        settings: dict[str, Any] = {"members": self.members, "seed": self.seed}
        if self.kl_scale.dataset_size is not None:
            settings["kl_scaling"] = {
                "dataset_size": self.kl_scale.dataset_size,
                "elements_per_example": self.kl_scale.elements_per_example,
                "place": self.place,
            }
        return settings | {"format_version": config.FORMAT_VERSION}


def serialize_part(part: Any) -> dict[str, Any]:
    """The config of a prior or a posterior."""
    settings = keras.saving.serialize_keras_object(part)
    is_shared = isinstance(part, FromTFP) and part.variables
    return shared_config(settings, part) if is_shared else settings


class Penalty(keras.regularizers.Regularizer):
    """A weight's scaled KL, plus the user's `regularizer` on its mean.

    Unlike `add_loss`, a regulariser counts once for a shared layer and runs outside autocasting.
    Keras drops that of a frozen variable. So each of a weight's variables has one, and the first
    that is trainable adds the KL.
    """

    def __init__(
        self, owner: WeightOwner, weight: RandomWeight, variable: keras.Variable, regularizer: Any
    ) -> None:
        self._owner, self._weight, self.regularizer = owner, weight, regularizer
        self._position = [each is variable for each in weight.all_variables()].index(True)

    def __call__(self, mean: Any) -> tf.Tensor | float:
        owner, weight = self._owner, self._weight
        if self.regularizer is None and not kl_in_losses.get():
            return 0.0
        total = tf.zeros([], weight.spec.dtype)
        if self.regularizer is not None:
            means = tf.unstack(tf.convert_to_tensor(mean)) if weight.members else [mean]
            total += tf.cast(sum(map(self.regularizer, means)), total.dtype) / len(means)
        is_first = not any(each.trainable for each in weight.all_variables()[: self._position])
        if weight.prior is None or not kl_in_losses.get() or not is_first:
            return total
        if owner.kl_scale.dataset_size is None:
            raise ValueError(
                f"The KL of layer '{owner.name}' cannot enter a loss before the size of the "
                "training data is known. Call `bayesconv.set_dataset_size(network, n)`, or train "
                "through `bayesconv.BayesianModel`."
            )
        if owner.kl_scale.elements_per_example is None and (model := owner.kl_scale.model()):
            _require_one_element(model)
        kl = weight.kl(owner.next_seed(), weight.spec.name)
        return total + owner.kl_scale.warmed(owner.kl_scale.per_example(kl))


def _require_one_element(model: keras.Model) -> None:
    if (elements := running.elements_in_loss(model)) != 1:
        raise ValueError(
            "`elements_per_example` must be given to `bayesconv.set_dataset_size` for the outputs "
            f"and the loss of '{model.name}': how many terms of one example the loss averages "
            f"over, {f'here {elements}' if elements else 'such as its pixels'}. "
            "`bayesconv.BayesianModel` needs no such number. Received: elements_per_example=None"
        )


class _Ceiling(keras.constraints.Constraint):
    """Holds a posterior's parameter under its ceiling, after each step of any Keras optimiser.

    Unlike a change of variables, this leaves the meaning of saved weights as it is.
    """

    def __init__(self, weight: RandomWeight, name: str, scale: KLScale) -> None:
        self._weight, self._name, self._scale = weight, name, scale

    def __call__(self, values: Any) -> tf.Tensor:
        ceilings = self._weight.posterior.ceilings(self._weight.params(), self._scale.examples)
        return tf.minimum(tf.convert_to_tensor(values), ceilings[self._name])


class _PerMember(keras.constraints.Constraint):
    """Applies a constraint, whose axes refer to one weight, to each member's."""

    def __init__(self, constraint: Any) -> None:
        self._constraint = constraint

    def __call__(self, means: Any) -> tf.Tensor:
        return tf.stack([self._constraint(m) for m in tf.unstack(tf.convert_to_tensor(means))])
