"""The centre, scale and resolution of a numeric column."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from .columns import Column
from .labels import format_count

# Values closer than this, relative to their magnitude, differ by rounding alone.
ROUNDING_TOLERANCE = 1e-13
# Squared, it uses 12 of the 16 digits of a Gram matrix's entries.
MAX_STANDARDIZED_VALUE = 1e6


def is_constant(values: np.ndarray) -> bool:
    """Whether the numbers are equal but for rounding."""
    return bool(np.isclose(values.min(), values.max(), rtol=ROUNDING_TOLERANCE, atol=0))


def estimate_scaling(column: Column, values: Float[np.ndarray, " row"]) -> tuple[float, float]:
    """The mean and standard deviation of ``values``, without isolated extreme ones.

    ``values`` are the numbers in ``column`` or a transform of them. A constant is scaled by its magnitude.
    """
    inliers = np.sort(values)  # Sorted, so that the sums round alike for rows in any order.
    if is_constant(inliers):
        return float(inliers[0]), float(np.abs(inliers).max()) or 1.0
    inliers = _drop_isolated_values(inliers)
    # An exact rescaling that keeps the squares in range.
    unit = 2.0 ** (int(np.frexp(np.abs(inliers).max())[1]) - 1)
    inliers = inliers / unit
    center, scale = float(inliers.mean() * unit), float(inliers.std() * unit)
    with np.errstate(over="ignore"):
        require_moderate_values(lambda: column, (values - center) / scale)
    return center, scale


def _drop_isolated_values(values: Float[np.ndarray, " row"]) -> np.ndarray:
    """Drop the sorted values that are ten times as far from the median as every closer one.

    A skewed tail has no such gap. Only the outer 5% are candidates, so a second cluster stays. Values equal
    to the median do not count towards that share, so the rest of a mostly-zero column stays too.
    """
    median = values[len(values) // 2]
    distance = np.abs(values / 2 - median / 2)  # Halved against overflow.
    nonzero = np.sort(distance[distance > ROUNDING_TOLERANCE * abs(median)])
    candidate_count = (len(nonzero) + 15) // 20  # At least one among five or more.
    tail = nonzero[len(nonzero) - candidate_count - 1 :]
    gaps = np.flatnonzero(tail[1:] / 10 > tail[:-1])
    return values[distance <= tail[gaps[0]]] if len(gaps) else values


def require_moderate_values(
    read_column: Callable[[], Column], standardized: Float[np.ndarray, " row"]
) -> None:
    """Refuse values so extreme that sums of squares would lose the other rows to rounding."""
    extreme = np.flatnonzero(np.abs(standardized) > MAX_STANDARDIZED_VALUE)
    if len(extreme):
        column = read_column()
        value = (
            column.take(extreme[:1]).factorize()[1][0]
            if column.is_temporal
            else column.read_numbers()[extreme[0]]
        )
        raise ValueError(
            f"Column {column.name!r} has {value} in the row at position "
            f"{column.get_source_index(extreme)[0]}, over {MAX_STANDARDIZED_VALUE:,.0f} standard deviations "
            f"from its other values ({format_count(len(extreme), 'such value')} in all). If it codes a "
            "missing value, fill it or drop the row; otherwise transform the column, such as by a logarithm."
        )


def estimate_resolution(r: Float[np.ndarray, " row"]) -> float:
    """The step of the grid that standardised values were rounded to, or 0 if they are continuous.

    It is the largest candidate step that fits 90% of the values other than the mode, so a few imputed values
    do not hide it. The candidates are the smallest gap and the gaps among the most frequent values.
    """
    ordered = np.sort(r)
    start = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > 1e-9)
    counts = np.diff(start, append=len(ordered))
    by_frequency = np.argsort(-counts, kind="stable")
    distinct, counts = ordered[start][by_frequency], counts[by_frequency]
    if len(distinct) < 2 or (counts[0] == 1 and len(distinct) < 8):
        return 0.0  # A few values fit some grid by chance.
    frequent = distinct[:8]
    steps = np.unique(np.append(np.subtract.outer(frequent, frequent), np.diff(ordered[start]).min()))
    for step in steps[steps > 1e-6][::-1]:  # A finer grid is that of float32.
        multiples = (distinct[1:] - distinct[0]) / step
        nearest = np.rint(multiples)
        if np.average((np.abs(multiples - nearest) < 0.02) & (nearest != 0), weights=counts[1:]) >= 0.9:
            return float(step)
    return 0.0
