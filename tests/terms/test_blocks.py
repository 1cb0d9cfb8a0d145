"""The terms' Gibbs blocks, against the NumPyro model and against dense calculations."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from sampler_checks import MAX_Z_SCORE, assert_blocks_conform, create_chain, sample_prior_state
from scipy.stats import multivariate_normal

from bayes_metatensor.families import FAMILIES
from bayes_metatensor.inference.blocks.noise_swap import NoiseSwapBlock
from bayes_metatensor.inference.blocks.regression import (
    compute_explained,
    compute_loading_sd,
    compute_score_prior,
)
from bayes_metatensor.inference.blocks.term_offset import compute_term_offset, compute_term_prior_sds
from bayes_metatensor.inference.linalg import kalman
from bayes_metatensor.inference.sweep import create_extension_blocks, run_sweep
from bayes_metatensor.models import Observations, Priors
from bayes_metatensor.models.observations import Likelihood
from bayes_metatensor.terms import Factor, TermLayout, compute_offset
from bayes_metatensor.terms.sites import sample_term_sites

LAYOUT = TermLayout(1, (2, 3), (Factor(4, True), Factor(2, True), Factor(6, False)), is_serial=True)


def create_observations(layout, family="gaussian"):
    """Eight tasks of unequal size, with tied and irregular times and unequal weights."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(8), [1, 3, 7, 4, 2, 6, 5, 4])
    x = np.column_stack([np.ones(len(task)), rng.normal(size=len(task))])
    y = np.column_stack([np.ones(8), np.arange(8) // 4 - 0.5, rng.normal(size=8)])
    row_data = {"time": np.cumsum(rng.integers(4, size=len(task))) * 1.0}
    row_data |= (
        {"weights": rng.uniform(0.5, 2, len(task))} if family == "gaussian" else {"offset": 0 * x[:, 0]}
    )
    if layout.shared_count:
        row_data["shared"] = 0.5 * rng.normal(size=(len(task), layout.shared_count)) + 0.3 * x[:, 1:]
    if layout.factors:  # The crossed levels lie within those of the second grouping and of y[:, 1].
        crossed = 6 + 3 * (task // 4) + np.arange(len(task)) % 3
        row_data["levels"] = np.column_stack([task // 2, 4 + task // 4, crossed])
    likelihood = Likelihood(FAMILIES[family], layout)
    return Observations(x, y, task, np.ones(len(task)), row_data=row_data, likelihood=likelihood)


@pytest.mark.parametrize(
    ("layout", "family"),
    [(TermLayout(2), "gaussian"), (TermLayout(is_serial=True), "gaussian"), (LAYOUT, "poisson")],
)
def test_blocks_conform(layout, family):
    assert_blocks_conform(create_observations(layout, family))


def sample_joint(observations, data, state, key):
    """A state and responses from the NumPyro model at the default priors."""
    state_key, term_key, noise_key = jax.random.split(key, 3)
    state = sample_prior_state(observations, data, state, Priors(gated=True), state_key)
    x, _, task, *_ = observations
    noise, row_data = state.noise.noise[task], observations.row_data
    model = handlers.substitute(handlers.seed(sample_term_sites, term_key), state.extensions)
    offset = model(observations.likelihood.terms, x[:, 0], task, noise, row_data)
    r = jnp.vecdot(x, state.coefficients.beta[task]) + offset
    r += jnp.sqrt(noise / row_data["weights"]) * jax.random.normal(noise_key, r.shape)

    def pad_rows(values):
        return jnp.zeros_like(data.rows.r).at[np.flatnonzero(data.rows.mask)].set(values)

    if observations.likelihood.terms.is_serial:
        state = state.replace_sites(
            serial_process=pad_rows(offset - compute_offset(state.extensions, x[:, 0], row_data))
        )
    return state, pad_rows(r)


def compute_statistics(state, data):
    """Bounded functions of the scales, of each standardised latent variable, and of the residuals."""
    sites, rows, beta = state.extensions, data.rows, state.coefficients.beta
    gate, variance = compute_score_prior(state, data)
    fitted, noise_sd = rows.compute_fitted(beta), jnp.sqrt(state.noise.noise)[rows.task]
    values = sites | {
        f"{name}/sd": sites[name] / sd for name, sd in compute_term_prior_sds(state, data).items()
    }
    values |= {
        "sigma": jnp.exp(state.noise.log_noise / 2),
        "noise_ratios": state.noise.noise / jnp.exp(state.noise.log_noise),
        "W": state.effects.W / compute_loading_sd(state, data)[:, : state.effects.W.shape[1]],
        "c": (state.scores.c.T - state.scores.m[:, None] * gate) / jnp.sqrt(variance),
        "u": (beta - compute_explained(state, data)) / state.tau,
        "residual": (rows.r - fitted - compute_term_offset(state, data)) / noise_sd,
    }
    if "serial_process" in sites:
        process = sites["serial_process"] / noise_sd / sites["serial_ratio"]
        is_tied = jnp.diff(rows.row_data["time"]) == 0  # There an increment is only rounding error.
        increments = jnp.where(is_tied, 0.0, jnp.diff(process) * jnp.sqrt(sites["serial_range"]))
        values |= {"process": process, "increments": increments}
    bounded = {name: jnp.arctan(jnp.log(jnp.abs(value.ravel()) + 1e-9)) for name, value in values.items()}
    return {name: jnp.append(value, value.mean()) for name, value in bounded.items()}


@pytest.mark.parametrize("layout", [LAYOUT, TermLayout(0, (3,))], ids=["all", "smooth"])
def test_blocks_leave_the_joint_distribution_invariant(layout, replicate_count=4000):
    """Geweke's test, from independent starts, so that its standard errors are exact."""
    observations = create_observations(layout)
    data, state = create_chain(observations)
    leading, trailing = create_extension_blocks(observations.likelihood)
    swap = [NoiseSwapBlock(probability=1)] * layout.is_serial  # The process scales with the noise sd.
    data = replace(data, blocks=(*leading, *swap, *trailing), rss=0 * data.rss)

    def run_replicate(start, r, key):
        current = jax.tree.map(jnp.asarray, replace(data, rows=replace(data.rows, r=r)))
        end = jax.lax.scan(
            lambda s, key: (run_sweep(s, current, key)[0], None), start, jax.random.split(key, 3)
        )[0]
        return jax.tree.map(
            jnp.subtract, compute_statistics(end, current), compute_statistics(start, current)
        )

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), (2, replicate_count))
        starts = jax.jit(jax.vmap(lambda key: sample_joint(observations, data, state, key)))(keys[0])
        changes = jax.device_get(jax.lax.map(lambda args: run_replicate(*args), (*starts, keys[1])))
    z_scores = {
        name: np.abs(change.mean(axis=0) / (change.std(axis=0) + 1e-9)).max() * replicate_count**0.5
        for name, change in changes.items()
    }
    assert not {name: z_score for name, z_score in z_scores.items() if not z_score < MAX_Z_SCORE}
    assert all(changes[name].std(axis=0).min() > 0.01 for name in layout.parameter_names)


def test_kalman_filter_matches_the_dense_covariance():
    observations = create_observations(TermLayout(is_serial=True))
    task, time, weight = observations.task, observations.row_data["time"], observations.row_data["weights"]
    values = np.random.default_rng(1).normal(size=len(task))
    kernel = 1.5**2 * np.exp(-abs(time[:, None] - time) / 4.0) * (task[:, None] == task)
    covariance = kernel + np.diag(1 / weight)
    with jax.enable_x64(True):
        series = kalman.create_series_layout(task, time, np.ones(len(task)))
        gains, gathered = (
            kalman.compute_gains(series.gap, series.gather(weight), 1.5, 4.0),
            series.gather(values),
        )
        innovations = np.asarray(series.scatter(kalman.compute_innovations(gains, gathered)))
        precision = weight * np.asarray(series.scatter(gains.retention))

        def sample_process(normal):
            return series.scatter(kalman.sample_process(gains, gathered, series.gather(normal)))

        mean = np.asarray(sample_process(np.zeros(len(task))))
        root = np.asarray(jax.vmap(sample_process)(np.eye(len(task)))) - mean
    assert series.gap.size <= 2 * len(task)
    log_density = np.sum(np.log(precision / (2 * np.pi)) - precision * innovations**2) / 2
    assert log_density == pytest.approx(multivariate_normal(cov=covariance).logpdf(values))
    np.testing.assert_allclose(mean, kernel @ np.linalg.solve(covariance, values), atol=1e-10)
    np.testing.assert_allclose(
        root.T @ root, kernel - kernel @ np.linalg.solve(covariance, kernel), atol=1e-10
    )
