import numpy as np
import pytest
from scipy import stats

import bayesconv as bc
from bayesconv.network import table
from bayesconv.weights.noise import as_seed
from tests.helpers import assert_same, cnn


@pytest.mark.parametrize("members", [None, 2])
def test_priors_are_read_and_replaced_in_a_new_table(members):
    entries = table.entries(table.owners(cnn(normalize=True, members=members)))
    assert list(table.priors_from(entries)) == ["0/kernel", "0/bias", "3/kernel", "3/bias"]
    old = entries["3/kernel"]
    new = table.with_priors(entries, {"3/kernel": bc.priors.Normal(0.5, loc="initial")})["3/kernel"]
    mean = old.variables["mean"].numpy()
    assert_same(new.prior.log_prob(mean + 1), np.full(mean.shape, stats.norm.logpdf(1, 0, 0.5)))
    assert_same(old.prior.log_prob(mean + 1), stats.norm.logpdf(mean + 1))
    old.variables["mean"].assign(2 * mean)
    assert_same(*(each.draw(as_seed(0), "key", 0, 2) for each in (new, old)))
