"""Scores `Novelty` on Fashion-MNIST networks, alone and joined with mutual information.

python -m benchmarks.novelty [--split test] [--seeds 3] [--folder trained]

The `validation` split has other unfamiliar sets and other familiar images, to choose defaults on.
"""

import argparse
import collections
import time
from pathlib import Path

import keras
import numpy as np
from scipy import ndimage

import bayesconv as bc
from benchmarks import fashion, networks, pretrained, timing, trained

COUNT = 2000


def sets(data, split):
    """Familiar images to calibrate on and to score, and the unfamiliar sets by name."""
    images, rng = np.split(data.x_eval, 2)[split == "test"], np.random.default_rng(0)
    held, x = images[:COUNT], images[-COUNT:]
    if split == "test":
        digits = rng.permutation(data.unfamiliar)[:COUNT]
        noisy = np.float32(x + 0.15 * rng.normal(size=x.shape)).clip(0, 1)
        return held, x, {"MNIST": digits, "Upside down": x[:, ::-1], "Noise of 0.15": noisy}
    return (
        held,
        x,
        {
            "Letters": fashion.letters(COUNT // 2),
            "Enlarged digits": fashion.enlarged_digits(COUNT // 2),
            "Quarter turn": np.rot90(x, axes=(1, 2)),
            "Blurred": ndimage.gaussian_filter(x, (0, 1.5, 1.5, 0)),
            "Speckled": np.where(rng.random(x.shape) < 0.02, 1 - x, x),
            "Shifted": np.roll(x, 5, 1),
        },
    )


def reference_cnn(data, seed, folder):
    """The protocol's model, and its draws."""
    keras.utils.set_random_seed(seed)
    model = bc.BayesianModel(networks.bayesian(networks.reference_cnn, fashion.SHAPE))
    if (path := folder / f"reference-{seed}.weights.h5").exists():
        model.network.load_weights(path)
    else:
        model.compile("adam")
        model.fit(data.x, data.y, 128, 5, verbose=0)
        folder.mkdir(exist_ok=True)
        model.network.save_weights(path)
    return model, (data.x, data.y), model.draw(32, seed), lambda x: x


def resnet18(data, seed, folder):
    """The tuned network, and the draws of default Laplace."""
    train = trained.CASES["resnet18"].load()[0]
    net = trained.model("resnet18", seed, train, folder)
    draws = bc.inference.laplace(net, *train, likelihood="categorical", seed=seed)
    return net, train, draws, pretrained.inputs


def false_alarms(novelty, x, splits=20):
    """The share of familiar images at p <= 0.05, calibrating on a random half each time."""
    halves = (np.split(np.random.default_rng(seed).permutation(x), 2) for seed in range(splits))
    return np.mean([novelty.calibrate(held).p_value(rest) <= 0.05 for held, rest in halves])


def passes(novelty, model, x):
    """The time of a score over that of the stock network, in batches as large."""
    plain, times = bc.to_keras(model) if isinstance(model, bc.BayesianModel) else model, []
    for _ in range(4):
        for run in (novelty.score, lambda x: plain.predict(x, 256, verbose=0)):
            start = time.perf_counter()
            run(x)
            times.append(time.perf_counter() - start)
    return min(times[::2]) / min(times[1::2])


def main():
    makers = {maker.__name__: maker for maker in (reference_cnn, resnet18)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=makers, default=list(makers))
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    options, data = parser.parse_args(), fashion.test_split()
    held, familiar, unfamiliar = sets(data, options.split)
    for name in options.models:
        found = collections.defaultdict(list)
        for seed in range(options.seeds):
            model, train, draws, prepare = makers[name](data, seed, options.folder)
            novelty, x = bc.Novelty(model, *train), prepare(held)
            novelty.calibrate(x, draws.predict_distribution(x, verbose=False))

            def signals(images, novelty=novelty, draws=draws, prepare=prepare):
                p = draws.predict_distribution(x := prepare(images), verbose=False)
                return p.epistemic, novelty.score(x), novelty.score(x, p)

            usual = signals(familiar)
            for kind, images in unfamiliar.items():
                found[kind].append(list(map(bc.metrics.auroc, usual, signals(images))))
        timing.print_header(f"{name}: AUROC", "Mutual information", "Novelty", "Joined")
        for kind, rows in found.items():
            timing.print_row(kind, *(f"{value:.3f}" for value in np.mean(rows, 0)))
        x = prepare(familiar[:1000])
        print(f"False alarms: {false_alarms(novelty, x):.1%}")
        print(f"Cost: {passes(novelty, model, x):.2f} plain passes")


if __name__ == "__main__":
    main()
