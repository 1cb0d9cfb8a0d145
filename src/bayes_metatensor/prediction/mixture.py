"""A mixture of normal distributions for each row: its moments, quantiles, density and CDF."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, ndtri


class NormalMixture(NamedTuple):
    """Normal components for each row, with positive weights that the rows may share."""

    weight: Float[np.ndarray, "*row component"]
    mean: Float[np.ndarray, "row component"]
    variance: Float[np.ndarray, "row component"]

    def compute_log_density(self, value: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
        """The log density at one value a row."""
        precision = 1 / self.variance
        terms = (self.mean - value[:, None]) ** 2 * precision / -2 + np.log(self.weight)
        peak = terms.max(axis=1)
        terms -= peak[:, None]
        # Far below the peak a term adds nothing, and exp is slow on results that underflow.
        np.exp(np.maximum(terms, -300, out=terms), out=terms)
        return peak + np.log(np.vecdot(terms, np.sqrt(precision, out=precision)) / np.sqrt(2 * np.pi))

    def compute_cdf(self, value: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
        """The distribution function at one value a row."""
        probability = ndtr((value[:, None] - self.mean) / np.sqrt(self.variance))
        return np.minimum(np.vecdot(probability, self.weight), 1)

    def summarize(self, probabilities: Iterable[float]) -> Float[np.ndarray, "row statistic"]:
        """The mean, the standard deviation, and the quantile at each of ``probabilities``."""
        mean = np.vecdot(self.mean, self.weight)
        deviation = self.mean - mean[:, None]
        sd = np.sqrt(np.vecdot(self.variance + deviation**2, self.weight))
        weight, inverse_sd = np.broadcast_to(self.weight, deviation.shape), 1 / np.sqrt(self.variance)
        columns = [mean, sd]
        for probability in probabilities:
            sign, tail = (1, probability) if probability <= 0.5 else (-1, 1 - probability)
            columns.append(mean + sign * _solve_quantile(weight, sign * deviation, inverse_sd, sd, tail))
        return np.column_stack(columns)


def _solve_quantile(
    weight: Float[np.ndarray, "row component"],
    deviation: Float[np.ndarray, "row component"],
    inverse_sd: Float[np.ndarray, "row component"],
    sd: Float[np.ndarray, " row"],
    tail: float,
) -> Float[np.ndarray, " row"]:
    """Solve ``F(x) = tail`` for mixtures of mean zero, to about 1e-4 standard deviations.

    ``ndtri(F(x))`` is nearly linear, so one step of Halley's method on it usually suffices. Every third
    step, and any that leaves the bracket (at first Cantelli's inequality), is a bisection instead.
    """
    target, odds = ndtri(tail), np.sqrt(tail / (1 - tail))
    x, low, high = target * sd, -sd / odds, sd * odds
    result, active = np.empty_like(x), np.arange(len(x))
    for iteration in range(100):
        z = (x[:, None] - deviation) * inverse_sd
        probit = ndtri(np.minimum(np.vecdot(ndtr(z), weight), 1))
        densities = np.exp(np.maximum(z * z / -2, -300)) * inverse_sd
        residual = probit - target
        low, high = np.where(residual < 0, x, low), np.where(residual < 0, high, x)
        with np.errstate(all="ignore"):  # Where F is flat the step is not finite, and is not taken.
            density, scaled = np.vecdot(densities, weight), densities * inverse_sd
            step = residual / density * np.exp(probit**2 / -2)
            correction = residual * probit - step * np.vecdot(scaled * z, weight) / density
            proposal = x - step / np.clip(1 - correction / 2, 0.5, 2)
            # The step is accurate if it is short beside the components that make up the density here.
            is_short = (np.abs(step) * np.vecdot(scaled, weight) < 0.1 * density) & (
                np.abs(correction) < 0.02
            )
        is_bracketed = (low <= proposal) & (proposal <= high) & (iteration % 3 < 2)
        result[active] = x = np.where(is_bracketed, proposal, (low + high) / 2)
        is_active = ~(is_bracketed & is_short)
        if not is_active.any():
            break
        active, x, low, high, weight, deviation, inverse_sd = (
            array[is_active] for array in (active, x, low, high, weight, deviation, inverse_sd)
        )
    return result
