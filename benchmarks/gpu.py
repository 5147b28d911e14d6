"""Times bayesconv on a GPU beside Keras under XLA, JAX and bayesian-torch, in a few minutes.

pip install "jax[cuda13]" torch && pip install --no-deps bayesian-torch
python -m benchmarks.gpu [--policy mixed_float16] [--rehearse]

A peer that is not installed is left out. `--rehearse` runs small sizes under the GPU's settings on
any machine, which tries the code and measures nothing.
"""

import argparse
import functools
import importlib.util
import os
import time

import numpy as np

from benchmarks import contenders, members, networks, timing
from benchmarks.contenders import DRAWS
from benchmarks.members import MEMBERS
from benchmarks.peers import race

REAL = networks.Task(networks.resnet, (32, 32, 3), 128, 20, 1024)
SMALL = networks.Task(functools.partial(networks.resnet, blocks=1), (8, 8, 3), 4, 2, 16)


def prepared(task, policy):
    import keras

    from bayesconv.ops import support

    keras.config.set_dtype_policy(policy)
    if task.shape == SMALL.shape:
        support.default_device = lambda: "GPU"
    return keras


def keras_steps(model, task):
    """An epoch as one call, on examples that are already on the device."""
    import tensorflow as tf

    batch = tf.data.Dataset.from_tensors(task.data(task.batch_size)).repeat(task.steps)
    for device in tf.config.list_logical_devices("GPU")[:1]:
        batch = batch.apply(tf.data.experimental.prefetch_to_device(device.name))
    return [lambda: model.fit(batch, verbose=0, shuffle=False)]


def ours(task, policy):
    keras = prepared(task, policy)
    import bayesconv as bc
    from bayesconv.fitting.rules import AdamRule

    plain, (x, y) = networks.KerasKit(keras).model(task.build, task.shape), task.data(task.examples)
    ensemble, state = members.trainer_of(plain, x, y, task.batch_size, AdamRule)
    model = bc.BayesianModel(networks.bayesian(task.build, task.shape), dataset_size=contenders.N)
    model.compile("adam", jit_compile=True, steps_per_execution=task.steps)
    held = model.draw(DRAWS)
    return {
        "members": [lambda: ensemble.advance(state, 0, task.steps).weights[0, 0].numpy()],
        "step": keras_steps(model, task),
        "bulk": [lambda: held.predict_distribution(x, verbose=False)],
        "one": [lambda: held.predict_distribution(x[:1], verbose=False)],
    }


def plain_keras(task, policy):
    keras = prepared(task, policy)
    net = networks.KerasKit(keras).model(task.build, task.shape)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile("adam", loss, jit_compile=True, steps_per_execution=task.steps)
    return {"step": keras_steps(net, task)}


class JaxKit:
    """A network in training. The first pass makes the weights, and later passes read them."""

    def __init__(self, weights, dtype):
        import jax

        self.jax, self.weights, self.dtype, self.index = jax, weights, dtype, 0
        self.relu = jax.nn.relu

    def weight(self, *shape):
        if self.index == len(self.weights):
            size = np.prod(shape[:-1]) ** -0.5
            self.weights.append(np.float32(np.random.default_rng(0).normal(0, size, shape)))
        self.index += 1
        return self.weights[self.index - 1].astype(self.dtype)

    def conv(self, x, depth, size, stride=1):
        kernel, axes = self.weight(size, size, x.shape[-1], depth), ("NHWC", "HWIO", "NHWC")
        convolve = functools.partial(self.jax.lax.conv_general_dilated, dimension_numbers=axes)
        return convolve(x.astype(self.dtype), kernel, (stride,) * 2, "SAME") + self.weight(depth)

    def norm(self, x):
        y = self.jax.nn.standardize(x.astype("float32"), (0, 1, 2), epsilon=1e-3)
        return y.astype(self.dtype) * self.weight(x.shape[-1]) + self.weight(x.shape[-1])

    def average(self, x):
        return x.mean((1, 2))

    def dense(self, x, units):
        return x @ self.weight(x.shape[-1], units) + self.weight(units)


def with_jax(task, policy):
    """`vmap` over the members, and `scan` over Adam's steps."""
    import jax
    from jax.example_libraries import optimizers

    (x, y), first, dtype = task.data(task.examples), [], policy.removeprefix("mixed_")
    task.build(JaxKit(first, dtype), x[:2])
    start, update, weights_of = optimizers.adam(1e-3)
    state, (x, y) = start([np.stack([w] * MEMBERS) for w in first]), jax.device_put((x, y))
    rows = np.random.default_rng(0).integers(len(x), size=(task.steps, MEMBERS, task.batch_size))

    @jax.jit
    def steps(state, x, y):
        def loss(weights, own):
            logs = jax.nn.log_softmax(task.build(JaxKit(weights, dtype), x[own]).astype("float32"))
            return -logs[np.arange(task.batch_size), y[own]].mean()

        def step(state, given):
            gradients = jax.vmap(jax.grad(loss))(weights_of(state), given[1])
            return update(given[0], gradients, state), None

        return jax.lax.scan(step, state, (np.arange(task.steps), rows))[0]

    return {"members": [lambda: jax.block_until_ready(steps(state, x, y))]}


def bayesian_torch(task, policy):
    import torch

    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", policy.removeprefix("mixed_")
    x = torch.from_numpy(task.data(task.examples)[0]).movedim(-1, 1)
    (net := networks.TorchKit(task.build, "reparameterization"))(x[:2])
    net.modules.to(device).eval()
    torch.backends.cudnn.benchmark = True

    @torch.inference_mode()
    @torch.autocast(device, getattr(torch, dtype), dtype != "float32")
    def passes(x):
        x = x.to(device)
        return sum(net(x).softmax(1) for _ in range(DRAWS)).cpu()

    layouts = x, x.contiguous()
    return {
        "bulk": [functools.partial(passes, a) for a in layouts],
        "one": [functools.partial(passes, a[:1]) for a in layouts],
    }


def table_ratio(task):
    """The time of `fit` on a small table, over that with the CPU forced. A first run warms up."""
    prepared(task, "float32")
    import tensorflow as tf

    import bayesconv as bc

    x, seconds = np.random.default_rng(0).normal(size=(200, 8)), []
    for device in ("CPU", None, "CPU"):
        began = time.perf_counter()
        with tf.device(device):
            bc.fit(None, x, x[:, 0] * x[:, 1], "gaussian", methods=[], seed=0, verbose=False)
        seconds.append(time.perf_counter() - began)
    return seconds[1] / seconds[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="float32", help="Keras's name of a precision")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import tensorflow as tf

    if not ((devices := tf.config.list_physical_devices("GPU")) or options.rehearse):
        raise SystemExit("TensorFlow sees no GPU. To try the code without one, pass --rehearse.")
    print(timing.machine(), *map(tf.config.experimental.get_device_details, devices))
    task = SMALL if options.rehearse else REAL
    by_package = {"bayesconv": ours, "keras": plain_keras, "jax": with_jax}
    makers = {
        name: functools.partial(make, task, options.policy)
        for name, make in (by_package | {"bayesian_torch": bayesian_torch}).items()
        if importlib.util.find_spec(name)
    }
    times, _ = race(makers, rounds=3)
    times["members"]["keras"] = MEMBERS * times["step"]["keras"]
    timing.print_header("Work", "Beside", "bayesconv, ms", "The peer, ms", "Speed-up")
    for work, title, count in [
        ("members", "A step of five ResNet-20s", task.steps),
        ("step", "A variational step", task.steps),
        ("bulk", f"32 draws of {task.examples} images", 1),
        ("one", "32 draws of one image", 1),
    ]:
        own = times[work].pop("bayesconv")
        for peer, seconds in times[work].items():
            timing.print_row(title, peer, 1e3 * own / count, 1e3 * seconds / count, seconds / own)
    print(f"\n`fit` on a small table takes {table_ratio(task):.2f} times its time on the CPU.")


if __name__ == "__main__":
    main()
