"""Subsets of the posterior draws, and what each draw alone says about given tasks."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import Encoder, TaskData
from bayes_metatensor.data.tasks import take_rows
from bayes_metatensor.families import Gaussian
from bayes_metatensor.models.task_prior import compute_mean_effects
from bayes_metatensor.prediction.classes import ClassPosterior
from bayes_metatensor.prediction.protocols import Draws, RowData
from bayes_metatensor.prediction.task_model import Level, ModelStructure, TaskModel
from bayes_metatensor.prediction.task_store import get_task_rows, split_by_task

DRAW_COUNT = 256  # The draws that a prediction averages over, and the most that are conditioned at once.


def thin_draws(draws: Draws, count: int | None = None) -> dict[str, np.ndarray]:
    """Draws with one leading axis in place of (chain, draw): all, or at most ``count`` evenly spaced."""
    chain_count, length = next(iter(draws.values())).shape[:2]
    total = chain_count * length
    count = total if count is None else min(count, total)
    index = np.divmod(np.arange(count) * total // count, length)
    return {name: np.ascontiguousarray(value[index], float) for name, value in draws.items()}


class ThinnedDraws:
    """At most ``count`` evenly spaced draws, and evenly spaced subsets of those.

    The mean effects of each subset are moved to those of all draws, which removes most of the error that
    thinning adds.
    """

    def __init__(self, draws: Draws, count: int = DRAW_COUNT) -> None:
        self._draws, self.count = draws, min(count, draws["sigma"].size)
        self._subsets: dict[int, tuple[np.ndarray, Draws]] = {}

    def select(self, count: int) -> tuple[Int[np.ndarray, " draw"], Draws]:
        """The indices and the values of at most ``count`` draws."""
        count = min(count, self.count)
        if count not in self._subsets:
            index = np.arange(count) * self.count // count
            subset = {name: value[index] for name, value in thin_draws(self._draws, self.count).items()}
            for name, mean in self._mean_effects.items():
                subset[name] += mean - (
                    compute_mean_effects(subset) if name == "W" else subset[name].mean(axis=0)
                )
            self._subsets[count] = index, subset
        return self._subsets[count]

    @cached_property
    def _mean_effects(self) -> dict[str, np.ndarray]:
        names = self._draws.keys() & {"shared_coef", "group_effect"}
        means = {name: self._draws[name].mean(axis=(0, 1), dtype=float) for name in names}
        return {"W": compute_mean_effects(self._draws), **means}


def compute_task_log_likelihood(
    draws: Draws, tasks: TaskData, encoder: Encoder | None = None
) -> Float[np.ndarray, "draw task"]:
    """Each task's log marginal likelihood under each draw, for leave-one-task-out comparisons.

    Parameters
    ----------
    draws
        Shared parameters with one leading axis, as from `thin_draws`.
    tasks
        The tasks. The density is that of their encoded responses.
    encoder
        Gives the family and the terms. By default the model is Gaussian, with no further terms.
    """
    result = np.empty((len(draws["sigma"]), len(tasks)))
    for chunk, task, posterior in _condition_tasks(draws, tasks, encoder):
        result[chunk, task] = posterior.log_likelihood
    return result + tasks.log_weight / 2 if encoder is None or encoder.family.is_conjugate else result


def sample_tasks(
    draws: Draws, tasks: TaskData, seed: int = 0, encoder: Encoder | None = None
) -> tuple[Float[np.ndarray, "draw task d1"], Float[np.ndarray, "draw task"]]:
    """One sample of each task's coefficients and noise sd for each shared draw, in standardised units.

    Training tasks give their posterior, and tasks without rows their prior. No weights are applied. The
    parameters are as in `compute_task_log_likelihood`.
    """
    rng, shape, d1 = np.random.default_rng(seed), (len(draws["sigma"]), len(tasks)), tasks.x.shape[1]
    beta, noise = np.empty((*shape, d1)), np.empty(shape)
    for chunk, task, posterior in _condition_tasks(draws, tasks, encoder):
        samples = posterior.sample(np.arange(posterior.model.draw_count), rng)
        beta[chunk, task], noise[chunk, task] = samples.latent[:, :d1], samples.noise
    return beta, np.sqrt(noise)


class RowSamples(NamedTuple):
    """Joint samples of rows' linear predictor, and of their tasks' noise variance and intercept."""

    predictor: Float[np.ndarray, "draw row"]
    noise: Float[np.ndarray, "draw task"]
    intercept: Float[np.ndarray, "draw task"]


def sample_linear_predictor(
    draws: Draws,
    tasks: TaskData,
    encoder: Encoder | None,
    x: Float[np.ndarray, "row d1"],
    task: Int[np.ndarray, " row"],
    row_data: RowData,
    seed: int = 0,
) -> RowSamples:
    """One joint sample for each shared draw.

    ``task`` indexes ``tasks``, whose nested levels are those of training. Every term is included. A task that
    has none of the rows gets NaN.
    """
    rng, count, present = np.random.default_rng(seed), len(draws["sigma"]), np.unique(task)
    result, (noise, intercept) = np.empty((count, len(x))), np.full((2, count, len(tasks)), np.nan)
    task_rows = split_by_task(task, len(tasks))
    for chunk, index, posterior in _condition_tasks(draws, tasks.take(present), encoder):
        rows, samples = (
            task_rows[present[index]],
            posterior.sample(np.arange(posterior.model.draw_count), rng),
        )
        result[chunk, rows] = posterior.model.sample_linear_predictor(
            x[rows],
            take_rows(row_data, rows),
            samples,
            rng,
            lambda level: sample_level_normals([seed], count, level)[chunk],  # noqa: B023
        )
        noise[chunk, present[index]], intercept[chunk, present[index]] = samples.noise, samples.latent[:, 0]
    return RowSamples(result, noise, intercept)


def sample_level_normals(seed: list[int], count: int, level: Level) -> Float[np.ndarray, " count"]:
    """The standard normal variables of an unseen level, which are the same in every task that has it."""
    return np.random.default_rng([*seed, 1 + level[0], -level[1]]).standard_normal(count)


def _condition_tasks(
    draws: Draws, tasks: TaskData, encoder: Encoder | None
) -> Iterator[tuple[slice, int, ClassPosterior]]:
    structure = (
        ModelStructure(Gaussian(), ())
        if encoder is None
        else ModelStructure(encoder.family, encoder.terms, encoder.response_resolution)
    )
    start = tasks.start
    for index in range(len(tasks)):
        rows = get_task_rows(tasks, start, index)
        step = min(DRAW_COUNT, structure.compute_max_draw_count(rows))
        for first in range(0, len(draws["sigma"]), step):
            chunk = slice(first, first + step)
            model = TaskModel(
                structure, {name: value[chunk] for name, value in draws.items()}, tasks.y[index], rows
            )
            yield chunk, index, ClassPosterior(model)
