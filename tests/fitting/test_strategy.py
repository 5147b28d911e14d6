"""`fit` on several replicas, against `fit` on one."""

import numpy as np
import pytest

from tests.fitting.cases import fit, mlp, table
from tests.helpers import python
from tests.training.test_workers import on_two_workers

pytestmark = pytest.mark.slow


def test_two_devices_give_the_result_of_one():
    python("""
import keras, numpy as np, tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import bayesconv as bc
from tests.fitting.cases import fit
x, y = np.random.default_rng(0).normal(size=(60, 20, 2)), np.arange(60) % 2
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    net = bc.models.convnet((20, 2), 2, width=4)
    with np.testing.assert_raises_regex(ValueError, "outside its `scope"):
        fit(net, x, y, strategy=strategy)
options = {"steps": 10, "members": 3, "optimizer": keras.optimizers.SGD(0.1)}
shared, alone = (fit(net, x, y, strategy=each, **options) for each in (strategy, None))
np.testing.assert_allclose(shared(x), alone(x), atol=1e-3)
""")


def test_two_workers_resume_after_one_is_killed_and_give_the_result_of_one(tmp_path):
    first = on_two_workers("tests/fitting/worker.py", tmp_path)
    assert "left alone" in first[0]
    assert "killed" in first[1]
    second = on_two_workers("tests/fitting/worker.py", tmp_path)
    assert all(int(printed.split()[-1]) < 3 * 250 for printed in second)
    x, y = table(300)
    expected = fit(mlp(), x, y, "gaussian", steps=300, members=3).predict_distribution(x).mean
    for index in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"mean_{index}.npy"), expected, atol=0.02)
    streamed = [np.load(tmp_path / f"streamed_{index}.npy") for index in range(2)]
    np.testing.assert_allclose(*streamed, atol=1e-4)
    assert np.std(streamed[0][:, 0] - y) < 0.3 * y.std()
