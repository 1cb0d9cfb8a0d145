"""The paper's two estimates for a fit's training tasks, and the rates that its theorems give them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import (
    EncodedRows,
    FrameBackend,
    TaskData,
    compress_tasks,
    compute_canonical_order,
    take_rows,
)
from bayes_metatensor.datasets.simulate import Simulation
from bayes_metatensor.diagnostics.context import DiagnosticContext
from bayes_metatensor.estimators import (
    Bound,
    Design,
    Factors,
    NewTask,
    lemma_1,
    solve_regression,
    theorem_1,
    theorem_3,
    theorem_4,
    theorem_5,
)
from bayes_metatensor.estimators.arrays import Sample
from bayes_metatensor.estimators.assumptions import Features
from bayes_metatensor.estimators.decomposition import decompose
from bayes_metatensor.prediction import PointEstimate

type ErrorKey = tuple[str, str, int]  # The quantity, the estimator, and a new task's row count or 0.


@dataclass(frozen=True)
class PaperEstimates:
    """Both algorithms' factors by method, Algorithm 1's tensor, latent features and penalty, and the rows."""

    factors: dict[str, Factors]
    B: Float[np.ndarray, "d1 d2 task"]
    alpha: Float[np.ndarray, "task rank"]
    penalty: float
    sample: Sample

    @classmethod
    def learn(cls, rows: TaskData, rank: int, seed: int, penalty: float | None = None) -> Self:
        """Estimate from uncompressed ``rows``, as a point fit of this rank does."""
        if penalty is None and rows.count.max() < 2:
            raise ValueError("compare_bounds needs a task of two rows, to choose Algorithm 1's penalty.")
        sample = Sample(rows.x, rows.y, rows.r, rows.task)
        sample = sample.rows(compute_canonical_order(sample.X, sample.R, sample.task))
        solution = solve_regression(*sample, penalty, seed=seed)
        parts = decompose(solution.B, rank, seed)
        batch = EncodedRows(sample.X, sample.R, sample.task, (), sample.Y, sample.task[:0], FrameBackend())
        factors = {
            "regression": Factors(*parts.factors[:2]),
            "moments": PointEstimate.learn("moments", batch, rank, seed),
        }
        return cls(factors, solution.B, parts.factors[2] * parts.weights, solution.penalty, sample)

    @cached_property
    def bases(self) -> tuple[np.ndarray, ...]:
        """The directions in which ``X`` and ``Y`` vary. An error along the others changes no prediction."""
        return tuple(_compute_spectrum(rows)[1] for rows in self.sample[:2])


def select_training_rows(
    context: DiagnosticContext, rows: Any, tasks: Any, selected: Int[np.ndarray, " task"]
) -> TaskData:
    """The uncompressed rows of the ``selected`` tasks, from a frame that must be the training one."""
    batch, task_index = context.encode_training_rows(rows, tasks)
    index = np.flatnonzero(np.isin(task_index, selected))
    return compress_tasks(
        batch.x[index],
        np.asarray(batch.r)[index],
        np.searchsorted(selected, task_index[index]),
        context.tasks.y[selected],
        take_rows(batch.row_data, index),
        keep_rows=True,
    )


def rebuild_rows(tasks: TaskData, rng: np.random.Generator) -> TaskData:
    """Rows with the same sums and cross-products in each task, by inverting its QR with a random rotation.

    For normal features and noise this samples the rows given their sufficient statistics.
    """
    d1, parts = tasks.x.shape[1], []
    for start, size, count, rss in zip(tasks.start, tasks.size, tasks.count, tasks.rss, strict=True):
        part = np.column_stack([tasks.x[start : start + size], tasks.r[start : start + size]])
        if count > size:
            q, r = np.linalg.qr(np.column_stack([np.full(count, part[0, 0]), rng.normal(size=(count, d1))]))
            part = q * np.sign(np.diag(r)) @ np.vstack([part, np.eye(d1 + 1)[-1] * rss**0.5])
        parts.append(part)
    stacked, task = np.vstack(parts), np.repeat(np.arange(len(tasks)), tasks.count)
    return compress_tasks(stacked[:, :-1], stacked[:, -1], task, tasks.y, keep_rows=True)


def compute_bounds(
    estimates: PaperEstimates,
    errors: dict[ErrorKey, np.ndarray],
    frobenius_error: float,
    sigma: float,
    is_rebuilt: bool,
    truth: Simulation | None,
    ids: list[Any],
) -> dict[ErrorKey, Bound]:
    """The bound on each of ``errors`` that has one, with estimates for the unknowns of each theorem.

    ``frobenius_error`` is that of Algorithm 1's factors: Theorem 4's delta. Theorem 5's is a sin-theta error.
    """
    sample, alpha = estimates.sample, estimates.alpha
    x, y = _summarize_features(sample.X), _summarize_features(sample.Y)
    design = Design(replace(x, normal=None) if is_rebuilt else x, y, np.bincount(sample.task))
    rank, factors = alpha.shape[1], () if truth is None else (truth.A1, truth.A2, truth.A3)
    span_bounds = {
        "regression": [lemma_1(design, rank, sigma, alpha, factors)[0]] * 2,
        "moments": theorem_3(design, rank, None if truth is None else truth.Z[ids]),
    }
    bounds = {("tensor", "regression", 0): theorem_1(design, rank, sigma)}
    latent_norm = float(np.sqrt(np.vecdot(alpha, alpha).mean()))
    for method, theorem in (("regression", theorem_4), ("moments", theorem_5)):
        keys = [("A1 span", method, 0), ("A2 span", method, 0)]
        bounds |= {key: bound for key, bound in zip(keys, span_bounds[method], strict=True) if key in errors}
        sin_theta_error = max(float(np.median(errors[key])) for key in keys if key in errors)
        delta, A2 = frobenius_error if theorem is theorem_4 else sin_theta_error, estimates.factors[method].A2
        new_tasks = [NewTask(0, y0, latent_norm, A2, delta, sigma) for y0 in sample.Y]
        median_task = sorted(new_tasks, key=lambda task: task.eta)[len(new_tasks) // 2]
        for key in errors:
            if key[:2] == ("excess risk", method):
                bounds[key] = theorem(design, replace(median_task, shots=key[2]))
    return bounds


def _summarize_features(rows: Float[np.ndarray, "row d"]) -> Features:
    """The paper's summary of encoded rows. The test of normality omits the constant column."""
    is_normal = rows.shape[1] > 1 and Features.of(rows[:, 1:]).normal
    return Features(len(rows), _compute_spectrum(rows)[0], is_normal)


def _compute_spectrum(rows: Float[np.ndarray, "row d"]) -> tuple[np.ndarray, np.ndarray]:
    """The second moment's eigenvalues and eigenvectors, without the null space of a category's indicators."""
    values, vectors = np.linalg.eigh(rows.T @ rows / len(rows))
    is_positive = values > 1e-10 * values[-1]
    return values[is_positive], vectors[:, is_positive]
