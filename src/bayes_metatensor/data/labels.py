"""Task ids and category levels, in one form whichever library held them."""

import datetime as dt
import math
import uuid
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from unicodedata import category, normalize

import numpy as np
import pandas as pd

type Label = str | int | float | dt.date | tuple


def canonicalize_label(value: Any) -> Label | None:
    """The plain Python value that stands for ``value``, or None if it is missing or blank.

    Whole numbers become ints, midnights dates, and times with a zone UTC. What is not a number, a date or a
    tuple (a UUID, an interval from ``pd.cut``, a period) is identified by its text.
    """
    if isinstance(value, str):
        return normalize("NFC", str.__str__(value)) if remove_invisible_characters(value).strip() else None
    if isinstance(value, tuple):
        parts = tuple(map(canonicalize_label, value))
        return None if None in parts else parts
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if pd.isna(value):
        return None
    if isinstance(value, dt.timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating | Decimal):
        if not math.isfinite(value):
            return None
        # Through text, so that a float32's 0.1 is a float64's 0.1.
        return int(value) if value == int(value) else float(str(value))
    if isinstance(value, dt.date | np.datetime64):
        return canonicalize_time(pd.Timestamp(value))
    return canonicalize_label(_decode_bytes(value) if isinstance(value, bytes) else str(value))


def _decode_bytes(value: bytes) -> str:
    """Decode UTF-8. Sixteen bytes that are not text are a UUID, as Arrow and databases store it."""
    text = value.decode(errors="backslashreplace")
    is_text = text.isprintable() and text.encode() == value
    return str(uuid.UUID(bytes=value)) if len(value) == 16 and not is_text else text


def remove_invisible_characters(text: str) -> str:
    """Remove Unicode format characters, such as a byte-order mark or a zero-width space."""
    return text if text.isascii() else "".join(char for char in text if category(char) != "Cf")


def canonicalize_time(stamp: pd.Timestamp) -> dt.date:
    """A date for a midnight without a zone, otherwise a time, in UTC if it has a zone."""
    if stamp.tz is not None:
        stamp = stamp.tz_convert(dt.UTC)
    if stamp.nanosecond:
        return stamp
    return stamp.date() if stamp.tz is None and stamp.time() == dt.time() else stamp.to_pydatetime()


def get_sort_key(label: Label) -> tuple:
    """The key that orders labels of mixed types: numbers, dates, text, tuples."""
    if isinstance(label, str):
        return 2, label
    if isinstance(label, dt.date):
        return 1, label.isoformat()
    if isinstance(label, tuple):
        return 3, tuple(map(get_sort_key, label))
    return 0, label + 0  # True is 1.


def label_to_json(label: Label) -> Any:
    """A plain JSON value from which `label_from_json` restores the label."""
    if isinstance(label, dt.date):
        return {"time": label.isoformat()}
    return [label_to_json(part) for part in label] if isinstance(label, tuple) else label


def label_from_json(value: Any) -> Label:
    """The label that `label_to_json` stored."""
    if isinstance(value, dict):
        return canonicalize_time(pd.Timestamp(value["time"]))
    return tuple(map(label_from_json, value)) if isinstance(value, list) else value


def format_count(count: int | np.integer, noun: str) -> str:
    """``1 row`` or ``2,000 rows``, for messages."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(values: Sequence[Any]) -> str:
    """The first few of ``values``, for messages."""
    return ", ".join(map(repr, values[:6])) + (f" and {len(values) - 6:,} more" if len(values) > 6 else "")
