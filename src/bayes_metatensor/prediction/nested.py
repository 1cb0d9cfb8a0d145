"""The effects of nested levels that training lacks, learned from all their adapted tasks together."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_metatensor.prediction.draws import ThinnedDraws
from bayes_metatensor.prediction.task_model import Level, ModelStructure, Normal, TaskModel
from bayes_metatensor.prediction.task_store import TaskStore
from bayes_metatensor.threads import map_in_threads


class LevelGroup(NamedTuple):
    """Levels that tasks connect, such as a school and its classes: their posterior for each draw.

    ``sites`` has each task's Gaussian likelihood for the sum of its levels' effects: a precision, and a
    precision times a mean.
    """

    levels: tuple[Level, ...]
    mean: Float[np.ndarray, "draw level"]
    root: Float[np.ndarray, "draw level level"]
    sites: dict[int, Float[np.ndarray, "2 draw"]]


class NestedEffects:
    """Expectation propagation over the tasks of each group, computed when first needed.

    Given a draw it is exact for a conjugate family with a known noise variance.
    """

    def __init__(self, structure: ModelStructure, draws: ThinnedDraws, task_store: TaskStore) -> None:
        self._structure, self._draws, self._task_store = structure, draws, task_store
        self._groups: dict[Level, LevelGroup] = {}

    def infer_levels(self, levels: tuple[Level, ...]) -> None:
        """Compute and cache the posterior of ``levels``."""
        for level in levels:
            if level not in self._groups:
                group = self._infer_group(level)
                self._groups.update(dict.fromkeys(group.levels, group))

    def compute_prior(self, levels: tuple[Level, ...], task: int) -> Normal | None:
        """The sum of the effects of ``levels``, given all tasks but the one at index ``task``."""
        if not levels:
            return None
        parts = [_compute_cavity(group, levels, task) for group in self._find_groups(levels)]
        return Normal(*np.sum(parts, axis=0))

    def sample_sum(
        self,
        levels: tuple[Level, ...],
        draw: np.ndarray,
        sample_level: Callable[[Level], Float[np.ndarray, " sample"]],
    ) -> Float[np.ndarray, " sample"]:
        """The sum of the effects of ``levels`` given all tasks, from each level's standard normals."""
        total = np.zeros(len(draw))
        for group in self._find_groups(levels):
            mean, root = _sum_levels(group, levels)
            total += mean[draw] + np.vecdot(root[draw], np.transpose([*map(sample_level, group.levels)]))
        return total

    @cached_property
    def task_levels(self) -> dict[int, tuple[Level, ...]]:
        """The unseen nested levels of each adapted task that has any."""
        added = self._task_store.added
        if "levels" not in added.row_data:
            return {}
        indices = np.flatnonzero(added.size)
        first_rows = added.row_data["levels"][added.start[indices]]
        found = (
            self._structure.find_unseen_levels({"levels": row[None]}, is_nested=True) for row in first_rows
        )
        return {task: levels for task, levels in zip(indices.tolist(), found, strict=True) if levels}

    @cached_property
    def _level_tasks(self) -> dict[Level, list[int]]:
        tasks = defaultdict(list)
        for task, levels in self.task_levels.items():
            for level in levels:
                tasks[level].append(task)
        return dict(tasks)

    def _find_groups(self, levels: tuple[Level, ...]) -> Iterator[LevelGroup]:
        self.infer_levels(levels)
        yield from {self._groups[level].levels[0]: self._groups[level] for level in levels}.values()

    def _infer_group(self, first: Level) -> LevelGroup:
        found, tasks, pending = {first}, set[int](), [first]
        while pending:
            for task in self._level_tasks.get(pending.pop(), []):
                tasks.add(task)
                pending += [level for level in self.task_levels[task] if level not in found]
                found.update(self.task_levels[task])
        if len(found) > 500:
            raise ValueError(
                f"The adapted tasks connect {len(found):,} nested levels that training lacks, and adapt "
                "learns at most 500 together. Fit again with these rows."
            )
        group = self._solve_group(tuple(sorted(found)), {})
        # A second pass approximates each likelihood where the other tasks put the effect.
        for _ in range(1 if self._structure.family.is_conjugate or len(tasks) < 2 else 2):
            group = self._solve_group(group.levels, self._compute_sites(group, sorted(tasks)))
        return group

    def _compute_sites(self, group: LevelGroup, tasks: list[int]) -> dict[int, Float[np.ndarray, "2 draw"]]:
        def compute_site(i: int) -> Float[np.ndarray, "2 draw"]:
            task = self._task_store.get_task(tasks[i])
            index, draws = self._draws.select(self._structure.compute_max_draw_count(task.rows))
            cavity = _compute_cavity(group, self.task_levels[tasks[i]], tasks[i])
            prior = Normal(cavity.mean[index], cavity.variance[index])
            model = TaskModel(self._structure, draws, task.y, task.rows, prior)
            selector = np.eye(1, model.prior.mean.shape[1], model.feature_count)
            moments = model.condition(model.prior, np.arange(len(index))).compute_moments(selector, 0.05)
            mean, variance = (array[:, 0] for array in moments.merge_nodes())
            precision = np.maximum(1 / variance - 1 / prior.variance, 0)
            site = np.array([precision, mean * precision + (mean - prior.mean) / prior.variance])
            return site[:, np.searchsorted(index, np.arange(len(cavity.mean)), side="right") - 1]

        return dict(zip(tasks, map_in_threads(compute_site, len(tasks)), strict=True))

    def _solve_group(
        self, levels: tuple[Level, ...], sites: dict[int, Float[np.ndarray, "2 draw"]]
    ) -> LevelGroup:
        group_sd = self._draws.select(self._draws.count)[1]["group_sd"]
        prior_variance = group_sd[:, [grouping for grouping, _ in levels]] ** 2
        precision, shift = np.eye(len(levels)) / prior_variance[:, None], np.zeros_like(prior_variance)
        for task, site in sites.items():
            index = np.array([levels.index(level) for level in self.task_levels[task]])
            precision[:, index[:, None], index] += site[0, :, None, None]
            shift[:, index] += site[1, :, None]
        root = np.linalg.inv(np.linalg.cholesky(precision)).mT
        return LevelGroup(levels, np.matvec(root, np.vecmat(shift, root)), root, sites)


def _sum_levels(
    group: LevelGroup, levels: tuple[Level, ...]
) -> tuple[Float[np.ndarray, " draw"], Float[np.ndarray, "draw level"]]:
    """The mean of the summed effects of those of ``levels`` in ``group``, and their loadings."""
    index = [group.levels.index(level) for level in levels if level in group.levels]
    return group.mean[:, index].sum(axis=1), group.root[:, index].sum(axis=1)


def _compute_cavity(group: LevelGroup, levels: tuple[Level, ...], task: int) -> Normal:
    mean, root = _sum_levels(group, levels)
    variance = np.vecdot(root, root)
    if task not in group.sites:
        return Normal(mean, variance)
    precision, shift = group.sites[task]
    remaining = np.maximum(1 - precision * variance, 1e-12)
    return Normal((mean - variance * shift) / remaining, variance / remaining)
