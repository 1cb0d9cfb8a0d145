"""Non-centred updates of the scales of the loadings' columns.

The response is linear in a scale, given the standardised loadings, so with a sign attached it is Gaussian.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock
from bayes_metatensor.inference.blocks.densities import count_half_t_multiplier_draws, sample_half_t_precision
from bayes_metatensor.inference.blocks.regression import (
    get_column_scale_mask,
    get_loadings,
    get_regressors,
    get_scaled_columns,
    replace_loadings,
)
from bayes_metatensor.inference.linalg.batched import sum_weighted
from bayes_metatensor.inference.linalg.gaussian import sample_multiplier, sample_multipliers
from bayes_metatensor.inference.linalg.projection import Projection, ScalarProjection
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.parameters import compute_column_scales


@dataclass(frozen=True)
class ColumnScalesBlock(GibbsBlock):
    """``W_scale``; the scales of the columns of ``A1`` and of a few of ``W``, jointly; then ``A1_scale``.

    It leaves the likelihood of the scores in the workspace, as that comes from the same projection.

    Attributes
    ----------
    interaction_count
        The columns of interactions that one sweep rescales. The cost is quadratic in it.
    """

    interaction_count: int = 3
    name = "column_scales"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        d2, effect_count = len(state.effects.W_columns), 1 + self.interaction_count
        columns = count_half_t_multiplier_draws(min(d2, effect_count) + len(state.scores.m))
        return columns + count_half_t_multiplier_draws(1 + (d2 > 1)) + DrawCount(uniforms=d2 > effect_count)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        d2, rank = len(state.effects.W_columns), len(state.scores.m)
        selection, column_mask = self._select_columns(d2, rank, rng), get_column_scale_mask(state)
        first = selection.shape[1] - rank  # The index of the first factor among the selected columns.
        is_interaction = (np.arange(d2 + rank) > 0) & (np.arange(d2 + rank) < d2)
        scaled = get_scaled_columns(state)
        z, directions = get_regressors(state, data)[scaled], (get_loadings(state) * column_mask)[:, scaled]
        (xx, xr), interactions, cross = state.workspace.residuals.project_loadings(
            directions @ selection, (directions * is_interaction @ z).T
        )
        if d2 > 1:
            state, step = _rescale_interactions(state, interactions, data, rng)
            z, xr = z * jnp.where(is_interaction, step, 1.0)[:, None], xr - (step - 1) * cross
        z = selection.T @ z
        precision, score = jnp.sum(xx * z * z[:, None], axis=2), jnp.sum(xr * z, axis=1)

        effects, factors = state.effects, state.factors
        columns = jnp.concatenate([effects.W_columns, factors.A1_columns])
        scales = jnp.append(
            compute_column_scales(d2, effects.W_scale, data.scales), jnp.full(rank, factors.A1_scale)
        )
        prior = sample_half_t_precision(columns @ selection, scales @ selection, rng)
        local = sample_multipliers(precision, score, prior, rng)

        is_factor = np.arange(len(local)) >= first
        direction, prior = (
            local * is_factor,
            sample_half_t_precision(factors.A1_scale, data.scales.A1_scale, rng),
        )
        score = direction @ (score - precision @ (local - 1))
        common = sample_multiplier(direction @ precision @ direction, score, prior, rng)

        step = local + (common - 1) * direction
        multiplier, factor_step = 1 + selection @ (step - 1), step[first:, None]
        columns = columns * abs(multiplier)
        multiplier = jnp.ones(column_mask.shape[1]).at[scaled].set(multiplier)
        state = replace_loadings(state, get_loadings(state) * jnp.where(column_mask, multiplier, 1.0))
        state = state.replace_sites(
            W_columns=columns[:d2], A1_columns=columns[d2:], A1_scale=factors.A1_scale * abs(common)
        )
        xr = sum_weighted(lambda j: xx[j, first:], z * (1 - step * ~is_factor)[:, None], xr[first:])
        projection = Projection(xx[first:, first:] * factor_step * factor_step[:, None], xr * factor_step)
        return state.replace_workspace(projection=projection, residuals=None), None

    def _select_columns(self, d2: int, rank: int, rng: RandomPool) -> Float[Array, "p selected"]:
        """The constant column of ``W``, a random range of its others, and every column of ``A1``."""
        if d2 <= 1 + self.interaction_count:
            return jnp.eye(d2 + rank)
        others = 1 + (jnp.floor(rng.uniform() * (d2 - 1)) + np.arange(self.interaction_count)) % (d2 - 1)
        return 1.0 * (np.arange(d2 + rank)[:, None] == jnp.hstack([0, others, d2 + np.arange(rank)]))


def _rescale_interactions(
    state: State, likelihood: ScalarProjection, data: SweepData, rng: RandomPool
) -> tuple[State, Array]:
    """Multiply ``W_scale``, the interactions and their column scales. Also returns the multiplier."""
    effects = state.effects
    (d1, effect_count), d2 = effects.W.shape, len(effects.W_columns)
    is_interaction = np.outer(np.arange(d1), np.arange(effect_count) % d2) > 0  # delta has the index d2.
    prior = sample_half_t_precision(effects.W_scale, data.scales.W_scale, rng)
    step = sample_multiplier(likelihood.xx.sum(), likelihood.xr.sum(), prior, rng)
    return state.replace_sites(
        W=effects.W * jnp.where(is_interaction, step, 1.0),
        W_columns=effects.W_columns * jnp.where(np.arange(d2) > 0, abs(step), 1.0),
        W_scale=effects.W_scale * abs(step),
    ), step
