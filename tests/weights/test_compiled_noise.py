"""The compiled kernel draws the numbers that TensorFlow's own ops define."""

import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.ops.compiled import library
from bayesconv.weights.noise import gaussian
from tests.helpers import assert_same, normal

pytestmark = pytest.mark.skipif(not bc.ops.kernel_status().in_use, reason="needs the kernel")
WIDTHS = [name for name, lanes in library.LANES.items() if lanes <= library.loaded().lanes]
SEED = tf.constant(2**62 + 7, tf.int64)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("shape", [[], [0], [1], [7], [8], [3, 43], [200_001]])
@pytest.mark.parametrize("start", [0, 2**32 - 1])
def test_the_numbers_are_the_same(shape, start, width, monkeypatch):
    def numbers(setting):
        monkeypatch.setenv("BAYESCONV_KERNEL", setting)
        noise = bc.Noise(SEED, "kernel", start, 3)
        return np.stack([noise.normal(shape), noise.normal(shape)])

    np.testing.assert_allclose(numbers(width), numbers("off"), rtol=0, atol=3e-6)


@pytest.mark.parametrize("leading", [[], [3]])
def test_a_mean_and_a_scale_have_two_derivatives(leading, monkeypatch):
    inputs = [tf.constant(normal(*leading, 4, 5, seed=seed)) for seed in (0, 1)]

    def derivatives():
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                y = tf.sin(gaussian(bc.Noise(SEED, "kernel", 2, 3), [4, 5], *inputs))
            first = inner.gradient(y, inputs)
        return y, first, outer.gradient(first, inputs)

    found = derivatives()
    monkeypatch.setenv("BAYESCONV_KERNEL", "off")
    assert_same(found, derivatives(), 1e-4)
