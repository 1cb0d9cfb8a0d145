"""Updates of the tasks' scores ``c_ts ~ N(m_s g_ts, g_ts^2 + nu_s^2)``, for gates ``g = y A2``."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint
from bayes_metatensor.inference.blocks.densities import evaluate_half_t, evaluate_normals
from bayes_metatensor.inference.blocks.regression import (
    compute_explained,
    compute_loading_sd,
    compute_score_prior,
    get_loadings,
    get_regressors,
    replace_loadings,
)
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample_log_scale
from bayes_metatensor.inference.linalg.batched import invert_cholesky, sum_weighted
from bayes_metatensor.inference.linalg.gaussian import RELAXATION, sample_gaussian
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.priors import compute_element_scale


@dataclass(frozen=True)
class ScoresBlock(GibbsBlock):
    """An overrelaxed update of each ``c_t``, with ``u_t`` integrated out."""

    name = "scores"

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        """A random mixture of the estimated scores. The first sweep fits the loadings to it."""
        rank = start.scores.shape[1]
        mixture = start.scores @ start.sample_normal((rank, rank)) * compute_element_scale(1.0, rank)
        return state.replace_sites(c=0.9 * mixture + 0.45 * start.sample_normal(start.scores.shape))

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return DrawCount(state.scores.c.size)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        likelihood, m = state.workspace.projection, state.scores.m
        gate, variance = compute_score_prior(state, data)
        root = invert_cholesky(likelihood.xx + jnp.eye(len(m))[..., None] / variance)
        shift = likelihood.xr + m[:, None] * gate / variance
        normal = (1 - RELAXATION**2) ** 0.5 * rng.normal(*gate.shape)
        half = sum_weighted(lambda s: root[:, s], (1 - RELAXATION) * shift, normal)
        c = sum_weighted(lambda s: root[s], half, RELAXATION * state.scores.c.T)
        return state.replace_sites(c=c.T), None


@dataclass(frozen=True)
class ShearBlock(GibbsBlock):
    """For each component, ``c_s -= z e`` and ``[W, A1] += a_s e'``, jointly with ``m_s``.

    No ``beta_t`` changes, and the prior is Gaussian in ``e``. This rotates the components and moves their
    means to and from ``W``, which the other blocks do only in small steps.
    """

    name = "shear"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        rank = len(state.scores.m)
        return DrawCount(state.effects.W.shape[1] + rank) * rank

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        gate, variance = compute_score_prior(state, data)
        prior, d2 = compute_loading_sd(state, data) ** -2, state.effects.W.shape[1]
        mean_prior, has_mean = data.scales.m**-2, state.scores.is_gated & data.is_full

        def shear_component(s: Any, carry: tuple[Array, ...], rng: RandomPool) -> tuple[Array, ...]:
            loadings, z, m = carry
            a, is_own = loadings[:, d2 + s], np.arange(len(z)) == d2 + s
            terms = jnp.where(is_own[:, None], gate[s] * has_mean, z)  # The component's own index holds m_s.
            weight = lax.rsqrt(variance[s])
            terms *= weight
            precision = terms @ terms.T + jnp.diag(jnp.where(is_own, mean_prior, a**2 @ prior))
            gradient = jnp.where(is_own, m[s] * mean_prior, a @ (loadings * prior))
            e = sample_gaussian(precision, terms @ (weight * (z[d2 + s] - m[s] * gate[s])) - gradient, rng)
            m, e = m.at[s].add(e[d2 + s] * has_mean), jnp.where(is_own, 0.0, e)
            return loadings + a[:, None] * e, z.at[d2 + s].add(-e @ z), m

        carry: tuple[Array, ...] = (get_loadings(state), get_regressors(state, data), state.scores.m)
        loadings, z, m = rng.run_loop(len(gate), shear_component, carry, DrawCount(prior.shape[1]))
        return replace_loadings(state, loadings).replace_sites(c=z[d2:].T, m=m), None


@dataclass(frozen=True)
class ComponentScalesBlock(GibbsBlock):
    """Multiply each ``a_s`` and its scale, and divide ``c_s``, which leaves every ``beta_t`` unchanged.

    ``b_s`` and ``nu_s`` are divided too, so that ``c_s`` keeps its prior. Without gates that is N(0, 1).
    The block ends the updates with ``u`` integrated out, and sets ``beta`` to ``beta - u``.
    """

    name = "component_scales"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS * len(state.scores.m)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        factors, scores, scales = state.factors, state.scores, data.scales
        gate_squares = (scores.A2[0] / scales.A2_constant) ** 2 + (scores.A2_scale / scales.A2_scale) ** 2
        gate_squares += data.is_full * (scores.nu / scales.nu) ** 2
        count = jnp.where(scores.is_gated, 2 + data.is_full, len(scores.c))
        squares = jnp.where(scores.is_gated, gate_squares, jnp.sum(scores.c**2, axis=0))

        def evaluate_density(step: Array) -> Array:
            return evaluate_half_t(factors.A1_columns * step, factors.A1_scale) + evaluate_normals(
                step, count, squares
            )

        step, counts = slice_sample_log_scale(evaluate_density, rng, len(scores.m))
        divisor = jnp.where(scores.is_gated, step, 1.0)
        state = state.replace_sites(
            A1=factors.A1 * step,
            A1_columns=factors.A1_columns * step,
            c=scores.c / step,
            A2=scores.A2 / divisor,
            A2_scale=scores.A2_scale / divisor,
            nu=scores.nu / divisor,
        )
        return state.replace_sites(beta=compute_explained(state, data)), counts
