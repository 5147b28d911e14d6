"""Each rule against quadrature, or against independent Gaussian inputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import bayesconv as bc
from bayesconv.engine import fusion
from bayesconv.predictors.moments.plan import Plan
from bayesconv.utils.context import setting
from bayesconv.weights.spec import Moments
from tests.helpers import assert_same, assert_within_errors, normal

B, L, ops = bc.layers, keras.layers, keras.ops
SAMPLES = 4000
WIDE = {"posterior": bc.posteriors.MeanField(0.3), "bias_posterior": bc.posteriors.MeanField(0.2)}


def propagated(function, *inputs):
    """`function` of Keras tensors as a model, and its uncorrected moments on `inputs`."""
    leaves = [keras.Input(each.mean.shape[1:]) for each in inputs]
    part = keras.Model(leaves, function(*leaves))
    for variable in part.weights:
        variable.assign(variable + 0.3 * np.abs(normal(*variable.shape)))
    # Random layers stand in front, and their results are then replaced.
    sources = [B.Dense(leaf.shape[-1]) for leaf in leaves]
    plan = Plan(keras.Model(leaves, part([f(x) for f, x in zip(sources, leaves, strict=True)])))
    given = dict(zip(sources, keras.tree.map_structure(tf.constant, inputs), strict=True))

    def step(node, values):
        layer = getattr(node, "layer", None)
        return [given[layer]] if layer in given else node.moments(values)

    return part, plan.run([Moments(each.mean) for each in given.values()], step)[plan.outputs]


ACTIVATIONS = {
    **{name: L.Activation(name) for name in ("relu", "leaky_relu")},
    **{"ReLU": L.ReLU(), "LeakyReLU": L.LeakyReLU(0.3), "PReLU": L.PReLU(), "ops.relu": ops.relu},
    "ops.leaky_relu": ops.leaky_relu,
}
SMOOTH = "sigmoid tanh softplus softsign elu selu gelu silu mish relu6 hard_sigmoid hard_silu"
ACTIVATIONS |= {name: L.Activation(name) for name in SMOOTH.split()}
ACTIVATIONS |= {"ELU": L.ELU(), "capped": L.ReLU(2.0), "ops.tanh": ops.tanh, "ops.abs": ops.abs}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_against_quadrature(name):
    means, deviations = np.meshgrid([-1000, -3, -0.4, 0, 0.7, 2, 1000], [0, 1e-3, 0.3, 1])
    x = Moments(*np.float32([means.reshape(1, -1), deviations.reshape(1, -1) ** 2]))
    part, (mean, variance) = propagated(ACTIVATIONS[name], x)
    grid = stats.norm.ppf((np.arange(20_000)[:, None] + 0.5) / 20_000)
    values = np.float64(part([np.float32(x.mean + np.sqrt(x.variance) * grid)]))
    # A closed form is exact. Nine nodes miss a kink by some hundredths of the deviation.
    is_closed = "relu" in name.lower() and name != "relu6"
    allowed = (
        (1e-3 if is_closed else 0.08) * deviations.ravel() + 1e-7 * np.abs(means.ravel()) + 1e-6
    )
    assert np.all(np.abs(mean[0] - values.mean(0)) <= allowed * 2)
    assert np.all(np.abs(np.sqrt(variance[0]) - values.std(0)) <= allowed * 2)


def test_an_exports_relu_is_the_same():
    x = Moments(normal(1, 50), np.abs(normal(1, 50, seed=1)))
    with setting(fusion.exporting, True):
        portable = propagated(L.ReLU(), x)[1]
    assert_same(portable, propagated(L.ReLU(), x)[1])


def ranked(name, *args, **options):
    return lambda x: getattr(B if "Conv" in name else L, name.format(len(x.shape) - 2))(
        *args, **options
    )(x)


AT_EACH_RANK = {
    "conv": ranked("Conv{}D", 4, 2, strides=2, padding="same", groups=2, **WIDE),
    "dilated": ranked("Conv{}D", 2, 2, dilation_rate=2, use_bias=False, **WIDE),
    "transposed": ranked("Conv{}DTranspose", 3, 3, strides=2, **WIDE),
    "first": ranked("Conv{}D", 3, 2, data_format="channels_first", **WIDE),
    "normalised": lambda x: L.BatchNormalization()(ranked("Conv{}DTranspose", 3, 2, **WIDE)(x)),
    "average": ranked("AveragePooling{}D", 2),
    "global": ranked("GlobalAveragePooling{}D"),
    "upsampled": ranked("UpSampling{}D", 2),
    "padded": lambda x: ranked("Cropping{}D", 1)(ranked("ZeroPadding{}D", 2)(x)),
}
OTHERS = {
    "dense": lambda x: B.Dense(3, **WIDE)(x),
    "stock": lambda x: L.Dense(3)(x),
    "depthwise": ranked("DepthwiseConv{}D", 2, depth_multiplier=2, **WIDE),
    "separable": lambda x: B.BatchNormalization()(ranked("SeparableConv{}D", 3, 2, **WIDE)(x)),
    "normalisation": lambda x: B.BatchNormalization(axis=1)(x),
    "rescaled": lambda x: L.Normalization(mean=3.0, variance=4.0)(L.Rescaling(0.5, 9.0)(x)),
    "reshaped": lambda x: L.Flatten()(L.Permute((2, 1))(L.Reshape((8, -1))(L.Dropout(0.5)(x)))),
    "ops": lambda x: ops.mean(-(2 * ops.transpose(x, (0, 2, 1, 3))[:, 1:] + 1) / 3, 1),
    "summed": lambda x: ops.sum(x, 2),
}
JOINS = [L.Add(), L.Subtract(), L.Average(), L.Multiply(), L.Concatenate(), lambda x: x[0] * x[1]]
CASES = [
    *(pytest.param(f, r, 1, id=f"{n}{r}") for n, f in AT_EACH_RANK.items() for r in (1, 2, 3)),
    *(pytest.param(f, 2, 1, id=n) for n, f in OTHERS.items()),
    *(pytest.param(lambda *x, f=f: f(list(x)), 1, 2, id=f"join{i}") for i, f in enumerate(JOINS)),
]


@pytest.mark.parametrize(("function", "rank", "count"), CASES)
def test_rules_against_sampling(function, rank, count):
    shape = (1, *[4] * rank, 2)
    inputs = [
        Moments(normal(*shape, seed=i), normal(*shape, seed=i + 5) ** 2) for i in range(count)
    ]
    part, (mean, variance) = propagated(function, *inputs)
    x = [
        m + np.sqrt(v) * normal(SAMPLES, *shape[1:], seed=9 + i) for i, (m, v) in enumerate(inputs)
    ]
    if any(isinstance(layer, B.linear.LinearLayer) for layer in part.layers):
        weights = bc.draw_weights(part, SAMPLES, seed=0)
        run = tf.function(lambda x: bc.apply(part, x, weights, per_draw=True), autograph=False)
        values = np.float64(run([each[:, None] for each in x])[:, 0])
    else:
        values = np.float64(part(x))
    squares = (values - values.mean(0)) ** 2
    assert_within_errors(values.mean(0), mean[0], values.std(0) / SAMPLES**0.5 + 1e-6, 5)
    assert_within_errors(squares.mean(0), variance[0], squares.std(0) / SAMPLES**0.5 + 1e-6, 5)
    for value in (-1000, 1000):
        extreme = Moments(np.full(shape, value, "f"), np.zeros(shape, "f"))
        if rank < 3 and count == 1:
            assert np.isfinite(propagated(function, extreme)[1]).all()


@pytest.mark.parametrize("pool", [ranked("MaxPooling{}D", 2), ranked("GlobalMaxPooling{}D")])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_maximum_is_exact_where_its_entries_move_together(pool, rank):
    shape = (1, *[4] * rank, 2)
    x = Moments(1000 * normal(*shape), np.full(shape, [0.0, 400.0], "f"))
    part, (mean, variance) = propagated(pool, x)
    values = np.float64(
        part([x.mean + np.sqrt(x.variance) * np.float32([-1, 1]).reshape(2, *[1] * (rank + 1))])
    )
    assert_same([mean[0], variance[0]], [values.mean(0), values.var(0)], 1e-3)
