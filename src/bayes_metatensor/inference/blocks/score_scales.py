"""Updates of the scores' prior: each component's gate ``y . b_s``, baseline sd and latent mean."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StepCounts
from bayes_metatensor.inference.blocks.densities import evaluate_half_normal, evaluate_normals
from bayes_metatensor.inference.blocks.steps import (
    SLICE_DRAWS,
    count_hamiltonian_draws,
    sample_task_feature_slopes,
    slice_sample,
    slice_sample_log_scale,
)
from bayes_metatensor.inference.linalg.batched import sum_weighted
from bayes_metatensor.inference.linalg.gaussian import compute_log_marginal, compute_scalar_posterior
from bayes_metatensor.inference.linalg.projection import Projection
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import ScoreSites, State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.task_prior import compute_score_variance


@dataclass(frozen=True)
class ScoreScalesBlock(GibbsBlock):
    """For each component: ``b_s``, ``nu_s`` and ``m_s``, with ``c_s`` integrated out. Last, ``A2_scale``.

    ``c_s`` keeps its standardised distance from its conditional mean. Nothing changes in an ungated chain.
    """

    name = "score_scales"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return (_count_component_draws(data) + SLICE_DRAWS) * (len(state.scores.m) * data.may_gate)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        if not data.may_gate:
            return state, None
        scores, counts = lax.cond(
            state.scores.is_gated,
            lambda: _sample_score_scales(state.scores, state.workspace.projection, data, rng),
            lambda: (state.scores, StepCounts.create()),
        )
        return state._replace(scores=scores), counts


def _count_component_draws(data: SweepData) -> DrawCount:
    d2 = data.y.shape[1]
    scalar_draws = SLICE_DRAWS * (4 if data.is_full else 2)
    return count_hamiltonian_draws(d2 - 1) + scalar_draws + DrawCount(int(data.is_full))


def _sample_score_scales(
    scores: ScoreSites, likelihood: Projection, data: SweepData, rng: RandomPool
) -> tuple[ScoreSites, StepCounts]:
    def update_component(s: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
        values, counts = carry
        b, scale, m, nu, c = (value[s] for value in values)
        precision = likelihood.xx[s, s]
        shift = sum_weighted(lambda k: likelihood.xx[s, k], -values[-1], likelihood.xr[s] + precision * c)
        new, new_counts = _sample_component(b, scale, m, nu, c, precision, shift, data, rng)
        return tuple(
            old.at[s].set(value) for old, value in zip(values, new, strict=True)
        ), counts + new_counts

    carry = (scores.A2.T, scores.A2_scale, scores.m, scores.nu, scores.c.T), StepCounts.create()
    (b, scale, m, nu, c), counts = rng.run_loop(
        len(scores.m), update_component, carry, _count_component_draws(data)
    )
    slope_count = b.shape[1] - 1
    squares = slope_count * jnp.sum(b[:, 1:] ** 2, axis=1) / scale**2

    def evaluate_density(step: Array) -> Array:
        return evaluate_normals(step, slope_count, squares) + evaluate_half_normal(
            scale * step, data.scales.A2_scale
        )

    step, scale_counts = slice_sample_log_scale(evaluate_density, rng, len(m))
    return scores._replace(A2=b.T, A2_scale=scale * step, m=m, nu=nu, c=c.T), counts + scale_counts


def _sample_component(
    b: Float[Array, " d2"],
    scale: Array,
    m: Array,
    nu: Array,
    c: Float[Array, " task"],
    precision: Float[Array, " task"],
    shift: Float[Array, " task"],
    data: SweepData,
    rng: RandomPool,
) -> tuple[tuple[Array, ...], StepCounts]:
    """New values of the first five arguments. The scores' likelihood has ``precision`` and ``shift``."""
    constant, slopes, y, scales, counts = b[0], b[1:], data.y[:, 1:], data.scales, StepCounts.create()

    def compute_posterior(gate: Array, m: Array, nu: Array) -> tuple[Array, Array]:
        return compute_scalar_posterior(m * gate, compute_score_variance(gate, nu), precision, shift)

    old_mean, old_sd = compute_posterior(data.y @ b, m, nu)

    def evaluate_likelihood(gate: Array, nu: Array) -> Array:
        variance = compute_score_variance(gate, nu)
        return compute_log_marginal(m * gate, variance, precision, shift, data.likelihood.is_local)

    if len(slopes):
        information = _estimate_information(constant, scale, m, nu**2 + 1 / (precision + 1e-100))
        # Steps shrink as the fourth root of the dimension. This many still cross the posterior.
        leapfrog_count = math.ceil(3.5 * len(slopes) ** 0.25)
        slopes, counts = sample_task_feature_slopes(
            lambda g: evaluate_likelihood(constant + g, nu),
            slopes,
            scale,
            information,
            leapfrog_count,
            y,
            data,
            rng,
        )
    varying = y @ slopes

    def sample_scalar(index: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
        point, counts = carry

        def apply_step(step: Array) -> tuple[Array, ...]:
            """Shift the constant; scale the slopes; scale ``nu``; or rotate the constant into ``nu``."""
            offset, log_slopes, log_nu, angle = (jnp.where(index == i, step, 0.0) for i in range(4))
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            return (
                cos * point[0] + sin * point[2] + offset / 3,
                point[1] * jnp.exp(log_slopes),
                abs(cos * point[2] - sin * point[0]) * jnp.exp(log_nu),
            )

        def evaluate_density(step: Array) -> Array:
            constant, multiplier, nu = apply_step(step)
            squares = (constant / scales.A2_constant) ** 2 + (scale * multiplier / scales.A2_scale) ** 2
            prior = jnp.where((index == 1) | (index == 2), step, 0.0) - (squares + (nu / scales.nu) ** 2) / 2
            return evaluate_likelihood(constant + multiplier * varying, nu) + prior

        step, new_counts = slice_sample(evaluate_density, 3.0, rng)
        return apply_step(step), counts + new_counts

    carry = (constant, jnp.ones(()), nu), counts
    (constant, multiplier, nu), counts = rng.run_loop(
        4 if data.is_full else 2, sample_scalar, carry, SLICE_DRAWS
    )
    gate = constant + multiplier * varying
    variance = compute_score_variance(gate, nu)
    if data.is_full:
        weight = gate / (1 + precision * variance)
        total = weight @ (precision * gate) + scales.m**-2
        m = weight @ shift / total + rng.normal() * lax.rsqrt(total)
    mean, sd = compute_posterior(gate, m, nu)
    c = mean + sd / old_sd * (c - old_mean)
    return (jnp.append(constant, multiplier * slopes), scale * multiplier, m, nu, c), counts


def _estimate_information(constant: Array, scale: Array, m: Array, variance: Float[Array, " task"]) -> Array:
    """One task's approximate Fisher information about a gate that is ``N(constant, scale^2)`` over tasks.

    ``variance`` is that of an observed score at a zero gate. The second term is from the few tasks whose
    gate is within ``sqrt(variance)`` of zero, which are the most informative.
    """
    square = constant**2 + scale**2
    typical = (2 * square / (square + variance) + m**2) / (square + variance)
    near_zero = 1.25 * (1 + m**2) * jnp.exp(-((constant / scale) ** 2) / 2) * scale**2
    return jnp.mean(typical + near_zero * lax.rsqrt(variance * (scale**2 + variance)) / (scale**2 + variance))
