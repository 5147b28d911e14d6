"""Each conformal guarantee over repeated splits, beside MAPIE where it has the method.

pip install mapie
python -m benchmarks.conformal [--splits 50]
"""

import argparse
import collections
import warnings

import keras
import numpy as np
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor, TimeSeriesRegressor
from mapie.risk_control import SemanticSegmentationController
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

import bayesconv as bc
from bayesconv import calibration, datasets
from benchmarks import methods, networks, timing

SHIRT = 6


class Given(BaseEstimator):
    """Hands its inputs on as predictions, so that MAPIE calibrates the same ones as we do."""

    def fit(self, x, y=None):
        self.n_features_in_, self.classes_ = x.shape[1], np.arange(x.shape[1])
        return self


class GivenProbabilities(ClassifierMixin, Given):
    def predict_proba(self, x):
        return x

    def predict(self, x):
        return x.argmax(1)


class GivenMeans(RegressorMixin, Given):
    def predict(self, x):
        return x[:, 0]


def fitted(build, x, y, epochs, batch_size):
    keras.utils.set_random_seed(0)
    model = bc.BayesianModel(networks.bayesian(build, x.shape[1:]))
    model.compile("adam")
    model.fit(x, y, batch_size, epochs, verbose=0)
    return model.draw(seed=0)


def halves(n, rng):
    return np.array_split(rng.permutation(n), 2)


def rare_class(splits, rng):
    """Fashion-MNIST, with its shirts thinned to 2%. Coverage is that of the shirts."""
    (x, y), (x_test, y_test) = (
        (x[kept], y[kept])
        for x, y in datasets.fashion_mnist()
        for kept in [(y != SHIRT) | (rng.random(len(y)) < 0.184)]
    )
    p = fitted(methods.lenet, x[:20_000], y[:20_000], 3, 128).predict_distribution(x_test)
    probs = np.float64(p.mean) / p.mean.sum(1, keepdims=True, dtype=float)
    for _ in range(splits):
        held, new = halves(len(p), rng)
        found = {}
        for ours, theirs in {"probability": "lac", "aps": "aps"}.items():
            for per_class in (False, True):
                made = calibration.ConformalSets(
                    p[held], y_test[held], score=ours, per_class=per_class
                )
                found[f"Sets, {ours}" + ", per class" * per_class] = made(p[new])
            peer = SplitConformalClassifier(
                GivenProbabilities().fit(probs), 0.9, theirs, random_state=0
            )
            options = {"include_last_label": "randomized"} if theirs == "aps" else None
            peer.conformalize(probs[held], y_test[held])
            found[f"MAPIE, {theirs}"] = peer.predict_set(probs[new], options)[1][..., 0]
        for name, sets in found.items():
            hits = sets[np.arange(len(new)), y_test[new]]
            yield name, hits.mean(), hits[y_test[new] == SHIRT].mean(), sets.sum(1).mean()


def two_outputs(splits, rng):
    """Noise of 0.1 and of 2, under a model that takes both for 1."""
    p = bc.Prediction.from_outputs(np.zeros((1, 500, 2)), bc.likelihoods.Gaussian(1.0))
    for _ in range(splits):
        held, new = rng.normal(size=(2, 500, 2)) * [0.1, 2]
        found = {
            "Intervals" + ", per output" * each: calibration.ConformalIntervals(
                p, held, per_output=each
            )(p)
            for each in (False, True)
        }
        peers = (
            SplitConformalRegressor(GivenMeans().fit(p.mean)).conformalize(p.mean, y)
            for y in held.T
        )
        found["MAPIE, one for each output"] = np.stack(
            [peer.predict_interval(p.mean)[1][..., 0].T for peer in peers], -1
        )
        for name, (low, high) in found.items():
            hits = (low <= new) & (new <= high)
            yield name, hits.mean(), hits[:, 1].mean(), np.mean(high - low)


def garments(x, rng):
    """Each at a random size and place under heavy noise; its mask is where the photo has ink."""
    from scipy import ndimage

    images = np.zeros((len(x), 32, 32, 1), "float32")
    for image, photo in zip(images, x, strict=True):
        size = rng.integers(8, 33)
        row, column = rng.integers(0, 33 - size, 2)
        small = ndimage.zoom(photo, (size / 28, size / 28, 1), order=1)
        image[row : row + size, column : column + size] = small
    return np.float32(images + 0.3 * rng.normal(size=images.shape)), 1 * (images[..., 0] > 0.05)


def masks(splits, rng):
    """Coverage is the mean share of each image's object."""
    (x, _), (x_test, _) = datasets.fashion_mnist()
    draws = fitted(networks.unet, *garments(x[:300], rng), 20, 16)
    x, y = garments(x_test[:600], rng)
    p = draws.predict_distribution(x, verbose=False)
    print_image_scores(p, y)
    probs = p.mean[:, None, ..., 1]
    for _ in range(splits):
        held, new = halves(len(p), rng)
        peer = SemanticSegmentationController(lambda given: given, method="crc")
        found = {
            "Sets": calibration.ConformalSets(p[held], y[held])(p[new])[..., 1],
            "Masks": calibration.ConformalMasks(p[held], y[held])(p[new])[..., 1],
            "MAPIE, crc": peer.calibrate(probs[held], y[held, None]).predict(probs[new])[:, 0],
        }
        for name, inside in found.items():
            shares = (inside * y[new]).sum((1, 2)) / y[new].sum((1, 2))
            yield name, shares.mean(), np.nan, inside.sum() / y[new].sum()


def print_image_scores(p, y):
    area, error = stats.rankdata(
        [y.sum((1, 2)), 1 - bc.metrics.dice(p, y, per_example=True)], axis=1
    )
    scores = {
        "Mean of `epistemic`": p.epistemic.mean((1, 2)),
        "`dice_disagreement`": bc.metrics.dice_disagreement(p),
    }

    def beyond_area(ranks):
        return ranks - np.polyval(np.polyfit(area, ranks, 1), area)

    timing.print_header("Rank correlation with", "area", "1 - Dice", "the same, at equal area")
    for name, score in scores.items():
        ranks = stats.rankdata(score)
        pairs = (ranks, area), (ranks, error), (beyond_area(ranks), beyond_area(error))
        timing.print_row(name, *(stats.pearsonr(*pair).statistic for pair in pairs))


def drift(splits, rng):
    """200 held-out steps, then 1,000 whose noise doubles midway."""
    p = bc.Prediction.from_outputs(np.zeros((1, 1200, 1)), bc.likelihoods.Gaussian(1.0))
    for _ in range(splits):
        y = rng.normal(size=1200) * np.repeat([1, 2], [700, 500])
        peer = TimeSeriesRegressor(GivenMeans().fit(p.mean), "aci", cv="prefit")
        peer.fit(p.mean[:200], y[:200])
        ends, one = [], p.mean[:1]
        for target in y[200:, None]:
            ends.append(peer.predict(one, confidence_level=0.9, allow_infinite_bounds=True)[1][0])
            peer.adapt_conformal_inference(one, target, gamma=0.005)
            peer.update(one, target)
        found = {
            "Intervals": calibration.ConformalIntervals(p[:200], y[:200])(p[200:]),
            "Adaptive": calibration.AdaptiveIntervals(p[:200], y[:200]).update(p[200:], y[200:]),
            "MAPIE, aci": np.swapaxes(ends, 0, 1),
        }
        for name, (low, high) in found.items():
            hits = (low[:, 0] <= y[200:]) & (y[200:] <= high[:, 0])
            yield name, hits.mean(), hits[500:].mean(), np.median((high - low)[500:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=50)
    splits = parser.parse_args().splits
    warnings.filterwarnings("ignore", r"The level of|\s*This function behavior")
    jobs = {
        rare_class: ("the rare class", "classes in a set"),
        two_outputs: ("the noisier output", "width"),
        masks: ("", "area over the true"),
        drift: ("after the change", "median width after it"),
    }
    for job, (part, size) in jobs.items():
        rows = collections.defaultdict(list)
        for name, *figures in job(splits, np.random.default_rng(0)):
            rows[name].append(figures)
        timing.print_header(job.__name__, "coverage", part, size)
        for name, figures in rows.items():
            pairs = zip(np.mean(figures, 0), stats.sem(figures), strict=True)
            timing.print_row(name, *(f"{mean:.3f} ± {error:.3f}" for mean, error in pairs))


if __name__ == "__main__":
    main()
