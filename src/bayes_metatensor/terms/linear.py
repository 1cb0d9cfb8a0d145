"""Linear terms: a feature's slope, either varying by task or shared by all tasks."""

from dataclasses import dataclass
from typing import ClassVar

from bayes_metatensor.terms.base import ColumnSource, Term, TermColumns


@dataclass(frozen=True)
class LinearTerm(Term):
    """One entry of ``features``. Its slopes vary by task.

    Attributes
    ----------
    column
        The feature.
    names
        Its encoded columns.
    """

    column: str
    names: tuple[str, ...]

    kind: ClassVar[str] = "linear"
    is_linear: ClassVar[bool] = True

    @property
    def x_names(self) -> tuple[str, ...]:
        return self.names

    def encode(self, source: ColumnSource) -> TermColumns:
        return TermColumns(x=source.get_values(self.column))

    def describe(self) -> str:
        return f"{self.column}: slope by task"


@dataclass(frozen=True)
class SharedTerm(Term):
    """One entry of ``shared_features``. All tasks have the same slopes. The fields are `LinearTerm`'s."""

    column: str
    names: tuple[str, ...]

    kind: ClassVar[str] = "shared"
    is_linear: ClassVar[bool] = True

    @property
    def shared_names(self) -> tuple[str, ...]:
        return self.names

    def encode(self, source: ColumnSource) -> TermColumns:
        return TermColumns(shared=source.get_values(self.column))

    def describe(self) -> str:
        return f"{self.column}: shared slope"
