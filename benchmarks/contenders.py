"""Each library's way to train and predict. A kind of work maps to the set-ups worth trying."""

import functools

import numpy as np

from benchmarks import networks

DRAWS = 32
# A peer takes a pass for each draw, all alike. So many are timed, and stand for `DRAWS`.
PASSES = 8
PLAIN = "plain Keras"
# What the peers divide their KL by: the size of Fashion-MNIST.
N = 60_000


def _batch_sizes(task):
    return [task.examples // 16 or 1, task.examples // 4, task.examples]


def _fit(model, task):
    import tensorflow as tf

    # With autotuning, TensorFlow can wait at the end of an epoch for as long as that has taken.
    (options := tf.data.Options()).autotune.enabled = False
    whole = tf.data.Dataset.from_tensor_slices(task.data(task.steps * task.batch_size))
    batches = whole.batch(task.batch_size).with_options(options)
    return [lambda: model.fit(batches, verbose=0, shuffle=False)]


def bayesconv(task, estimators, policy="float32"):
    import keras

    import bayesconv as bc

    keras.config.set_dtype_policy(policy)
    work, x = {}, task.data(task.examples)[0]
    for estimator in reversed(estimators):
        model = bc.BayesianModel(networks.bayesian(task.build, task.shape, estimator=estimator))
        model.dataset_size = N
        model.compile("adam")
        work[f"train, {estimator}"] = _fit(model, task)
    held = model.draw(DRAWS)
    return work | {
        "predict": [lambda: model.predict_distribution(x, DRAWS, verbose=False)],
        "predict one": [lambda: held.predict_distribution(x[:1], verbose=False)],
    }


def shortcuts(task, estimators):
    """Work that no peer offers. It has a process of its own, so that peak memories compare."""
    import keras

    import bayesconv as bc

    x, plain = task.data(task.examples)[0], networks.KerasKit(keras).model(task.build, task.shape)
    model = bc.BayesianModel(networks.bayesian(task.build, task.shape))
    fast = bc.inference.moments(model, x[:8], verbose=False)
    held = (head := bc.BayesianModel(bc.convert(plain, last=1))).draw(DRAWS)
    return {
        "predict, moments": [lambda: fast.predict_distribution(x, verbose=False)],
        "predict one, moments": [lambda: fast.predict_distribution(x[:1], verbose=False)],
        "last layer only, held": [lambda: held.predict_distribution(x, verbose=False)],
        "last layer only": [lambda: head.predict_distribution(x, DRAWS, verbose=False)],
    }


def keras_network(library, estimator, task, seed=0):
    """A compiled network of plain Keras, or of a peer that builds on it."""
    if library == "tfp.layers":
        import tensorflow_probability as tfp
        import tf_keras as keras

        def layer(name, *args, **kwargs):
            cls = getattr(tfp.layers, name.replace("Conv", "Convolution") + estimator.capitalize())
            return cls(*args, **kwargs, kernel_divergence_fn=lambda q, p, _: q.kl_divergence(p) / N)
    else:
        import keras

        def layer(name, *args, **kwargs):
            from keras_proba.layers import variational

            cls = getattr(variational, name + estimator.capitalize())
            return cls(*args, **kwargs, kl_weight=1 / N)

    keras.utils.set_random_seed(seed)
    kit = networks.KerasKit(keras, None if library == PLAIN else layer)
    net = kit.model(task.build, task.shape)
    net.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return net


def with_keras(library, task, estimators):
    import tensorflow as tf

    work, x, plain = {}, tf.constant(task.data(task.examples)[0]), library == PLAIN
    for estimator in reversed(estimators[:1] if plain else estimators):
        net = keras_network(library, estimator, task)
        work[f"train, {estimator}"] = _fit(net, task)

    @tf.function(autograph=False)
    def once(x):
        return tf.nn.softmax(net(x, training=False))

    @tf.function(autograph=False)
    def looped(x):
        # Parallel steps are faster, but crash oneDNN where there are residual connections.
        together = 1 if task.build is networks.resnet else 2
        return tf.map_fn(lambda _: once(x), tf.zeros(PASSES), parallel_iterations=together)

    def passes(x, size, count=PASSES):
        return [sum(once(x[i : i + size]) for _ in range(count)) for i in range(0, len(x), size)]

    work["predict"] = [functools.partial(passes, x, size) for size in _batch_sizes(task)]
    # A graph could lift a deterministic network out of the loop, which would then be one pass.
    work["predict one"] = [lambda: passes(x[:1], 1)] + [lambda: looped(x[:1])] * (not plain)
    if plain:
        work["last layer only"] = [functools.partial(passes, x, n, 1) for n in _batch_sizes(task)]
    return work


def torch_trainer(task, estimator, example):
    """A bayesian-torch network, and a function that trains it on `(x, y)` for an epoch."""
    import torch

    net = networks.TorchKit(task.build, estimator)
    net(example)
    optimizer = torch.optim.Adam(net.modules.parameters(), fused=True)

    def epoch(x, y):
        net.modules.train()
        for inputs, labels in zip(x.split(task.batch_size), y.split(task.batch_size), strict=True):
            optimizer.zero_grad()
            (torch.nn.functional.cross_entropy(net(inputs), labels) + net.kl() / N).backward()
            optimizer.step()

    return net, epoch


def bayesian_torch(task, estimators):
    import torch

    def layouts(x):
        """Channels first in memory, and last."""
        first = torch.from_numpy(np.moveaxis(x, -1, 1))
        return [first.contiguous(), first]

    def passes(x, size):
        net.modules.eval()
        with torch.inference_mode():
            return [sum(net(part).softmax(1) for _ in range(PASSES)) for part in x.split(size)]

    work, (x, y) = {}, task.data(task.steps * task.batch_size)
    for estimator in reversed(estimators):
        net, train = torch_trainer(task, estimator, layouts(x[:2])[0])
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
    "its shortcuts": shortcuts,
    **{name: functools.partial(with_keras, name) for name in (PLAIN, "tfp.layers", "keras-proba")},
    "bayesian-torch": bayesian_torch,
}


def fitted_logits(library, estimator, seed, x, y, inputs, epochs=5):
    """A peer's reference CNN, trained on `(x, y)`: `[draws, n, classes]` for each of `inputs`."""
    task = networks.TASKS["reference"]
    if library == "bayesian-torch":
        import torch

        torch.manual_seed(seed)
        x, y = torch.from_numpy(np.moveaxis(x, -1, 1)), torch.from_numpy(y)
        net, epoch = torch_trainer(task, estimator, x[:2])
        for _ in range(epochs):
            order = torch.randperm(len(x))
            epoch(x[order], y[order])

        def once(images):
            with torch.inference_mode():
                parts = torch.from_numpy(np.moveaxis(images, -1, 1)).split(250)
                return torch.cat([net(part) for part in parts]).numpy()
    else:
        net = keras_network(library, estimator, task, seed)
        net.fit(x, y, task.batch_size, epochs, verbose=0)
        once = functools.partial(net.predict, batch_size=250, verbose=0)
    draws = 1 if library == PLAIN else DRAWS
    return [np.stack([once(images) for _ in range(draws)]) for images in inputs]
