"""Quantile residuals of the training rows and tasks under posterior draws.

Under one draw of all parameters, the residuals of a correct model are independent standard normal
variables (Yuan and Johnson, 2012), so they need no replicated data sets.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri

from bayes_metatensor.data import Encoder, RowData, TaskData, take_rows
from bayes_metatensor.diagnostics.context import DiagnosticContext, Draws
from bayes_metatensor.models.task_prior import compute_coefficient_moments
from bayes_metatensor.prediction import sample_linear_predictor


@dataclass(frozen=True)
class ResidualSample:
    """Some training rows, with draws of their linear predictor, and of their tasks' noise and intercept.

    Attributes
    ----------
    frame_index
        Each row's index in the frame that the caller passed, or in the rows that the fit holds.
    tasks
        The rows' tasks, with all of their training data. ``task`` indexes them.
    """

    x: Float[np.ndarray, "row d1"]
    r: Float[np.ndarray, " row"]
    task: Int[np.ndarray, " row"]
    row_data: RowData
    frame_index: Int[np.ndarray, " row"]
    tasks: TaskData
    encoder: Encoder
    draws: Draws
    predictor: Float[np.ndarray, "draw row"]
    noise: Float[np.ndarray, "draw task"]
    intercept: Float[np.ndarray, "draw task"]

    @classmethod
    def from_context(
        cls,
        context: DiagnosticContext,
        rows: Any,
        tasks: Any,
        rng: np.random.Generator,
        max_rows: int = 20_000,
    ) -> Self:
        """Take random tasks with up to ``max_rows`` rows, from ``rows`` or else from the fit."""
        source: Any = context.uncompressed_rows
        task = source.task
        if rows is not None:
            source, task = context.encode_training_rows(rows, tasks)
        if not len(task):
            raise ValueError(
                "This fit holds only compressed rows, which have no residuals. Pass the training rows: "
                "check_residuals(rows)."
            )
        order = np.lexsort((rng.random(len(task)), rng.permutation(len(context.tasks))[task]))
        index = np.sort(order[:max_rows])
        selected, task = np.unique(task[index], return_inverse=True)
        x, row_data, subset = source.x[index], take_rows(source.row_data, index), context.tasks.take(selected)
        draws, encoder = context.thin_draws(-(-24 // context.chain_count))[1], context.encoder
        samples = sample_linear_predictor(draws, subset, encoder, x, task, row_data, int(rng.integers(2**62)))
        return cls(x, source.r[index], task, row_data, index, subset, encoder, draws, *samples)

    def compute_cdf(self, r: Float[np.ndarray, " row"]) -> tuple[np.ndarray, np.ndarray]:
        """``P(R < r)`` and ``P(R <= r)`` under each draw."""
        noise = self.noise[:, self.task]
        return self.encoder.family.compute_conditional_cdf(
            self.predictor, noise, self.draws, self.row_data, r
        )

    def sample_row_residuals(self, rng: np.random.Generator) -> Float[np.ndarray, "draw row"]:
        """The normal quantile of each response's rank, which is randomised if the response is discrete."""
        below, at_most = self.compute_cdf(self.r)
        return ndtri(np.clip(below + rng.random(below.shape) * (at_most - below), 1e-12, 1 - 1e-12))

    def compute_task_residuals(self) -> Float[np.ndarray, "draw task"]:
        """Each task's intercept, standardised by its prior mean and sd."""
        intercept = self.intercept.copy()
        first_row = {name: self.draws[name][:, :1] for name in ("W", "A1", "tau", "delta")}
        for t, y in enumerate(self.tasks.y):
            mean, covariance = compute_coefficient_moments(self.draws | first_row, y[None])
            intercept[:, t] = (intercept[:, t] - mean[:, 0, 0]) / np.sqrt(covariance[:, 0, 0])
        return intercept
