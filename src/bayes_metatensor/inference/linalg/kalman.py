"""The Kalman filter and simulation smoother of a scalar Ornstein-Uhlenbeck process, for all tasks at once."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int


class SeriesLayout(NamedTuple):
    """Rows as (step, lane): each lane holds whole tasks end to end, and the filter is vectorised over lanes.

    Attributes
    ----------
    row_index
        The row at each step of each lane; out of bounds where a lane has ended.
    cell_index
        Each row's index into the flattened lanes; out of bounds for padding.
    gap
        The time since the task's previous row; infinite at its first row and where a lane has ended.
    """

    row_index: Int[Any, "step lane"]
    cell_index: Int[Any, " row"]
    gap: Float[Any, "step lane"]

    def gather(self, values: Float[Array, "row *rest"]) -> Float[Array, "step lane *rest"]:
        return jnp.take(values, self.row_index, axis=0, fill_value=0)

    def scatter(self, values: Float[Array, "step lane *rest"]) -> Float[Array, "row *rest"]:
        return jnp.take(values.reshape(-1, *values.shape[2:]), self.cell_index, axis=0, fill_value=0)


def create_series_layout(task: np.ndarray, time: np.ndarray, mask: np.ndarray) -> SeriesLayout:
    """Pack rows that are sorted by task and time into lanes as long as the longest task.

    Tasks are taken from the longest, and a lane is closed when the next does not fit, so at most half of the
    cells are empty.
    """
    rows = np.flatnonzero(mask)
    task, count = task[rows], np.bincount(task[rows])
    step_count, first_cell, cell = int(count.max()), np.zeros_like(count), 0
    for index in np.argsort(-count, kind="stable"):
        if cell % step_count + count[index] > step_count:
            cell += -cell % step_count
        first_cell[index], cell = cell, cell + int(count[index])
    rank = np.arange(len(rows)) - (np.cumsum(count) - count)[task]
    lane, step = np.divmod(first_cell[task] + rank, step_count)
    shape = step_count, lane.max() + 1
    row_index, gap = np.full(shape, len(mask), np.int32), np.full(shape, np.inf)
    cell_index = np.full(len(mask), row_index.size, np.int32)
    row_index[step, lane], cell_index[rows] = rows, step * shape[1] + lane
    gap[step, lane] = np.where(rank > 0, np.diff(time[rows], prepend=0), np.inf)
    return SeriesLayout(row_index, cell_index, gap)


class FilterGains(NamedTuple):
    """The part of the filter that does not depend on the observed values.

    Attributes
    ----------
    decay, renewal
        The state is ``decay`` times the previous one, plus noise of variance ``renewal``.
    variance
        The state's variance given the earlier rows.
    retention
        The posterior variance over ``variance``, and the innovation's precision over the row's weight.
    """

    decay: Float[Array, "step lane"]
    renewal: Float[Array, "step lane"]
    variance: Float[Array, "step lane"]
    retention: Float[Array, "step lane"]


def compute_gains(gap: Array, weight: Float[Array, "step lane"], sd: Array, time_scale: Array) -> FilterGains:
    """For rows with noise variances ``1 / weight``, and the covariance ``sd^2 exp(-|dt| / time_scale)``."""
    decay = jnp.exp(-gap / time_scale)
    renewal = sd**2 * (1 - decay**2)

    def step_forward(posterior_variance: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        decay, renewal, weight = inputs
        variance = decay**2 * posterior_variance + renewal
        return variance / (1 + weight * variance), variance

    variance = lax.scan(step_forward, jnp.zeros_like(gap[0]), (decay, renewal, weight))[1]
    return FilterGains(decay, renewal, variance, 1 / (1 + weight * variance))


def compute_innovations(gains: FilterGains, values: Float[Array, "step lane *column"]) -> Array:
    """Each value minus its prediction from the task's earlier values. The innovations are independent."""

    def step_forward(mean: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        decay, retention, value = inputs
        innovation = value - (decay * mean.T).T
        return value - (retention * innovation.T).T, innovation

    return lax.scan(step_forward, jnp.zeros_like(values[0]), (gains.decay, gains.retention, values))[1]


def sample_process(gains: FilterGains, values: Float[Array, "step lane"], normal: Array) -> Array:
    """Sample the process given ``values``, by forward filtering and backward sampling."""
    mean = values - gains.retention * compute_innovations(gains, values)
    variance = gains.variance * gains.retention
    next_decay, next_renewal, next_variance = (jnp.roll(array, -1, axis=0) for array in gains[:3])
    slope = next_decay * variance / next_variance
    offset = mean * (1 - slope * next_decay) + jnp.sqrt(variance * next_renewal / next_variance) * normal

    def step_backward(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        current = inputs[0] + inputs[1] * following
        return current, current

    return lax.scan(step_backward, jnp.zeros_like(values[0]), (offset, slope), reverse=True)[1]
