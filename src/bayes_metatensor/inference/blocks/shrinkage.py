"""Centred updates of the shrinkage scales. They leave the loadings, and so the likelihood, unchanged."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint, StepCounts
from bayes_metatensor.inference.blocks.densities import (
    evaluate_half_t,
    evaluate_normals,
)
from bayes_metatensor.inference.blocks.regression import (
    compute_loading_sd,
    get_column_scale_mask,
    get_loadings,
    get_row_scale_mask,
    get_scaled_columns,
)
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample_log_scale
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.parameters import compute_column_scales
from bayes_metatensor.models.priors import LOG_MAIN_SD, compute_element_scale


@dataclass(frozen=True)
class LocalScalesBlock(GibbsBlock):
    """The scale of each row of ``W`` given that row, and then each column's scale given the loadings."""

    name = "local_scales"

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        d1, (d2, rank) = len(state.factors.A1), state.scores.A2.shape
        W_scale = start.sample_multiplier() * compute_element_scale(0.1 * start.within_sd, d1, d2 - 1)
        A1_scale = start.sample_multiplier() * compute_element_scale(start.within_sd, d1, rank)
        mean_scale = compute_element_scale(0.5 * start.within_sd, d1)
        return state.replace_sites(
            log_main=np.log(compute_element_scale(0.5, d2 - 1)),
            W_rows=np.maximum(np.abs(start.slopes) / mean_scale, 1),
            W_columns=(np.arange(d2 * data.is_full) == 0) * mean_scale + W_scale,
            W_scale=W_scale,
            A1_columns=np.ones(rank) * A1_scale,
            A1_scale=A1_scale,
        )

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS * (2 * (len(state.factors.A1) + len(get_scaled_columns(state))))

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        (d1, rank), d2, columns = (
            state.factors.A1.shape,
            len(state.effects.W_columns),
            get_scaled_columns(state),
        )
        column_mask, row_mask = get_column_scale_mask(state), get_row_scale_mask(state)
        row_mask[0, 1:d2] = True  # The main effects' scale is the first row's.
        sizes = np.concatenate([row_mask.sum(axis=1), column_mask.sum(axis=0)[columns]])
        index = np.arange(len(sizes))
        W_scales = compute_column_scales(d2, state.effects.W_scale, data.scales)
        prior_scales = jnp.concatenate(
            [state.factors.A1_rows, W_scales, jnp.full(rank, state.factors.A1_scale)]
        )

        def replace_scales(scales: Array) -> State:
            main, W_rows, W_columns, A1_columns = jnp.split(scales, [1, d1, d1 + d2])
            return state.replace_sites(
                log_main=jnp.log(main[0]), W_rows=W_rows, W_columns=W_columns, A1_columns=A1_columns
            )

        def sample_scales(is_column_pass: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
            scales, counts = carry
            squares = (get_loadings(state) / compute_loading_sd(replace_scales(scales), data)) ** 2
            squares = jnp.concatenate(
                [jnp.sum(squares * row_mask, axis=1), jnp.sum(squares * column_mask, axis=0)[columns]]
            )

            def evaluate_density(step: Array) -> Array:
                lognormal = -((jnp.log(scales * step / data.scales.main_effects) / LOG_MAIN_SD) ** 2) / 2
                prior = jnp.where(index == 0, lognormal, evaluate_half_t(scales * step, prior_scales))
                return evaluate_normals(step, sizes, squares) + prior

            # Rows and columns depend on each other, so they alternate.
            step, new_counts = slice_sample_log_scale(evaluate_density, rng, len(sizes))
            return scales * jnp.where((index >= d1) == is_column_pass, step, 1.0), counts + new_counts

        effects = state.effects
        scales = jnp.hstack(
            [jnp.exp(effects.log_main), effects.W_rows, effects.W_columns, state.factors.A1_columns]
        )
        scales, counts = rng.run_loop(
            2, sample_scales, (scales, StepCounts.create()), SLICE_DRAWS * len(sizes)
        )
        return replace_scales(scales), counts


@dataclass(frozen=True)
class GlobalScalesBlock(GibbsBlock):
    """``A1_scale`` and ``W_scale`` given the column scales; then row scales against column scales.

    The last two steps multiply the scales of the rows and divide those of the columns, at fixed products.
    """

    name = "global_scales"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS * (4 if data.is_full else 1)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        def apply_multipliers(multipliers: Array) -> State:
            A1_common, W_common, W_row, A1_row = multipliers
            effects, factors, W_row = state.effects, state.factors, W_row * A1_row
            return state.replace_sites(
                W_rows=effects.W_rows * W_row,
                W_columns=effects.W_columns / W_row,
                W_scale=effects.W_scale * W_common / W_row,
                A1_rows=factors.A1_rows * A1_row,
                A1_columns=factors.A1_columns / A1_row,
                A1_scale=factors.A1_scale * A1_common / A1_row,
                tau_scale=state.coefficients.tau_scale / A1_row,
            )

        def sample_multiplier(index: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
            multipliers, counts = carry

            def apply_step(step: Array) -> Array:
                return multipliers * jnp.where(np.arange(4) == index, step, 1.0)

            step, new_counts = slice_sample_log_scale(
                lambda step: _evaluate_scale_prior(apply_multipliers(apply_step(step)), data), rng
            )
            return apply_step(step), counts + new_counts

        carry = (jnp.ones(4), StepCounts.create())
        multipliers, counts = rng.run_loop(4 if data.is_full else 1, sample_multiplier, carry, SLICE_DRAWS)
        return apply_multipliers(multipliers), counts


def _evaluate_scale_prior(state: State, data: SweepData) -> Array:
    effects, factors, scales = state.effects, state.factors, data.scales
    terms = [
        evaluate_half_t(factors.A1_columns, factors.A1_scale),
        evaluate_half_t(factors.A1_scale, scales.A1_scale),
    ]
    if data.is_full:
        column_scales = compute_column_scales(len(effects.W_columns), effects.W_scale, scales)
        terms += [
            evaluate_half_t(factors.A1_rows, 1.0),
            evaluate_half_t(effects.W_rows, factors.A1_rows[1:]),
            evaluate_half_t(effects.W_columns, column_scales),
            evaluate_half_t(effects.W_scale, scales.W_scale),
            evaluate_half_t(state.coefficients.tau_scale, scales.tau_scale),
        ]
    return jnp.hstack(terms).sum()
