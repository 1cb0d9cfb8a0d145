"""Which tasks are held out together, and which of their rows come first."""

from typing import Any

import numpy as np
from jaxtyping import Int

from bayes_metatensor.data import EncodedRows, compute_canonical_order
from bayes_metatensor.data.frames import FrameReader
from bayes_metatensor.data.labels import format_count


def assign_folds(
    count: Int[np.ndarray, " task"], max_shots: int, folds: int, rng: np.random.Generator
) -> Int[np.ndarray, " task"]:
    """Each task's fold. One with no row left to score after ``max_shots`` rows has -1, and always trains."""
    scored = np.flatnonzero(count > max_shots)
    if len(scored) < folds:
        raise ValueError(
            f"{folds} folds need as many tasks with more than {format_count(max_shots, 'row')}, the largest "
            f"of shots, but there are {len(scored)}; the largest task has {count.max()}. Lower shots or "
            "folds."
        )
    fold = np.full(len(count), -1)
    fold[scored] = rng.permutation(len(scored)) % folds
    if np.sum(fold != 0) < 2:
        raise ValueError(f"{len(count)} tasks in {folds} folds leave fewer than two to train on.")
    return fold


def rank_rows(batch: EncodedRows, time: np.ndarray, rng: np.random.Generator) -> Int[np.ndarray, " row"]:
    """Each row's rank within its task: by ``time``, with ties at random, whatever the frame's order."""
    assert batch.r is not None
    order = compute_canonical_order(batch.x, batch.r, batch.task, batch.row_data)
    order = rng.permutation(order[np.argsort(time[order], kind="stable")])
    order = order[np.lexsort((time[order], batch.task[order]))]
    count = np.bincount(batch.task)
    return np.argsort(order) - (np.cumsum(count) - count)[batch.task]


def read_order(rows: Any, name: str) -> np.ndarray:
    """Numbers that sort the rows as the column ``name`` does."""
    reader = FrameReader(rows)
    reader.require([name])
    column = reader.column(name)
    if column.labels is None:
        column.read_numbers()  # Checks for missing values. Its floats would round integer timestamps.
        return column.values
    if not column.is_temporal and (texts := [v for v in column.factorize()[1] if isinstance(v, str)]):
        raise ValueError(
            f"Column {name!r} gives the order in time, so it must hold numbers or dates, but has "
            f"{format_count(len(texts), 'text value')}, such as {texts[0]!r}. Convert it, as with "
            "pd.to_datetime."
        )
    return column.read_times()[0]
