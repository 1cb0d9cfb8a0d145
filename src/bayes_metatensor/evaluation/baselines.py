"""The linear baselines, on standardised arrays.

Each learns from the training tasks and returns a predictor for one new task. Given that task's support rows,
features and query rows, the predictor gives the location, scale and degrees of freedom of a t distribution.
Rows may be multiplied by the roots of their weights, so column 0 of ``X`` need not be 1.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from bayes_metatensor.data import compress_tasks
from bayes_metatensor.data.limits import require_within_limit
from bayes_metatensor.estimators import (
    ConvergenceWarning,
    matrix_first_order,
    matrix_moments,
    meta_test,
    select_rank,
)
from bayes_metatensor.estimators.arrays import Sample
from bayes_metatensor.estimators.representations import FeatureMap, matrix_features
from bayes_metatensor.prediction.point import RANKS

from .mixed_model import fit_mixed_model

type TaskPredictor = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, Any, float]]


class BaselineOptions(NamedTuple):
    """The model's rank, the seed, and the number of leading columns of ``X`` whose slopes vary by task."""

    rank: int | None
    seed: int
    varying_count: int


def _append_task_features(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.column_stack([x, x[:, :1] * y[..., 1:]])


def train_mixed_model(sample: Sample, options: BaselineOptions) -> TaskPredictor:
    """Fixed effects of features and task features, and a random intercept and slopes for each task."""
    design, d = _append_task_features(sample.X, sample.Y[sample.task]), options.varying_count
    count = np.bincount(sample.task)
    require_within_limit(8 * 6 * len(count) * design.shape[1] ** 2, count, d, sample.Y.shape[1])
    model = fit_mixed_model(
        compress_tasks(design[:, :d], sample.R, sample.task, sample.Y, {"shared": design[:, d:]})
    )

    def predict(x: np.ndarray, r: np.ndarray, y: np.ndarray, query: np.ndarray) -> tuple:
        mean, variance = model.predict(_append_task_features(x, y), r, _append_task_features(query, y))
        return mean, np.sqrt(variance), np.inf

    return predict


def train_pooled_ridge(sample: Sample, options: BaselineOptions) -> TaskPredictor:
    """One ridge regression on ``[x, y]`` for all tasks, which ignores the support rows.

    Its penalty minimises the squared error on held-out training tasks, and that error is its variance.
    """
    stacked = np.column_stack([_append_task_features(sample.X, sample.Y[sample.task]), sample.R])
    fold = np.random.default_rng(options.seed).permutation(len(sample.Y))[sample.task] % 5
    grams = np.array([rows.T @ rows for rows in (stacked[fold == k] for k in np.unique(fold))])
    penalized = np.diag(np.arange(stacked.shape[1] - 1) > 0)

    def solve_ridge(gram: np.ndarray, penalty: float) -> np.ndarray:
        return np.linalg.solve(gram[:-1, :-1] + penalty * penalized, gram[:-1, -1])

    def compute_validation_error(penalty: float) -> float:
        signed = (np.append(solve_ridge(grams.sum(axis=0) - gram, penalty), -1) for gram in grams)
        return sum(w @ gram @ w for w, gram in zip(signed, grams, strict=True)) / len(stacked)

    error, penalty = min((compute_validation_error(p), p) for p in len(stacked) * np.logspace(-6, 2, 17))
    coef = solve_ridge(grams.sum(axis=0), penalty)
    return lambda x, r, y, query: (_append_task_features(query, y) @ coef, np.sqrt(error), np.inf)


def train_task_ridge(sample: Sample, options: BaselineOptions) -> TaskPredictor:
    """Ridge regression on a task's own rows, shrunk to the training mean, with its Bayesian intervals.

    The noise and two penalties, of the intercept and the slopes, maximise the training tasks' evidence.
    """
    from scipy.optimize import minimize

    tasks = compress_tasks(sample.X, sample.R, sample.task, sample.Y)
    rows, response = tasks.pad_rows()
    kernels = np.stack([part @ part.mT for part in np.split(rows, [1], axis=2)], axis=-1)

    def profile_noise(log_ratio: np.ndarray) -> tuple[float, float]:
        """Minus twice the log evidence a row, and the noise variance that minimises it."""
        covariance = np.eye(rows.shape[1]) + kernels @ np.exp(log_ratio)
        square = np.vdot(response, np.linalg.solve(covariance, response[..., None])) + tasks.rss.sum()
        noise = square / len(sample.R)
        return np.log(noise) + np.linalg.slogdet(covariance)[1].sum() / len(sample.R), noise

    best = minimize(lambda v: profile_noise(v)[0], np.zeros(2), method="L-BFGS-B", bounds=[(-15, 15)] * 2).x
    noise, penalty = profile_noise(best)[1], np.diag(np.repeat(np.exp(-best), [1, rows.shape[2] - 1]))

    def predict(x: np.ndarray, r: np.ndarray, y: np.ndarray, query: np.ndarray) -> tuple:
        gain = np.linalg.solve(x.T @ x + penalty, query.T).T
        return gain @ (r @ x), np.sqrt(noise * (1 + np.vecdot(gain, query))), np.inf

    return predict


def train_matrix_method(
    is_first_order: bool, features: FeatureMap, sample: Sample, options: BaselineOptions
) -> TaskPredictor:
    """A matrix method with the least-squares meta-test. Its rank is chosen as a point fit's is."""
    rank, seed, row_count = options.rank, options.seed, len(sample.R)
    width = matrix_features(sample.X[:0], sample.Y[:0], features).shape[1]
    require_within_limit(
        24 * row_count * width, np.bincount(sample.task), sample.X.shape[1], sample.Y.shape[1]
    )
    learn_basis = partial(matrix_first_order, seed=seed) if is_first_order else matrix_moments
    is_validation = np.random.default_rng(seed).permutation(row_count) < max(1, row_count // 5)
    max_rank = min(width, len(sample.Y), int(np.sum(~is_validation)))
    if rank is None:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Of ranks not kept.
            ranks = [min(candidate, max_rank) for candidate in RANKS]
            rank = select_rank(partial(learn_basis, features=features), *sample, ranks, is_validation).rank
    basis = learn_basis(*sample, min(rank, max_rank), features)

    def predict(x: np.ndarray, r: np.ndarray, y: np.ndarray, query: np.ndarray) -> tuple:
        fit = meta_test(basis, x, y, r)
        mean, dof = fit.predict(query), max(fit.dof, 1)
        with warnings.catch_warnings(action="ignore"):  # The result reports the rows that have no interval.
            scale = (fit.interval(query, 0.5)[1] - mean) / stdtrit(dof, 0.75)
        return mean, np.where(np.isfinite(scale), scale, np.nan), dof

    return predict


BASELINES: dict[str, Callable[[Sample, BaselineOptions], TaskPredictor]] = {
    "mixed_model": train_mixed_model,
    "pooled_ridge": train_pooled_ridge,
    "task_ridge": train_task_ridge,
    "matrix_moments": partial(train_matrix_method, False, "x"),
    "matrix_moments_kron": partial(train_matrix_method, False, "kron"),
    "matrix_moments_concat": partial(train_matrix_method, False, "concat"),
    "matrix_first_order": partial(train_matrix_method, True, "x"),
    "matrix_first_order_kron": partial(train_matrix_method, True, "kron"),
    "matrix_first_order_concat": partial(train_matrix_method, True, "concat"),
}
