"""The integral over one task's noise variance, by quadrature on its posterior."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammaln


class Spectrum(NamedTuple):
    """A task's compressed residuals, rotated for each draw so that they are independent.

    Given the noise variance ``v``, ``residual ~ N(sqrt(v) shift, diag(signal + v))``, and ``rss`` is the sum
    of ``surplus_count`` squares of variance ``v``.
    """

    signal: Float[np.ndarray, "draw row"]
    residual: Float[np.ndarray, "draw row"]
    shift: Float[np.ndarray, "draw row"]
    rss: Float[np.ndarray, " draw"]
    surplus_count: Float[np.ndarray, " draw"]

    def take(self, draw: Int[np.ndarray, " selected"]) -> Spectrum:
        """Select the draws at these indices."""
        return Spectrum(*(array[draw] for array in self))

    def compute_residual(self, v: Float[np.ndarray, "draw node"]) -> Float[np.ndarray, "draw node row"]:
        """The residuals less their mean at each noise variance."""
        return self.residual[:, None] - np.sqrt(v)[..., None] * self.shift[:, None]

    def compute_log_likelihood(self, v: Float[np.ndarray, "draw node"]) -> Float[np.ndarray, "draw node"]:
        """The log density of the task's rows at each noise variance."""
        total, row_count = self.signal[:, None] + v[..., None], self.signal.shape[1]
        deviance = (np.log(total) + self.compute_residual(v) ** 2 / total) @ np.ones(row_count)
        deviance += self.surplus_count[:, None] * np.log(2 * np.pi * v) + self.rss[:, None] / v
        return (deviance + row_count * np.log(2 * np.pi)) / -2


class Quadrature(NamedTuple):
    """Noise variances, their posterior probabilities, and the log marginal likelihood, for each draw."""

    variance: Float[np.ndarray, "draw node"]
    probability: Float[np.ndarray, "draw node"]
    log_likelihood: Float[np.ndarray, " draw"]


class NoisePosterior:
    """The posterior of ``v ~ InvGamma(dof / 2, dof noise / 2)`` for each draw, in ``w = log(v / noise)``."""

    def __init__(
        self, spectrum: Spectrum, noise: Float[np.ndarray, " draw"], dof: Float[np.ndarray, " draw"]
    ) -> None:
        self.spectrum, self.noise, self.is_fixed = spectrum, noise, bool(np.isinf(dof).all())
        self.dof = np.minimum(dof, 1e12)  # This fixes v to one part in a million.
        self._quadratures: dict[int, Quadrature] = {}

    @cached_property
    def mode_and_curvature(self) -> tuple[Float[np.ndarray, " draw"], Float[np.ndarray, " draw"]]:
        """The highest mode in ``w``, and the negative second derivative of the log density there."""
        spectrum = self.spectrum
        mode, curvature = _find_mode(spectrum, self.noise, self.dof, 0.0)
        # Residuals far beyond their prior variance may be better explained by a second mode, of high noise.
        v = (self.noise * np.exp(mode))[:, None]
        squares = spectrum.compute_residual(v)[:, 0] ** 2
        draw = np.flatnonzero((squares / (spectrum.signal + v)).sum(axis=1) > 2 * squares.shape[1] + 15)
        if len(draw):
            subset = NoisePosterior(spectrum.take(draw), self.noise[draw], self.dof[draw])
            second = _find_mode(subset.spectrum, subset.noise, subset.dof, squares[draw].sum(axis=1))
            is_higher = subset.compute_log_joint(np.column_stack([mode[draw], second[0]])).argmax(axis=1) == 1
            mode[draw[is_higher]], curvature[draw[is_higher]] = second[0][is_higher], second[1][is_higher]
        return mode, curvature

    def compute_log_joint(self, w: Float[np.ndarray, "draw node"]) -> Float[np.ndarray, "draw node"]:
        """The log density of the task's rows and of ``w``."""
        shape = self.dof[:, None] / 2
        # Stirling's series, where the exact constant would lose its digits to cancellation.
        constant = np.where(
            shape < 1e3,
            shape * (np.log(shape) - 1) - gammaln(shape),
            np.log(shape / (2 * np.pi)) / 2 - 1 / (12 * shape),
        )
        log_likelihood = self.spectrum.compute_log_likelihood(self.noise[:, None] * np.exp(w))
        return constant - shape * (w + np.expm1(-w)) + log_likelihood

    def integrate(self, node_count: int) -> Quadrature:
        """Gauss-Hermite quadrature, or one node if the noise variance is fixed.

        The nodes are transformed by the series that turns a normal variable into a log inverse-gamma one of
        the same mode and curvature, so they follow the posterior however narrow or skewed it is.
        """
        if node_count not in self._quadratures:
            self._quadratures[node_count] = self._weight_nodes(*_compute_hermite_rule(node_count))
        return self._quadratures[node_count]

    def sample(
        self, draw: Int[np.ndarray, " sample"], rng: np.random.Generator
    ) -> Float[np.ndarray, " sample"]:
        """A noise variance under each listed draw, from an even grid that is shifted at random for each."""
        grid = np.arange(-6, 6, 0.5) + rng.uniform(0, 0.5, (len(self.noise), 1))
        v, probability, _ = self._weight_nodes(grid, np.zeros(1))
        return v[draw, sample_categories(probability[draw], rng)]

    def _weight_nodes(self, standard_nodes: np.ndarray, log_weight: np.ndarray) -> Quadrature:
        if self.is_fixed:
            v = self.noise[:, None]
            return Quadrature(v, np.ones_like(v), self.spectrum.compute_log_likelihood(v)[:, 0])
        mode, curvature = self.mode_and_curvature
        width = curvature[:, None] ** -0.5
        e = standard_nodes * width
        w = mode[:, None] + e * (1 + e / 6 + e**2 / 36)
        log_mass = self.compute_log_joint(w) + log_weight + np.log(width * (1 + e / 3 + e**2 / 12))
        return Quadrature(self.noise[:, None] * np.exp(w), *normalize_log_weights(log_mass))


def normalize_log_weights(
    log_weight: Float[np.ndarray, "*batch item"],
) -> tuple[Float[np.ndarray, "*batch item"], Float[np.ndarray, "*batch"]]:
    """Probabilities along the last axis, and the log of the total weight. SciPy's is slower."""
    peak = log_weight.max(axis=-1, keepdims=True)
    weight = np.exp(np.maximum(log_weight - peak, -600))
    total = weight.sum(axis=-1, keepdims=True)
    return weight / total, (peak + np.log(total))[..., 0]


def sample_categories(
    probability: Float[np.ndarray, "sample category"], rng: np.random.Generator
) -> Int[np.ndarray, " sample"]:
    """One category for each row of probabilities."""
    return (probability.cumsum(axis=1)[:, :-1] < rng.random((len(probability), 1))).sum(axis=1)


def _find_mode(
    spectrum: Spectrum,
    noise: Float[np.ndarray, " draw"],
    dof: Float[np.ndarray, " draw"],
    initial_squares: float | Float[np.ndarray, " draw"],
) -> tuple[Float[np.ndarray, " draw"], Float[np.ndarray, " draw"]]:
    """Newton's method on ``log(positive / negative)``, which is nearly linear in ``w``.

    Twice the derivative of the log density is ``positive - negative``, so the ratio is 1 at the mode.
    """
    signal, residual, shift, rss, surplus_count = spectrum
    base_squares, base_count = rss + dof * noise, surplus_count + dof
    w = np.log((base_squares + initial_squares) / base_count / noise)
    ones = np.ones(signal.shape[1])
    for _ in range(30):
        v = noise * np.exp(w)
        precision = 1 / (signal + v[:, None])
        fraction, mean = v[:, None] * precision, np.sqrt(v)[:, None] * shift
        centered, scaled_mean = residual - mean, mean * precision
        squares, counts = centered**2 * precision * fraction, fraction + mean * scaled_mean
        cross = residual * scaled_mean
        cross_sum, cross_slope = cross @ ones, np.vecdot(cross, 0.5 - fraction)
        positive = squares @ ones + base_squares / v + np.maximum(cross_sum, 0)
        negative = counts @ ones + base_count - np.minimum(cross_sum, 0)
        positive_slope = np.vecdot(squares, 1 - 2 * fraction) - np.vecdot(centered * fraction, scaled_mean)
        positive_slope += cross_slope * (cross_sum > 0) - base_squares / v
        negative_slope = np.vecdot(counts, 1 - fraction) - cross_slope * (cross_sum < 0)
        # Where the log density is not concave, step on as if it were.
        slope = np.maximum(negative_slope / negative - positive_slope / positive, 0.25)
        step = np.log(positive / negative) / slope
        w = w + step
        if np.max(step**2 * negative) < 1e-3:
            break
    return w, slope * negative / 2


@cache
def _compute_hermite_rule(node_count: int) -> tuple[Float[np.ndarray, " node"], Float[np.ndarray, " node"]]:
    """Nodes and log weights for a plain integral of a function that is close to a normal density."""
    nodes, weight = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, np.log(weight) + nodes**2 / 2
