"""Integrals of ``sigmoid(psi)^a sigmoid(-psi)^c`` against a normal density of ``psi``.

Every discrete likelihood is such a kernel, with ``a`` successes and ``c`` failures. Integrands are
log-concave, so the trapezoid rule around the mode converges geometrically, however narrow or one-sided the
kernel is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import betainc, expit, logit, ndtr

from bayes_metatensor.families.quadrature import NormalIntegral, get_hermite_rule, summarize_nodes

type Elements = Float[np.ndarray, " element"]


class LogisticKernel(NamedTuple):
    """The likelihood ``sigmoid(psi)^successes sigmoid(-psi)^failures``, up to a constant."""

    successes: np.ndarray
    failures: np.ndarray

    def compute_log_likelihood(self, psi: np.ndarray) -> np.ndarray:
        """The log of the kernel."""
        shared = (self.successes + self.failures) * np.log1p(np.exp(-np.abs(psi)))
        return self.successes * np.minimum(psi, 0) - self.failures * np.maximum(psi, 0) - shared

    def integrate(self, mean: np.ndarray, variance: np.ndarray) -> NormalIntegral:
        """The integral against ``N(mean, variance)``, for arrays that broadcast together."""
        shape, (successes, failures, mean, variance) = _flatten_arrays(
            *self, mean, np.maximum(variance, 1e-16)
        )
        grid = _plan_grid(LogisticKernel(successes, failures), mean, variance)
        result = np.empty((3, len(mean)))
        for index, psi, step in grid.iterate_nodes():
            kernel, deviation = LogisticKernel(successes[index], failures[index]), psi - mean[index]
            log_mass = kernel.compute_log_likelihood(psi) - deviation**2 / (2 * variance[index])
            log_total, mass = summarize_nodes(log_mass)
            # By Stein's identity the regression of the score on psi gives the change in natural parameters.
            # Unlike a difference of precisions, it loses no digits when the kernel carries little
            # information.
            centered = deviation - np.einsum("ne,ne->e", mass, deviation)
            score = kernel.successes - (kernel.successes + kernel.failures) * expit(psi)
            weighted = mass * centered
            precision = -np.einsum("ne,ne->e", weighted, score) / np.einsum("ne,ne->e", weighted, centered)
            shift = np.einsum("ne,ne->e", mass, score + precision * psi)
            result[:, index] = log_total + np.log(step), np.maximum(precision, 0), shift
        result[0] -= np.log(2 * np.pi * variance) / 2
        return NormalIntegral(*result.reshape(3, *shape))

    def compute_exceedance(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """``P(T > psi)`` for ``psi ~ N(mean, variance)`` and ``T`` with density proportional to the kernel.

        Quadrature runs over the narrower of the two, on whose scale the other's distribution function is
        smooth.
        """
        shape, (successes, failures, mean, variance) = _flatten_arrays(*self, mean, variance)
        sd, result = np.sqrt(variance), np.empty(len(mean))
        is_wide = sd > np.minimum(np.sqrt(1 / successes + 1 / failures), 1.0)

        nodes, weights = get_hermite_rule(7)
        psi = mean[~is_wide] + sd[~is_wide] * nodes[:, None]
        kernel = LogisticKernel(successes[~is_wide], failures[~is_wide])
        result[~is_wide] = weights @ kernel.compute_survival(psi)

        wide = np.flatnonzero(is_wide)
        kernel = LogisticKernel(successes[wide], failures[wide])
        mode = np.log(kernel.successes / kernel.failures)
        for index, threshold, _ in _plan_grid(kernel, mode, np.full(len(wide), 1e4)).iterate_nodes():
            selected = wide[index]
            log_mass = LogisticKernel(successes[selected], failures[selected]).compute_log_likelihood(
                threshold
            )
            probability = ndtr((threshold - mean[selected]) / sd[selected])
            result[selected] = np.einsum("ne,ne->e", summarize_nodes(log_mass)[1], probability)
        return result.reshape(shape)

    def compute_survival(self, psi: np.ndarray) -> np.ndarray:
        """``P(T > psi)`` for ``sigmoid(T) ~ Beta(successes, failures)``."""
        # The argument is the smaller of sigmoid(psi) and its complement, which keeps all its digits.
        is_negative = psi < 0
        first = np.where(is_negative, self.successes, self.failures)
        second = np.where(is_negative, self.failures, self.successes)
        tail = betainc(first, second, expit(-np.abs(psi)))
        return np.where(is_negative, 1 - tail, tail)


class _Grid(NamedTuple):
    """For each element, an interval that holds the integrand's mass, and the least number of nodes in it."""

    lower: Elements
    upper: Elements
    node_count: Elements

    def iterate_nodes(
        self,
    ) -> Iterator[
        tuple[Int[np.ndarray, " batch"], Float[np.ndarray, "node batch"], Float[np.ndarray, " batch"]]
    ]:
        """Batches of elements with their equally spaced nodes and the spacing. A batch fits in the cache."""
        tier = np.ceil(2 * np.log2(np.clip(self.node_count, 10, 512)))
        for value in np.unique(tier):
            members, node_count = np.flatnonzero(tier == value), int(2 ** (value / 2))
            for index in np.array_split(members, 1 + len(members) * node_count // 2**14):
                step = (self.upper[index] - self.lower[index]) / (node_count - 1)
                yield index, self.lower[index] + step * np.arange(node_count)[:, None], step


def _flatten_arrays(*arrays: np.ndarray) -> tuple[tuple[int, ...], list[Elements]]:
    broadcast = np.broadcast_arrays(*arrays)
    return broadcast[0].shape, [np.asarray(array, float).ravel() for array in broadcast]


def _plan_grid(kernel: LogisticKernel, mean: Elements, variance: Elements) -> _Grid:
    """Bracket the integrand to where it has fallen by at least ``exp(-11)`` from its mode."""
    mode, width = _find_mode(kernel, mean, variance)
    psi = mode + width * np.array([[0.0], [-4.7], [4.7]])
    log_integrand = kernel.compute_log_likelihood(psi) - (psi - mean) ** 2 / (2 * variance)
    decline = np.maximum(log_integrand[0] - log_integrand[1:], 1e-3)
    # The log integrand is concave, with at least the normal density's curvature.
    left, right = 4.7 * np.minimum(width * np.maximum(11 / decline, 1), np.sqrt(variance))
    # The kernel's poles bound the spacing, however wide the integrand is.
    step = np.minimum(1.05 * width, 0.9 + 1 / np.maximum(kernel.successes + kernel.failures, 1))
    return _Grid(mode - left, mode + right, 1 + (left + right) / step)


def _find_mode(kernel: LogisticKernel, mean: Elements, variance: Elements) -> tuple[Elements, Elements]:
    """The integrand's mode, and the sd of its Laplace approximation.

    After a reflection that makes the mode negative, the score is concave up to zero. Newton's method then
    converges monotonically from an upper bound, which is that of the Lambert W function.
    """
    total = kernel.successes + kernel.failures
    sign = np.where(kernel.successes - total / 2 + mean / variance > 0, -1.0, 1.0)
    successes, mean = np.where(sign > 0, kernel.successes, kernel.failures), sign * mean
    largest_descent = np.logaddexp(0, mean + np.log(variance * total))
    probability = np.clip((successes + largest_descent / variance) / total, 1e-300, 0.5)
    mode = np.minimum(logit(probability), mean + variance * successes)
    for _ in range(4):
        probability = expit(mode)
        curvature = total * probability * (1 - probability) + 1 / variance
        mode += (successes - total * probability - (mode - mean) / variance) / curvature
    return sign * mode, curvature**-0.5
