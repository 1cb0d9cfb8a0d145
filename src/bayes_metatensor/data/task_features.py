"""Each task's features, gathered from the rows, a table of tasks and the fit, which must agree."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from .columns import Column
from .features import Feature
from .frames import FrameReader
from .groupings import Grouping
from .labels import Label, format_count
from .scaling import ROUNDING_TOLERANCE
from .spelling import check_spellings


class TaskSources:
    """The frames that give features for the tasks ``ids``, to which ``task`` assigns the rows.

    ``name`` is the task column, which keys the table ``tasks``.
    """

    def __init__(
        self, rows: FrameReader, tasks: Any, name: str, task: Int[np.ndarray, " row"], ids: tuple[Label, ...]
    ) -> None:
        self._rows, self._task, self._ids = rows, task, ids
        self._last_row = np.zeros(len(ids), dtype=int)
        self._last_row[task] = np.arange(len(task))
        self._table = None if tasks is None else FrameReader(tasks, "tasks")
        if self._table is not None:
            self._table_row = _find_table_rows(self._table, name, ids)

    def read_task_column(self, name: str) -> Column:
        """A task feature as the user gave it, with one value for each task."""
        for _, index, column in self._iterate_sources(name):
            if len(index) == len(self._ids):
                return column
            raise self._make_missing_error(name, np.setdiff1d(np.arange(len(self._ids)), index))
        raise self._make_missing_error(name, np.arange(len(self._ids)))

    def read_row_column(self, name: str) -> Column:
        """A column with one value for each row, from the rows or else from the table of tasks."""
        if self._is_only_in_table(name):
            return self.read_task_column(name).take(self._task)
        self._rows.require([name])
        return self._rows.column(name)

    def _is_only_in_table(self, name: str) -> bool:
        return self._table is not None and name in self._table.names - self._rows.names

    def encode_levels(self, grouping: Grouping) -> Int[np.ndarray, " row"]:
        """Each row's level code in ``grouping``."""
        return grouping.encode([self.read_row_column(name) for name in grouping.columns])

    def encode_nested_levels(
        self, grouping: Grouping, fitted: Int[np.ndarray, " task"], is_required: bool
    ) -> Int[np.ndarray, " task"]:
        """Each task's level code in a nested grouping, given those that the fit holds (-1 for a new task)."""
        name, levels = ":".join(grouping.columns), fitted.copy()
        in_table = [column for column in grouping.columns if self._is_only_in_table(column)]
        if set(grouping.columns) <= {*in_table, *self._rows.names}:
            rows = (
                np.flatnonzero(self._table_row[self._task] >= 0) if in_table else np.arange(len(self._task))
            )
            task = self._task[rows]
            columns = [
                self._table.column(column).take(self._table_row[task])
                if self._table is not None and column in in_table
                else self._rows.column(column).take(rows)
                for column in grouping.columns
            ]
            given = grouping.encode(columns)
            levels[task] = np.where(fitted[task] == -1, given, fitted[task])
            if len(conflicts := np.unique(task[levels[task] != given])):
                source = "its rows" if fitted[conflicts[0]] == -1 else "its rows and the fit"
                raise ValueError(
                    f"groups has {name!r}, which had one level for each training task, but has several for "
                    f"{format_count(len(conflicts), 'task')}, such as {self._ids[conflicts[0]]!r}, in "
                    f"{source}. Correct the level, or fit again with these rows to treat it as crossed."
                )
        if is_required and (levels == -1).any():
            raise self._make_missing_error(name, np.flatnonzero(levels == -1), "Group")
        return levels

    def encode(self, feature: Feature, fitted: Float[np.ndarray, "task width"]) -> np.ndarray:
        """A feature's columns for every task, given those that the fit holds (NaN for a new task)."""
        y = fitted.copy()
        for source, index, column in self._iterate_sources(feature.name):
            given, previous = feature.encode(column), y[index]
            # A round trip through float32 is no contradiction, unless it moves the value visibly.
            tolerance = np.clip(2e-7 * np.abs(given + feature.center[0] / feature.scale), 1e-9, 1e-3)
            conflicts = np.flatnonzero((np.abs(given - previous) > tolerance).any(axis=1))
            if len(conflicts):
                i, t = conflicts[0], index[conflicts[0]]
                other_source = "rows" if np.isnan(fitted[t, 0]) else "the fit"
                raise ValueError(
                    f"Task feature {feature.name!r} has two values for "
                    f"{format_count(len(conflicts), 'task')}, such as {self._ids[t]!r}: "
                    f"{feature.format_value(given[i])} in {source}, but {feature.format_value(previous[i])} "
                    f"in {other_source}. Correct the value or, if this is another task, give it its own id."
                )
            y[index] = np.where(np.isnan(previous), given, previous)
        if np.isnan(y).any():
            raise self._make_missing_error(feature.name, np.flatnonzero(np.isnan(y[:, 0])))
        return y

    def _iterate_sources(self, name: str) -> Iterator[tuple[str, np.ndarray, Column]]:
        """Each frame that has the column: its name, the tasks that it covers, and one value for each."""
        if name in self._rows.names:
            yield "rows", np.arange(len(self._ids)), self._reduce_to_tasks(self._rows.column(name))
        if self._table is not None and name in self._table.names:
            index = np.flatnonzero(self._table_row >= 0)
            yield "tasks", index, self._table.column(name).take(self._table_row[index])

    def _reduce_to_tasks(self, column: Column) -> Column:
        values, labels = (column.read_numbers(), None) if column.is_numeric else column.factorize()
        if (values == values[self._last_row][self._task]).all():
            return column.take(self._last_row)
        # Each task's minimum represents it, so that the result does not depend on the order of the rows.
        order = np.lexsort((values, self._task))
        minimum_row = order[np.searchsorted(self._task[order], np.arange(len(self._ids)))]
        reference = values[minimum_row][self._task]
        conflicts = np.flatnonzero(~np.isclose(values, reference, rtol=ROUNDING_TOLERANCE, atol=0))
        if len(conflicts):
            row = conflicts[0]
            first, second = (v.item() if labels is None else labels[v] for v in (reference[row], values[row]))
            raise ValueError(
                f"Task feature {column.name!r} varies within "
                f"{format_count(len(np.unique(self._task[conflicts])), 'task')}, such as "
                f"{self._ids[self._task[row]]!r}, which has {first!r} and {second!r}. Move it to features, "
                "or give each task one value, such as its mean."
            )
        return column.take(minimum_row)

    def _make_missing_error(self, name: str, index: np.ndarray, role: str = "Task feature") -> ValueError:
        frames = [frame for frame in (self._rows, self._table) if frame and name not in frame.names]
        return ValueError(
            f"{role} {name!r} is not given for {format_count(len(index), 'new task')}, such as "
            f"{self._ids[index[0]]!r}. Give it as a column of the rows, or in a table tasks= that has a row "
            f"for each new task.{''.join(frame.suggest_name(name) for frame in frames)}"
        )


def _find_table_rows(table: FrameReader, name: str, ids: Sequence[Label]) -> Int[np.ndarray, " task"]:
    """The row of the table that describes each of ``ids``, or -1."""
    table.require([name])
    codes, labels = table.column(name).factorize()
    if len(labels) < len(codes):
        repeated = np.flatnonzero(np.bincount(codes) > 1)
        raise ValueError(
            f"Column {name!r} of tasks repeats {format_count(len(repeated), 'id')}, such as "
            f"{labels[repeated[0]]!r}. Give each task one row."
        )
    row_by_label = dict(zip(labels, np.argsort(codes).tolist(), strict=True))
    if absent := [label for label in ids if label not in row_by_label]:
        check_spellings(absent, name, labels)
    return np.array([row_by_label.get(label, -1) for label in ids], dtype=int)
