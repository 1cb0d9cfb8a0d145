"""The data that a NumPyro model takes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from bayes_metatensor.data import TaskData, compress_tasks
from bayes_metatensor.families import Family, Gaussian
from bayes_metatensor.models.task_prior import compute_rss_correction, compute_within_squares
from bayes_metatensor.terms import TermLayout


@jax.tree_util.register_static
@dataclass(frozen=True)
class Likelihood:
    """The form of the likelihood, which compiled code takes as a constant.

    Attributes
    ----------
    family
        The class of the response's family.
    terms
        The sizes of the terms that add to ``x . beta_t``.
    noise
        ``"task"`` for a noise variance of each task's own, or ``"shared"``.
    """

    family: type[Family] = Gaussian
    terms: TermLayout = TermLayout()
    noise: str = "task"

    @property
    def has_task_noise(self) -> bool:
        """Whether, under the default structure, the tasks differ in their noise variance."""
        return self.family.has_noise and self.noise == "task"

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The sites of the family and of the terms that are kept as draws."""
        return (*self.family.parameter_names, *self.terms.parameter_names)


class Observations(NamedTuple):
    """Rows and task features in standardised units, with the constant 1 in column 0 of ``x`` and ``y``.

    Attributes
    ----------
    x, y, task, r
        Row features, task features, each row's task and the responses. ``r=None`` asks for a simulation.
    surplus, rss
        The number and the sum of squares of each task's further residuals, which no coefficients can
        explain. They let compressed rows stand for all of a task's rows.
    row_data
        The further arrays by row that the family and the terms read, such as ``"weights"``.
    likelihood
        The family and the terms. By default the response is Gaussian and linear in ``x``.
    """

    x: Float[ArrayLike, "row d1"]
    y: Float[ArrayLike, "task d2"]
    task: Int[ArrayLike, " row"]
    r: Float[ArrayLike, " row"] | None = None
    surplus: Float[ArrayLike, " #task"] | float = 0.0
    rss: Float[ArrayLike, " #task"] | float = 0.0
    row_data: dict[str, ArrayLike] | None = None
    likelihood: Likelihood = Likelihood()

    def approximate_as_gaussian(self) -> TaskData:
        """Compressed tasks under the family's Gaussian approximation, which is exact if it is conjugate."""
        x, y, task, r = map(np.asarray, self[:4])
        row_data = {name: np.asarray(value) for name, value in (self.row_data or {}).items()}
        response, weights = self.likelihood.family.compute_initial_working_data(r, row_data)
        tasks = compress_tasks(x, response, task, y, {"weights": weights})
        return replace(tasks, count=tasks.count + self.surplus, rss=tasks.rss + self.rss)

    @classmethod
    def from_tasks(
        cls, tasks: TaskData, likelihood: Likelihood = Likelihood(), resolution: float = 0.0
    ) -> Observations:
        """The observations of tasks, compressed or not, whose responses are rounded to ``resolution``."""
        rss = tasks.rss
        if likelihood.family.has_noise:
            rss = rss + compute_rss_correction(
                tasks.count, _sum_within_squares(tasks), resolution, compute_noise_floor(tasks)
            )
        surplus = 1.0 * (tasks.count - tasks.size)
        return cls(tasks.x, tasks.y, tasks.task, tasks.r, surplus, rss, dict(tasks.row_data), likelihood)


def compute_noise_floor(tasks: TaskData) -> float:
    """The least noise variance, 1e-8 of that within tasks, which gives exact data a proper posterior."""
    within, dof = _sum_within_squares(tasks).sum(), np.maximum(tasks.count - 1, 0).sum()
    return 1e-8 * float(within / dof if dof else 1.0)


def _sum_within_squares(tasks: TaskData) -> Float[np.ndarray, " task"]:
    return tasks.rss + compute_within_squares(tasks.x[:, 0], tasks.r, tasks.task, len(tasks))
