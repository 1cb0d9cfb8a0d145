"""The tasks that a fit already holds."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from .labels import Label
from .spelling import SpellingIndex


class KnownTasks:
    """Task ids and their encoded features, indexed for lookup. Immutable.

    Parameters
    ----------
    ids
        Canonical labels, as in ``EncodedRows.ids``.
    y
        Their encoded task features.
    levels
        Their level codes in the nested groupings, as in ``EncodedRows.task_levels``.
    """

    def __init__(
        self,
        ids: Sequence[Label],
        y: Float[np.ndarray, "task d2"],
        levels: Int[np.ndarray, "task nested"] | None = None,
    ) -> None:
        self.ids = tuple(ids)
        self.y = y
        self.levels = np.empty((len(y), 0), int) if levels is None else levels
        self._index = {label: i for i, label in enumerate(self.ids)}

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _spellings(self) -> SpellingIndex:
        return SpellingIndex().add(self.ids)

    def find(self, ids: Sequence[Label], column: str = "task") -> Int[np.ndarray, " task"]:
        """Each id's index, or -1 if it is new. A new id that respells another, "7" for 7, is an error."""
        if new_ids := [label for label in ids if label not in self._index]:
            self._spellings.add(new_ids, column)
        return np.array([self._index.get(label, -1) for label in ids], dtype=int)

    def extend(
        self,
        ids: Sequence[Label],
        y: Float[np.ndarray, "task d2"],
        levels: Int[np.ndarray, "task nested"] | None = None,
    ) -> "KnownTasks":
        """These tasks followed by those of ``ids`` that are new, in the order given."""
        new = [i for i, label in enumerate(ids) if label not in self._index]
        if not new:
            return self
        new_ids = [ids[i] for i in new]
        extended = copy.copy(self)
        extended.ids = (*self.ids, *new_ids)
        extended.y = np.concatenate([self.y, y[new]])
        extended.levels = np.concatenate(
            [self.levels, np.empty((len(new), 0), int) if levels is None else levels[new]]
        )
        extended._index = self._index | {label: len(self) + i for i, label in enumerate(new_ids)}
        extended._spellings = self._spellings.add(new_ids, "task")
        return extended
