"""The encoding of one column as standardised columns of a design matrix."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from .columns import Column
from .labels import Label, format_count, format_list, label_from_json, label_to_json
from .scaling import estimate_scaling
from .spelling import check_spellings

MAX_LEVELS = 200

_NUMBER_PATTERN = (
    r"[(<>~]?\s?[-+\u2212]?[$€£¥]?\s?[-+\u2212]?[.,]?\d[\d.,'\u2019_\s]*([eE][-+]?\d+)?"
    r"(\s?([%‰$€£¥)kKM-]|°\w?)|\s[^\W\d][\w/]{0,3})?"
)
_TIME_PATTERN = (
    r"(?i)(\d{1,4}([-/.])\d\d?\2\d{1,4}|\d\d?[-\s]MONTH[-\s]\d{2,4}|MONTH\s\d\d?,?\s\d{4})([T\s].*)?"
    r"|(19|20)\d\d(-0\d|-1[012]|[-\s]?(Q[1-4]|W\d\d))|(-?\d+ days?,? \+?)?\d\d?:\d\d(:[\d.]+)?(\s?[ap]m)?"
).replace("MONTH", r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?")


@dataclass(frozen=True)
class Feature:
    """A column's encoding: ``(raw - center) / scale``, where raw is the number or the levels' indicators.

    ``levels`` is None for numbers. Two levels share one column, which indicates the second. ``time_kind``
    is set for the time column, as `Column.read_times` gives it.
    """

    name: str
    center: tuple[float, ...]
    scale: float
    levels: tuple[Label, ...] | None = None
    time_kind: str | None = None

    @classmethod
    def learn(cls, column: Column) -> "Feature":
        """Learn the encoding that standardises ``column``, whatever the order of its values."""
        if column.is_numeric:
            return cls.learn_numeric(column)
        codes, observed = column.factorize()
        levels = column.labels if column.categorical and column.labels else observed
        _require_category(column, levels)
        counts = dict(zip(observed, np.bincount(codes).tolist(), strict=True))
        share = tuple(counts.get(level, 0) / len(codes) for level in levels)
        if len(levels) == 2:
            # A level that was never observed is as far from the other as in a balanced column.
            return cls(column.name, share[1:], (share[0] * share[1]) ** 0.5 or 0.5, levels)
        # Any two levels, however rare, are then as far apart as those of a balanced two-level column.
        return cls(column.name, share, 0.5**0.5, levels)

    @classmethod
    def learn_numeric(cls, column: Column) -> "Feature":
        """Learn the encoding of a column that must hold numbers."""
        center, scale = estimate_scaling(column, column.read_numbers())
        return cls(column.name, (center,), scale)

    @classmethod
    def learn_time(cls, column: Column) -> "Feature":
        """Learn the encoding of the time column. Dates and durations are measured in days."""
        values, kind = column.read_times()
        center, scale = estimate_scaling(column, values)
        return cls(column.name, (center,), scale, None, kind)

    def read_numbers(self, column: Column) -> Float[np.ndarray, " row"]:
        """The raw values of a numeric feature or of the time column."""
        if self.time_kind is None:
            return column.read_numbers()
        values, kind = column.read_times()
        if kind != self.time_kind and len(values):
            raise ValueError(
                f"Column {self.name!r} has a {kind} in each row, but had a {self.time_kind} in training. "
                "Convert it to that type."
            )
        return values

    @property
    def names(self) -> tuple[str, ...]:
        """The names of its encoded columns."""
        if self.levels is None:
            return (self.name,)
        return tuple(f"{self.name}[{level}]" for level in self.levels[-len(self.center) :])

    @cached_property
    def _level_index(self) -> dict[Label, int]:
        return {level: i for i, level in enumerate(self.levels or ())}

    def encode(self, column: Column) -> Float[np.ndarray, "row width"]:
        """The standardised columns for the values of ``column``."""
        if self.levels is None:
            return ((self.read_numbers(column) - self.center[0]) / self.scale)[:, None]
        indicators = np.eye(len(self.levels))[:, -len(self.center) :]
        return ((indicators - np.array(self.center)) / self.scale)[self.find_levels(column)]

    def find_levels(self, column: Column) -> Int[np.ndarray, " row"]:
        """Each value's index into the levels."""
        assert self.levels is not None
        codes, labels = column.factorize()
        index = np.array([self._level_index.get(label, -1) for label in labels], dtype=int)
        if (index < 0).any():
            check_spellings(labels, self.name, self.levels)
            raise ValueError(
                f"Column {self.name!r} has {format_count((index < 0).sum(), 'level')} that the fit has not "
                f"seen, in {format_count((index[codes] < 0).sum(), 'row')}, such as "
                f"{labels[int(index.argmin())]!r}. It knows {format_list(self.levels)}. To allow a level "
                "that the training rows lack, declare it before fitting, with a pandas Categorical or a "
                "polars Enum."
            )
        return index[codes]

    def format_value(self, encoded: Float[np.ndarray, " width"]) -> str:
        """The user's value behind one encoded row, for messages."""
        raw = encoded * self.scale + self.center
        if self.levels is None:
            return f"{raw[0] if abs(raw[0]) > 1e-12 * self.scale else 0:.10g}"
        return repr(self.levels[round(raw[0]) if len(self.levels) == 2 else int(raw.argmax())])

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values from which `from_json` restores it."""
        levels = None if self.levels is None else label_to_json(self.levels)
        encoding = {"center": list(self.center), "scale": self.scale, "levels": levels}
        return {"name": self.name, **encoding, "time_kind": self.time_kind}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Feature":
        """The encoding that `to_json` stored."""
        levels = None if value["levels"] is None else tuple(map(label_from_json, value["levels"]))
        return cls(value["name"], tuple(value["center"]), value["scale"], levels, value["time_kind"])


def iterate_slices(features: Sequence[Feature], start: int = 1) -> Iterator[tuple[Feature, slice]]:
    """Each feature with the columns that it fills, from column ``start``: by default after the constant."""
    for feature in features:
        yield feature, slice(start, start + len(feature.center))
        start += len(feature.center)


def _require_category(column: Column, levels: tuple[Label, ...]) -> None:
    """Refuse numbers, times and ids that would otherwise become indicator columns."""
    declare = "If its values are categories, declare that with a pandas Categorical or a polars Enum."
    if not column.categorical:
        texts = [str(level).strip() for level in levels[:: max(1, len(levels) // 1000)]]
        for description, pattern, remedy in (
            ("dates or times", _TIME_PATTERN, "Derive numbers from it, such as days since a start."),
            ("numbers held as text", _NUMBER_PATTERN, "Convert it to numbers."),
        ):
            matches = [text for text in texts if re.fullmatch(pattern, text)]
            if 2 * len(matches) >= len(texts) or column.is_temporal:
                other = next((v for v in map(str, levels) if not re.fullmatch(pattern, v.strip())), None)
                examples = " and ".join(repr(text) for text in (*matches[:1], other) if text)
                raise ValueError(
                    f"Column {column.name!r} has {description}: "
                    f"{format_count(len(levels), 'distinct value')}, such as {examples}. {remedy} {declare}"
                )
    value_count, has_too_many = len(column.values), len(levels) > MAX_LEVELS
    if has_too_many or (not column.categorical and len(levels) > max(10, value_count / 2)):
        raise ValueError(
            f"Column {column.name!r} looks like an id: {format_count(len(levels), 'level')} among "
            f"{format_count(value_count, 'value')}, such as {levels[0]!r}. Leave it out, or pass it in "
            "groups. " + (f"A category may have {MAX_LEVELS} at most." if has_too_many else declare)
        )
    check_spellings(levels, column.name)
