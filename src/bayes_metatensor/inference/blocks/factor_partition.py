"""The division of each coefficient's variance between the components and the idiosyncratic effect."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock
from bayes_metatensor.inference.blocks.densities import evaluate_half_t, evaluate_normals
from bayes_metatensor.inference.blocks.regression import compute_explained, evaluate_row_scale_prior
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData


@dataclass(frozen=True)
class FactorPartitionBlock(GibbsBlock):
    """Rows ``a = A1[j]`` and their ``tau_j`` given ``beta``, with ``c`` integrated out; then ``c``.

    The data fix little but the sum of the two variances, and updates given ``c`` cross that ridge in about as
    many sweeps as there are tasks. Given the other coefficients, ``c_t ~ N(m_t, C)``, so coefficient ``j`` is
    a regression on ``m_t`` with slopes ``a`` and residual variance ``a' C a + tau_j^2``. At a fixed residual
    variance, ``a`` is Gaussian but for the scale that sets ``tau_j``, by which candidates are resampled.
    That scale is ``tau_intercept`` or ``A1_rows[j]``. The latter is also in the prior of ``a``, so the
    candidates read a noisy copy of it, an auxiliary variable.

    It changes nothing if there are gates, under which ``C`` differs between tasks.

    Attributes
    ----------
    max_row_count
        The most rows that one sweep updates: the intercept's, and a random range of the others.
    copy_sd
        The sd of the noise in the copy of ``log A1_rows[j]``.
    """

    max_row_count: int = 4
    candidate_count: int = 64
    copy_sd: float = 0.5
    name = "factor_partition"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return self._count_row_draws(state) * self._count_rows(state) + DrawCount(state.scores.c.size, 1)

    def _count_rows(self, state: State) -> int:
        return min(self.max_row_count, len(state.factors.A1))

    def _count_row_draws(self, state: State) -> DrawCount:
        return DrawCount(self.candidate_count * len(state.scores.m) + 1, 1)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        old = state.factors.A1, state.factors.A1_rows, state.coefficients.tau_intercept, state.scores.c
        A1, A1_rows, tau_intercept, c = lax.cond(
            state.scores.is_gated, lambda: old, lambda: self._sample_sites(rng, state, data)
        )
        return state.replace_sites(A1=A1, A1_rows=A1_rows, tau_intercept=tau_intercept, c=c), None

    def _sample_sites(self, rng: RandomPool, state: State, data: SweepData) -> tuple[Array, ...]:
        A1, c, columns = state.factors.A1, state.scores.c, state.factors.A1_columns
        deviation = state.coefficients.beta - compute_explained(state, data) + c @ A1.T
        # A square root of the scatter matrix, whose own entries would cancel where `tau` is small.
        triangle = jnp.linalg.qr(deviation, mode="r")
        (d1, rank), first = A1.shape, rng.uniform()
        identity = jnp.eye(rank)

        def compute_tau(scales: Array) -> Array:
            return state.replace_sites(A1_rows=scales[:d1], tau_intercept=scales[d1]).tau

        def sample_row(iteration: Any, carry: tuple[Array, Array], rng: RandomPool) -> tuple[Array, Array]:
            A1, scales = carry
            is_slope = iteration > 0
            j = is_slope * (1 + (jnp.asarray(first * (d1 - 1), int) + iteration) % max(d1 - 1, 1))
            i, tau = jnp.where(is_slope, j, d1), compute_tau(scales)
            unit = jnp.where(is_slope, state.coefficients.tau_scale, 1.0)
            weight = (np.arange(d1) != j)[:, None] / tau[:, None]
            root = _compute_covariance_root(A1 * weight, identity)
            mean = triangle @ (A1 * weight**2 @ root @ root.T)
            explained = jnp.sum((A1[j] @ root) ** 2)
            residual_sd = jnp.sqrt(explained + tau[j] ** 2)

            copy = scales[j] * jnp.exp(is_slope * self.copy_sd * rng.normal())
            loading_root = _compute_covariance_root(mean / residual_sd, identity / (copy * columns))
            whitened = triangle[:, j] @ mean @ loading_root / residual_sd**2
            candidates = (whitened + rng.normal(self.candidate_count, rank)) @ loading_root.T
            variances = scales[i] ** 2 + (explained - jnp.sum((candidates @ root) ** 2, axis=1)) / unit**2
            candidates, sds = jnp.vstack([A1[j], candidates]), jnp.append(scales[i], jnp.sqrt(variances))

            squares, ratio = jnp.sum((candidates / (copy * columns)) ** 2, axis=1), sds / copy
            row_prior = evaluate_normals(ratio, rank, squares) + squares / 2
            row_prior -= (jnp.log(ratio) / self.copy_sd) ** 2 / 2
            row_prior += evaluate_row_scale_prior(sds, j, state)
            log_prior = jnp.where(is_slope, row_prior, evaluate_half_t(sds, data.scales.tau_intercept))
            log_weight = jnp.where(sds > 0, log_prior - 2 * jnp.log(sds), -jnp.inf)
            mass = jnp.cumsum(jnp.exp(log_weight - log_weight.max()))
            index = jnp.sum(mass < rng.uniform() * mass[-1])
            return A1.at[j].set(candidates[index]), scales.at[i].set(sds[index])

        carry = A1, jnp.append(state.factors.A1_rows, state.coefficients.tau_intercept)
        A1, scales = rng.run_loop(self._count_rows(state), sample_row, carry, self._count_row_draws(state))
        tau = compute_tau(scales)[:, None]
        root = _compute_covariance_root(A1 / tau, identity)
        return A1, scales[:d1], scales[d1], (deviation @ (A1 / tau**2 @ root) + rng.normal(*c.shape)) @ root.T


def _compute_covariance_root(
    design: Float[Array, "n rank"], prior_root: Float[Array, "rank rank"]
) -> Float[Array, "rank rank"]:
    """``root`` with ``root root' = (design' design + prior_root' prior_root)^-1``."""
    triangle = jnp.linalg.qr(jnp.vstack([design, prior_root]), mode="r")
    return solve_triangular(triangle, jnp.eye(len(triangle)))
