import functools
import tracemalloc

import numpy as np
import pytest
from scipy import special, stats

import bayesconv as bc
from bayesconv import active
from tests.helpers import normal

predicted = bc.Prediction.from_outputs


def information(probs, rows):
    """The mutual information of the labels of `rows` and the draw, over all their combinations."""
    joint = [functools.reduce(np.multiply.outer, draw[rows]).ravel() for draw in probs]
    return stats.entropy(np.mean(joint, 0)) - stats.entropy(joint, axis=1).mean()


def brute_force(probs, k):
    picked = []
    for _ in range(k):
        rest = [row for row in range(probs.shape[1]) if row not in picked]
        picked.append(max(rest, key=lambda row: information(probs, [*picked, row])))
    return picked


@pytest.mark.parametrize("block", [1, 2**19])
@pytest.mark.parametrize("classes", [1, 2, 5])
def test_it_equals_brute_force(classes, block, monkeypatch):
    monkeypatch.setattr(active, "_BLOCK", block)
    for seed in range(3):
        logits = 2 * np.float64(normal(12, 20, classes, seed=seed))
        both = np.concatenate([0 * logits, logits], -1) if classes == 1 else logits
        p = predicted(logits, "bernoulli" if classes == 1 else "categorical")
        assert active.select(p, 5).tolist() == brute_force(special.softmax(both, -1), 5)


def test_sampled_combinations_lose_little(monkeypatch):
    monkeypatch.setattr(active, "_MOST", 64)
    logits = np.float64(normal(32, 30, 3)) * np.linspace(0.5, 1.5, 30)[:, None]
    probs, p = special.softmax(logits, -1), predicted(logits, "categorical")
    assert information(probs, active.select(p, 8)) > 0.98 * information(
        probs, brute_force(probs, 8)
    )


@pytest.mark.slow
def test_copies_are_passed_over_in_a_large_pool_in_little_memory():
    size = np.random.default_rng(0).exponential(0.7, (500, 1)).astype("float32")
    p = predicted(np.tile(normal(32, 500, 10) * size + normal(500, 10), (1, 100, 1)), "categorical")
    assert len(set(np.argsort(-p.epistemic)[:10] % 500)) == 1
    tracemalloc.start()
    picked = active.select(p, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(picked % 500)) >= 3
    assert peak < p.draws.nbytes / 2


def test_what_it_cannot_serve_is_refused():
    logits = normal(4, 5, 3)
    p = predicted(logits, "categorical")
    assert sorted(active.select(p, 5)) == list(range(5))
    for other, k, words in [
        (p, 6, "at most the pool's size, 5"),
        (p, 0, "`k` must be an integer"),
        (predicted(logits, "categorical", keep_draws=False), 1, "keep_draws=True"),
        (predicted(logits, "bernoulli"), 1, "one label for each example"),
        (predicted(logits, "poisson"), 1, "from a classification"),
        (predicted(logits[:1], "categorical"), 1, "two or more whole draws"),
    ]:
        with pytest.raises(ValueError, match=words):
            active.select(other, k)
