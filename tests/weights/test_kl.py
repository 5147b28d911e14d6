import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import integrate, stats

import bayesconv as bc
from bayesconv import posteriors, priors
from tests.helpers import assert_gaussian, assert_same, assert_within_errors, normal

tfd = tfp.distributions


def dense(posterior=None, prior=None, shape=(3, 2), **options):
    posterior = posterior or posteriors.MeanField(0.4)
    layer = bc.layers.Dense(shape[1], use_bias=False, posterior=posterior, prior=prior, **options)
    layer.build((None, shape[0]))
    for variable in layer.trainable_weights:
        variable.assign(variable + 0.2 * normal(*variable.shape, seed=len(variable.name)))
    return layer


def estimates(layer, count=3000):
    def run():
        return tf.map_fn(lambda _: bc.kl_divergence(layer), tf.zeros(count))

    return np.float64(tf.function(run, autograph=False)())


@pytest.mark.parametrize(
    "prior",
    [
        priors.Normal(0.7),
        priors.Normal(fan_in=True),
        priors.Normal(0.3, loc=normal(3, 2)),
        priors.Normal(0.3, loc="initial"),
        priors.EmpiricalBayes(0.5),
        tfd.Normal(0.1, 2.0),
        tfd.Independent(tfd.Normal(tf.zeros([3, 2]), 2.0), 2),
    ],
)
@pytest.mark.parametrize("members", [None, 3])
def test_gaussian_kl_equals_tfps(prior, members):
    layer = dense(prior=prior, members=members)
    assert layer.kernel_posterior.event_shape == layer.kernel_prior.event_shape == (3, 2)
    expected = np.mean(tfd.kl_divergence(layer.kernel_posterior, layer.kernel_prior))
    np.testing.assert_allclose(bc.kl_divergence(layer), expected, 1e-5)


def test_the_normal_priors_scale_and_centre():
    assert_same(
        dense(prior=priors.Normal(2.0, fan_in=True)).kernel_prior.stddev(),
        np.full((3, 2), 2 / 3**0.5),
    )
    layer = dense(prior=priors.Normal(loc="initial"), kernel_initializer="ones")
    assert_same(layer.kernel_prior.mean(), np.ones((3, 2)))


def horseshoe(w):
    def density(scale):
        return stats.norm.pdf(w, 0, scale) * stats.halfcauchy.pdf(scale)

    return np.log(integrate.quad(density, 0, np.inf, epsrel=1e-4)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "log_density"),
    [
        (priors.Laplace(0.5), stats.laplace(0, 0.5).logpdf),
        (
            priors.ScaleMixture(1, 0.1, 0.3),
            lambda w: np.log(stats.norm.pdf(w, 0, [1, 0.1]) @ [0.3, 0.7]),
        ),
        (tfd.Laplace(0.2, 0.5), stats.laplace(0.2, 0.5).logpdf),
        (priors.Horseshoe(), horseshoe),
        (tfd.StudentT(3.0, 0.0, 0.5), stats.t(3, 0, 0.5).logpdf),
    ],
)
def test_other_kls_equal_numerical_integration(prior, log_density):
    layer = dense(prior=prior, shape=(1, 1))
    q = stats.norm(
        *(
            np.float64(t).item()
            for t in (layer.kernel_posterior.mean(), layer.kernel_posterior.stddev())
        )
    )
    grid = q.ppf((np.arange(400) + 0.5) / 400)
    expected = -q.entropy() - np.mean([log_density(w) for w in grid])
    values = estimates(layer)
    # The floor covers the quadrature, and TFP's approximation of the horseshoe.
    assert_within_errors(values.mean(), expected, values.std() / len(values) ** 0.5 + 4e-4)
    np.testing.assert_allclose(layer.kernel_prior.log_prob([[0.3]]), log_density(0.3), atol=2e-3)


def test_a_tfp_prior_with_a_vector_event():
    source = tfd.MultivariateNormalTriL([0.0, 0.0], [[1.0, 0], [0.8, 0.5]])
    layer = dense(prior=source)
    q = layer.kernel_posterior
    expected = np.sum(tfd.kl_divergence(tfd.MultivariateNormalDiag(q.mean(), q.stddev()), source))
    values = estimates(layer)
    assert_within_errors(values.mean(), expected, values.std() / len(values) ** 0.5)
    assert layer.kernel_prior.event_shape == (3, 2)
    with pytest.raises(ValueError, match="`prior` must broadcast"):
        dense(prior=source, shape=(2, 3))


@pytest.mark.parametrize("prior", ["scale_mixture", "horseshoe", "laplace"])
@pytest.mark.parametrize("value", [-100.0, 0.0, 100.0])
def test_finite_at_extreme_weights(prior, value):
    layer = dense("point", prior)
    layer.set_weights([np.full((3, 2), value)])
    with tf.GradientTape() as tape:
        kl = bc.kl_divergence(layer)
    assert np.isfinite(kl)
    assert np.isfinite(tape.gradient(kl, layer.trainable_weights)).all()


def test_a_point_adds_minus_log_prior():
    layer = dense("point", priors.Normal(0.5))
    expected = -stats.norm.logpdf(layer.kernel_posterior.mean(), 0, 0.5).sum()
    np.testing.assert_allclose(bc.kl_divergence(layer), expected, 1e-5)


def test_low_rank_is_the_gaussian_that_it_claims():
    layer = dense(posteriors.LowRank(2, 0.3), priors.Normal(0.7))
    mean, raw_scale, factor = (np.float64(w) for w in layer.get_weights())
    covariance = np.diag(np.exp(2 * 1.3 * raw_scale.ravel())) + factor.T @ factor
    q = tfd.MultivariateNormalTriL(mean.ravel(), np.linalg.cholesky(covariance))
    p = tfd.MultivariateNormalDiag(np.zeros(6), np.full(6, 0.7))
    np.testing.assert_allclose(bc.kl_divergence(layer), tfd.kl_divergence(q, p), 1e-4)
    samples = np.float64(layer.kernel_posterior.sample(20_000, seed=(0, 1)))
    assert_gaussian(samples.reshape(-1, 6), mean.ravel(), covariance)
    assert_same(
        layer.kernel_posterior.log_prob(np.float32(samples[0])),
        q.log_prob(samples[0].ravel()),
        1e-3,
    )


def test_rank_one():
    layer = dense(posteriors.RankOne(0.3, 0.5))
    kernel, *factors = layer.get_weights()
    expected = -stats.norm.logpdf(kernel).sum()
    for mean, log_scale in (factors[:2], factors[2:]):
        expected += np.sum(
            tfd.kl_divergence(tfd.Normal(mean, np.exp(log_scale)), tfd.Normal(1.0, 0.5))
        )
    np.testing.assert_allclose(bc.kl_divergence(layer), expected, 1e-5)
    samples, q = np.float64(layer.draw_weights(20_000, seed=0)["kernel"]), layer.kernel_posterior
    assert np.linalg.matrix_rank(samples[0] / kernel, 1e-4) == 1
    assert_within_errors(samples.mean(0), q.mean(), samples.std(0) / 20_000**0.5)
    squares = (samples - q.mean().numpy()) ** 2
    assert_within_errors(squares.mean(0), q.variance(), squares.std(0) / 20_000**0.5)


@pytest.mark.parametrize("posterior", ["mean_field", "low_rank", "rank_one", "point"])
@pytest.mark.parametrize("members", [None, 2])
def test_every_variable_gets_a_gradient_in_a_tape_loop(posterior, members):
    options = {"posterior": posterior, "prior": "empirical_bayes", "members": members}
    net = keras.Sequential([keras.Input((5, 2)), bc.layers.Conv1D(3, 2, **options)])
    with tf.GradientTape(persistent=True) as tape:
        fit, kl = tf.reduce_mean(net(normal(4, 5, 2)) ** 2), bc.kl_divergence(net)
    # Each term is checked alone, since the KL reaches variables that the outputs might not.
    of_posteriors = [each for each in net.trainable_weights if "prior" not in each.name]
    assert len(of_posteriors) < len(net.trainable_weights)
    for gradient in tape.gradient(fit, of_posteriors):
        assert np.isfinite(gradient).all()
        assert np.all(gradient != 0)
    for variable in net.trainable_weights:
        assert np.isfinite(tape.gradient(kl, variable)).all()
    assert net.layers[0].kernel_posterior.sample(4, seed=(0, 0)).shape[-3:] == (2, 2, 3)
