"""The test for within-task serial correlation that adds a time term at ``time=None``."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri


def detect_time_column(
    candidates: Mapping[str, Float[np.ndarray, " row"]],
    x: Float[np.ndarray, "row d1"],
    shared: Float[np.ndarray, "row shared"],
    response: Float[np.ndarray, " row"],
    task: Int[np.ndarray, " row"],
    has_link: bool = False,
    level: float = 0.01,
    min_autocorrelation: float = 0.2,
) -> str | None:
    """Return the candidate along which the tasks' residuals are most serially correlated, if any is.

    This is the Durbin-Watson test, pooled over tasks. Residuals are from each task's own least squares on
    ``x``, so that varying slopes are not mistaken for serial correlation. If most rows are in tasks too short
    for that, only the intercept and the candidate's slope vary.

    Parameters
    ----------
    candidates
        The values of each numeric row feature.
    x, shared, response, task
        The encoded rows, in any order.
    has_link
        Whether ``response`` only approximates a linear predictor. The fitted values' square, cube and sigmoid
        are then regressors too, so that the link's curvature is not mistaken for serial correlation.
    level
        The significance level, over all candidates.
    min_autocorrelation
        The least excess of the lag-1 autocorrelation over its null expectation that is worth a term. An
        autocorrelation of 0.2 is worth 0.02 nats a row in a one-step forecast.
    """
    rows = _select_rows((response, *x.T, *shared.T), task)
    task = np.unique(task[rows], return_inverse=True)[1]
    x, count = x[rows], np.bincount(task)
    within = _remove_task_means(np.column_stack([x, shared[rows], response[rows]]), task)
    task_level = response[rows] - within[:, -1] - (response.max() + response.min()) / 2
    regressors, response, response_range = within[:, :-1], within[:, -1], np.ptp(response)
    residual = response - regressors @ np.linalg.lstsq(regressors, response, 1e-8)[0]
    if residual @ residual <= np.finfo(float).eps * (response @ response):
        return None

    def compute_basis(columns: np.ndarray) -> np.ndarray:
        basis = _compute_task_basis(columns, count)
        if not has_link:
            return basis
        fitted = response - _remove_projection(basis, residual, task)
        sigmoid = np.tanh(8 * (task_level + fitted) / response_range)
        return _compute_task_basis(np.column_stack([basis, fitted**2, fitted**3, sigmoid]), count)

    own_basis = compute_basis(x) if np.median(count[task]) >= x.shape[1] + 3 else None
    best_column, best_z = None, -ndtri(level / max(len(candidates), 1))
    for column, values in candidates.items():
        values = values[rows]
        order = np.lexsort((values, task))
        distinct_count = 1 + np.bincount(task[1:], (np.diff(values[order]) > 0) & (np.diff(task) == 0))
        if np.median(distinct_count[task]) < 4:
            continue
        basis = compute_basis(np.vander(values, 2)) if own_basis is None else own_basis
        autocorrelation, precision = _compute_excess_autocorrelation(basis[order], residual[order], task)
        if autocorrelation >= min_autocorrelation and (z := autocorrelation * precision**0.5) > best_z:
            best_column, best_z = column, z
    return best_column


def _select_rows(columns: tuple[np.ndarray, ...], task: np.ndarray, max_rows: int = 20_000) -> np.ndarray:
    """Evenly spaced whole tasks with about ``max_rows`` rows, sorted by task and shuffled within tasks.

    The shuffle orders tied times independently of both the input order and the residuals.
    """
    stride = max(min(len(task) // max_rows, len(np.bincount(task)) // 10), 1)
    rows = np.flatnonzero(task % stride == 0)
    rows = rows[np.lexsort((*(column[rows] for column in columns), task[rows]))]
    rows = np.random.default_rng(0).permutation(rows)
    return rows[np.argsort(task[rows], kind="stable")]


def _sum_by_task(values: np.ndarray, task: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.flatnonzero(np.diff(task, prepend=-1)))


def _remove_task_means(values: np.ndarray, task: np.ndarray) -> np.ndarray:
    return values - (_sum_by_task(values, task) / np.bincount(task)[:, None])[task]


def _remove_projection(basis: np.ndarray, values: np.ndarray, task: np.ndarray) -> np.ndarray:
    return values - np.vecdot(basis, _sum_by_task(basis * values[:, None], task)[task])


def _compute_task_basis(x: Float[np.ndarray, "row d1"], count: np.ndarray) -> Float[np.ndarray, "row d1"]:
    """An orthonormal basis of each task's columns of ``x``, with zero columns beyond its rank."""
    basis, start = np.zeros_like(x), np.cumsum(count) - count
    for size in np.unique(count):
        rows = start[count == size, None] + np.arange(size)
        vectors, singular_values, _ = np.linalg.svd(x[rows], full_matrices=False)
        is_spanned = singular_values > 1e-9 * singular_values[:, :1]
        basis[rows, : vectors.shape[2]] = vectors * is_spanned[:, None]
    return basis


def _compute_excess_autocorrelation(
    basis: Float[np.ndarray, "row d1"], response: Float[np.ndarray, " row"], task: np.ndarray
) -> tuple[float, float]:
    """The pooled lag-1 autocorrelation minus its null expectation, and its precision under the null.

    A task with ``dof`` residual degrees of freedom has the exact null expectation ``tr(M A) / dof``, for
    the residual projection ``M`` and the lag matrix ``A``, and a variance of about ``1 / (dof + 2)``.
    """
    residual, is_pair = _remove_projection(basis, response, task), np.diff(task) == 0
    squares, dof = np.bincount(task, residual**2), np.bincount(task, 1 - np.vecdot(basis, basis)).round()
    products = np.bincount(task[1:], is_pair * residual[1:] * residual[:-1])
    trace = -np.bincount(task[1:], is_pair * np.vecdot(basis[1:], basis[:-1]))
    is_usable = (dof >= 2) & (squares > np.finfo(float).eps * np.bincount(task, response**2))
    precision = dof[is_usable] + 2
    excess = products[is_usable] / squares[is_usable] - trace[is_usable] / dof[is_usable]
    return float(precision @ excess / max(precision.sum(), 1)), float(precision.sum())
