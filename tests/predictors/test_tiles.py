"""Tiles against one pass over the padded input."""

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.helpers import assert_same, cnn, normal

L = keras.layers


def unet(shape, pools, size=3, up="transpose", first=False, **options):
    """With a pooling by each of `pools`. Its biases make padding differ from the network's own."""
    rank, layout = len(shape), {"data_format": "channels_first" if first else "channels_last"}
    options |= layout | {"padding": "same", "bias_initializer": "random_normal"}
    conv, transposed = (getattr(bc.layers, f"Conv{rank}D{kind}") for kind in ("", "Transpose"))
    x = inputs = keras.Input((2, *shape) if first else (*shape, 2))
    skips = []
    for pool in pools:
        skips.append(x := conv(4, size, activation="relu", **options)(x))
        x = getattr(L, f"MaxPooling{rank}D")(pool, **layout)(x)
    for pool, skip in zip(pools[::-1], skips[::-1], strict=True):
        x = conv(4, size, activation="relu", **options)(x)
        if up == "transpose":
            x = transposed(4, pool, strides=pool, **options)(x)
        else:
            x = L.UpSampling2D(pool, interpolation=up)(x)
        x = L.Concatenate(1 if first else -1)([x, skip])
    return keras.Model(inputs, conv(2, size, **options)(x))


def assert_as_one_pass(draws, x, strides, axis=-1, **options):
    sizes = np.delete(x.shape, [0, axis])
    pads = [(0, 0), *((0, extra) for extra in -sizes % strides)]
    pads.insert(axis % x.ndim, (0, 0))
    whole, tiled = (
        draws.predict_distribution(np.pad(x, pads)),
        draws.predict_distribution(x, **options),
    )
    for name in ("mean", "epistemic_variance"):
        inside = tuple(slice(None if a == axis % x.ndim else n) for a, n in enumerate(x.shape))
        assert_same(getattr(tiled, name), getattr(whole, name)[inside], 2e-5)


# The network's arguments, its strides, the tile, and the largest size to try.
CASES = {
    "signal": (([None], [2, 2, 2], 5), 8, 100, 900),
    "image": (([None] * 2, [2, 2]), 4, 50, 150),
    "volume": (([None] * 3, [(1, 2, 2)]), (1, 2, 2), 20, 36),
    "a tile under its margins": (([None], [2, 3]), 6, 7, 200),
    "a fixed size": (([48], [2, 2]), 4, 48, 300),
    "bilinear": (([None] * 2, [4], 3, "bilinear"), 4, (64, 40), 150),
    "deep": (([None], [2] * 5), 32, 256, 2000),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*list(CASES)[:5], *list(CASES)[5:]])
def test_u_nets_at_odd_sizes(name):
    arguments, strides, tile, most = CASES[name]
    draws, rng = bc.BayesianModel(unet(*arguments)).draw(2, seed=0), np.random.default_rng(0)
    sizes = rng.integers(most // 4, most // 2, len(arguments[0])) * 2 + 1
    x = normal(2, *sizes, 2)
    if name == "a fixed size":
        free = bc.Draws(unet([None], [2, 2]), draws.weights)
        padded = free.predict_distribution(np.pad(x, [(0, 0), (0, -sizes[0] % 4), (0, 0)]))
        assert_same(draws.predict_distribution(x, tile=tile).mean, padded.mean[:, : sizes[0]])
    else:
        assert_as_one_pass(draws, x, strides, tile=tile)


@pytest.mark.slow
def test_channels_first_a_small_input_and_the_models_own_call():
    model = bc.BayesianModel(unet([None], [2, 2], first=True), bc.likelihoods.Categorical(axis=1))
    draws, x = model.draw(2, seed=0), normal(1, 2, 151)
    assert_as_one_pass(draws, x, 4, axis=1, tile=50)
    assert_as_one_pass(draws, x[..., :7], 4, axis=1, tile=50)
    p = model.predict_distribution(x, 2, seed=0, tile=50, keep_draws=True)
    assert_same(draws.map(lambda y: y.swapaxes(1, 2), x, tile=50), p.draws)


class Skipping(keras.Model):
    """It takes any size, but follows only shifts by 3, and looks far back."""

    def __init__(self):
        super().__init__()
        self.down = bc.layers.Conv1D(2, 1, strides=3)
        self.back = bc.layers.Conv1D(2, 2, dilation_rate=40, padding="causal")

    def call(self, x):
        return keras.ops.repeat(self.down(x), 3, 1)[:, : x.shape[1]] + self.back(x)


def test_a_subclassed_network_that_takes_any_size():
    (net := Skipping())(x := normal(1, 401, 2))
    assert_as_one_pass(bc.BayesianModel(net).draw(2), x, 3, tile=128)


@pytest.mark.parametrize(("size", "depth"), [(3, 1), (3, 3), (5, 2)])
def test_rounding_in_wide_layers_is_not_taken_for_reach(size, depth):
    convs = [bc.layers.Conv2D(32, size, padding="same") for _ in range(depth)]
    draws = bc.BayesianModel(keras.Sequential([keras.Input((None, None, 32)), *convs])).draw(2)
    assert_as_one_pass(draws, normal(1, 60, 20, 32), 1, tile=32, margin=size // 2 * depth)


def test_it_warns_where_tiles_must_differ():
    draws, x = bc.BayesianModel(unet([None], [2])).draw(2), normal(1, 99, 2)
    with pytest.warns(UserWarning, match=r"sees \(5,\) positions far, and the margin is \(3,\)"):
        short = draws.predict_distribution(x, tile=32, margin=3)
    assert np.abs(short.mean - draws.predict_distribution(x, tile=32, margin=5).mean).max() > 1e-3
    layers = [keras.Input((None, 2)), bc.layers.Conv1D(2, 1), L.GroupNormalization(2)]
    with pytest.warns(UserWarning, match="depend on a whole tile"):
        bc.BayesianModel(keras.Sequential(layers)).predict_distribution(x, 2, tile=32)
    with pytest.raises(ValueError, match="spatial shape of its inputs"):
        bc.BayesianModel(cnn()).predict_distribution(normal(1, 9, 9, 2), 2, tile=6)
