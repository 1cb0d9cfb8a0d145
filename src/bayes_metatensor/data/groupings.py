"""The levels of a grouping column, or of an interaction of several."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int

from .columns import Column
from .labels import Label, label_from_json, label_to_json
from .spelling import SpellingIndex, check_spellings, fold_text


@dataclass(frozen=True)
class Grouping:
    """One entry of ``groups``.

    Attributes
    ----------
    columns
        The grouping column, or the columns of an interaction.
    levels
        The training levels in canonical order, each a tuple with one label for each column.
    """

    columns: tuple[str, ...]
    levels: tuple[tuple[Label, ...], ...]

    @classmethod
    def learn(cls, columns: Sequence[Column]) -> "Grouping":
        """List the combinations of labels that occur in ``columns``."""
        _, levels, labels = _factorize_jointly(columns)
        for column, column_labels in zip(columns, labels, strict=True):
            check_spellings(column_labels, column.name)
        return cls(tuple(column.name for column in columns), tuple(levels))

    @cached_property
    def _level_index(self) -> dict[tuple[Label, ...], int]:
        return {level: i for i, level in enumerate(self.levels)}

    @cached_property
    def _spellings(self) -> list[SpellingIndex]:
        return [SpellingIndex().add({level[i] for level in self.levels}) for i in range(len(self.columns))]

    def encode(self, columns: Sequence[Column]) -> Int[np.ndarray, " row"]:
        """Each row's index into ``levels``. An unseen level has a negative code, the same in every call."""
        codes, levels, labels = _factorize_jointly(columns)
        index = np.array([self._level_index.get(level, -1) for level in levels], dtype=np.int64)
        if len(unseen := np.flatnonzero(index < 0)):
            for name, spellings, column_labels in zip(self.columns, self._spellings, labels, strict=True):
                spellings.add(column_labels, name)
            index[unseen] = [_compute_unseen_code(levels[i]) for i in unseen]
        return index[codes]

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values from which `from_json` restores it."""
        return {"columns": list(self.columns), "levels": label_to_json(self.levels)}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Grouping":
        """The grouping that `to_json` stored."""
        return cls(tuple(value["columns"]), tuple(tuple(map(label_from_json, v)) for v in value["levels"]))


def _factorize_jointly(
    columns: Sequence[Column],
) -> tuple[Int[np.ndarray, " row"], list[tuple[Label, ...]], list[tuple[Label, ...]]]:
    """Each row's index into the distinct combinations, those combinations, and each column's labels."""
    joint = np.zeros(len(columns[0].values), dtype=np.int64)
    factors = [column.factorize() for column in columns]
    for codes, labels in factors:
        _, first_row, joint = np.unique(joint * len(labels) + codes, return_index=True, return_inverse=True)
    parts = [[labels[code] for code in codes[first_row]] for codes, labels in factors]
    return joint, list(zip(*parts, strict=True)), [labels for _, labels in factors]


def _compute_unseen_code(level: tuple[Label, ...]) -> int:
    """A negative hash that a float holds exactly.

    A fit keeps no labels of unseen levels to check spellings against, so their spellings share the code.
    """
    text = ascii([fold_text(str(label)) for label in level])
    return -2 - int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())
