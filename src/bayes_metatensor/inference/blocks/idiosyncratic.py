"""Updates of the idiosyncratic effects ``u_t ~ N(0, diag(tau^2))`` and their scales."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint, StepCounts
from bayes_metatensor.inference.blocks.densities import (
    count_half_t_multiplier_draws,
    evaluate_half_t,
    evaluate_normals,
    sample_half_t_precision,
)
from bayes_metatensor.inference.blocks.regression import evaluate_row_scale_prior
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample_log_scale
from bayes_metatensor.inference.linalg.gaussian import compute_log_marginal, sample_multiplier, sample_scalars
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.priors import compute_element_scale


@dataclass(frozen=True)
class IdiosyncraticBlock(GibbsBlock):
    """``u``; each ``A1_rows[j]`` with ``u_j`` integrated out, then ``u_j``; likewise ``tau_intercept``.

    With probability 1/2, row ``j`` of ``A1`` is scaled together with its scale. That mixes well where the
    data do not determine the row, and the centred update where they do. The slopes come first, with ``u_0``
    integrated out too: a feature that varies little within tasks is confounded with their intercepts.
    """

    name = "idiosyncratic"

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        tau_scale = (
            compute_element_scale(0.3 * start.within_sd, len(state.factors.A1)) * start.sample_multiplier()
        )
        return state.replace_sites(
            tau_scale=tau_scale, tau_intercept=start.intercept_sd * start.sample_multiplier()
        )

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        task_count, d1 = state.coefficients.beta.shape
        return (DrawCount(task_count) + SLICE_DRAWS) * (d1 + 1) + DrawCount(uniforms=d1)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        factors, (beta, tau_scale, tau_intercept), noise = (
            state.factors,
            state.coefficients,
            state.noise.noise,
        )
        likelihood, u = state.workspace.likelihood, state.workspace.sample_idiosyncratic(beta)
        (task_count, d1), rank = u.shape, len(factors.A1_columns)
        low_rank, precision = factors.A1 @ state.scores.c.T, likelihood.get_diagonal() / noise
        squares = jnp.sum((factors.A1 / factors.A1_columns) ** 2, axis=1) / factors.A1_rows**2
        is_non_centred = jnp.append(rng.uniform(d1) < 0.5, False)
        u = u.at[:, 0].set(0.0)
        residuals = likelihood.subtract_fitted(beta + u)
        cross = likelihood.compute_intercept_products() / noise
        intercept_variance = 1 / (precision[0] + state.tau[0] ** -2)

        def sample_scale(iteration: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
            u, scales, residuals, intercept_score, counts = carry
            is_intercept = iteration == d1
            i = jnp.where(is_intercept, d1, (iteration + 1) % d1)
            j = i % d1
            gain = cross[j] * intercept_variance * (j > 0)
            own_precision = jnp.maximum(precision[j] - gain * cross[j], 0)
            score = residuals.compute_score(j[None])[:, 0] / noise - gain * intercept_score
            information = own_precision, score + own_precision * u[j]
            unit = jnp.where(is_intercept, 1.0, tau_scale)
            other = jnp.where(is_intercept, tau_scale * scales[0], (j == 0) * scales[d1])

            def compute_prior(step: Array) -> tuple[Array, Array]:
                """The mean and variance of ``u_j`` plus the change in ``A1[j] . c``."""
                variance = (unit * scales[i] * step) ** 2 + other**2
                return (step - 1) * is_non_centred[i] * low_rank[j], variance

            def evaluate_density(step: Array) -> Array:
                scale = scales[i] * step
                row = evaluate_row_scale_prior(scale, j, state)
                row += jnp.where(is_non_centred[i], 0.0, evaluate_normals(step, rank, squares[j]))
                prior = jnp.where(is_intercept, evaluate_half_t(scale, data.scales.tau_intercept), row)
                return compute_log_marginal(*compute_prior(step), *information, likelihood.is_local) + prior

            step, new_counts = slice_sample_log_scale(evaluate_density, rng)
            mean, variance = compute_prior(step)
            total = sample_scalars(mean, variance, *information, rng)
            residuals = residuals.subtract_fitted((total - u[j])[:, None], j[None])
            intercept_score -= cross[j] * (total - u[j])
            return (
                u.at[j].set(total - mean),
                scales.at[i].multiply(step),
                residuals,
                intercept_score,
                counts + new_counts,
            )

        scales = jnp.append(factors.A1_rows, tau_intercept)
        carry = (
            u.T,
            scales,
            residuals,
            residuals.compute_score(np.zeros(1, int))[:, 0] / noise,
            StepCounts.create(),
        )
        u, scales, residuals, _, counts = rng.run_loop(
            d1 + 1, sample_scale, carry, DrawCount(task_count) + SLICE_DRAWS
        )
        multiplier = jnp.where(is_non_centred[:d1], scales[:d1] / factors.A1_rows, 1.0)
        state = state.replace_sites(
            A1=factors.A1 * multiplier[:, None],
            A1_rows=scales[:d1],
            tau_intercept=scales[d1],
            beta=beta + low_rank.T * (multiplier - 1) + u.T,
        )
        return state.replace_workspace(u=u.T, residuals=residuals), counts


@dataclass(frozen=True)
class IdiosyncraticScaleBlock(GibbsBlock):
    """``tau_scale`` given ``u``; then given its standardised part of ``u``: with a sign, Gaussian."""

    name = "idiosyncratic_scale"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS + DrawCount(len(data.y)) + count_half_t_multiplier_draws(1)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        (beta, tau_scale, tau_intercept), u, noise = (
            state.coefficients,
            state.workspace.u,
            state.noise.noise,
        )
        squares = jnp.sum(u**2, axis=0)

        def evaluate_density(step: Array) -> Array:
            tau = state.replace_sites(tau_scale=tau_scale * step).tau
            return evaluate_normals(tau, len(u), squares).sum() + evaluate_half_t(
                tau_scale * step, data.scales.tau_scale
            )

        step, counts = slice_sample_log_scale(evaluate_density, rng)
        state = state.replace_sites(tau_scale=(tau_scale := tau_scale * step))
        share = tau_scale * state.factors.A1_rows[0] / state.tau[0]
        part = u.at[:, 0].set(u[:, 0] * share**2 + share * tau_intercept * rng.normal(len(u)))
        xx, xr, rss = state.workspace.residuals.project_coefficients(part)
        prior = sample_half_t_precision(tau_scale, data.scales.tau_scale, rng)
        step = sample_multiplier(jnp.sum(xx / noise), jnp.sum(xr / noise), prior, rng)
        state = state.replace_sites(tau_scale=tau_scale * abs(step), beta=beta + (step - 1) * part)
        # The compiler reuses the projection's product of x and `part`.
        residuals = state.workspace.residuals
        residuals = residuals.interpolate_residuals(residuals.subtract_fitted(part), step - 1)
        return state.replace_workspace(
            residuals=residuals, rss=rss + (step - 1) * ((step - 1) * xx - 2 * xr)
        ), counts
