"""Builds a network from a recipe, once with our layers and once as its stock twin.

Every tensor is `[batch, 4, 4]` and the batch has 4 examples, so that a step can swap, mix or
broadcast any two axes and still be valid.
"""

import keras
import numpy as np
from hypothesis import strategies as st

import bayesconv as bc
from tests.helpers import normal

stock, ops = keras.layers, keras.ops
SHAPE = (4, 4, 4)
register = keras.saving.register_keras_serializable("tests")


@register
class Centre(stock.Layer):
    def call(self, x):
        return x - ops.mean(x, 0)


@register
class CentredDense(stock.Dense):
    def call(self, x):
        return super().call(x - ops.mean(x, 0))


@register
class MaskNegative(stock.Layer):
    """Masks the steps that begin with a negative number, but never the first."""

    def call(self, x):
        return x * 1

    def compute_mask(self, x, mask=None):
        return ops.logical_or(x[..., 0] > 0, np.arange(4) == 0)


@register
class Reverse(stock.Layer):
    def call(self, x):
        return x[::-1]


@register
def centred(x):
    return x - ops.mean(x, 0)


class OnBatchStatistics(stock.BatchNormalization):
    """What pinning a layer to training means, with no flag that could leak to the next."""

    def call(self, x):
        return super().call(x, training=True)


def _pooled(x):
    return stock.RepeatVector(4)(stock.GlobalAveragePooling1D()(x))


def _share(vector):
    return stock.Reshape((1, 1))(stock.Activation("softmax")(vector))


def _pinned(kit, x, _):
    if kit.is_twin:
        return OnBatchStatistics(momentum=1.0)(x)
    return stock.BatchNormalization()(x, training=True)


def _embedded(kit, x, _):
    """Pools over the steps that are not 0, after a random layer that has to pass the mask on."""
    return x + _pooled(kit.dense()(stock.Embedding(3, 4, mask_zero=True)(kit.tokens)))


def _swapped(kit, x, _):
    swap = lambda t: ops.transpose(t, (1, 0, 2))  # noqa: E731
    return swap(kit.dense()(swap(x)))


def _normalization():
    starts = ("beta", "gamma", "moving_mean")
    return stock.BatchNormalization(**{f"{name}_initializer": "he_normal" for name in starts})


# Each takes the kit and two earlier tensors.
PLAIN = {
    "dense": lambda kit, x, _: kit.dense(activation="tanh")(x),
    "conv": lambda kit, x, _: kit.random("Conv1D", 4, 3, padding="same")(x),
    "depthwise": lambda kit, x, _: kit.random("DepthwiseConv1D", 3, padding="same")(x),
    "conv, norm": lambda kit, x, _: _normalization()(kit.random("Conv1D", 4, 1)(x)),
    "shared": lambda kit, x, _: kit.shared(x),
    "stock conv": lambda _, x, y: stock.Conv1D(4, 2, padding="causal")(x),
    "batch norm": lambda _, x, y: _normalization()(x),
    "layer norm": lambda _, x, y: stock.LayerNormalization(axis=1, epsilon=0.1)(x),
    "dropout": lambda _, x, y: stock.Dropout(0.5)(x),
    "softmax": lambda _, x, y: stock.Softmax(axis=1)(x),
    "permute": lambda _, x, y: stock.Permute((2, 1))(x),
    "pool": lambda _, x, y: _pooled(x),
    "add": lambda _, x, y: stock.Add()([x, y]),
    "arithmetic": lambda _, x, y: ops.tanh(x * y + 1) - normal(4),
    "mean": lambda _, x, y: x - ops.mean(y, 1, keepdims=True),
}
AWKWARD = {
    "swap axes": _swapped,
    "flip batch": lambda _, x, y: ops.flip(x, 0),
    "batch mean": lambda _, x, y: x - ops.mean(y, 0, keepdims=True),
    "batch softmax": lambda _, x, y: ops.softmax(x, -3),
    "lower rank": lambda _, x, y: x + ops.mean(y, 1),
    "constant per example": lambda _, x, y: x + normal(*SHAPE),
    "scale per example": lambda _, x, y: stock.Rescaling(normal(*SHAPE).tolist())(x),
    "vector": lambda _, x, y: x * _share(ops.mean(y, (1, 2))),
    "centre": lambda _, x, y: Centre()(x),
    "reverse": lambda _, x, y: Reverse()(x),
    "subclass": lambda _, x, y: CentredDense(4)(x),
    "activation": lambda kit, x, _: kit.dense(activation=centred)(x),
    "custom mask": lambda kit, x, _: _pooled(kit.dense()(MaskNegative()(x))),
    "embedding mask": _embedded,
    "pinned": _pinned,
    "recurrent": lambda _, x, y: stock.GRU(4, return_sequences=True, go_backwards=True)(x),
    "attention": lambda _, x, y: stock.MultiHeadAttention(1, 2)(x, y),
    "per step": lambda kit, x, _: stock.TimeDistributed(kit.dense())(x),
}
STEPS = PLAIN | AWKWARD


class Kit:
    """Makes the layers that are random in the network, and stock in its twin."""

    def __init__(self, is_twin):
        self.is_twin, self.tokens = is_twin, None
        self.shared = self.dense()

    def random(self, name, *args, **options):
        if self.is_twin:
            return getattr(stock, name)(*args, **options)
        return getattr(bc.layers, name)(*args, posterior=bc.posteriors.MeanField(0.3), **options)

    def dense(self, **options):
        return self.random("Dense", 4, **options)

    def model(self, recipe, ending=lambda x: x):
        """A recipe lists `(step, back)`: a name or a recipe, and which tensor comes second."""
        outer, inputs = self.tokens, [keras.Input(SHAPE[1:]), keras.Input((4,), dtype="int32")]
        tensors, self.tokens = inputs[:1], inputs[1]
        for step, back in recipe:
            x, y = tensors[-1], tensors[-1 - back % len(tensors)]
            is_name = isinstance(step, str)
            tensors.append(STEPS[step](self, x, y) if is_name else self.model(step)([x, inputs[1]]))
        # Keras wants every input used.
        used = stock.Embedding(3, 4)(inputs[1])
        self.tokens = outer
        return keras.Model(inputs, ending(tensors[-1] + used))


def network(recipe, is_twin=False):
    kit = Kit(is_twin)
    return kit.model(recipe, kit.dense())


def inputs():
    return [normal(*SHAPE), np.int32([[1, 2, 0, 0], [2, 0, 0, 0], [1, 1, 2, 1], [2, 1, 1, 0]])]


def _recipes(steps):
    return st.lists(st.tuples(steps, st.integers(0, 3)), min_size=1, max_size=4)


# Mostly plain steps, so that one awkward step is often all that forbids a shortcut.
_names = st.sampled_from([*PLAIN] * 4 + [*AWKWARD])
recipes = _recipes(st.one_of(_names, _names, _recipes(_names)))
