"""Detection of distinct labels that may be two spellings of one value."""

import datetime as dt
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any
from unicodedata import normalize

import pandas as pd

from .labels import Label, canonicalize_label, canonicalize_time, format_count, remove_invisible_characters


@dataclass(frozen=True)
class SpellingIndex:
    """Labels indexed by what their spellings have in common: 7 with "7", "Yes" with "yes ".

    Attributes
    ----------
    labels_by_key
        The labels that share each spelling key.
    time_examples
        One label for each combination of: holds a time with a zone, and is text.
    """

    labels_by_key: dict[Any, tuple[Label, ...]] = field(default_factory=dict)
    time_examples: dict[tuple[bool, bool], Label] = field(default_factory=dict)

    def add(self, labels: Iterable[Label], column: str | None = None) -> "SpellingIndex":
        """A copy with ``labels`` added. Given their ``column``, an ambiguous spelling raises an error."""
        index = SpellingIndex(self.labels_by_key.copy(), self.time_examples.copy())
        conflicts = []
        for label in labels:
            key = _compute_key(label)
            others = index.labels_by_key.get(key, ())
            if label in others:
                continue
            conflicts += [(label, other) for other in others if _is_confusable(label, other)]
            index.labels_by_key[key] = (*others, label)
            if (has_zone := _has_time_zone(key)) is not None:
                index.time_examples.setdefault((has_zone, isinstance(label, str)), label)
        if column is not None and conflicts:
            raise ValueError(
                f"Column {column!r} has {format_count(len(conflicts), 'value')} written in two ways, such as "
                f"{conflicts[0][0]!r} and {conflicts[0][1]!r}. Give the column one type and one spelling in "
                "every frame, those already fitted included. If these are different values, recode them to "
                "differ in more than case, spacing or type."
            )
        if column is not None and len(index.time_examples) > len(self.time_examples):
            index._require_consistent_zones(column)
        return index

    def _require_consistent_zones(self, column: str) -> None:
        # A time whose zone was dropped cannot be matched, as labels keep only the instant.
        for (has_zone, is_text), label in self.time_examples.items():
            other = self.time_examples.get((not has_zone, False))
            if other is not None and (is_text or has_zone):
                raise ValueError(
                    f"Column {column!r} has times both with and without a time zone, such as {str(label)!r} "
                    f"and {str(other)!r}. Give all of them a zone or none, in every frame, those already "
                    "fitted included."
                )


def check_spellings(labels: Iterable[Label], column: str, known: Iterable[Label] = ()) -> None:
    """Raise an error if one of ``labels`` may be another spelling of one of them or of a ``known`` label."""
    SpellingIndex().add(known).add(labels, column)


def _compute_key(label: Label) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_compute_key, label))
    if not isinstance(label, str):
        return label
    text = fold_text(label)
    if text in ("true", "false"):
        return text == "true"
    if re.match(r"[\d+.-]", text):
        with suppress(InvalidOperation):
            # Hex ids such as "12e345678" read as numbers, too large to build.
            number = Decimal(text)
            return canonicalize_label(number) if number.is_finite() and number.adjusted() < 100 else text
        with suppress(ValueError):
            return canonicalize_time(pd.Timestamp(dt.datetime.fromisoformat(text.upper())))
    return text


def fold_text(text: str) -> str:
    """Remove differences in case, spacing, Unicode form and the hyphens of a UUID."""
    folded = " ".join(normalize("NFKC", remove_invisible_characters(text)).casefold().split())
    if re.fullmatch(r"[\da-f]{8}(-[\da-f]{4}){4}[\da-f]{8}", folded):
        return folded.replace("-", "")
    # A space between digits stays: "1 12" and "11 2" are different joined ids.
    return re.sub(r"(?<!\d) | (?!\d)", "", folded)


def _is_confusable(first: Label, second: Label) -> bool:
    """Whether labels with one key may mean the same. The texts "1.1" and "1.10" are different names."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return all(map(_is_confusable, first, second, strict=True))
    if isinstance(first, str) and isinstance(second, str):
        return fold_text(first) == fold_text(second)
    return True


def _has_time_zone(key: Any) -> bool | None:
    """Whether the first date or time in ``key`` has a zone, or None if it holds none."""
    if isinstance(key, tuple):
        return next((found for found in map(_has_time_zone, key) if found is not None), None)
    return getattr(key, "tzinfo", None) is not None if isinstance(key, dt.date) else None
