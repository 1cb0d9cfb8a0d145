"""Columns out of the caller's frame, and results back into the same kind of frame."""

import datetime as dt
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from .columns import Column, get_array, read_array, read_series
from .labels import format_count, format_list


@dataclass(frozen=True)
class FrameBackend:
    """The library of the caller's frame, and the frame's index if it has one."""

    backend: str = "pandas"
    index: pd.Index | None = None

    def make_row_frame(self, columns: Mapping[str, Any]) -> Any:
        """Make a frame with one row for each of the caller's rows, under the caller's index."""
        if self.backend == "pandas":
            return pd.DataFrame(columns, index=self.index)
        return self.make_table(columns)

    def make_table(self, columns: Mapping[str, Any]) -> Any:
        """Make a frame of any length. A column is an array, or a list of labels."""
        typed = {name: self._unify_types(values) for name, values in columns.items()}
        if self.backend == "pandas":
            return pd.DataFrame(typed)
        return nw.from_dict(typed, backend=self.backend).to_native()  # type: ignore[arg-type]

    frame, table = make_row_frame, make_table

    def _unify_types(self, values: Any) -> Any:
        """Labels in the type that joins with the caller's own. Only pandas can mix types in a column."""
        if isinstance(values, np.ndarray) and values.dtype != object:
            return values
        types, is_pandas = set(map(type, values)), self.backend == "pandas"
        if types == {int}:
            return self._convert_integers(list(values))
        if all(issubclass(kind, dt.date) for kind in types) and (is_pandas or len(types) > 1):
            return list(map(pd.Timestamp, values))
        if is_pandas or (len(types) <= 1 and tuple not in types):
            return list(values)
        return list(map(float if types <= {int, float} else str, values))

    def _convert_integers(self, values: list[int]) -> Any:
        """Integers in the first type that holds all of them exactly, or as text if the library has none."""
        lowest, highest = min(values), max(values)
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max:
                return np.array(values, dtype)
        if self.backend == "pandas":
            return np.array(values, object)
        if self.backend == "polars" and max(-lowest, highest) < 2**127:
            return nw.new_series("", values, nw.Int128, backend="polars").to_native()
        return list(map(str, values))


class FrameReader:
    """Reads columns by name from a pandas, polars or Arrow frame, a dict of arrays or a list of dicts.

    ``argument`` is the frame's name in error messages.
    """

    def __init__(self, frame: Any, argument: str = "rows") -> None:
        self.argument = argument
        self._length: int | None = None
        # An empty list of records has no rows in any column.
        self._has_every_column = isinstance(frame, list | tuple) and not frame
        if isinstance(frame, list | tuple) and all(isinstance(record, Mapping) for record in frame):
            names = dict.fromkeys(name for record in frame for name in record)
            frame = {name: [record.get(name) for record in frame] for name in names}
        # pandas is read directly: narwhals would triple the cost of a small call, and drops the index.
        if isinstance(frame, pd.DataFrame):
            self._frame, self.origin = frame, FrameBackend("pandas", frame.index)
        elif isinstance(frame, Mapping):
            self._frame, self.origin = frame, FrameBackend()
            self._require_aligned_series(frame)
        else:
            self._frame = nw.from_native(frame, eager_only=True, pass_through=True)
            if not isinstance(self._frame, nw.DataFrame):
                raise TypeError(
                    f"{argument} must be a pandas or polars DataFrame, a dict of arrays or a list of dicts, "
                    f"not {type(frame).__name__}. Collect a lazy frame first; for one row, pass "
                    "rows.iloc[[i]]."
                )
            self.origin = FrameBackend(self._frame.implementation.value)

    def _require_aligned_series(self, frame: Mapping) -> None:
        indexes = {name: values.index for name, values in frame.items() if isinstance(values, pd.Series)}
        for first, second in pairwise(indexes):
            if not indexes[first].equals(indexes[second]):
                raise ValueError(
                    f"{self.argument}[{first!r}] and {self.argument}[{second!r}] are Series with different "
                    f"indexes. Align them with pd.DataFrame({self.argument}), or pass arrays to pair them by "
                    "position."
                )

    @cached_property
    def names(self) -> set:
        """The names of its columns, and of the levels of a pandas index."""
        if isinstance(self._frame, pd.DataFrame):
            return {*self._frame.columns.tolist(), *self._frame.index.names} - {None}
        return set(self._frame if isinstance(self._frame, Mapping) else self._frame.columns)

    def require(self, names: Sequence[str]) -> None:
        """Raise an error that lists any of ``names`` that it lacks."""
        missing = [name for name in dict.fromkeys(names) if name not in self.names]
        if missing and not self._has_every_column:
            hint = self.suggest_name(missing[0]) or f" It has {format_list(sorted(self.names, key=str))}."
            raise ValueError(
                f"{self.argument} lacks {format_count(len(missing), 'column')}: {format_list(missing)}.{hint}"
            )

    def suggest_name(self, name: str) -> str:
        """A sentence that gives the column name closest to ``name``, if one is close."""
        folded = {str(other).casefold(): other for other in sorted(self.names, key=str)}
        matches = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.75)
        return f" The closest name in {self.argument} is {folded[matches[0]]!r}." if matches else ""

    def column(self, name: str) -> Column:
        """The column called ``name``."""
        if self._has_every_column:
            return Column(name, np.empty(0))
        if isinstance(self._frame, nw.DataFrame):
            return read_series(name, self._frame.get_column(name))
        values = self._frame[name] if name in self._frame else self._frame.index.get_level_values(name)
        if isinstance(values, pd.DataFrame):
            raise ValueError(f"{self.argument} has {values.shape[1]} columns named {name!r}. Keep one.")
        if not isinstance(values, pd.Series | pd.Index):
            if not pd.api.types.is_list_like(values) or getattr(values, "ndim", 1) != 1:
                raise ValueError(f"{self.argument}[{name!r}] must be a list or 1-D array, one value a row.")
            values = pd.Series(values)
        if self._length not in (None, len(values)):
            raise ValueError(
                f"Column {name!r} of {self.argument} has {format_count(len(values), 'value')}, but the "
                f"others have {self._length:,}."
            )
        self._length = len(values)
        return read_array(name, get_array(values))
