"""The likelihood of each task's coefficients on a few directions."""

from typing import Any, NamedTuple


class Projection(NamedTuple):
    """``x'x`` and ``x'r`` for the features ``x = x_t loadings``, whose directions all tasks share."""

    xx: Any  # p p task
    xr: Any  # p task


class ScalarProjection(NamedTuple):
    """``x'x``, ``x'r`` and ``r'r`` for the single feature ``x = x_t beta_t``."""

    xx: Any  # task
    xr: Any  # task
    rr: Any  # task
