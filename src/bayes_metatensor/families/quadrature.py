"""Quadrature rules and mixture moments that several families use."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class NormalIntegral(NamedTuple):
    """The integral of a likelihood against a normal density.

    The normalised product has the mean and variance of that density times
    ``exp(shift * eta - precision * eta^2 / 2)``.
    """

    log_value: np.ndarray
    precision: np.ndarray
    shift: np.ndarray


@cache
def get_hermite_rule(order: int) -> tuple[Float[np.ndarray, " node"], Float[np.ndarray, " node"]]:
    """Nodes and probabilities for an expectation over a standard normal variable."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    return nodes, weights / weights.sum()


def summarize_nodes(
    log_mass: Float[np.ndarray, "node *shape"],
) -> tuple[Float[np.ndarray, "*shape"], Float[np.ndarray, "node *shape"]]:
    """The log of the total mass over the nodes, and each node's share of it."""
    peak = log_mass.max(axis=0)
    mass = np.exp(np.maximum(log_mass - peak, -300))  # exp is slow on results that underflow.
    total = mass.sum(axis=0)
    return peak + np.log(total), mass / total


def compute_log_average(
    log_value: Float[np.ndarray, "row component"], weight: Float[np.ndarray, "*row component"]
) -> Float[np.ndarray, " row"]:
    """The log of the weighted mean of ``exp(log_value)`` over the components."""
    return summarize_nodes((log_value + np.log(np.maximum(weight, 1e-300))).T)[0]


def bound_variances(
    weight: Float[np.ndarray, "*row component"],
    mean: Float[np.ndarray, "row component"],
    variance: Float[np.ndarray, "row component"],
) -> tuple[Float[np.ndarray, "row component"], Float[np.ndarray, "row component"]]:
    """Each component's mean, and the factor that bounds its variance at the 95th percentile of all.

    Under a heavy-tailed posterior of the variance, ``exp`` of the mixture has no finite mean. A component's
    distance from the mixture's mean grows with its noise sd, so it is reduced along with that sd.
    """
    weights = np.broadcast_to(weight, mean.shape)
    bound = np.quantile(variance, 0.95, axis=1, weights=weights, method="inverted_cdf", keepdims=True)
    factor = np.divide(bound, variance, out=np.ones(mean.shape), where=variance > bound)
    center = np.vecdot(mean, weight)[:, None]
    return center + np.sqrt(factor) * (mean - center), factor


def compute_exponential_moments(
    weight: Float[np.ndarray, "*row component"],
    mean: Float[np.ndarray, "row component"],
    variance: Float[np.ndarray, "row component"],
) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
    """The mean of ``exp`` of a normal mixture, and its variance divided by its squared mean."""
    log_means = mean + variance / 2
    log_mean = compute_log_average(log_means, weight)
    log_ratio = compute_log_average(2 * (log_means - log_mean[:, None]) + variance, weight)
    return np.exp(log_mean), np.expm1(np.maximum(log_ratio, 0))
