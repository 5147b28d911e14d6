"""A linear layer is its input patches times its kernel as a matrix."""

import keras
import pytest

import bayesconv as bc
from tests.helpers import assert_same, normal


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("Dense", (3,), (5, 2)),
        ("Conv1D", (3, 2, 2, "same"), (5, 2)),
        ("Conv2D", (3, (2, 3)), (4, 5, 2)),
        ("Conv3D", (3, 2), (3, 3, 4, 2)),
        ("Conv2DTranspose", (3, 3, 2), (2, 3, 2)),
    ],
)
def test_patches_times_the_matrix_is_the_stock_layer(name, arguments, shape):
    layer, stock = (getattr(kit, name)(*arguments) for kit in (bc.layers, keras.layers))
    x = keras.ops.convert_to_tensor(normal(2, *shape))
    layer.build(x.shape)
    stock.build(x.shape)
    matrix = keras.ops.convert_to_tensor(normal(layer.patches(x).shape[-1], 3, seed=1))
    stock.kernel.assign(kernel := layer.as_kernel(matrix))
    assert_same(layer.patches(x) @ matrix, stock(x))
    assert_same(layer.pre_activation(x, {"kernel": kernel}), stock(x))
