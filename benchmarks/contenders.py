"""Each library's way to train and predict. A kind of work maps to the set-ups worth trying."""

import functools

import numpy as np

from benchmarks import networks

DRAWS = 32


def _batch_sizes(task):
    return [task.examples // 16 or 1, task.examples // 4, task.examples]


def _fit(model, task):
    x, y = task.data(task.steps * task.batch_size)
    return [lambda: model.fit(x, y, task.batch_size, verbose=0)]


def bayesconv(task, estimators):
    import keras

    import bayesconv as bc

    work, x = {}, task.data(task.examples)[0]
    for estimator in reversed(estimators):
        model = bc.BayesianModel(networks.bayesian(task.build, task.shape, estimator=estimator))
        model.compile("adam")
        work[f"train, {estimator}"] = _fit(model, task)
    held = model.draw(DRAWS)
    head = bc.BayesianModel(
        bc.convert(networks.KerasKit(keras).model(task.build, task.shape), last=1)
    )
    return work | {
        "predict": [lambda: model.predict_distribution(x, DRAWS, verbose=False)],
        "predict one": [lambda: held.predict_distribution(x[:1], verbose=False)],
        "last layer only": [lambda: head.predict_distribution(x, DRAWS, verbose=False)],
    }


def _with_keras(keras, make_layer, task, estimators):
    import tensorflow as tf

    work, x = {}, tf.constant(task.data(task.examples)[0])
    for estimator in reversed(estimators):
        net = networks.KerasKit(keras, make_layer and functools.partial(make_layer, estimator))
        net = net.model(task.build, task.shape)
        net.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        work[f"train, {estimator}"] = _fit(net, task)

    @tf.function(autograph=False)
    def once(x):
        return tf.nn.softmax(net(x, training=False))

    @tf.function(autograph=False)
    def looped(x):
        # Parallel steps are faster, but crash oneDNN where there are residual connections.
        together = 1 if task.build is networks.resnet else 2
        return tf.map_fn(lambda _: once(x), tf.zeros(DRAWS), parallel_iterations=together)

    def passes(x, size, count=DRAWS):
        return [sum(once(x[i : i + size]) for _ in range(count)) for i in range(0, len(x), size)]

    work["predict"] = [functools.partial(passes, x, size) for size in _batch_sizes(task)]
    # A graph could lift a deterministic network out of the loop, which would not be 32 passes.
    work["predict one"] = [lambda: passes(x[:1], 1)] + [lambda: looped(x[:1])] * bool(make_layer)
    if not make_layer:
        work["last layer only"] = [functools.partial(passes, x, n, 1) for n in _batch_sizes(task)]
    return work


def plain_keras(task, estimators):
    import keras

    return _with_keras(keras, None, task, estimators[:1])


def tfp_layers(task, estimators):
    import tensorflow_probability as tfp
    import tf_keras

    def layer(estimator, name, *args, **kwargs):
        cls = getattr(tfp.layers, name.replace("Conv", "Convolution") + estimator.capitalize())
        return cls(*args, **kwargs, kernel_divergence_fn=lambda q, p, _: q.kl_divergence(p) / 6e4)

    return _with_keras(tf_keras, layer, task, estimators)


def keras_proba(task, estimators):
    import keras
    from keras_proba.layers import variational

    def layer(estimator, name, *args, **kwargs):
        cls = getattr(variational, name + estimator.capitalize())
        return cls(*args, **kwargs, kl_weight=1 / 6e4)

    return _with_keras(keras, layer, task, estimators)


def bayesian_torch(task, estimators):
    import torch

    def layouts(x):
        """Channels first in memory, and last."""
        first = torch.from_numpy(np.moveaxis(x, -1, 1))
        return [first.contiguous(), first]

    def epoch(net, optimizer, x, y):
        net.modules.train()
        for inputs, labels in zip(x.split(task.batch_size), y.split(task.batch_size), strict=True):
            optimizer.zero_grad()
            (torch.nn.functional.cross_entropy(net(inputs), labels) + net.kl() / 6e4).backward()
            optimizer.step()

    def passes(x, size):
        net.modules.eval()
        with torch.inference_mode():
            return [sum(net(part).softmax(1) for _ in range(DRAWS)) for part in x.split(size)]

    work, (x, y) = {}, task.data(task.steps * task.batch_size)
    for estimator in reversed(estimators):
        net = networks.TorchKit(task.build, estimator)
        net(layouts(x[:2])[0])
        train = functools.partial(
            epoch, net, torch.optim.Adam(net.modules.parameters(), fused=True)
        )
        work[f"train, {estimator}"] = [
            functools.partial(train, a, torch.from_numpy(y)) for a in layouts(x)
        ]
    x = task.data(task.examples)[0]
    work["predict"] = [
        functools.partial(passes, a, size) for a in layouts(x) for size in _batch_sizes(task)[1:]
    ]
    work["predict one"] = [functools.partial(passes, a[:1], 1) for a in layouts(x)]
    return work


LIBRARIES = {
    "bayesconv": bayesconv,
    "plain Keras": plain_keras,
    "tfp.layers": tfp_layers,
    "keras-proba": keras_proba,
    "bayesian-torch": bayesian_torch,
}
