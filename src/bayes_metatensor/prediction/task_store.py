"""The tasks that a fit holds: those it was trained on, and the rows added since."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import EncodedRows, KnownTasks, SeenRows, TaskData, compress_tasks
from bayes_metatensor.data.labels import canonicalize_label
from bayes_metatensor.data.tasks import compute_canonical_order, take_rows
from bayes_metatensor.prediction.protocols import TaskRows


class Task(NamedTuple):
    """One task's features, all of its rows, and those of them that the shared parameters were fitted to."""

    y: Float[np.ndarray, " d2"]
    rows: TaskRows
    trained: TaskRows

    @property
    def has_added_rows(self) -> bool:
        """Whether it has rows that the sampler did not see."""
        return self.rows.count > self.trained.count


@dataclass(frozen=True)
class TaskStore:
    """Ids, stored rows and row fingerprints.

    ``trained`` holds the first of the ``known`` tasks, and ``added`` has an entry for each of them. They are
    separate so that adapting copies none of the training rows. ``retained`` has original rows of a sample of
    the training tasks, for residual checks; a format 1 file has none.
    """

    known: KnownTasks
    trained: TaskData
    added: TaskData
    seen: SeenRows
    retained: TaskData | None = None

    @classmethod
    def learn(cls, batch: EncodedRows) -> Self:
        """Store the training rows."""
        added = _group_rows(batch, np.arange(0), batch.keeps_rows)
        retained = _group_rows(batch, _select_retained_rows(batch), keep_rows=True)
        known = KnownTasks(batch.ids, batch.y, batch.task_levels)
        return cls(known, batch.group_by_task(), added, SeenRows.learn(batch), retained)

    def add_rows(self, batch: EncodedRows, new_rows: bool) -> Self:
        """These tasks with more rows, which may bring new tasks."""
        assert batch.r is not None
        seen = self.seen.add(batch, new_rows=new_rows)
        known = self.known.extend(batch.ids, batch.y, batch.task_levels)
        added = self.added.merge(batch.x, batch.r, known.find(batch.ids)[batch.task], known.y, batch.row_data)
        return replace(self, known=known, added=added, seen=seen)

    def remove_tasks(self) -> TaskStore:
        """A store of no tasks, in the same dimensions."""
        empty = self.trained.take(np.arange(0))
        return TaskStore(
            KnownTasks((), empty.y, self.known.levels[:0]), empty, empty, SeenRows(self.seen.rate)
        )

    def find_indices(self, ids: Iterable[Any] | None) -> Int[np.ndarray, " task"]:
        """The indices of the tasks that a user names, or of all."""
        if ids is None:
            return np.arange(len(self.known))
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise TypeError(f"ids must be a list of task ids: write ids=[{ids!r}].")
        labels: list[Any] = [canonicalize_label(value) for value in ids]
        index = self.known.find([label for label in labels if label is not None])
        if None in labels or (index < 0).any():
            example = None if None in labels else labels[index.argmin()]
            raise ValueError(
                f"The fit holds no task {example!r}. Give its rows to adapt first, or its features as tasks=."
            )
        return index

    def get_task(self, index: int, y: Float[np.ndarray, " d2"] | None = None) -> Task:
        """The known task at ``index`` or, for -1, a new task with features ``y`` and no rows."""
        trained = get_task_rows(self.trained, self._starts[0], index)
        added = get_task_rows(self.added, self._starts[1], index)
        rows = added if added.count else trained
        if trained.count and added.count:
            rows = TaskRows(
                np.vstack([trained.x, added.x]),
                np.hstack([trained.r, added.r]),
                trained.count + added.count,
                trained.rss + added.rss,
                {
                    key: np.concatenate([value, added.row_data[key]])
                    for key, value in trained.row_data.items()
                },
            )
        return Task(self.known.y[index] if y is None else y, rows, trained)

    @cached_property
    def _starts(self) -> tuple[np.ndarray, np.ndarray]:
        return self.trained.start, self.added.start


def get_task_rows(tasks: TaskData, start: Int[np.ndarray, " task"], index: int) -> TaskRows:
    """The rows of one of ``tasks``, given ``tasks.start``. An index outside them has none."""
    rows, count, rss = slice(0), 0, 0.0
    if 0 <= index < len(tasks):
        rows = slice(start[index], start[index] + tasks.size[index])
        count, rss = int(tasks.count[index]), float(tasks.rss[index])
    return TaskRows(tasks.x[rows], tasks.r[rows], count, rss, take_rows(tasks.row_data, rows))


def split_by_task(task: Int[np.ndarray, " row"], task_count: int) -> list[Int[np.ndarray, " _"]]:
    """The indices of each task's rows."""
    return np.split(np.argsort(task, kind="stable"), np.bincount(task, minlength=task_count).cumsum())[:-1]


def _group_rows(batch: EncodedRows, rows: Int[np.ndarray, " selected"], keep_rows: bool) -> TaskData:
    assert batch.r is not None
    row_data = take_rows(batch.row_data, rows)
    return compress_tasks(
        batch.x[rows], batch.r[rows], batch.task[rows], batch.y, row_data, keep_rows=keep_rows
    )


def _select_retained_rows(batch: EncodedRows, max_row_count: int = 10_000) -> Int[np.ndarray, " selected"]:
    """Tasks in a fixed random order up to ``max_row_count`` rows, and at most a tenth of that from each.

    A longer task gives its earliest rows if they have times, and otherwise evenly spaced ones.
    """
    assert batch.r is not None
    count = np.bincount(batch.task)
    size, shuffled = np.minimum(count, max_row_count // 10), np.random.default_rng(0).permutation(len(count))
    tasks = shuffled[size[shuffled].cumsum() <= max_row_count]
    rows = np.flatnonzero(np.isin(batch.task, tasks))
    if (size == count)[tasks].all():
        return rows
    row_data = take_rows(batch.row_data, rows)
    rows = rows[compute_canonical_order(batch.x[rows], batch.r[rows], batch.task[rows], row_data)]
    parts = zip(np.sort(tasks), np.split(rows, count[np.sort(tasks)].cumsum())[:-1], strict=True)
    if "time" in row_data:
        return np.concatenate([part[: size[task]] for task, part in parts])
    return np.concatenate([part[np.arange(size[task]) * len(part) // size[task]] for task, part in parts])
