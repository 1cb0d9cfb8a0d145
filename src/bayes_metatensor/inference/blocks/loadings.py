"""The update of the loadings ``[W, A1]``, with every ``u_t`` integrated out."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock
from bayes_metatensor.inference.blocks.densities import count_half_t_multiplier_draws, sample_half_t_precision
from bayes_metatensor.inference.blocks.regression import (
    compute_loading_sd,
    get_loadings,
    get_regressors,
    get_row_scale_mask,
    replace_loadings,
)
from bayes_metatensor.inference.linalg.batched import index_triangle, take_unchecked
from bayes_metatensor.inference.linalg.gaussian import (
    overrelax_conditional,
    sample_gaussian,
    sample_multiplier,
    sample_multipliers,
)
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData


@dataclass(frozen=True)
class LoadingsBlock(GibbsBlock):
    """``[W, A1]`` given ``c``, by blocks of features, each followed by its ``W_rows``.

    The first conditional is Gaussian, with the precision ``sum_t x_t' x_t kron z_t z_t'``. The response is
    linear in a row's scale too, given the standardised loadings, so with a sign attached that is Gaussian.
    """

    name = "loadings"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return _count_row_draws(state, data) * data.feature_blocks.size

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        z, sd, row_mask = (
            get_regressors(state, data),
            compute_loading_sd(state, data),
            get_row_scale_mask(state),
        )
        (block_count, size), (d1, p) = data.feature_blocks.shape, sd.shape
        row_index, (k, n, column_index) = index_triangle(size)[2], index_triangle(p)
        packed_index = (row_index[:, None, :, None] * len(k) + column_index[:, None]).reshape(size * p, -1)
        grams = state.workspace.residuals.gather_blocks(data.feature_blocks)
        packed = jnp.einsum("bit,jt->bij", grams, z[k] * z[n])
        W_rows = jnp.append(1.0, state.effects.W_rows)

        def sample_block(block: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
            loadings, multipliers, residuals = carry
            features = data.feature_blocks[block]
            old, applied, mask, scale, old_sd = (
                a[features] for a in (loadings, multipliers, jnp.asarray(row_mask), W_rows, sd)
            )
            gram = take_unchecked(packed[block].ravel(), packed_index)
            # An overlapping block may have changed a row's scale already.
            prior = (old_sd * jnp.where(mask, applied[:, None], 1.0)).ravel() ** -2
            score = (z @ residuals.compute_score(features)).T.ravel()
            step = sample_gaussian(
                *overrelax_conditional(gram + jnp.diag(prior), score - prior * old.ravel()), rng
            )
            new = old + step.reshape(size, p)
            if data.is_full:
                part = new * mask
                directions = (jnp.eye(size)[..., None] * part).reshape(size, -1)
                product = directions @ gram
                precision, score = product @ directions.T, directions @ score - product @ step
                prior = sample_half_t_precision(scale * applied, state.factors.A1_rows[features], rng)
                multiplier = sample_multipliers(precision, score, prior, rng)
                new, applied = new + part * (multiplier[:, None] - 1), applied * abs(multiplier)
            residuals = residuals.subtract_fitted(((new - old) @ z).T, features)
            return loadings.at[features].set(new), multipliers.at[features].set(applied), residuals

        carry = (get_loadings(state), jnp.ones(d1), state.workspace.residuals)
        loadings, multipliers, residuals = rng.run_loop(
            block_count, sample_block, carry, _count_row_draws(state, data) * size
        )
        state = replace_loadings(state, loadings).replace_sites(W_rows=state.effects.W_rows * multipliers[1:])
        return state.replace_workspace(residuals=residuals), None


@dataclass(frozen=True)
class CoordinateLoadingsBlock(GibbsBlock):
    """For each feature: its ``W_rows``, then its loadings one at a time. Only for the default structure.

    The cost is linear in the number of task features, where that of `LoadingsBlock` is quadratic. It mixes as
    well if they are weakly correlated.
    """

    name = "loadings"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return _count_row_draws(state, data) * len(state.factors.A1)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        z, old, mask = (
            get_regressors(state, data),
            get_loadings(state),
            jnp.asarray(get_row_scale_mask(state)),
        )
        weights, priors = state.workspace.residuals.get_diagonal(), compute_loading_sd(state, data) ** -2
        information, parts = weights @ (z**2).T, old * mask @ z
        W_rows = jnp.append(1.0, state.effects.W_rows)

        def sample_row(j: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
            loadings, multipliers, residuals = carry
            features, weight, part = jnp.reshape(j, 1), weights[j], parts[j]
            score = residuals.compute_score(features)[:, 0]
            row_prior = sample_half_t_precision(W_rows[j], state.factors.A1_rows[j], rng)
            multiplier = sample_multiplier(weight @ part**2, part @ score, row_prior, rng)
            scale = jnp.where(mask[j], multiplier, 1.0)
            row, prior, normal = old[j] * scale, priors[j] / scale**2, rng.normal(len(z))

            def sample_loading(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                new, change = carry
                gradient = z[i] @ (score - weight * change) - prior[i] * row[i]
                precision, shift = overrelax_conditional(information[j, i] + prior[i], gradient)
                step = shift / precision + normal[i] * lax.rsqrt(precision)
                return new.at[i].add(step), change + step * z[i]

            new, change = lax.fori_loop(0, len(z), sample_loading, (row, (multiplier - 1) * part))
            residuals = residuals.subtract_fitted(change[:, None], features)
            return loadings.at[j].set(new), multipliers.at[j].set(abs(multiplier)), residuals

        carry = (old, jnp.ones(len(old)), state.workspace.residuals)
        loadings, multipliers, residuals = rng.run_loop(
            len(old), sample_row, carry, _count_row_draws(state, data)
        )
        state = replace_loadings(state, loadings).replace_sites(W_rows=state.effects.W_rows * multipliers[1:])
        return state.replace_workspace(residuals=residuals), None


def _count_row_draws(state: State, data: SweepData) -> DrawCount:
    loading_count = state.effects.W.shape[1] + len(state.scores.m)
    return DrawCount(loading_count) + count_half_t_multiplier_draws(data.is_full)
