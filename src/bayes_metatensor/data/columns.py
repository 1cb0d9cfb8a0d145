"""One column of the caller's frame, independent of the library that held it."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from .labels import Label, canonicalize_label, format_count, get_sort_key


@dataclass(frozen=True)
class Column:
    """Numbers, or codes into ``labels`` with -1 where a value is missing.

    Attributes
    ----------
    name, values, labels
        ``labels`` is None for a numeric type, and otherwise sorted in canonical order.
    categorical
        Whether its type declares a category. ``labels`` then holds every declared level.
    rows
        Each value's index in the caller's frame, where that differs from its index here.
    originals
        For each label, the value that it was made from.
    """

    name: str
    values: np.ndarray
    labels: tuple[Label, ...] | None = None
    categorical: bool = False
    rows: np.ndarray | None = None
    originals: Sequence[Any] = ()

    def take(self, index: np.ndarray) -> "Column":
        """Select the values at ``index``."""
        return replace(self, values=self.values[index], rows=self.get_source_index(index))

    def get_source_index(self, index: np.ndarray) -> np.ndarray:
        """The index in the caller's frame of the values at ``index``."""
        return index if self.rows is None else self.rows[index]

    @property
    def is_numeric(self) -> bool:
        """Whether it holds only numbers and does not declare a category."""
        if self.labels is None:
            return True
        return not self.categorical and all(
            isinstance(self.labels[i], int | float) for i in self._compact_codes()[1]
        )

    @property
    def is_temporal(self) -> bool:
        """Whether it holds any date, time of day, duration or period."""
        types = dt.date | dt.time | dt.timedelta | np.datetime64 | np.timedelta64 | pd.Period | pd.DateOffset
        return self.labels is not None and any(
            isinstance(self.originals[i], types) for i in self._compact_codes()[1]
        )

    def read_numbers(self) -> Float[np.ndarray, " row"]:
        """The values as finite floats."""
        if self.labels is None:
            values = self.values.astype(float, copy=False)
            self._require_present(np.isfinite(values))
            return values
        codes, observed = self._compact_codes()
        labels = [self.labels[i] for i in observed]
        is_invalid = np.array([not isinstance(label, int | float) for label in labels], dtype=bool)
        if is_invalid.any():
            # Text that is no number at all is the likeliest reason that the whole column is text.
            invalid = [labels[i] for i in np.flatnonzero(is_invalid)]
            example = invalid[
                int(np.argmax(pd.isna(pd.to_numeric(list(map(str, invalid)), errors="coerce"))))
            ]
            raise ValueError(
                f"Column {self.name!r} must hold numbers, but has text or dates in "
                f"{format_count(is_invalid[codes].sum(), 'row')}, such as {example!r}. Convert it to numbers."
            )
        return np.array(labels, dtype=float)[codes]

    def read_times(self) -> tuple[Float[np.ndarray, " row"], str]:
        """The values on a time axis, and their kind.

        The kind is ``"number"``, or in days ``"duration"``, or in days since 1970 ``"date"`` or
        ``"zoned date"``. A period stands for its start, and a time of day for the duration since midnight.
        """
        if not self.is_temporal:
            return self.read_numbers(), "number"
        codes, observed = self._compact_codes()
        originals = [self.originals[i] for i in observed]
        days, kinds = zip(*map(_convert_to_days, originals), strict=True)
        for kind, value in zip(kinds, originals, strict=True):
            if kind != kinds[0] or not kind:
                raise ValueError(
                    f"Column {self.name!r} must hold only numbers, only durations, or only dates that all "
                    f"have a time zone or all lack one, but has {originals[0]!r} and {value!r}."
                )
        return np.array(days)[codes], kinds[0]

    def factorize(self) -> tuple[Int[np.ndarray, " row"], tuple[Label, ...]]:
        """Each row's index into the distinct labels that occur, and those labels in canonical order."""
        if self.labels is None:
            self._require_present(np.isfinite(self.values))
            distinct, codes = np.unique(self.values, return_inverse=True)
            self._require_exact(distinct)
            return codes, tuple(map(canonicalize_label, distinct))  # type: ignore[arg-type]
        codes, observed = self._compact_codes()
        self._require_exact([self.originals[i] for i in observed])
        return codes, tuple(self.labels[i] for i in observed)

    def _compact_codes(self) -> tuple[Int[np.ndarray, " row"], Int[np.ndarray, " observed"]]:
        """Each row's index into the codes that occur, and those codes."""
        self._require_present(self.values >= 0)
        observed = np.flatnonzero(np.bincount(self.values))
        return np.searchsorted(observed, self.values), observed

    def _require_present(self, is_present: np.ndarray) -> None:
        if not is_present.all():
            missing = np.unique(self.get_source_index(np.flatnonzero(~is_present)))
            raise ValueError(
                f"Column {self.name!r} is missing (NaN, null or blank) or infinite in "
                f"{format_count(len(missing), 'row')}, first at position {missing[0]}. Fill those values or "
                "drop those rows; none is dropped for you."
            )

    def _require_exact(self, distinct: Sequence[Any] | np.ndarray) -> None:
        rounded = [part for value in distinct for part in _find_rounded_floats(value)]
        if rounded:
            raise ValueError(
                f"Column {self.name!r} has {format_count(len(rounded), 'label')} too large for "
                f"{np.result_type(rounded[0])} to tell from adjacent integers, such as {rounded[0]:.0f}. "
                "Read the column as integers or as text."
            )


def _find_rounded_floats(value: Any) -> list[Any]:
    """The floats in a label that are too large to hold every integer exactly."""
    if isinstance(value, tuple):
        return [found for part in value for found in _find_rounded_floats(part)]
    is_float = isinstance(value, float | np.floating)
    return [value] if is_float and abs(value) >= 2.0 ** (np.finfo(type(value)).nmant + 1) else []


def _convert_to_days(value: Any) -> tuple[float, str]:
    """A time in days and its kind, which is empty for a value of any other type."""
    if isinstance(value, pd.Period):
        value = value.start_time
    elif isinstance(value, dt.time):
        value = pd.Timedelta(value.replace(tzinfo=None).isoformat())
    if isinstance(value, dt.timedelta | np.timedelta64):
        return pd.Timedelta(value) / dt.timedelta(days=1), "duration"
    if isinstance(value, dt.date | np.datetime64):
        stamp = pd.Timestamp(value)
        return stamp.timestamp() / 86400, "date" if stamp.tz is None else "zoned date"
    return np.nan, ""


def read_array(name: str, values: Any, categorical: bool = False) -> Column:
    """Make a column from a NumPy or pandas array."""
    if isinstance(values.dtype, pd.ArrowDtype):
        return _read_arrow(name, values.__arrow_array__())
    if isinstance(values, pd.Categorical):
        # Through NumPy, so that a float32 stays one.
        return _read_codes(name, values.codes, np.asarray(values.categories), True)
    if values.dtype.kind in "biuf":
        if not isinstance(values, np.ndarray):
            values = values.to_numpy(float, na_value=np.nan) if pd.isna(values).any() else np.asarray(values)
        return Column(name, values)
    if values.dtype.kind == "c":
        raise ValueError(f"Column {name!r} holds complex numbers. Split it into two real columns.")
    try:
        codes, distinct = pd.factorize(values)
    except TypeError as error:
        raise ValueError(
            f"Column {name!r} must hold one number or label a row, but has values such as {values[0]!r}."
        ) from error
    distinct = np.asarray(distinct)
    if values.dtype == object and any(map(_has_zoned_time, distinct)):
        # Python compares times of one zone by their clock, which merges the repeated hour of daylight saving.
        codes, distinct = pd.factorize(np.fromiter(map(canonicalize_label, values), object, len(values)))
    return _read_codes(name, codes, distinct, categorical)


def _has_zoned_time(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_zoned_time, value))
    return isinstance(value, dt.datetime) and value.tzinfo is not None


def read_series(name: str, series: nw.Series) -> Column:
    """Make a column from a series of polars, pyarrow or another library that narwhals supports."""
    dtype = series.dtype
    if series.implementation.is_pyarrow():
        return _read_arrow(name, series.to_native())
    if dtype.is_nested():
        raise _make_nested_error(name, dtype)
    if isinstance(dtype, nw.Enum):
        return read_array(name, pd.Categorical(series.to_numpy(), categories=dtype.categories))
    if getattr(dtype, "time_zone", None):  # NumPy has no time zones.
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return read_array(name, pd.DatetimeIndex(instants, tz="UTC").array)
    if dtype in (nw.Categorical, nw.Int128, nw.UInt128):
        return read_array(name, np.array(series.to_list(), dtype=object), dtype == nw.Categorical)
    return read_array(name, series.to_numpy())


def _read_arrow(name: str, array: Any) -> Column:
    if array.type.num_fields:
        raise _make_nested_error(name, array.type)
    series = array.to_pandas()  # A dictionary becomes a Categorical, and a time keeps its zone.
    return read_array(name, get_array(series))


def get_array(values: pd.Series | pd.Index) -> Any:
    """The NumPy array behind ``values``, or the pandas array if its type is not one of NumPy's."""
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def _make_nested_error(name: str, dtype: object) -> ValueError:
    return ValueError(f"Column {name!r} must hold one number or label a row, but has type {dtype}.")


def _read_codes(name: str, codes: np.ndarray, distinct: np.ndarray, categorical: bool) -> Column:
    canonical = [canonicalize_label(value) for value in distinct]
    originals = dict(zip(canonical, distinct, strict=True))
    labels = tuple(sorted((label for label in originals if label is not None), key=get_sort_key))
    index: dict[Label | None, int] = {label: i for i, label in enumerate(labels)}
    recoded = np.array([index.get(label, -1) for label in canonical] + [-1])
    return Column(name, recoded[codes], labels, categorical, originals=[originals[label] for label in labels])
