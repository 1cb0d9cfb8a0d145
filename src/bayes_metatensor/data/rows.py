"""Encoded rows."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int

from .frames import FrameBackend
from .labels import Label
from .tasks import RowData, TaskData, compress_tasks


@dataclass(frozen=True)
class EncodedRows:
    """Encoded rows, in the caller's order.

    Attributes
    ----------
    x, r
        Standardised features, the constant first, and the encoded response, or None if it was not read.
    task
        Each row's index into ``ids``.
    ids
        The tasks that have rows here, in canonical order.
    y
        Their standardised features, the constant first.
    position
        Their indices among the known tasks, or -1 for a new one.
    origin
        The caller's frame library and index: ``origin.make_row_frame(columns)`` gives results by row.
    row_data
        The further arrays that the family and the terms read, each with the row axis first.
    keeps_rows
        Whether the family or a term needs the rows themselves, so that they cannot be compressed.
    task_levels
        Each task's level code in each nested grouping, for `KnownTasks`.
    """

    x: Float[np.ndarray, "row d1"]
    r: Float[np.ndarray, " row"] | None
    task: Int[np.ndarray, " row"]
    ids: tuple[Label, ...]
    y: Float[np.ndarray, "task d2"]
    position: Int[np.ndarray, " task"]
    origin: FrameBackend
    row_data: RowData = field(default_factory=dict)
    keeps_rows: bool = False
    task_levels: Int[np.ndarray, "task nested"] | None = None

    def group_by_task(self) -> TaskData:
        """Group the rows by the tasks ``ids``, compressed unless ``keeps_rows``."""
        assert self.r is not None
        return compress_tasks(self.x, self.r, self.task, self.y, self.row_data, keep_rows=self.keeps_rows)
