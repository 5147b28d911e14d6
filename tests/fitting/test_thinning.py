"""`fit` keeps a few draws where they predict as well as all."""

import numpy as np
import pytest

from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import normal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_runs")]
# An ensemble of one step leaves the chains to win.
CHAINS = {"methods": ["chains"], "steps": 1}


def test_ten_of_the_draws_classify_as_well_as_all():
    (x, y), (x_new, y_new) = blobs(300), blobs(3000, seed=1)
    # Classes that overlap have an NLL of which ten draws cost far less than 1%.
    x, x_new = x + 3 * normal(300, 3, seed=2), x_new + 3 * normal(3000, 3, seed=3)
    few, every = (fit(mlp(3, 3), x, y, **CHAINS, thin=thin) for thin in (True, False))
    assert len(few) == 10 < len(every)
    assert np.isin(few(x[:1])[:, 0, 0], every(x[:1])).all()
    kept, whole = (-each.predict_distribution(x_new).log_prob(y_new) for each in (few, every))
    # `fit` can tell the cost only to within its error on the 300 examples.
    assert np.mean(kept - whole) < 0.01 * whole.mean() + 2 * np.std(kept - whole) / 300**0.5


@pytest.mark.parametrize(("noise", "is_thinned"), [(0.01, False), (1.0, True)])
def test_real_values_keep_all_the_draws_where_those_lie_further_apart_than_the_noise(
    noise, is_thinned
):
    draws = fit(mlp(), *table(200, noise=noise), "gaussian", **CHAINS)
    assert draws.diagnostics["method"] == "chains"
    assert (len(draws) == 10) == is_thinned
