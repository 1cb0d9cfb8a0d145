"""Updates of the serial process ``a_t ~ GP(0, sigma_t^2 serial_ratio^2 exp(-|dt| / serial_range))``."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint, StepCounts
from bayes_metatensor.inference.blocks.densities import evaluate_half_t, evaluate_normals
from bayes_metatensor.inference.blocks.regression import compute_loading_sd
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample
from bayes_metatensor.inference.blocks.term_offset import compute_term_offset
from bayes_metatensor.inference.linalg.kalman import (
    FilterGains,
    SeriesLayout,
    compute_gains,
    compute_innovations,
    create_series_layout,
    sample_process,
)
from bayes_metatensor.inference.linalg.padded_rows import WorkingData
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.terms.sites import LOG_RANGE_PRIOR

# Directions in (log serial_ratio, log serial_range). The last keeps a long-range process's increments.
_DIRECTIONS = np.array([[1.0, 0.0], [0.0, 1.0], [0.5, 1.0]])


@dataclass(frozen=True)
class SerialScalesBlock(GibbsBlock):
    """``serial_ratio`` and ``serial_range`` given ``beta``, with the process integrated out.

    The data fix the innovations' variance far better than its parts, so every noise variance is multiplied
    by the factor that keeps the standardised sum of squares constant. That map preserves volume in the logs.
    The effects of the noise sd on ``beta_t``, which are ``W``'s last column, are divided to match.

    Attributes
    ----------
    has_noise
        Whether the family has noise variances to multiply.
    """

    has_noise: bool
    name = "serial_scales"

    def prepare_data(self, data: SweepData) -> SeriesLayout:
        return create_series_layout(np.asarray(data.rows.task), data.rows.row_data["time"], data.rows.mask)

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        return state.replace_sites(
            serial_ratio=start.sample_multiplier(),
            serial_range=np.exp(LOG_RANGE_PRIOR[0]) * start.sample_multiplier(),
            serial_process=np.zeros(len(data.rows.r)),
        )

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS * len(_DIRECTIONS)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        series, noise = data.block_data[self.name], state.noise
        weight, residual = series.gather(state.workspace.working.weight), _gather_residual(state, data)
        start = jnp.log(jnp.stack([state.extensions["serial_ratio"], state.extensions["serial_range"]]))

        def run_filter(point: Array) -> tuple[Array, Array]:
            """The log determinant of the rows' covariance, and their standardised sum of squares."""
            gains = compute_gains(series.gap, weight, *jnp.exp(point))
            squares = jnp.sum(weight * gains.retention * compute_innovations(gains, residual) ** 2)
            return -jnp.log(gains.retention).sum(), squares + jnp.sum(data.rss / noise.noise)

        start_squares, W, d2 = run_filter(start)[1], state.effects.W, data.y.shape[1]
        coupling = W[:, d2:] / compute_loading_sd(state, data)[:, d2 : W.shape[1]]

        def evaluate_density(point: Array) -> Array:
            log_determinant, squares = run_filter(point)
            prior = (
                evaluate_half_t(jnp.exp(point[0]), 1.0)
                - ((point[1] - LOG_RANGE_PRIOR[0]) / LOG_RANGE_PRIOR[1]) ** 2 / 2
            )
            if not self.has_noise:
                return prior - (log_determinant + squares) / 2
            log_multiplier = jnp.log(squares / start_squares)
            prior -= ((noise.log_noise + log_multiplier) / data.scales.log_noise) ** 2 / 2
            prior += evaluate_normals(jnp.exp(log_multiplier / 2), coupling.size, jnp.sum(coupling**2))
            return prior - (log_determinant + data.count.sum() * log_multiplier) / 2

        def sample_direction(index: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
            (point, counts), direction = carry, jnp.asarray(_DIRECTIONS)[index]
            step, new_counts = slice_sample(
                lambda step: evaluate_density(point + step * direction), 2.0, rng, is_cheap=False
            )
            return point + step * direction, counts + new_counts

        point, counts = rng.run_loop(
            len(_DIRECTIONS), sample_direction, (start, StepCounts.create()), SLICE_DRAWS
        )
        state = state.replace_sites(serial_ratio=jnp.exp(point[0]), serial_range=jnp.exp(point[1]))
        if self.has_noise:
            multiplier = run_filter(point)[1] / start_squares
            state = state.replace_sites(
                noise=noise.noise * multiplier,
                log_noise=noise.log_noise + jnp.log(multiplier),
                W=W.at[:, d2:].multiply(multiplier**-0.5),
            )
        return state, counts


@dataclass(frozen=True)
class SerialProcessBlock(GibbsBlock):
    """The process itself, for the blocks of the next sweep that cannot integrate it out."""

    name = "serial_process"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return DrawCount(_get_series(data).gap.size)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        series, gains = _get_series(data), _compute_current_gains(state, data)
        process = sample_process(gains, _gather_residual(state, data), rng.normal(*series.gap.shape))
        state = state.replace_sites(
            serial_process=series.scatter(process) * jnp.sqrt(state.noise.noise)[data.rows.task]
        )
        return state.replace_workspace(offset=compute_term_offset(state, data)), None


def whiten_serial_rows(
    design: Float[Array, "row width"], working: WorkingData, state: State, data: SweepData
) -> tuple[Float[Array, "row width"], WorkingData]:
    """Rows with independent errors, whose likelihood has the process integrated out."""
    series, gains = _get_series(data), _compute_current_gains(state, data)
    design, response = (
        series.scatter(compute_innovations(gains, series.gather(v))) for v in (design, working.response)
    )
    return design, WorkingData(response, working.weight * series.scatter(gains.retention))


def _get_series(data: SweepData) -> SeriesLayout:
    return data.block_data[SerialScalesBlock.name]


def _compute_current_gains(state: State, data: SweepData) -> FilterGains:
    series, sites = _get_series(data), state.extensions
    return compute_gains(
        series.gap,
        series.gather(state.workspace.working.weight),
        sites["serial_ratio"],
        sites["serial_range"],
    )


def _gather_residual(state: State, data: SweepData) -> Float[Array, "step lane"]:
    """The process plus the noise, in units of each task's noise sd."""
    fitted = data.rows.compute_fitted(state.coefficients.beta) + compute_term_offset(
        state, data, has_serial=False
    )
    residual = (state.workspace.working.response - fitted) / jnp.sqrt(state.noise.noise)[data.rows.task]
    return _get_series(data).gather(residual)
