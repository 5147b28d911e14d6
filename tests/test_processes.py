"""What needs a process of its own: devices, backends and the demo."""

import os

import numpy as np
import pytest

from bayesconv import datasets, demo
from tests.helpers import python

MIRRORED = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np, pytest, bayesconv as bc
from tests.helpers import LinearGaussian, assert_same, cnn, images

mirrored, (x, y) = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), images(25)

def train(strategy, wrapped):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        net = cnn(posterior=bc.posteriors.MeanField(1e-7), kernel_regularizer="l2")
        bc.set_dataset_size(net, 24)
        model = bc.BayesianModel(net) if wrapped else net
        loss = None if wrapped else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1), loss)
    history = model.fit(x[:24], y[:24], batch_size=12, epochs=2, shuffle=False, verbose=0).history
    return model, [history["loss"], net.get_weights()]

for wrapped in (False, True):
    model, found = train(mirrored, wrapped)
    assert_same(found, train(tf.distribute.get_strategy(), wrapped)[1], 1e-4)
assert_same(model.predict(x, seed=0, strategy=mirrored), model.predict(x, seed=0))

with mirrored.scope():
    layer = bc.layers.Dense(2, seed=0)
    layer.build((None, 2))
    model = bc.BayesianModel(cnn(normalize=True, estimator="flipout"))
    model.compile("adam")
step = tf.function(lambda: mirrored.run(lambda: layer(tf.ones([1, 2]))))
assert not np.allclose(*mirrored.experimental_local_results(step()))

model.fit(x[:24], y[:24], batch_size=12, verbose=0)
before = model.get_weights()
with pytest.raises(ValueError, match="class indices"):
    model.train_on_batch(x[:4], y[:4] + np.array([0, 0, 0, 9]))
assert_same(model.get_weights(), before, 1e-7)

problem = LinearGaussian()
with mirrored.scope():
    model = problem.model(draws=64)
    model.compile(bc.optimizers.IVON(0.1, beta_2=0.96))
model.dataset_size, batch = 16, (problem.x, problem.y)
batches = tf.data.Dataset.from_tensors(batch).repeat()
logs = model.fit(batches, steps_per_epoch=300, validation_data=batch, verbose=0).history
q, p = model.network.layers[0].kernel_posterior, model.predict_distribution(problem.x, 16, seed=0)
assert_same(np.ravel(q.mean()), problem.mean, 0.01)
assert_same(np.ravel(q.variance()) * np.diag(problem.precision), np.ones(3), 0.05)
assert_same(logs["val_nll"], [4 * bc.metrics.nll(p, problem.y)], 1e-4)
print("done")
"""


@pytest.mark.slow
def test_two_replicas_train_like_one_with_noise_of_their_own():
    assert "done" in python(MIRRORED)


def test_importing_leaves_kerass_classes_as_they_were():
    code = """
import keras
def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))
roots = keras.Operation, keras.optimizers.SGD.__mro__[-3], keras.Variable, keras.callbacks.Callback
before = {kind: dict(vars(kind)) for root in roots for kind in subclasses(root)}
assert {keras.Model, keras.optimizers.AdamW, keras.Optimizer} <= before.keys()
import bayesconv
print("changed:", [kind for kind, was in before.items() if dict(vars(kind)) != was])
"""
    assert "changed: []" in python(code)


def test_another_backend_is_refused():
    code = "try: import bayesconv\nexcept ImportError as error: print(error)"
    assert "backend='jax'" in python(code, env=os.environ | {"KERAS_BACKEND": "jax"})


@pytest.mark.slow
def test_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = demo.main([])
    assert scores["accuracy"] >= 0.97
    assert scores["auroc"] > 0.8
    assert (tmp_path / "bayesconv-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(
    not datasets.DEBIAN_FASHION_MNIST.is_dir(), reason="needs dataset-fashion-mnist"
)
def test_fashion_mnist_from_debian():
    (x, y), (x_test, y_test) = datasets.fashion_mnist()
    assert (x.shape, x_test.shape, x.max()) == ((60000, 28, 28, 1), (10000, 28, 28, 1), 1)
    assert set(np.bincount(y)) == {6000}
    assert set(np.bincount(y_test)) == {1000}
