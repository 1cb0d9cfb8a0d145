"""A task's serially correlated residuals, an Ornstein-Uhlenbeck process, at a cost linear in its rows.

Variances are in units of the task's noise variance, so the process has variance ``ratio^2`` and a row's own
error ``1 / weight``. Arrays have the row axis first, which the recursions run along.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.threads import raise_if_cancelled


class Filter(NamedTuple):
    """The variances of a Kalman filter and smoother, which do not depend on the responses.

    ``decay[i]`` leads from row ``i - 1`` to row ``i``, and ``smoother_gain[i]`` from ``i + 1`` back to ``i``.
    ``backward_variance[i]`` is the variance at row ``i`` given all rows and the process at row ``i + 1``.
    """

    decay: Float[np.ndarray, "row draw"]
    predicted_variance: Float[np.ndarray, "row draw"]
    smoother_gain: Float[np.ndarray, "row draw"]
    backward_variance: Float[np.ndarray, "row draw"]


class Interpolation(NamedTuple):
    """The process at query times is ``sum_j weight[j] * process[neighbor[j]] + N(0, variance)``."""

    neighbor: Int[np.ndarray, "2 query"]
    weight: Float[np.ndarray, "2 query draw"]
    variance: Float[np.ndarray, "query draw"]


@dataclass(frozen=True)
class SerialProcess:
    """``a ~ GP(0, ratio^2 exp(-|dt| / range))`` for each draw, and its rows' sorted times and weights."""

    ratio: Float[np.ndarray, " draw"]
    range: Float[np.ndarray, " draw"]
    time: Float[np.ndarray, " row"]
    weight: Float[np.ndarray, " row"]

    def run_filter(self) -> Filter:
        """The forward recursion for the variances. A row of weight 0 is unobserved."""
        scaled_gap = np.diff(self.time, prepend=-np.inf)[:, None] / self.range
        decay, innovation = np.exp(-scaled_gap), -(self.ratio**2) * np.expm1(-2 * scaled_gap)
        predicted, filtered = np.empty((2, *decay.shape))
        variance = np.zeros(len(self.ratio))
        for i, (squared_decay, weight) in enumerate(zip(decay**2, self.weight, strict=True)):
            raise_if_cancelled()
            predicted[i] = variance = squared_decay * variance + innovation[i]
            filtered[i] = variance = variance / (1 + weight * variance)
        fraction = filtered[:-1] / np.maximum(predicted[1:], 1e-300)
        gain, backward = np.zeros_like(decay), filtered.copy()
        gain[:-1], backward[:-1] = fraction * decay[1:], fraction * innovation[1:]
        return Filter(decay, predicted, gain, backward)

    def interpolate(self, time: Float[np.ndarray, " query"]) -> Interpolation:
        """The process at ``time`` given its values at the two neighbouring rows (it is Markov)."""
        previous = np.searchsorted(self.time, time, side="right")
        edges = np.concatenate([[-np.inf], self.time, [np.inf]])
        scaled_gap = np.stack([time - edges[previous], edges[previous + 1] - time])[..., None] / self.range
        unexplained, total = -np.expm1(-2 * scaled_gap), -np.expm1(-2 * scaled_gap.sum(axis=0))
        return Interpolation(
            np.clip([previous - 1, previous], 0, len(self.time) - 1),
            np.exp(-scaled_gap) * unexplained[::-1] / total,
            self.ratio**2 * unexplained.prod(axis=0) / total,
        )

    def sample_deviations(
        self, time: Float[np.ndarray, " query"], draw: Int[np.ndarray, " sample"], rng: np.random.Generator
    ) -> Float[np.ndarray, "sample query"]:
        """Joint samples of the process at ``time`` less its mean given the rows, by backward sampling."""
        merged = np.concatenate([time, self.time])
        order = np.argsort(merged, kind="stable")
        weight = np.concatenate([np.zeros(len(time)), self.weight])[order]
        _, _, gain, variance = SerialProcess(self.ratio, self.range, merged[order], weight).run_filter()
        result, state, sd = np.empty((len(time), len(draw))), np.zeros(len(draw)), np.sqrt(variance)
        for i in reversed(range(np.argmax(order < len(time)), len(order))):
            raise_if_cancelled()
            state = gain[i, draw] * state + sd[i, draw] * rng.standard_normal(len(draw))
            if order[i] < len(time):
                result[order[i]] = state
        return result.T

    def compute_root(self) -> Float[np.ndarray, "draw row row"]:
        """The Cholesky factor of the process's covariance at the rows."""
        lag = np.maximum(self.time[:, None] - self.time, 0) / self.range[:, None, None]
        scaled_gap = np.diff(self.time, prepend=-np.inf) / self.range[:, None]
        return np.tril(np.exp(-lag)) * (self.ratio[:, None] * np.sqrt(-np.expm1(-2 * scaled_gap)))[:, None]


class SerialSmoother:
    """Whitens columns of rows, and gives the process's posterior as if each column were the residuals.

    Attributes
    ----------
    whitened
        The columns times the inverse Cholesky factor of the rows' covariance.
    log_determinant
        That covariance's log determinant, less the one that the weights alone would give.
    """

    def __init__(self, process: SerialProcess, columns: Float[np.ndarray, "row draw column"]) -> None:
        decay, predicted, smoother_gain, variance = process.run_filter()
        inflation = 1 + process.weight[:, None] * predicted
        gain, decay, step = (1 - 1 / inflation)[..., None], decay[..., None], smoother_gain[..., None]
        innovations, mean = np.empty((2, *columns.shape))
        state = np.zeros(columns.shape[1:])
        for i in range(len(columns)):
            raise_if_cancelled()
            state = decay[i] * state
            innovations[i] = columns[i] - state
            mean[i] = state = state + gain[i] * innovations[i]
        for i in reversed(range(len(columns) - 1)):
            mean[i] += step[i] * (mean[i + 1] - decay[i + 1] * mean[i])
            variance[i] += smoother_gain[i] ** 2 * variance[i + 1]
        innovations *= np.sqrt(process.weight[:, None] / inflation)[..., None]
        self.whitened, self.log_determinant = innovations, np.log(inflation).sum(axis=0)
        self._process, self._mean, self._variance, self._gain = process, mean, variance, smoother_gain

    def predict(
        self, time: Float[np.ndarray, " query"]
    ) -> tuple[Float[np.ndarray, "query draw column"], Float[np.ndarray, "query draw"]]:
        """The process's posterior mean for each column, and its posterior variance, at ``time``."""
        index, weight, variance = self._process.interpolate(time)
        neighbours = self._variance[index]
        covariance = self._gain[index[0]] * neighbours[1]
        variance = variance + (weight**2 * neighbours).sum(axis=0) + 2 * weight.prod(axis=0) * covariance
        return (weight[..., None] * self._mean[index]).sum(axis=0), variance
