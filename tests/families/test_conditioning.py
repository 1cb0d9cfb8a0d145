"""A task's posterior under each non-Gaussian likelihood, against dense integration."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

from bayes_metatensor.families import FAMILIES
from bayes_metatensor.families.logistic_kernel import LogisticKernel
from bayes_metatensor.prediction.protocols import LatentPrior, TaskRows

DISPERSION, DOF, NOISE, NOISE_DOF, COUPLING = 3.0, 4.0, 0.25, 10.0, np.array([0.4, 0.0])
QUERY = np.array([[1.0, 0.0], [1.0, 1.5]])


def create_prior(has_noise, sd=1.0):
    ones = np.ones(1)
    return LatentPrior(
        mean=np.array([[0.3, -0.2]]),
        loadings=sd * np.array([[[0.8], [0.4]]]),
        score_variance=ones[None],
        idiosyncratic_variance=sd**2 * np.array([[0.36, 0.2]]),
        noise=ones * (NOISE if has_noise else 1),
        dof=ones * (NOISE_DOF if has_noise else np.inf),
        noise_coupling=COUPLING[None] * has_noise,
        noise_reference=ones * 0.5,
        parameters={"dispersion": ones * DISPERSION, "dof": ones * DOF},
    )


def create_distribution(name, eta, noise=None):
    match name:
        case "bernoulli":
            return stats.bernoulli(expit(2 * eta))
        case "binomial":
            return stats.binom(7, expit(2 * eta))
        case "poisson":
            return stats.poisson(np.exp(eta))
        case "negative_binomial":
            return stats.nbinom(DISPERSION, DISPERSION / (DISPERSION + np.exp(eta)))
    return stats.t(DOF, eta, np.sqrt(noise))


def condition(name, prior, x, r):
    row_data = {"offset": np.zeros(len(r))} | ({"trials": np.full(len(r), 7.0)} if name == "binomial" else {})
    return FAMILIES[name]().condition_task(prior, TaskRows(x, r * 1.0, len(r), row_data=row_data))


def compute_query_moments(task):
    probability, mean, variance, _ = (part[0] for part in task.compute_moments(QUERY, 0.05))
    average = probability @ mean
    return average, np.sqrt(probability @ (variance + (mean - average) ** 2))


def integrate_densely(name, prior, x, r):
    """The log marginal likelihood, and the posterior probability and query predictors of each grid point."""
    axis = np.linspace(-5.5, 5.5, 111)
    standard = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    latent = prior.mean + standard @ np.linalg.cholesky(prior.compute_covariance()[0]).T
    log_mass = stats.norm.logpdf(standard).sum(axis=1) + 2 * np.log(0.1)
    if name == "student_t":
        noise = NOISE * np.exp(np.arange(-2, 3.6, 0.2))[:, None]
        latent = latent + (np.sqrt(noise) - 0.5)[..., None] * COUPLING
        log_mass = log_mass + stats.invgamma.logpdf(noise, NOISE_DOF / 2, scale=NOISE_DOF * NOISE / 2)
        log_mass += np.log(0.2 * noise) + create_distribution(name, latent @ x.T, noise[..., None]).logpdf(
            r
        ).sum(-1)
    else:
        log_mass += create_distribution(name, latent @ x.T).logpmf(r).sum(axis=-1)
    log_likelihood = logsumexp(log_mass)
    mass, predictor = np.exp(log_mass - log_likelihood).ravel(), latent.reshape(-1, 2) @ QUERY.T
    return log_likelihood, mass, predictor


def assert_matches_dense(name, prior, x, r, tolerance):
    task, (log_likelihood, mass, predictor) = (
        condition(name, prior, x, r),
        integrate_densely(name, prior, x, r),
    )
    mean, sd = mass @ predictor, np.sqrt(mass @ (predictor - mass @ predictor) ** 2)
    actual_mean, actual_sd = compute_query_moments(task)
    np.testing.assert_allclose((actual_mean - mean) / sd, 0, atol=tolerance)
    np.testing.assert_allclose(actual_sd, sd, rtol=tolerance)
    np.testing.assert_allclose(task.log_likelihood, log_likelihood, atol=tolerance)
    return task


@pytest.mark.parametrize("row_count", [0, 1, 5, 20])
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.is_conjugate])
def test_posterior_matches_dense_integration(name, row_count):
    rng = np.random.default_rng(row_count)
    x = np.column_stack([np.ones(row_count), rng.normal(size=row_count)])
    r = create_distribution(name, x @ [0.8, 0.3], NOISE).rvs(row_count, random_state=rng)
    task = assert_matches_dense(
        name, create_prior(name == "student_t"), x, r, 0.08 if name in ("student_t", "bernoulli") else 0.03
    )
    samples = task.sample(np.zeros(20_000, int), rng)[0] @ QUERY.T
    np.testing.assert_allclose([samples.mean(0), samples.std(0)], compute_query_moments(task), atol=0.04)


@pytest.mark.parametrize(
    ("name", "response"),
    [
        ("bernoulli", "zeros"),
        ("bernoulli", "separated"),
        ("poisson", "zeros"),
        ("negative_binomial", "zeros"),
    ],
)
def test_extreme_tasks_under_a_wide_prior_match_dense_integration(name, response):
    x = np.column_stack([np.ones(60), np.linspace(-2, 2, 60)])
    prior, r = create_prior(False, 2.0), (x[:, 1] > 0) * (response == "separated")
    task, (log_likelihood, mass, predictor) = (
        condition(name, prior, x, r),
        integrate_densely(name, prior, x, r),
    )
    # The posterior is one-sided. Its normal approximation is too narrow on the side where predictions are
    # flat.
    mean, sd = compute_query_moments(task)
    approximate = mean + sd * stats.norm.ppf((np.arange(5000) + 0.5) / 5000)[:, None]
    actual = create_distribution(name, approximate).sf(0).mean(axis=0)
    np.testing.assert_allclose(actual, mass @ create_distribution(name, predictor).sf(0), atol=2e-3)
    np.testing.assert_allclose(task.log_likelihood, log_likelihood, atol=0.25)


def test_counts_in_the_millions_give_the_maximum_likelihood_estimate():
    x = np.column_stack([np.ones(10), np.linspace(-1, 1, 10)])
    r = np.random.default_rng(0).poisson(np.exp(x @ [16, 0.5]))
    mean, sd = compute_query_moments(condition("poisson", create_prior(False), x, r))
    np.testing.assert_allclose(sd, np.sqrt(np.vecdot(QUERY @ np.linalg.inv(x.T * r @ x), QUERY)), rtol=0.01)
    assert (np.abs(mean - QUERY @ [16, 0.5]) < 4 * sd).all()


def test_an_outlier_among_five_rows_matches_dense_integration():
    x = np.column_stack([np.ones(5), np.linspace(-1, 1, 5)])
    r = x @ [0.8, 0.3] + 0.5 * np.array([0.3, 20, -0.5, 1.0, 0.1])
    assert_matches_dense("student_t", create_prior(True), x, r, 0.15)


@pytest.mark.parametrize(("successes", "failures"), [(1, 0), (0, 5), (3, 0.3), (1e6, 5), (2, 1e10), (20, 30)])
def test_kernel_integrals_match_a_dense_grid(successes, failures):
    kernel, rng = LogisticKernel(np.array(successes), np.array(failures)), np.random.default_rng(0)
    variance = np.logspace(-1, 2.5, 8)
    mean = np.log((successes + 0.5) / (failures + 0.5)) + rng.normal(0, 3, 8)
    psi = mean + np.sqrt(variance) * np.linspace(-20, 20, 40_001)[:, None]
    log_mass = (
        kernel.compute_log_likelihood(psi)
        + stats.norm.logpdf((psi - mean) / np.sqrt(variance))
        + np.log(1e-3)
    )
    log_value, precision, shift = kernel.integrate(mean, variance)
    np.testing.assert_allclose(log_value, logsumexp(log_mass, axis=0), atol=1e-3)
    mass, posterior_variance = np.exp(log_mass - logsumexp(log_mass, axis=0)), 1 / (1 / variance + precision)
    standardized = (psi - (mean / variance + shift) * posterior_variance) / np.sqrt(posterior_variance)
    np.testing.assert_allclose((mass * standardized).sum(axis=0), 0, atol=5e-3)
    np.testing.assert_allclose((mass * standardized**2).sum(axis=0), 1, atol=5e-3)
