"""The protocol that every term of the linear predictor implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Float, Int


class ColumnSource(Protocol):
    """The columns of one frame, validated and standardised by the encoder."""

    @property
    def task(self) -> Int[np.ndarray, " row"]:
        """Each row's task index."""

    def get_names(self, column: str) -> tuple[str, ...]:
        """The names of the encoded columns. A numeric column has one, equal to ``column``."""

    def get_values(self, column: str) -> Float[np.ndarray, "row width"]:
        """The standardised values of a feature of any role, or of the time column."""

    def get_levels(self, columns: tuple[str, ...]) -> Int[np.ndarray, " row"]:
        """Each row's index into the training levels of a grouping. Each unseen level has a negative code."""


class TermColumns(NamedTuple):
    """One term's part of the encoded rows.

    Attributes
    ----------
    x
        Columns whose coefficients vary by task, under the tensor prior.
    shared
        Columns with one coefficient for all tasks.
    levels
        The level of a varying intercept.
    time
        The coordinate of the serial process.
    """

    x: Float[np.ndarray, "row x_width"] | None = None
    shared: Float[np.ndarray, "row shared_width"] | None = None
    levels: Int[np.ndarray, " row"] | None = None
    time: Float[np.ndarray, " row"] | None = None


@dataclass(frozen=True)
class Term(ABC):
    """One additive part of the linear predictor, with what it learned from the training rows.

    The priors, samplers and predictions are defined on the four parts of `TermColumns`, so a term that is
    expressed in those parts needs no code outside its module.

    Attributes
    ----------
    kind
        Its key in the registry and in a saved fit.
    is_linear
        Whether its coefficients are slopes of a feature, which ``coef`` reports. Otherwise its shared
        columns are a basis, and form one shrinkage group with a learned sd.
    """

    kind: ClassVar[str]
    is_linear: ClassVar[bool] = False

    @abstractmethod
    def encode(self, source: ColumnSource) -> TermColumns:
        """Compute its columns. A row's values depend on no other row."""

    @abstractmethod
    def describe(self) -> str:
        """The term and the choices made from the data, for ``print(fit)``."""

    @property
    def x_names(self) -> tuple[str, ...]:
        """The names of its task-varying columns."""
        return ()

    @property
    def shared_names(self) -> tuple[str, ...]:
        """The names of its shared columns."""
        return ()

    @property
    def factor(self) -> Factor | None:
        """The size and nesting of its varying intercepts, if it has any."""
        return None

    @property
    def is_serial(self) -> bool:
        """Whether it adds serially correlated residuals."""
        return False

    @property
    def keeps_rows(self) -> bool:
        """Whether its likelihood needs the original rows, which then cannot be compressed."""
        return self.is_serial or (self.factor is not None and not self.factor.is_nested)

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values from which `term_from_json` restores it."""
        return {"kind": self.kind, **_convert_sequences(asdict(self), list)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Restore the term from the fields that `to_json` stored beside ``kind``."""
        return cls(**_convert_sequences(fields, tuple))


class Factor(NamedTuple):
    """A grouping's number of training levels, and whether it is constant within every task."""

    level_count: int
    is_nested: bool


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    if isinstance(value, Mapping):
        return {key: _convert_sequences(item, sequence_type) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return sequence_type(_convert_sequences(item, sequence_type) for item in value)
    return value


def get_numeric_values(source: ColumnSource, column: str, role: str) -> Float[np.ndarray, " row"]:
    """The standardised values of ``column``, which ``role`` requires to be numeric."""
    if source.get_names(column) != (column,):
        raise ValueError(
            f"{role} has {column!r}, which is a category. A curve needs numbers: convert the column, or "
            f"remove it from {role}."
        )
    return source.get_values(column)[:, 0]


def get_task_values(values: np.ndarray, task: Int[np.ndarray, " row"]) -> np.ndarray | None:
    """One value for each task if ``values`` is constant within tasks, otherwise None."""
    by_task = np.zeros(task.max() + 1, values.dtype)
    by_task[task] = values
    return by_task if (by_task[task] == values).all() else None
