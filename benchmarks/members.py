"""Times five members of `models.convnet` beside PyTorch: a step of training, and a prediction.

pip install torch
python -m benchmarks.members [signals] [images] [volumes] [--shape 64 40 40 1] [--eager]

PyTorch takes the best of its set-ups: either layout, eagerly or under `torch.compile`, with fused
Adam. Its normalisations are folded for prediction. `--shape` is that of a batch.
"""

import argparse
import functools

import numpy as np

from benchmarks import timing
from benchmarks.peers import race

BATCHES = {"signals": (16, 400, 1), "images": (64, 32, 32, 3), "volumes": (4, 24, 24, 24, 1)}
MEMBERS, CLASSES, STEPS, PREDICTED_BATCHES = 5, 10, 10, 16


def examples(shape):
    rng, count = np.random.default_rng(0), max(PREDICTED_BATCHES * shape[0], 10 * CLASSES)
    return rng.normal(size=(count, *shape[1:])).astype("float32"), np.arange(count) % CLASSES


def trainer_of(net, x, y, batch_size, rule, likelihood="categorical", **options):
    """`fit`'s trainer of five members, and their first state."""
    from bayesconv.fitting import job, trainer
    from bayesconv.fitting.gradients import Gradients
    from bayesconv.fitting.task import Setup
    from bayesconv.inference import reader

    options = job.Options(0, members=MEMBERS, batch_size=batch_size, **options)
    task = job.Job(net, reader.read(x, y), likelihood, options).task(Setup(False, (True,)))
    ensemble = trainer.Trainer(rule(task), gradients := Gradients(task), is_first=True)
    return ensemble, ensemble.start(trainer.first_draws(gradients))


def ours(shape):
    import bayesconv as bc
    from bayesconv.fitting import muon, rules

    (x, y), net, work = examples(shape), bc.models.convnet(shape[1:], CLASSES), {}
    for name, rule in {"Adam": rules.AdamRule, "Muon": muon.Muon}.items():
        ensemble, state = trainer_of(net, x, y, shape[0], rule)
        work[name] = [functools.partial(ensemble.advance, state, 0, STEPS)]
    draws = bc.fit(net, x, y, members=MEMBERS, steps=2, augment=None, seed=0, verbose=False)
    batches = x[: PREDICTED_BATCHES * shape[0]]
    return work | {"predict": [lambda: draws.predict_distribution(batches, verbose=False)]}


def layers_of(shape):
    """The network as plain data: each layer's class, settings, and the numbers of its inputs."""
    import bayesconv as bc

    layers = bc.models.convnet(shape[1:], CLASSES).layers
    number = {id(layer.output): index for index, layer in enumerate(layers)}
    return [
        (
            type(layer).__name__,
            layer.get_config() | {"channels": given[0].shape[-1]},
            [number[id(tensor)] for tensor in given],
        )
        for layer in layers[1:]
        for given in [layer.input if isinstance(layer.input, list) else [layer.input]]
    ]


def torch_twin(layers, rank):
    """A signal is an image of one line, for which PyTorch has a layout with the channels last."""
    import torch
    from torch import nn

    def ranked(name):
        return getattr(nn, f"{name}{max(rank, 2)}d")

    def sizes(values):
        return (1, *values) if rank == 1 else tuple(values)

    def module(kind, config):
        if kind.startswith("Conv"):
            size, gap = sizes(config["kernel_size"]), sizes(config["dilation_rate"])
            padding = [each // 2 * apart for each, apart in zip(size, gap, strict=True)]
            channels = config["channels"], config["filters"]
            return ranked("Conv")(*channels, size, 1, padding, gap, bias=False)
        if kind.startswith("MaxPooling"):
            return ranked("MaxPool")(sizes(config["pool_size"]), ceil_mode=True)
        if kind.startswith("GlobalAverage"):
            return nn.Sequential(ranked("AdaptiveAvgPool")(1), nn.Flatten())
        if kind == "Dense":
            return nn.Linear(config["channels"], config["units"])
        if kind == "BatchNormalization":
            return ranked("BatchNorm")(config["channels"])
        return {"ReLU": nn.ReLU(inplace=True), "Add": nn.Identity()}[kind]

    class Twin(nn.ModuleList):
        def forward(self, x):
            values = [x]
            for step, (_, _, inputs) in zip(self, layers, strict=True):
                values.append(step(functools.reduce(torch.add, [values[i] for i in inputs])))
            return values[-1]

        def fold(self):
            """A normalisation after a pooling is folded too, as if its factors were positive."""
            for index, step in enumerate(self.eval()):
                if isinstance(step, ranked("Conv")):
                    last = index
                elif isinstance(step, ranked("BatchNorm")):
                    self[last] = nn.utils.fuse_conv_bn_eval(self[last], step)
                    self[index] = nn.Identity()
            return self

    return Twin(module(kind, config) for kind, config, _ in layers)


def pytorch(layers, shape, compiles):
    import torch

    torch._inductor.config.freezing = True
    torch._dynamo.config.recompile_limit = 64
    (x, y), rank = map(torch.from_numpy, examples(shape)), len(shape) - 2
    x = (x[:, None] if rank == 1 else x).movedim(-1, 1)
    last = torch.channels_last_3d if rank == 3 else torch.channels_last

    def members(layout, compiled, prepare):
        nets = [prepare(torch_twin(layers, rank)).to(memory_format=layout) for _ in range(MEMBERS)]
        return [torch.compile(net, dynamic=False) if compiled else net for net in nets]

    def training(layout, compiled):
        nets, held = members(layout, compiled, lambda net: net), x.to(memory_format=layout)
        optimizer = torch.optim.Adam([p for net in nets for p in net.parameters()], fused=True)

        def steps():
            for _ in range(STEPS):
                optimizer.zero_grad()
                for net in nets:
                    rows = torch.randint(len(x), shape[:1])
                    torch.nn.functional.cross_entropy(net(held[rows]), y[rows]).backward()
                optimizer.step()

        return steps

    def prediction(layout, compiled, batches):
        nets = members(layout, compiled, lambda net: net.fold())
        parts = x[: PREDICTED_BATCHES * shape[0]].to(memory_format=layout).split(batches * shape[0])
        return torch.no_grad()(lambda: [sum(net(a).softmax(1) for net in nets) for a in parts])

    setups = [(torch.contiguous_format, False), (last, False), *[(last, True)] * compiles]
    return {
        "Adam": [training(*setup) for setup in setups],
        "predict": [prediction(*setup, 1) for setup in setups] + [prediction(last, False, 4)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {list(BATCHES)}; by default all")
    parser.add_argument("--shape", type=int, nargs="+", action="append", default=[])
    parser.add_argument("--eager", action="store_true", help="spare the time of `torch.compile`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    named = options.jobs or ([] if options.shape else BATCHES)
    print(timing.machine())
    columns = ["Step", "Under Muon", "PyTorch", "Speed-up", "Prediction", "PyTorch", "Speed-up"]
    timing.print_header("Batch", *columns)
    for shape in [*map(BATCHES.get, named), *map(tuple, options.shape)]:
        theirs = functools.partial(pytorch, layers_of(shape), shape, not options.eager)
        times, _ = race({"ours": functools.partial(ours, shape), "torch": theirs}, options.rounds)
        step, peer = (1e3 * seconds / STEPS for seconds in times["Adam"].values())
        predicted = [1e3 * seconds for seconds in times["predict"].values()]
        under_muon = 1e3 * times["Muon"]["ours"] / STEPS
        cells = step, under_muon, peer, peer / step, *predicted, predicted[1] / predicted[0]
        timing.print_row(" × ".join(map(str, shape)), *cells)


if __name__ == "__main__":
    main()
