"""Where the members start: afresh, or from the weights that the user's network was given."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.network import structure, table
from bayesconv.utils.types import Network

_CONSTANT = (keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant)
# Bounds on the time of a Kolmogorov-Smirnov test: the numbers drawn, and the initialiser's calls.
_COMPARED_NUMBERS, _COMPARED_DRAWS = 2**16, 16
# The chance that an untouched variable fails the test of its distribution.
_FALSE_ALARM = 1e-4


class Origin(NamedTuple):
    """A variable of the user's network, with its initialiser if the layer tells that."""

    layer: Network
    variable: keras.Variable
    initializer: Any

    @property
    def is_kernel(self) -> bool:
        return len(self.variable.shape) > 1

    @property
    def starts_constant(self) -> bool:
        return isinstance(self.initializer, _CONSTANT)

    @property
    def _settings(self) -> dict[str, Any]:
        return self.initializer.get_config() if hasattr(self.initializer, "get_config") else {}

    @property
    def has_own_seed(self) -> bool:
        """Whether the initialiser chose its own seed, which is lost once the network is saved."""
        return self._settings.get("seed", 0) is None

    @property
    def is_as_made(self) -> bool:
        """Whether the variable equals its initialiser's result, which in Keras never varies."""
        if self.initializer is None:
            return not self.is_kernel
        is_same = (values := np.asarray(self.variable)) == self._made(None)
        # An LSTM starts the bias of one gate at 1.
        return bool(np.all(is_same | (self.starts_constant & (values == 1))))

    @property
    def could_be_as_made(self) -> bool:
        """Whether the values could be another seed's: by a KS test, and by their range to 10%."""
        from scipy.stats import ks_2samp

        if self.initializer is None or self.starts_constant:
            return False
        values = np.ravel(self.variable).astype(float)
        draws = np.clip(_COMPARED_NUMBERS // values.size, 1, _COMPARED_DRAWS)
        made = np.ravel([self._made(seed) for seed in range(draws)]).astype(float)
        is_alike = ks_2samp(values, made, method="asymp").pvalue > _FALSE_ALARM
        return bool(is_alike and np.abs(values).max() <= 1.1 * np.abs(made).max())

    def _made(self, seed: int | None) -> np.ndarray:
        make = self.initializer
        if seed is not None and "seed" in self._settings:
            make = type(make).from_config(self._settings | {"seed": seed})
        return np.asarray(make(self.variable.shape, dtype=self.variable.dtype))

    def afresh(self, random: np.random.Generator) -> np.ndarray:
        """Another start. Without an initialiser, shuffling the entries gives one."""
        values = np.asarray(self.variable)
        if self.initializer is None:
            return random.permuted(values) if self.is_kernel else values
        if self.starts_constant and self.is_as_made:
            return values
        return self._made(int(random.integers(2**31)))


def origins(network: Network) -> dict[str, Origin]:
    """The origin of each variable of the network, by key."""
    by_key = {}
    for layer, place in structure.walk(network).items():
        for name, variable in structure.direct_variables(layer).items():
            given = getattr(layer, f"{name.removesuffix('_kernel')}_initializer", None)
            initializer = keras.initializers.get(given) if isinstance(given, str) else given
            by_key[place + name] = Origin(layer, variable, initializer)
    return by_key


def given_weights(network: Network) -> list[Origin]:
    """The trainable variables whose values were trained or assigned, as far as can be told.

    Where in doubt a variable counts as given, since held-out data can still prefer a fresh start.
    """
    trainable = (one for one in origins(network).values() if one.variable.trainable)
    each = [one for one in trainable if table.is_floating(one.variable)]
    changed = [one for one in each if not one.is_as_made]
    if sum(one.has_own_seed for one in each) > sum(one.has_own_seed for one in changed):
        return changed
    # The seeds may have been lost in a file or a clone. Training moves a bias off its constant, so
    # a layer with a bias speaks for itself. One without goes by the rest of the network.
    given = {one.layer for one in changed if not one.could_be_as_made}
    with_bias = {one.layer for one in each if one.starts_constant}
    is_touched = bool(given) or not with_bias
    return [x for x in changed if x.layer in given or (is_touched and x.layer not in with_bias)]


def has_frozen_layers(network: Network) -> bool:
    return any(not origin.layer.trainable for origin in origins(network).values())


def is_pretrained(network: Network) -> bool:
    """Whether the network has frozen layers, or a kernel that was trained or assigned."""
    return has_frozen_layers(network) or any(one.is_kernel for one in given_weights(network))


def has_trained_kernels(network: Network) -> bool:
    """Whether a kernel is frozen, trained or assigned. Its features may then be worth reading."""
    frozen = (one for one in origins(network).values() if not one.layer.trainable)
    return any(one.is_kernel for one in (*frozen, *given_weights(network)))


def has_new_head(network: Network) -> bool:
    """Whether its last kernel is as its initialiser made it."""
    kernels = [one.variable for one in origins(network).values() if one.is_kernel]
    given = {id(one.variable) for one in given_weights(network)}
    return bool(kernels) and kernels[-1].trainable and id(kernels[-1]) not in given


def first_values(
    trainable: Mapping[str, Origin],
    kept: Collection[str],
    members: int,
    seed: int,
    restart: int = 0,
) -> dict[str, np.ndarray]:
    """Each key's first values, `[members] + shape`: the given ones if `kept`, else fresh ones."""
    random = np.random.default_rng([seed, 1 + restart])
    return {
        key: np.array([o.variable if key in kept else o.afresh(random) for _ in range(members)])
        for key, o in trainable.items()
    }
