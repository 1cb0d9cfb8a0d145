"""The standardised columns of one frame, as the terms read them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from .features import Feature
from .frames import FrameReader


@dataclass(frozen=True)
class EncodedColumns:
    """The data layer's implementation of `bayes_metatensor.terms.ColumnSource`.

    Attributes
    ----------
    reader, task
        The frame, and each row's task index.
    features
        The encoding of every feature of any role, and of the time column, by column name.
    task_values
        The encoded columns of each task feature, with one row a task.
    levels
        Each row's level code in each grouping.
    """

    reader: FrameReader
    task: Int[np.ndarray, " row"]
    features: Mapping[str, Feature]
    task_values: Mapping[str, Float[np.ndarray, "task width"]]
    levels: Mapping[tuple[str, ...], Int[np.ndarray, " row"]]

    def get_names(self, column: str) -> tuple[str, ...]:
        return self.features[column].names

    def get_values(self, column: str) -> Float[np.ndarray, "row width"]:
        if column in self.task_values:
            return self.task_values[column][self.task]
        return self.features[column].encode(self.reader.column(column))

    def get_levels(self, columns: tuple[str, ...]) -> Int[np.ndarray, " row"]:
        return self.levels[columns]
