"""The sampler's building blocks against dense references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from sampler_checks import create_chain
from scipy import signal, special, stats

from bayes_metatensor.datasets import simulate
from bayes_metatensor.inference.blocks.loadings import CoordinateLoadingsBlock, LoadingsBlock
from bayes_metatensor.inference.blocks.noise import (
    NoiseLikelihood,
    TaskConstants,
    _sample_task_noise,
    compute_log_gamma,
)
from bayes_metatensor.inference.convergence import compute_batch_diagnostics, compute_rank_diagnostics
from bayes_metatensor.inference.layout import lay_out_tasks
from bayes_metatensor.inference.linalg.batched import invert_cholesky, sum_weighted
from bayes_metatensor.inference.linalg.gaussian import compute_log_marginal
from bayes_metatensor.inference.linalg.grams import GramGroup
from bayes_metatensor.inference.linalg.padded_rows import PaddedRows, WorkingData
from bayes_metatensor.inference.linalg.partition import partition_features
from bayes_metatensor.inference.linalg.rows import RowGroup
from bayes_metatensor.inference.randomness import DrawCount, RandomPool, count_gamma_draws
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.warmup.score_scales import initialize_score_scales, rotate_components
from bayes_metatensor.models import Observations, Priors
from bayes_metatensor.models.task_prior import NOISE_COMPONENTS


@pytest.fixture(autouse=True)
def enable_double_precision():
    with jax.enable_x64(True):
        yield


def create_ragged_rows(sizes, d1, seed=0):
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(sizes)), sizes)
    x = np.column_stack([np.ones(len(task)), rng.normal(size=(len(task), d1 - 1))])
    return x, np.ones((len(sizes), 1)), task, rng.normal(size=len(task))


@pytest.mark.parametrize("n", [1, 7])
def test_invert_cholesky_gives_the_inverse_cholesky_factor(n):
    a = np.random.default_rng(n).normal(size=(5, n, n + 2)) * np.logspace(0, 5, n)[:, None]
    expected = np.linalg.inv(np.linalg.cholesky(a @ a.mT))
    np.testing.assert_allclose(
        jax.jit(invert_cholesky)((a @ a.mT).T).transpose(2, 0, 1), expected, rtol=1e-8, atol=1e-14
    )


def test_grouped_compressed_rows_give_the_dense_likelihood():
    x, y, task, r = create_ragged_rows([2] * 90 + [90, 1], d1=41)
    data, position = lay_out_tasks(Observations(x, y, task, r), True, Priors())
    short, long = data.likelihood.members
    assert short.r.shape[1] == 2 and long.xx.shape == (41 * 21, 1), "one large task pads no others"
    tau, noise = np.linspace(0.1, 1, 41), np.linspace(0.5, 2, len(data.y))
    beta = np.random.default_rng(1).normal(size=(len(noise), 41))
    loadings = np.random.default_rng(2).normal(size=(41, 2))

    @jax.jit
    def run_passes(rows, tau, beta):
        covariance = rows.compute_covariance(tau)
        whitened = rows.whiten_rows(covariance, tau, noise, RandomPool(jnp.zeros(rows.normal_count), None))[0]
        projected = whitened.subtract_fitted(beta).project_loadings(loadings, beta)[0]
        return rows.subtract_fitted(beta).compute_log_likelihood(
            covariance, noise, data.count
        ).sum(), projected

    actual, projected = run_passes(data.likelihood, tau, beta)
    dense = len(r) / 2 * np.log(2 * np.pi)
    for t, index in enumerate(position):
        rows = x[task == t]
        covariance = rows * tau**2 @ rows.T + noise[index] * np.eye(len(rows))
        dense += stats.multivariate_normal(rows @ beta[index], covariance).logpdf(r[task == t])
        weighted, residuals = (
            np.linalg.solve(covariance, rows @ loadings).T,
            r[task == t] - rows @ beta[index],
        )
        np.testing.assert_allclose(projected.xx[..., index], weighted @ rows @ loadings, rtol=1e-9)
        np.testing.assert_allclose(projected.xr[..., index], weighted @ residuals, rtol=1e-9)
    assert actual - data.rss @ (0.5 / noise) == pytest.approx(dense, abs=1e-8)


@pytest.mark.parametrize("chunk_count", [9, 2048], ids=["at once", "in tiles"])
def test_weighted_grams_equal_the_dense_products(chunk_count):
    rng = np.random.default_rng(2)
    x, r, weight = (rng.uniform(size=(4 * chunk_count, *shape)) for shape in [(3,), (), ()])
    rows = PaddedRows(x, r, np.ones_like(r), {}, np.sort(rng.integers(5, size=chunk_count)), 5)
    template = GramGroup.from_rows(np.zeros((5, 3, 3)), np.zeros((5, 3)), is_local=True)
    grams = rows.build_grams(WorkingData(r, weight), template)
    dense = np.einsum("nt,n,ni,nj->ijt", np.eye(5)[rows.task], weight, x, x)
    np.testing.assert_allclose(grams.xx, dense[np.triu_indices(3)], rtol=1e-10)


@pytest.mark.parametrize("tasks", [6, 576], ids=["at once", "in tiles"])
@pytest.mark.parametrize(("rows", "form"), [(2, RowGroup), (30, GramGroup)])
def test_passes_over_whitened_rows_give_the_dense_products(rows, form, tasks):
    d1, features, rng = 11, np.array([7, 0, 3]), np.random.default_rng(1)
    x, y, task, r = create_ragged_rows([rows] * tasks, d1)
    data = lay_out_tasks(Observations(x, y, task, r), True, Priors())[0]
    groups = data.likelihood
    assert isinstance(groups.members[0], form)
    tau, noise = np.linspace(0.1, 1, d1), np.linspace(0.5, 2, tasks)
    (beta, other), loadings = rng.normal(size=(2, tasks, d1)), rng.normal(size=(d1, 2))

    @jax.jit
    def run_passes(g, tau, features, other):
        g = g.whiten_rows(g.compute_covariance(tau), tau, noise, RandomPool(jnp.zeros(g.normal_count), None))[
            0
        ]
        g = (
            g.subtract_fitted(beta)
            .subtract_fitted(other[:, :3], features)
            .subtract_fitted(other[:, 3:4], features[:1])
        )
        return (
            g.compute_intercept_products(),
            g.compute_score(),
            g.compute_score(features),
            g.gather_blocks(features[None]),
            g.project_coefficients(other),
            g.project_loadings(loadings, other),
        )

    intercept, score, some, blocks, along, (projection, again, cross) = run_passes(
        groups, tau, features, other
    )
    x, total = x.reshape(tasks, rows, d1), beta + other[:, :4] @ np.eye(d1)[[*features, features[0]]]
    residuals = r.reshape(tasks, rows, 1) - x @ total[..., None]
    columns = np.concatenate([x, x @ loadings, x @ other[..., None], residuals], axis=2)
    dense = (columns.mT @ np.linalg.solve(x * tau**2 @ x.mT + noise[:, None, None] * np.eye(rows), columns)).T
    dense[-1, -1] -= data.rss / noise  # What compression took out of the rows.
    i, j = np.triu_indices(3)
    for actual, expected in [
        (intercept, dense[:d1, 0]),
        (score.T, dense[:d1, -1]),
        (some.T, dense[features, -1]),
        (blocks[0], dense[features[i], features[j]]),
        (projection.xx, dense[d1:-2, d1:-2]),
        (projection.xr, dense[d1:-2, -1]),
        (cross, dense[d1:-2, -2]),
        (np.array([along, again]), 2 * [dense[[-2, -2, -1], [-2, -1, -1]]]),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_sum_weighted_is_the_same_looped_or_vectorised(backend, monkeypatch):
    terms, weights = np.random.default_rng(0).normal(size=(2, 5, 3))
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    actual = sum_weighted(lambda j: jnp.asarray(terms)[j], jnp.asarray(weights), 1.0)
    np.testing.assert_allclose(actual, 1 + (terms * weights).sum(axis=0))


@pytest.mark.parametrize("noise", [1.0, 1e-6])
@pytest.mark.parametrize("rows", [2, 11], ids=["rows", "Gram matrices"])
def test_idiosyncratic_effects_are_sampled_with_the_dense_mean_and_covariance(rows, noise):
    d1 = 11
    x, y, task, r = create_ragged_rows([rows], d1)
    groups = jax.tree.map(
        jnp.asarray, lay_out_tasks(Observations(x, y, task, r), True, Priors())[0].likelihood
    )
    tau, beta = jnp.geomspace(1e-3, 1, d1), np.random.default_rng(1).normal(size=(1, d1))

    def sample_values(normal):
        return groups.whiten_rows(
            groups.compute_covariance(tau), tau, jnp.full(1, noise), RandomPool(normal, None)
        )[1](beta)

    # A draw is linear in the normal numbers, so these give its mean and a root of its covariance.
    draws = jax.jit(jax.vmap(sample_values))(jnp.eye(groups.normal_count + 1, groups.normal_count))[:, 0]
    precision = x.T @ x / noise + np.diag(tau**-2)
    mean, root = np.linalg.solve(precision, x.T @ (r - x @ beta[0]) / noise), np.linalg.cholesky(precision)
    standard = (draws[:-1] - draws[-1]) @ root
    np.testing.assert_allclose((draws[-1] - mean) @ root, 0, atol=1e-4)
    np.testing.assert_allclose(standard.T @ standard, np.eye(d1), atol=1e-7)


@pytest.mark.parametrize(("tasks", "local"), [(3, True), (6, True), (8, True), (8, False)])
def test_log_marginal_is_the_gaussian_integral(tasks, local):
    mean, variance, precision, shift = np.random.default_rng(tasks).lognormal(sigma=2, size=(4, tasks))
    estimate, sd = shift / precision, precision**-0.5
    dense = stats.norm(mean, np.sqrt(variance + sd**2)).logpdf(estimate) - stats.norm(0, sd).logpdf(estimate)
    assert compute_log_marginal(mean, variance, precision, shift, local) == pytest.approx(
        dense.sum(), rel=1e-9
    )


@pytest.mark.parametrize("seed", range(3))
def test_blocks_cover_the_features_and_keep_a_category_together(seed):
    rng = np.random.default_rng(seed)
    levels = np.eye(9)[rng.integers(9, size=2000)]
    order = rng.permutation(30)
    x = np.column_stack([levels - levels.mean(axis=0), rng.normal(size=(2000, 21))])[:, order]
    blocks = order[partition_features(x.T @ x, 30, allow_singletons=True)]
    assert set(blocks.ravel()) == set(range(30)) and blocks.shape == (2, 15)
    assert any(set(block) >= set(range(9)) for block in blocks)


def test_blocks_are_as_large_as_correlation_requires():
    assert partition_features(np.eye(30), 30, allow_singletons=True).shape == (30, 1)
    assert partition_features(0.98 + 0.02 * np.eye(30), 30, allow_singletons=True).shape == (1, 30)


@pytest.mark.parametrize(
    ("d2", "correlation", "expected"),
    [(30, 0, CoordinateLoadingsBlock), (30, 0.9, LoadingsBlock), (10, 0, LoadingsBlock)],
)
def test_loadings_are_updated_singly_only_for_many_uncorrelated_task_features(d2, correlation, expected):
    x, _, task, r = create_ragged_rows([3] * 200, d1=40)
    covariance = correlation + (1 - correlation) * np.eye(d2 - 1)
    y = np.random.default_rng(1).multivariate_normal(np.zeros(d2 - 1), covariance, 200)
    data = lay_out_tasks(Observations(x, np.column_stack([np.ones(200), y]), task, r), True, Priors())[0]
    assert expected() in data.blocks


def test_noise_far_in_the_upper_tail_moves_at_the_next_step():
    """A task of two rows, at 8 times the typical sd, for which most proposals are reflections."""
    count, ones = 2000, np.ones(2000)
    noise = State.create_neutral(count, 1, 1, 1, True, True).noise
    noise = noise._replace(noise=64 * ones, noise_component=np.ones(count, int), log_dof=np.array(5.0))
    constants = TaskConstants(np.log(NOISE_COMPONENTS.weight)[:, None] * ones, 0.9 * ones)
    likelihood, y = NoiseLikelihood(2 * ones, 4 * ones, 0 * ones), np.zeros((count, 0))
    rng = RandomPool(None, jnp.asarray(np.random.default_rng(0).uniform(size=4 * count)))
    counts = jax.jit(lambda: _sample_task_noise(noise, likelihood, y, constants, rng)[1])()
    assert counts.compute_rates()["acceptance"] > 0.7


def test_log_gamma():
    x = np.geomspace(1, 1e5, 200)
    np.testing.assert_allclose(compute_log_gamma(jnp.asarray(x)), special.gammaln(x), atol=1e-8, rtol=0)


def test_normal_and_uniform_variates():
    rng = RandomPool.from_key(jax.random.key(0), DrawCount(100_000, 100_000))
    normal, uniform = rng.normal(100_000), rng.uniform(100_000)
    assert stats.kstest(normal, "norm").pvalue > 1e-3 and stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(normal[::2], normal[1::2])[0, 1]) < 4 / 50_000**0.5


@pytest.mark.parametrize("shape", [1.0, 40.0])
def test_gamma_variates(shape):
    def sample_values(key, shapes):
        return RandomPool.from_key(key, count_gamma_draws(len(shapes))).gamma(shapes)

    draws = jax.jit(sample_values)(jax.random.key(0), jnp.full(50_000, shape))
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 1e-3


def test_batch_moments_give_the_rhat_and_ess_of_the_draws():
    trace = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(4, 4096, 50)), axis=1)
    trace[0, :, 0] += 1
    batches = trace.reshape(4, 16, 256, 50)
    rhat, ess = compute_batch_diagnostics(batches.mean(axis=2), batches.var(axis=2), 256)
    reference = compute_rank_diagnostics(trace)[0]
    assert rhat[0] == pytest.approx(reference[0], abs=0.002) and rhat[0] > 1.02
    assert np.median(ess[1:]) == pytest.approx(4 * 4096 * 0.2 / 1.8, rel=0.12)


@pytest.mark.parametrize(("duration", "is_converged"), [(32, True), (256, False), (1024, False)])
def test_batch_rhat_of_an_excursion_into_a_heavy_tail_is_the_rank_normalised_one(duration, is_converged):
    trace = np.random.default_rng(0).normal(size=(4, 1024, 5))
    trace[0, :duration] += 100
    batches = trace.reshape(4, 32, 32, 5)
    rhat = compute_batch_diagnostics(batches.mean(axis=2), batches.var(axis=2), 32)[0]
    reference = compute_rank_diagnostics(trace)[0]
    assert np.all((rhat <= 1.01) == is_converged) and np.all((reference <= 1.01) == is_converged)
    assert rhat - 1 == pytest.approx(reference - 1, rel=0.5, abs=0.005)


@pytest.mark.parametrize("shape", [(4, 200), (2, 5, 3), (3, 101, 2, 3)])
@pytest.mark.parametrize("decimals", [0, 10], ids=["ties", "distinct"])
def test_rank_diagnostics_equal_those_of_arviz(shape, decimals):
    trace = np.random.default_rng(0).standard_t(2, size=shape)
    trace[0] *= 3  # The folded R-hat detects this.
    trace = trace.round(decimals)
    expected = [
        statistic(trace, chain_axis=0, draw_axis=1) for statistic in (array_stats.rhat, array_stats.ess)
    ]
    np.testing.assert_allclose(compute_rank_diagnostics(trace), expected, rtol=1e-10)


def test_batch_ess_of_a_slow_chain_falls_below_the_batch_count():
    trace = signal.lfilter([1], [1, -0.999], np.random.default_rng(0).normal(size=(4, 8512, 50)), axis=1)
    batches = trace[:, -512:].reshape(4, 16, 32, 50)
    assert np.median(compute_batch_diagnostics(batches.mean(axis=2), batches.var(axis=2), 32)[1]) < 10


@pytest.mark.parametrize("kind", ["gated", "constant", "log-linear", "heavy-tailed"])
def test_gates_are_found_in_mixed_scores_and_nowhere_else(kind):
    truth, rng = simulate(d1=6, d2=5, rank=3, tasks=416, rows=2, seed=1), np.random.default_rng(2)
    gates = truth.Y @ truth.A2
    score_sd = {
        "gated": gates,
        "log-linear": np.exp(gates / 2),
        "heavy-tailed": rng.gamma(2, size=gates.shape),
    }
    c = score_sd.get(kind, 1) * truth.alpha + 0.2 * rng.normal(size=gates.shape)
    mixing = stats.ortho_group.rvs(3, random_state=0)
    y = np.column_stack([np.ones(416), truth.Y])
    data, state = create_chain(Observations(truth.X, y, truth.task, truth.R), rank=3)
    state = state.replace_sites(c=c / c.std(axis=0) @ mixing, A1=truth.A1 @ mixing)
    state, evidence = initialize_score_scales(
        rotate_components(state, data.count > 0), y, data.count > 0, np.eye(6)
    )
    assert (evidence > 0) == (kind == "gated")
    if kind == "gated":
        cosines = truth.A2.T @ state.scores.A2[1:] / np.linalg.norm(state.scores.A2[1:], axis=0)
        assert np.abs(cosines).max(axis=1).min() > 0.95
