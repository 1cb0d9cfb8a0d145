"""The state from which a chain starts."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from bayes_metatensor.data import TaskData
from bayes_metatensor.inference.blocks.base import StartingPoint
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData


def estimate_starting_point(
    tasks: TaskData, index: Int[np.ndarray, " task"], data: SweepData, A1: np.ndarray, rank: int
) -> StartingPoint:
    """Scores on the columns of ``A1``, and the scales of a least-squares fit within tasks.

    Where tasks occupy different ranges of a feature, the posterior can have a second, minor mode at the slope
    between tasks. Starting from the fit within tasks avoids it.
    """
    constant, task, columns = tasks.x[:, :1], tasks.task, np.column_stack([tasks.x[:, 1:], tasks.r])
    members = csr_array((constant[:, 0], (task, np.arange(len(task)))), (len(tasks), len(task)))
    means = members @ columns / np.maximum(members @ constant, 1e-300)
    columns -= constant * means[task]
    gram, dof = columns.T @ columns, np.maximum(tasks.count - 1, 0).sum()
    # One pseudo-row keeps the estimates positive where tasks have a single row or a constant response.
    pseudo_row = 1.0 if gram[-1, -1] < 1e-20 else gram[-1, -1] / max(dof, 1)
    variance = (gram[-1, -1] + tasks.rss.sum() + pseudo_row) / (dof + 1)
    slopes = np.linalg.solve(gram[:-1, :-1] + variance / 100 * np.eye(len(gram) - 1), gram[:-1, -1])
    noise = variance - slopes @ gram[:-1, -1] / (dof + 1)
    # From a high noise level `tau` can collapse for thousands of sweeps, so start at the tasks' own fits.
    surplus = tasks.count - tasks.size
    own_noise = np.median(tasks.rss[surplus > 0] / surplus[surplus > 0]) if surplus.any() else noise
    return StartingPoint(
        scores=_estimate_scores(tasks, index, data, A1, rank),
        slopes=slopes,
        intercept_sd=float(np.sqrt(np.var(means[:, -1] - means[:, :-1] @ slopes) + noise / 100)),
        within_sd=float(np.sqrt(min(variance, 1.0))),
        noise=float(np.clip(own_noise, noise / 1e4, noise)),
    )


def _estimate_scores(
    tasks: TaskData, index: Int[np.ndarray, " task"], data: SweepData, A1: np.ndarray, rank: int
) -> Float[np.ndarray, "padded_task rank"]:
    """Each task's ridge regression on the leading columns of ``A1``, scaled to unit variance."""
    x, task, r = tasks.x, tasks.task, tasks.r
    A1 = np.pad(A1[:, :rank], ((0, 0), (0, max(rank - A1.shape[1], 0))))
    projected = x @ (A1 / (np.linalg.norm(A1, axis=0) + 1e-100))
    members = csr_array((np.ones(len(r)), (index[task], np.arange(len(r)))), (len(data.y), len(r)))
    sums = np.stack([members @ (projected * column[:, None]) for column in (*projected.T, r)], axis=2)
    c = np.linalg.solve(sums[..., :-1] + rank * np.eye(rank), sums[..., -1:])[..., 0]
    return c / (np.sqrt(np.mean(c**2, axis=0)) + 1e-100)


def initialize_state(
    data: SweepData, start: StartingPoint, sample_normal: Callable[[tuple[int, ...]], Any]
) -> State:
    """An ungated state in which each block has set its own sites, dispersed by ``sample_normal(shape)``."""
    start = start._replace(sample_normal=sample_normal)
    (task_count, rank), d2 = start.scores.shape, data.y.shape[1]
    state = State.create_neutral(
        task_count, data.likelihood.feature_count, d2, rank, data.is_full, data.has_task_noise
    )
    for block in data.blocks:
        state = block.initialize(state, data, start)
    return state
