"""Rows grouped by task: compressed to sufficient statistics where the likelihood allows, otherwise kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

type RowData = Mapping[str, np.ndarray]

_BLOCK_SIZE = 2**20  # Floats in one temporary array.


@dataclass(frozen=True)
class TaskData:
    """Tasks in standardised units, each with ``size[t]`` consecutive rows of ``x``, ``r`` and ``row_data``.

    Unless ``keeps_rows``, a task's ``sqrt(weights) * [x, shared, r]`` is reduced by QR to at most
    ``d1 + q`` rows, where ``q`` is the width of ``row_data["shared"]``. For any coefficients, the weighted
    residual sum of squares of its original rows is then that of its compressed rows plus ``rss[t]``.

    Attributes
    ----------
    x, r
        Features and response. Column 0 of ``x`` is the constant 1, rotated if the rows are compressed.
    size, count
        Each task's number of stored rows, and of original rows.
    rss
        The part of each task's sum of squares that no coefficients explain. 0 if ``keeps_rows``.
    y
        Task features, the constant first.
    log_weight
        Each task's sum of log weights: its Gaussian log likelihood includes ``log_weight / 2``.
    row_data
        Further arrays with one entry for each stored row. Compressed tasks have at most ``"shared"`` and
        ``"levels"``, which is constant within a task; their weights are folded into the rows.
    keeps_rows
        Whether the rows are the original ones, unweighted and in canonical order.
    """

    x: Float[np.ndarray, "stored d1"]
    r: Float[np.ndarray, " stored"]
    size: Int[np.ndarray, " task"]
    count: Int[np.ndarray, " task"]
    rss: Float[np.ndarray, " task"]
    y: Float[np.ndarray, "task d2"]
    log_weight: Float[np.ndarray, " task"]
    row_data: RowData = field(default_factory=dict)
    keeps_rows: bool = False

    def __len__(self) -> int:
        return len(self.size)

    @property
    def start(self) -> Int[np.ndarray, " task"]:
        """The index of each task's first stored row."""
        return np.cumsum(self.size) - self.size

    @property
    def task(self) -> Int[np.ndarray, " stored"]:
        """The task index of each stored row."""
        return np.repeat(np.arange(len(self)), self.size)

    def take(self, index: Int[np.ndarray, " selected"]) -> "TaskData":
        """Select the tasks at ``index``, in that order."""
        rows = _concatenate_ranges(self.start[index], self.size[index])
        by_task = {name: getattr(self, name)[index] for name in ("size", "count", "rss", "y", "log_weight")}
        return replace(
            self, x=self.x[rows], r=self.r[rows], row_data=take_rows(self.row_data, rows), **by_task
        )

    def pad_array(self, values: np.ndarray, width: int | None = None) -> np.ndarray:
        """Reshape an array over the stored rows to ``(task, width, ...)``, filled with zeros.

        ``width`` defaults to the largest size.
        """
        width = int(self.size.max(initial=0)) if width is None else width
        mask = np.arange(width) < self.size[:, None]
        padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
        padded[mask] = values
        return padded

    def pad_rows(
        self, width: int | None = None
    ) -> tuple[Float[np.ndarray, "task width d1"], Float[np.ndarray, "task width"]]:
        """Apply `pad_array` to ``x`` and ``r``."""
        return self.pad_array(self.x, width), self.pad_array(self.r, width)

    def merge(
        self,
        x: Float[np.ndarray, "row d1"],
        r: Float[np.ndarray, " row"],
        task: Int[np.ndarray, " row"],
        y: Float[np.ndarray, "all_tasks d2"] | None = None,
        row_data: RowData | None = None,
    ) -> "TaskData":
        """Add original rows.

        To add tasks as well, give ``y`` for all of them: these first, then the new ones. ``task`` indexes it.
        """
        y = self.y if y is None else y
        return self.combine(compress_tasks(x, r, task, y, row_data, keep_rows=self.keeps_rows))

    def combine(self, other: "TaskData") -> "TaskData":
        """Join the rows of each task with those in ``other``, which may have further tasks at its end."""
        totals: dict[str, Any] = {
            name: np.pad(getattr(self, name), (0, len(other) - len(self)))
            for name in ("size", "count", "rss", "log_weight")
        }
        current, updated = replace(self, y=other.y, **totals), np.flatnonzero(other.size)
        old, new = current.take(updated), other.take(updated)
        x, r, row_data = _concatenate_rows(old, new)
        joined = compress_tasks(
            x, r, np.hstack([old.task, new.task]), old.y, row_data, keep_rows=self.keeps_rows
        )

        size, start, rss = current.size.copy(), current.start, current.rss + other.rss
        size[updated], start[updated] = joined.size, len(current.r) + joined.start
        rss[updated] += joined.rss
        rows = _concatenate_ranges(start, size)
        x, r, row_data = _concatenate_rows(current, joined)
        count, log_weight = current.count + other.count, current.log_weight + other.log_weight
        return TaskData(
            x[rows],
            r[rows],
            size,
            count,
            rss,
            other.y,
            log_weight,
            take_rows(row_data, rows),
            self.keeps_rows,
        )


def compress_tasks(
    x: Float[np.ndarray, "row d1"],
    r: Float[np.ndarray, " row"],
    task: Int[np.ndarray, " row"],
    y: Float[np.ndarray, "task d2"],
    row_data: RowData | None = None,
    *,
    keep_rows: bool = False,
) -> TaskData:
    """Group rows by the tasks ``y``, some of which may have none, and compress them unless ``keep_rows``.

    A task of up to ``d1 + q`` rows is only weighted. The result does not depend on the order of the rows,
    and one task's part does not depend on the other tasks.
    """
    row_data = row_data or {}
    count = np.bincount(task, minlength=len(y))
    order = compute_canonical_order(x, r, task, row_data)
    rss, log_weight, weights = np.zeros(len(y)), np.zeros(len(y)), row_data.get("weights")
    if weights is not None:
        log_weight += np.bincount(task[order], np.log(weights[order]), len(y))
    if keep_rows:
        return TaskData(
            x[order], r[order], count, count, rss, y, log_weight, take_rows(row_data, order), True
        )

    shared = row_data.get("shared", x[:, :0])
    d1, width = x.shape[1], x.shape[1] + shared.shape[1]
    size = np.minimum(count, width)
    first_row, start = np.cumsum(count) - count, np.cumsum(size) - size
    design, response = np.empty((size.sum(), width)), np.empty(size.sum())
    for row_count in np.unique(count[count > 0]):
        same_count = np.flatnonzero(count == row_count)
        for block in iterate_blocks(len(same_count), row_count * (width + 1)):
            group = same_count[block]
            factor = _reduce_rows(
                (x, shared, r), weights, order[first_row[group, None] + np.arange(row_count)]
            )
            if row_count > width:
                rss[group] = factor[:, width, width] ** 2
            target = start[group, None] + np.arange(min(row_count, width))
            design[target], response[target] = factor[:, :width, :width], factor[:, :width, width]

    compressed = {"shared": design[:, d1:]} if "shared" in row_data else {}
    if "levels" in row_data:
        levels = row_data["levels"][order]
        if (levels != levels[np.repeat(first_row, count)]).any():
            raise ValueError("row_data['levels'] varies within a task, which requires keep_rows=True.")
        compressed["levels"] = levels[np.repeat(first_row, size)]
    return TaskData(
        np.ascontiguousarray(design[:, :d1]), response, size, count, rss, y, log_weight, compressed
    )


def _reduce_rows(
    columns: tuple[np.ndarray, ...], weights: np.ndarray | None, rows: Int[np.ndarray, "task row"]
) -> np.ndarray:
    """Each task's weighted columns or, with as many rows as columns or more, their triangular factor."""
    width = sum(column.shape[1] for column in columns[:-1])
    step = max(4 * width, _BLOCK_SIZE // width)
    factor = np.empty((len(rows), 0, width + 1))
    for chunk in np.split(rows, range(step, rows.shape[1], step), axis=1):
        values = np.dstack([column[chunk] for column in columns])
        if weights is not None:
            values *= np.sqrt(weights[chunk])[..., None]
        factor = np.hstack([factor, values])
        if factor.shape[1] > width:
            factor = np.linalg.qr(factor, mode="r")
    return factor


def compute_canonical_order(
    x: Float[np.ndarray, "row d1"],
    r: Float[np.ndarray, " row"],
    task: Int[np.ndarray, " row"],
    row_data: RowData | None = None,
) -> Int[np.ndarray, " row"]:
    """Sort rows by task, time and values, so that sums over them round alike for any input order."""
    row_data = row_data or {}
    # One generic projection separates distinct rows at a fraction of the cost of sorting on every column.
    # BLAS is avoided because its rounding depends on a row's index.
    keys = [_project_rows(x, r)]
    for name, values in sorted(row_data.items()):
        if name == "shared":
            keys.append(_project_rows(values, r))
        elif name != "time":
            keys.extend(np.atleast_2d(values.T))
    if "time" in row_data:
        keys.insert(0, row_data["time"])
    return np.lexsort((*reversed(keys), task))


def _project_rows(columns: Float[np.ndarray, "row width"], r: Float[np.ndarray, " row"]) -> np.ndarray:
    direction = np.sin(np.arange(1.0, columns.shape[1] + 1))
    projection = np.empty(len(columns))
    for block in iterate_blocks(*columns.shape):
        projection[block] = (columns[block] * direction).sum(axis=1) + r[block]
    return projection


def take_rows(row_data: RowData, index: np.ndarray | slice) -> dict[str, np.ndarray]:
    """Index every array of ``row_data`` along its row axis."""
    return {name: values[index] for name, values in row_data.items()}


def iterate_blocks(length: int, width: int) -> Iterator[slice]:
    """Slices that cover ``length`` items of ``width`` floats each, a few megabytes at a time."""
    step = max(1, _BLOCK_SIZE // max(width, 1))
    return (slice(start, start + step) for start in range(0, length, step))


def _concatenate_rows(first: TaskData, second: TaskData) -> tuple[np.ndarray, np.ndarray, RowData]:
    row_data = {
        name: np.concatenate([values, second.row_data[name]]) for name, values in first.row_data.items()
    }
    return np.vstack([first.x, second.x]), np.hstack([first.r, second.r]), row_data


def _concatenate_ranges(start: Int[np.ndarray, " task"], size: Int[np.ndarray, " task"]) -> np.ndarray:
    """Concatenate ``range(start, start + size)`` over the tasks."""
    return np.repeat(start - (np.cumsum(size) - size), size) + np.arange(size.sum())
