"""The parts of a fit that the diagnostics read."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import EncodedRows, Encoder, Label, RowData, TaskData, compress_tasks, take_rows
from bayes_metatensor.inference.posterior import Posterior
from bayes_metatensor.prediction import TaskStore

type Draws = dict[str, np.ndarray]


@dataclass(frozen=True)
class DiagnosticContext:
    """A posterior, with the columns and tasks that it was fitted to. Rows from `adapt` are ignored."""

    posterior: Posterior
    encoder: Encoder
    task_store: TaskStore

    @property
    def tasks(self) -> TaskData:
        """The training tasks."""
        return self.task_store.trained

    @property
    def uncompressed_rows(self) -> TaskData:
        """The training rows that the fit holds as they were given: all, a sample, or none."""
        if self.tasks.keeps_rows:
            return self.tasks
        return remove_rows(self.tasks) if self.task_store.retained is None else self.task_store.retained

    @property
    def ids(self) -> tuple[Label, ...]:
        """The ids of the training tasks."""
        return self.task_store.known.ids[: len(self.tasks)]

    @property
    def component_count(self) -> int:
        """The number of components to show: those in use, and at least one."""
        return max(int(self.posterior.info["components"]), 1)

    @property
    def chain_count(self) -> int:
        """The number of chains."""
        return len(self.posterior.draws["sigma"])

    def require_tasks(self, purpose: str) -> None:
        """Raise an error if the fit holds only its shared parameters."""
        if not len(self.tasks):
            raise ValueError(
                f"{purpose} needs the training tasks, and this fit was saved with shared_only=True. Use the "
                "original fit, or one saved with shared_only=False."
            )

    def encode_rows(self, rows: object, tasks: object) -> tuple[EncodedRows, Int[np.ndarray, " row"]]:
        """Encode rows of training tasks. Also returns each row's index among the training tasks."""
        batch = self.encoder.encode(rows, tasks, response=True, known=self.task_store.known)
        is_new = (batch.position < 0) | (batch.position >= len(self.tasks))
        if is_new.any():
            raise ValueError(
                f"Task {batch.ids[is_new.argmax()]!r} was not in training, and rows must belong to training "
                "tasks. To check other tasks, use sample() or plot.calibration()."
            )
        return batch, batch.position[batch.task]

    def encode_training_rows(
        self, rows: object, tasks: object
    ) -> tuple[EncodedRows, Int[np.ndarray, " row"]]:
        """As `encode_rows`, and raise an error unless ``rows`` are the training rows, in any order."""
        batch, task_index = self.encode_rows(rows, tasks)
        given, trained = batch.group_by_task(), self.tasks
        given_squares, trained_squares = (
            np.bincount(data.task, data.r**2, len(data)) + data.rss for data in (given, trained)
        )
        if len(task_index) != trained.count.sum() or not np.allclose(
            given_squares, trained_squares[batch.position]
        ):
            raise ValueError(
                f"rows must be the {trained.count.sum():,} rows that the fit was trained on, and these "
                f"{len(task_index):,} are not. Pass the training rows, or omit rows."
            )
        return batch, task_index

    def thin_draws(self, count: int | None) -> tuple[Int[np.ndarray, " draw"], Draws]:
        """At most ``count`` evenly spaced indices into a chain, and those draws with the chains joined."""
        length = self.posterior.draws["sigma"].shape[1]
        count = min(count or length, length)
        index = np.arange(count) * length // count
        return index, {name: np.concatenate(value[:, index]) for name, value in self.posterior.draws.items()}


def remove_rows(tasks: TaskData) -> TaskData:
    """The same tasks without any rows."""
    row_data = take_rows(tasks.row_data, slice(0))
    return compress_tasks(
        tasks.x[:0], tasks.r[:0], tasks.task[:0], tasks.y, row_data, keep_rows=tasks.keeps_rows
    )


def get_columns(encoder: Encoder, x: np.ndarray, row_data: RowData, y: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of ``x``, of the shared design and of ``y``, by name."""
    columns = np.hstack([x, row_data.get("shared", x[:, :0])]).T
    by_row = dict(zip(encoder.x_names + encoder.shared_names, columns, strict=True))
    return dict(zip(encoder.y_names, y.T, strict=True)) | by_row


def compute_task_means(
    tasks: TaskData, values: Float[np.ndarray, "*draw row"]
) -> Float[np.ndarray, "*draw task"]:
    """Each task's weighted mean of a column of ``tasks``. If compressed, ``x[:, 0]`` is the rotated 1."""
    weights = tasks.x[:, 0] * tasks.row_data.get("weights", 1.0)
    totals = np.add.reduceat(weights * values, tasks.start, axis=-1)
    return totals / np.add.reduceat(weights * tasks.x[:, 0], tasks.start)
