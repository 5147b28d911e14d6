"""The quantiles of a mixture over draws."""

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Likelihood
from bayesconv.weights.spec import Moments


def quantile(likelihood: Likelihood, params: np.ndarray, moments: Moments, q: float) -> np.ndarray:
    """For each element, where the mean CDF of the draws `params` reaches `q`."""
    from scipy.optimize.elementwise import find_root

    params = params.reshape(len(params), -1, params.shape[-1])
    is_discrete = likelihood.is_discrete(likelihood.precise(params[:1, :1]))
    mean, variance = (np.ravel(each).astype(float) for each in moments)
    # By Cantelli's inequality the quantile is so near the mean, whatever the mixture.
    reach = 1.01 * np.sqrt(variance / min(q, 1 - q)) + np.spacing(abs(np.float32(mean)))
    reach += is_discrete

    def excess(share: np.ndarray, index: np.ndarray) -> np.ndarray:
        own = likelihood.precise(params[:, index])
        y = tf.constant(mean[index] + share * reach[index], own.dtype)
        found = np.mean(likelihood.cdf(own, y), 0, float) - q
        # A step function may equal `q` over a whole stretch, whose start is wanted.
        return np.where(found < 0, -1.0, 1.0) if is_discrete else found

    search = {"args": (np.arange(len(mean)),), "tolerances": {"xatol": 1e-10}}
    found = mean + reach * find_root(excess, (-1.0, 1.0), **search).x
    found = np.round(found) + 0.0 if is_discrete else found
    return found.reshape(moments.mean.shape).astype(moments.mean.dtype)
