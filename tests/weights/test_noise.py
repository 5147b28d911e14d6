import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from bayesconv.weights.noise import Noise, as_seed
from tests.helpers import assert_within_errors


def test_normal_numbers_are_normal_and_uncorrelated():
    noise = Noise(as_seed(0), "a", 0, 200_000)
    values = np.float64(noise.normal([5]))
    assert stats.kstest(values.ravel(), "norm").pvalue > 1e-3
    assert_within_errors((values**4).mean(), 3, (96 / values.size) ** 0.5)
    others = [noise.normal([5]), Noise(as_seed(1), "a", 0, 200_000).normal([5])]
    columns = np.concatenate([values, values**2, *others], 1)
    assert_within_errors(np.corrcoef(columns.T), np.eye(20), 2 * len(values) ** -0.5)


def test_uniforms_and_signs():
    noise = Noise(as_seed(0), "a", 0, 1000)
    assert stats.kstest(np.ravel(noise.uniform([50])), "uniform").pvalue > 1e-3
    signs = np.asarray(noise.signs([50]))
    assert set(signs.ravel()) == {-1, 1}
    assert_within_errors(signs.mean(), 0, signs.size**-0.5)


@pytest.mark.parametrize("size", [1, 7, 16])
@pytest.mark.parametrize("jit", [False, True])
def test_a_draw_does_not_depend_on_its_chunk(size, jit):
    def rows(start, count):
        return Noise(as_seed(3), "a", start, count).normal([size])

    rows = tf.function(rows, jit_compile=jit, autograph=False)
    np.testing.assert_allclose(rows(5, 3), rows(0, 9)[5:8], atol=1e-6)
