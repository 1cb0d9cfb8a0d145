"""Validation of the options that users pass, before any work starts."""

from numbers import Integral, Real


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise a ValueError unless ``value`` is one of ``choices``."""
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise a ValueError unless ``value`` is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_level(level: object) -> None:
    """Raise a ValueError unless an interval's probability is in (0, 1)."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be above 0 and below 1, such as 0.9 for a 90% interval, not {level!r}.")
