"""A curve that all tasks share: a penalised spline of a row feature or a task feature."""

from dataclasses import dataclass
from typing import ClassVar, Self

from bayes_metatensor.terms.base import ColumnSource, TermColumns, get_numeric_values, get_task_values
from bayes_metatensor.terms.spline import SplineTerm


@dataclass(frozen=True)
class SmoothTerm(SplineTerm):
    """One entry of ``smooth``: the part of the feature's effect that its slope leaves out."""

    kind: ClassVar[str] = "smooth"

    @classmethod
    def learn(cls, column: str, source: ColumnSource, knot_count: int = 10) -> Self:
        """Set the knots from the training rows, or from the tasks if ``column`` is constant within them."""
        values = get_numeric_values(source, column, "smooth")
        task_values = get_task_values(values, source.task)
        term = cls.from_values(column, values if task_values is None else task_values, knot_count)
        if not term.knot_values:
            raise ValueError(
                f"smooth has {column!r}, which has fewer than 3 distinct values. Its slope already fits "
                "them: remove it from smooth."
            )
        return term

    @property
    def shared_names(self) -> tuple[str, ...]:
        return self.basis_names

    def encode(self, source: ColumnSource) -> TermColumns:
        return TermColumns(shared=self.evaluate_basis(source.get_values(self.column)[:, 0]))

    def describe(self) -> str:
        return f"{self.column}: curve with {len(self.knots)} knots"
