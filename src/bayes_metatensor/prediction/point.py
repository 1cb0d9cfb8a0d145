"""Point fits: the paper's estimators on standardised rows, and its least-squares meta-test."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Float
from scipy.special import betaln, stdtr, stdtrit
from tqdm.auto import tqdm

from bayes_metatensor.data import EncodedRows, compute_canonical_order
from bayes_metatensor.estimators import (
    Factors,
    matrix_moments,
    meta_test,
    method_of_moments,
    select_rank,
    solve_regression,
)
from bayes_metatensor.estimators.admm import penalty_ceiling
from bayes_metatensor.estimators.arrays import Sample
from bayes_metatensor.estimators.decomposition import decompose
from bayes_metatensor.estimators.loss import SquaredLoss
from bayes_metatensor.prediction.predictor import Predictor
from bayes_metatensor.prediction.task_store import Task, split_by_task
from bayes_metatensor.threads import limit_blas_threads

RANKS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20)


class NoIntervalWarning(UserWarning):
    """A point fit was asked for the uncertainty of a task with too few rows."""


@dataclass(frozen=True)
class PointEstimate(Factors):
    """``A1`` and ``A2`` in standardised units, and the ``method`` that estimated them."""

    method: str

    @classmethod
    def learn(
        cls, method: str, batch: EncodedRows, rank: int | None, seed: int, progress: bool = False
    ) -> PointEstimate:
        """Estimate the factors. The default rank is the one that best predicts a fifth of the rows."""
        assert batch.r is not None
        order = compute_canonical_order(batch.x, batch.r, batch.task)
        sample, d1 = Sample(batch.x, batch.y, batch.r, batch.task).rows(order), batch.x.shape[1]
        estimator = {"moments": _fit_moments, "regression": _fit_regression}[method]
        ranks = sorted({min(r, d1) for r in RANKS}) if rank is None else []
        step_count = len(ranks) + bool(ranks) + 1
        with tqdm(
            total=step_count, desc=method, unit=" steps", leave=False, delay=2, disable=not progress
        ) as bar:
            if rank is None:
                is_held_out = np.random.default_rng(seed).permutation(len(order)) < max(1, len(order) // 5)
                fit_rank = estimator(sample.rows(~is_held_out), seed)
                bar.update()

                def fit_candidate(*arguments: Any) -> Factors:
                    bar.update()
                    return fit_rank(arguments[-1])

                rank = select_rank(fit_candidate, *sample, ranks, is_held_out).rank
            factors = estimator(sample, seed)(min(rank, d1))
        # In the memory order that a loaded fit has, so that the two round alike.
        return cls(np.ascontiguousarray(factors.A1), np.ascontiguousarray(factors.A2), method)


def _fit_moments(sample: Sample, seed: int) -> Callable[[int], Factors]:
    """Algorithm 2 at any rank up to d1: where the task features have too few directions, they repeat."""
    directions = int(np.linalg.matrix_rank(sample.Y[np.unique(sample.task)]))
    A1 = matrix_moments(*sample, min(sample.X.shape)).basis
    A2 = method_of_moments(*sample, min(directions, A1.shape[1])).A2
    return lambda rank: Factors(A1[:, :rank], A2[:, np.arange(A1.shape[1])[:rank] % A2.shape[1]])


def _fit_regression(sample: Sample, seed: int) -> Callable[[int], Factors]:
    """Algorithm 1 at any rank, from one solution of equation 6."""
    # A penalty is chosen on rows held out within tasks, which needs a task of two rows.
    penalty = None if np.bincount(sample.task).max() > 1 else penalty_ceiling(SquaredLoss(sample)) / 2
    tensor = solve_regression(*sample, penalty, seed=seed).B
    return lambda rank: Factors(*decompose(tensor, rank, seed).factors[:2])


class LeastSquaresTask:
    """One task's meta-test, with t uncertainty that takes the factors as known, or NaN if it has none."""

    def __init__(self, factors: Factors, task: Task) -> None:
        rows = task.rows
        self._fit = fit = meta_test(factors, rows.x, task.y, rows.r)
        self._dof = float(rows.count - len(fit.singular_values)) or np.nan
        self._variance = (np.sum((rows.r - rows.x @ fit.coef) ** 2) + rows.rss) / self._dof

    def compute_t_parameters(
        self, x: Float[np.ndarray, "row d1"], has_noise: bool
    ) -> Float[np.ndarray, "3 row"]:
        """Each row's location, scale and degrees of freedom."""
        scale = np.sqrt(self._variance * (self._fit.leverage(x) + has_noise))
        return np.array([x @ self._fit.coef, scale, np.full(len(x), self._dof)])

    def sample(
        self, x: Float[np.ndarray, "row d1"], has_noise: bool, count: int, rng: np.random.Generator
    ) -> Float[np.ndarray, "sample row"]:
        """Joint samples whose margins have those t distributions."""
        fit = self._fit
        is_determined = np.isfinite(self.compute_t_parameters(np.eye(x.shape[1]), False)).all()
        variance = self._variance * self._dof / rng.chisquare(self._dof if is_determined else np.nan, count)
        error = rng.standard_normal((count, len(fit.singular_values))) / fit.singular_values
        error = error @ fit.directions @ (x @ fit.loadings).T + has_noise * rng.standard_normal(
            (count, len(x))
        )
        return x @ fit.coef + np.sqrt(variance)[:, None] * error


@dataclass(frozen=True, eq=False)
class PointPredictor(Predictor):
    """The `Predictor` of a point estimate, whose family is Gaussian."""

    estimate: PointEstimate

    @property
    def method(self) -> str:
        return self.estimate.method

    def get_posterior(self) -> NoReturn:
        raise ValueError(f"A fit by method={self.method!r} has no posterior. Use method='gibbs' for one.")

    def describe(self) -> list[str]:
        return [f"point estimate of rank {self.estimate.A1.shape[1]}"]

    def summarize(
        self, batch: EncodedRows, probabilities: Sequence[float], kind: str
    ) -> Float[np.ndarray, "row statistic"]:
        mean, scale, dof = self._compute_t_parameters(batch, has_noise=kind == "response")
        with np.errstate(all="ignore"):
            sd = np.where(dof > 2, scale * np.sqrt(dof / (dof - 2)), np.where(scale > 0, np.inf, scale))
        quantiles = mean + scale * stdtrit(dof, np.array(probabilities)[:, None])
        if kind != "linear":
            family = self.encoder.family
            mean, sd, quantiles = (
                family.decode_response(mean),
                family.scale * sd,
                family.decode_response(quantiles),
            )
        return np.column_stack([mean, sd, *quantiles])

    def compute_log_density(self, batch: EncodedRows) -> Float[np.ndarray, " row"]:
        assert batch.r is not None
        mean, scale, dof = self._compute_t_parameters(batch, has_noise=True)
        width = scale * np.sqrt(dof)
        kernel = -(dof + 1) / 2 * np.log1p(((batch.r - mean) / width) ** 2)
        return (
            kernel - np.log(width) - betaln(0.5, dof / 2) + self.encoder.family.compute_log_jacobian(batch.r)
        )

    def compute_cdf(self, batch: EncodedRows) -> Float[np.ndarray, "row 2"]:
        mean, scale, dof = self._compute_t_parameters(batch, has_noise=True)
        return np.column_stack(2 * [stdtr(dof, (batch.r - mean) / scale)])

    def sample(
        self, batch: EncodedRows, count: int, seed: Sequence[int], kind: str
    ) -> Float[np.ndarray, "sample row"]:
        rng = np.random.default_rng(seed)
        result = self._evaluate_rows(
            batch, count, lambda task, x: task.sample(x, kind == "response", count, rng)
        )
        return result if kind == "linear" else self.encoder.family.decode_response(result)

    def warn_if_undetermined(self, values: np.ndarray, unit: str) -> None:
        if missing_count := np.isnan(values).sum():
            warnings.warn(
                f"{missing_count:,} of {values.size:,} {unit}s have no t distribution, so their uncertainty "
                f"is NaN: a task needs more varied rows than the rank, {self.estimate.A1.shape[1]}. "
                "method='gibbs' gives intervals from 0 rows up.",
                NoIntervalWarning,
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
            )

    def _compute_t_parameters(self, batch: EncodedRows, has_noise: bool) -> Float[np.ndarray, "3 row"]:
        return self._evaluate_rows(batch, 3, lambda task, x: task.compute_t_parameters(x, has_noise))

    def _evaluate_rows(
        self, batch: EncodedRows, count: int, function: Callable[[LeastSquaresTask, np.ndarray], np.ndarray]
    ) -> Float[np.ndarray, "count row"]:
        """Apply ``function`` task by task. Threads would only slow this work, which is mostly Python's."""
        result = np.empty((count, len(batch.x)))
        with limit_blas_threads():
            for index, y, rows in zip(
                batch.position, batch.y, split_by_task(batch.task, len(batch.y)), strict=True
            ):
                task = LeastSquaresTask(self.estimate, self.task_store.get_task(index, y))
                result[:, rows] = function(task, batch.x[rows])
        return result
