"""Conditioning, the noise quadrature and the mixture, against slow dense calculations."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from bayes_metatensor.data import compress_tasks
from bayes_metatensor.prediction.gaussian import GaussianTask
from bayes_metatensor.prediction.mixture import NormalMixture
from bayes_metatensor.prediction.protocols import LatentPrior, TaskRows
from bayes_metatensor.prediction.task_store import get_task_rows
from bayes_metatensor.prediction.weighting import couple_draws, shrink_prior

D1, RANK = 7, 3


def create_prior(rng, draw_count=3, dof=6.0, tau_squared=0.05, draw_sd=0.1, coupling=0.0):
    loadings = (rng.normal(size=(D1, RANK)) + draw_sd * rng.normal(size=(draw_count, D1, RANK))) / D1**0.5
    return LatentPrior(
        draw_sd * rng.normal(size=(draw_count, D1)),
        loadings,
        rng.uniform(0.8, 1.2, (draw_count, RANK)),
        np.full((draw_count, D1), tau_squared),
        rng.uniform(0.28, 0.32, draw_count),
        np.full(draw_count, dof),
        coupling * rng.normal(size=(draw_count, D1)),
        np.full(draw_count, 0.5),
    )


def simulate_rows(rng, prior, row_count, slope_scale=1.0, sd=0.5):
    x = rng.normal(size=(row_count, D1))
    return x, slope_scale * x @ prior.loadings[0, :, :RANK] @ rng.normal(size=RANK) + sd * rng.normal(
        size=row_count
    )


def compress_rows(x, r):
    tasks = compress_tasks(x, r, np.zeros(len(r), int), np.ones((1, 1)))
    return get_task_rows(tasks, tasks.start, 0)


def compute_covariance(prior, s):
    return prior.loadings[s] * prior.score_variance[s] @ prior.loadings[s].T + np.diag(
        prior.idiosyncratic_variance[s]
    )


def condition_densely(prior, s, x, r, v):
    """The posterior mean and covariance, and the log likelihood, from the uncompressed rows."""
    mean = prior.mean[s] + prior.noise_coupling[s] * (v**0.5 - prior.noise_reference[s])
    sigma, residual = compute_covariance(prior, s), r - x @ mean
    marginal = x @ sigma @ x.T + v * np.eye(len(r))
    gain = np.linalg.solve(marginal, x @ sigma).T
    deviance = np.linalg.slogdet(2 * np.pi * marginal)[1] + residual @ np.linalg.solve(marginal, residual)
    return mean + gain @ residual, sigma - gain @ x @ sigma, -deviance / 2


@pytest.mark.parametrize("row_count", [0, 1, 5, 7, 40])
@pytest.mark.parametrize("kind", ["full", "singular", "shrunk", "uncompressed"])
def test_each_draw_matches_dense_conditioning(row_count, kind):
    rng = np.random.default_rng(row_count)
    prior = create_prior(rng, dof=np.inf, tau_squared=0.0 if kind == "singular" else 0.05, coupling=0.5)
    prior = shrink_prior(prior, 0.6) if kind == "shrunk" else prior
    (x, r), z = simulate_rows(rng, prior, row_count), rng.normal(size=(4, D1))
    rows = compress_rows(x, r)
    if kind == "uncompressed":
        root = rng.uniform(0.5, 2, row_count)
        rows = TaskRows(x / root[:, None], r / root + 3, row_count, 0.0, {"weights": root**2}, 3.0)
    task, v = GaussianTask(prior, rows), rng.uniform(0.1, 2, (3, 2))
    mean, variance = task.compute_conditional_moments(z, v)
    for s, node in np.ndindex(v.shape):
        expected_mean, covariance, _ = condition_densely(prior, s, x, r, v[s, node])
        np.testing.assert_allclose(mean[s, node], z @ expected_mean, atol=1e-10)
        np.testing.assert_allclose(variance[s, node], np.diag(z @ covariance @ z.T), atol=1e-10)
    expected = [condition_densely(prior, s, x, r, prior.noise[s])[2] for s in range(3)]
    np.testing.assert_allclose(task.log_likelihood, expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize("dof", [2.5, 6.0, 300.0])
@pytest.mark.parametrize("row_count", [0, 1, 12, 50_000])
@pytest.mark.parametrize(
    ("slope_scale", "sd", "coupling", "tolerance"),
    # Rows that contradict the prior give the posterior a second mode or a long flat region.
    [(1, 0.5, 0, 1e-5), (1, 5, 0, 5e-3), (1, 0.02, 0, 5e-3), (20, 0.05, 0, 5e-3), (1, 0.5, 2, 5e-3)],
)
def test_quadrature_matches_a_fine_grid(dof, row_count, slope_scale, sd, coupling, tolerance):
    rng = np.random.default_rng(1)
    prior = create_prior(rng, dof=dof, coupling=coupling)
    task = GaussianTask(prior, compress_rows(*simulate_rows(rng, prior, row_count, slope_scale, sd)))
    u = np.arange(-9, 9.5, 0.002)
    w = task.noise.mode_and_curvature[0][:, None] + 0.005 * np.sinh(u)
    expected = logsumexp(task.noise.compute_log_joint(w) + np.log(0.002 * 0.005 * np.cosh(u)), axis=1)
    np.testing.assert_allclose(task.noise.integrate(15).log_likelihood, expected, atol=tolerance, rtol=0)
    np.testing.assert_allclose(task.log_likelihood, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("scale", [1.0, 0.2, 0.01])
def test_quantiles_of_skewed_and_multimodal_mixtures(scale):
    rng = np.random.default_rng(3)
    weight, mean = rng.dirichlet(np.ones(30), 20), rng.exponential(size=(20, 30)) ** 2
    sd, probabilities = scale * rng.lognormal(size=mean.shape), [0.00005, 0.05, 0.4, 0.5, 0.6, 0.95, 0.99995]
    mixture = NormalMixture(weight, mean, sd**2)
    for quantile, probability in zip(mixture.summarize(probabilities).T[2:], probabilities, strict=True):
        actual = np.vecdot(stats.norm.cdf(quantile[:, None], mean, sd), weight)
        np.testing.assert_allclose(stats.norm.ppf(actual), stats.norm.ppf(probability), atol=2e-3)
        np.testing.assert_allclose(mixture.compute_cdf(quantile), actual)


@pytest.mark.parametrize("retention", [1.0, 0.5])
def test_samples_have_the_dense_moments(retention):
    rng, count = np.random.default_rng(4), 20_000
    prior = shrink_prior(create_prior(rng, dof=np.inf, draw_sd=0.5, coupling=3.0), retention)
    x, r = simulate_rows(rng, prior, 4)
    beta, _ = GaussianTask(prior, compress_rows(x, r)).sample(np.ones(count, int), rng)
    mean, covariance, _ = condition_densely(prior, 1, x, r, prior.noise[1])
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (beta - mean).T)
    assert np.abs(whitened.mean(axis=1)).max() < 4 / count**0.5
    assert np.abs(np.cov(whitened) - np.eye(D1)).max() < 4 * (2 / count) ** 0.5


def test_sampled_noise_follows_its_prior_without_rows():
    rng = np.random.default_rng(5)
    prior = create_prior(rng, draw_count=2000, dof=3.0)
    _, v = GaussianTask(prior, compress_rows(*simulate_rows(rng, prior, 0))).sample(np.arange(2000), rng)
    assert stats.kstest(v / prior.noise, stats.invgamma(1.5, scale=1.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("retention", [0.0, 0.7])
def test_shrinking_keeps_the_mean_and_covariance(retention):
    prior = create_prior(np.random.default_rng(6), draw_count=9, draw_sd=1.0)
    shrunk = shrink_prior(prior, retention)

    def compute_second_moment(p):
        return np.mean([compute_covariance(p, s) + np.outer(p.mean[s], p.mean[s]) for s in range(9)], axis=0)

    np.testing.assert_allclose(shrunk.mean.mean(axis=0), prior.mean.mean(axis=0), atol=1e-12)
    np.testing.assert_allclose(compute_second_moment(shrunk), compute_second_moment(prior), atol=1e-12)


def test_the_root_of_a_singular_prior_gives_its_covariance():
    prior = create_prior(np.random.default_rng(7), tau_squared=0.0)
    root = prior.compute_root()
    np.testing.assert_allclose(root[1] @ root[1].T, compute_covariance(prior, 1), atol=1e-12)


def test_coupled_draws_follow_their_weights_and_overlap_maximally():
    rng, count = np.random.default_rng(8), 100_000
    weight, common = rng.dirichlet(np.ones(12)), rng.integers(12, size=count)
    draw = couple_draws(weight, rng.permutation(12), common, rng.random(count))
    assert stats.chisquare(np.bincount(draw, minlength=12), count * weight).pvalue > 1e-3
    assert np.mean(draw == common) == pytest.approx(np.minimum(weight, 1 / 12).sum(), abs=2 / count**0.5)
