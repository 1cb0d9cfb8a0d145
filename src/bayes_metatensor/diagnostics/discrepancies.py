"""Tests of residuals that are independent standard normal variables if the model is correct.

Each takes one row of residuals for each posterior draw, and returns the medians over the draws.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import betaincc, chdtrc, ndtr

type Residuals = Float[np.ndarray, "draw row"]


class Discrepancy(NamedTuple):
    """The size of a departure from the model, and its p-value."""

    size: float
    p_value: float


def _take_medians(size: np.ndarray, p_value: np.ndarray) -> Discrepancy:
    return Discrepancy(float(np.median(size)), float(np.median(p_value)))


def measure_kurtosis(residuals: Residuals) -> Discrepancy:
    """The excess kurtosis, tested against heavier tails than normal."""
    from scipy import stats

    test = stats.kurtosistest(residuals, axis=1, alternative="greater")
    return _take_medians(stats.kurtosis(residuals, axis=1), test.pvalue)


def measure_skewness(residuals: Residuals) -> Discrepancy:
    """The skewness, tested in both directions. Heavy tails widen its null distribution."""
    centered = residuals - residuals.mean(axis=1, keepdims=True)
    z = centered / centered.std(axis=1, keepdims=True)
    influence = z**3 - 3 * z
    variance = np.maximum(influence.var(axis=1), 6) / z.shape[1]
    return _take_medians(influence.mean(axis=1), chdtrc(1, influence.mean(axis=1) ** 2 / variance))


def measure_variance(residuals: Residuals) -> Discrepancy:
    """The mean square, tested against values above 1."""
    squares = np.vecdot(residuals, residuals)
    return _take_medians(squares / residuals.shape[1], chdtrc(residuals.shape[1], squares))


def measure_excess_count(is_event: Bool[np.ndarray, " row"], probability: Residuals) -> Discrepancy:
    """The number of events above its expectation, as a share of the rows."""
    excess = is_event.sum() - probability.sum(axis=1)
    sd = np.sqrt(np.vecdot(probability, 1 - probability) + 1)  # The 1 guards the normal tail of rare events.
    return _take_medians(excess / len(is_event), ndtr(-excess / sd))


def measure_projection(residuals: Residuals, basis: Float[np.ndarray, "row k"]) -> Discrepancy:
    """The share of the residuals' sum of squares in the span of the orthonormal ``basis``."""
    share = np.sum((residuals @ basis) ** 2, axis=1) / np.vecdot(residuals, residuals)
    return _take_medians(share, chdtrc(basis.shape[1], share * len(basis)))


def measure_group_variance(residuals: Residuals, level: Int[np.ndarray, " row"]) -> Discrepancy:
    """The share of the residuals' variance between levels, less its null expectation: a one-way ANOVA."""
    counts, centered = np.bincount(level), residuals - residuals.mean(axis=1, keepdims=True)
    between = np.array([np.sum(np.bincount(level, row) ** 2 / counts) for row in centered])
    share = (between / np.vecdot(centered, centered)).clip(0, 1)
    dof, residual_dof = len(counts) - 1, len(level) - len(counts)

    return _take_medians(share - dof / (len(level) - 1), betaincc(dof / 2, residual_dof / 2, share))


def measure_autocorrelation(
    residuals: Residuals, order: Int[np.ndarray, " row"], task: Int[np.ndarray, " row"]
) -> Discrepancy:
    """The correlation of consecutive rows of a task in this ``order``, tested against positive values."""
    is_pair = np.diff(task[order]) == 0
    products = residuals[:, order[1:][is_pair]] * residuals[:, order[:-1][is_pair]]
    correlation = products.sum(axis=1) / max(is_pair.sum(), 1) / np.mean(residuals**2, axis=1)
    return _take_medians(correlation, ndtr(-correlation * is_pair.sum() ** 0.5))


def build_residual_basis(
    columns: Float[np.ndarray, "row k"], covariates: Float[np.ndarray, "row d"]
) -> Float[np.ndarray, "row basis"]:
    """An orthonormal basis of the part of ``columns`` that ``covariates`` do not explain. May be empty."""
    unexplained = columns - covariates @ np.linalg.lstsq(covariates, columns)[0]
    vectors, singular_values, _ = np.linalg.svd(unexplained, full_matrices=False)
    return vectors[:, singular_values > 1e-6 * len(columns) ** 0.5]


def build_curvature_basis(values: Float[np.ndarray, " row"]) -> Float[np.ndarray, "row basis"]:
    """An orthonormal basis of a linear spline with knots at the quintiles, without the straight line."""
    hinges = np.maximum(values[:, None] - np.quantile(np.unique(values), [0.2, 0.4, 0.6, 0.8]), 0)
    return build_residual_basis(hinges, np.vander(values, 2))
