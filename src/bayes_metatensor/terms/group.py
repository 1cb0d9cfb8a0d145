"""Varying intercepts of a further grouping, nested or crossed with the tasks."""

from dataclasses import dataclass
from typing import ClassVar, Self

from bayes_metatensor.terms.base import ColumnSource, Factor, Term, TermColumns, get_task_values

# Every level's effect is kept for each draw: 4,096 draws of this many levels take 3.3 GB.
MAX_GROUP_LEVELS = 100_000


@dataclass(frozen=True)
class GroupTerm(Term):
    """One entry of ``groups``.

    Attributes
    ----------
    columns
        The grouping column, or the columns of an interaction.
    level_count
        The number of training levels.
    is_nested
        Whether every training task lies within one level.
    """

    columns: tuple[str, ...]
    level_count: int
    is_nested: bool

    kind: ClassVar[str] = "group"

    @classmethod
    def learn(cls, columns: tuple[str, ...], source: ColumnSource) -> Self:
        """Count the levels and read the nesting from the training rows."""
        levels = source.get_levels(columns)
        task_levels = get_task_values(levels, source.task)
        term = cls(columns, int(levels.max()) + 1, task_levels is not None)
        if term.level_count < 2:
            raise ValueError(f"groups has {term.name!r}, which has 1 level. Remove it from groups.")
        if task_levels is not None and term.level_count == len(task_levels):
            raise ValueError(
                f"groups has {term.name!r}, which has one level for each task, so its effects are the tasks' "
                "own intercepts. Remove it from groups."
            )
        return term

    @property
    def name(self) -> str:
        """The column's name, or ``a:b`` for an interaction."""
        return ":".join(self.columns)

    @property
    def factor(self) -> Factor:
        return Factor(self.level_count, self.is_nested)

    def encode(self, source: ColumnSource) -> TermColumns:
        return TermColumns(levels=source.get_levels(self.columns))

    def describe(self) -> str:
        return f"{self.name}: {self.level_count:,} levels, {'nested' if self.is_nested else 'crossed'}"
