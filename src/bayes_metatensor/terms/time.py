"""Time: a trajectory for each task, and serially correlated residuals for long series."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float

from bayes_metatensor.terms.base import ColumnSource, TermColumns, get_numeric_values
from bayes_metatensor.terms.spline import SplineTerm, compute_roughness


@dataclass(frozen=True)
class TimeTerm(SplineTerm):
    """The spline basis as task-varying columns, so that the tensor prior learns the trajectories' covariance.

    Its columns are the last of ``x``.

    Attributes
    ----------
    step
        The median task's mean gap between consecutive distinct times, in standardised units. It is the
        unit of ``row_data["time"]`` and of ``serial_range``.
    has_slope
        Whether it adds the linear column too, because the time column is not a feature.
    has_serial_process
        Whether tasks have more times between two knots than the spline can follow.
    is_detected
        Whether the fit added the term, at ``time=None``.
    """

    step: float = 1.0
    has_slope: bool = False
    has_serial_process: bool = False
    is_detected: bool = False

    kind: ClassVar[str] = "time"

    @classmethod
    def learn(
        cls,
        column: str,
        source: ColumnSource,
        has_slope: bool,
        is_detected: bool = False,
        knot_count: int = 7,
    ) -> Self:
        """Set the knots from the training times, and decide whether the series are long."""
        times = get_numeric_values(source, column, "time")
        order = np.lexsort((times, source.task))
        task, times = source.task[order], times[order]
        gaps, is_same_task = np.diff(times), np.diff(task) == 0
        if not gaps[is_same_task].any():
            raise ValueError(
                f"time={column!r} is constant within every task, so it orders no rows. Use it as a task "
                "feature or in groups."
            )
        is_distinct = np.append(True, ~is_same_task | (gaps > 0))
        time_counts, spans = np.bincount(task, is_distinct), np.bincount(task[1:], gaps * is_same_task)
        step = float(np.median(spans[spans > 0] / (time_counts[spans > 0] - 1)))
        # A basis that could interpolate a typical task's rows would be confounded with the noise.
        knot_count = min(knot_count, int(np.median(time_counts[task])) // 2 + 1)
        term = cls.from_values(
            column, times, max(knot_count, 2), step=step, has_slope=has_slope, is_detected=is_detected
        )
        interval = task * knot_count + np.searchsorted(term.knots[1:-1], times)
        counts = np.bincount(interval[is_distinct])
        return replace(term, has_serial_process=bool(np.median(counts[interval]) > 3))

    @property
    def x_names(self) -> tuple[str, ...]:
        return (f"{self.column}[time 0]",) * self.has_slope + self.basis_names

    @property
    def is_serial(self) -> bool:
        return self.has_serial_process

    @property
    def keeps_rows(self) -> bool:
        """Always: `encode_extrapolation` reads each row's time."""
        return True

    def encode(self, source: ColumnSource) -> TermColumns:
        times = source.get_values(self.column)[:, 0]
        basis = self.evaluate_basis(times)
        return TermColumns(
            np.column_stack([times, basis]) if self.has_slope else basis, time=times / self.step
        )

    def encode_extrapolation(self, time: Float[np.ndarray, " row"]) -> Float[np.ndarray, "row hinge"]:
        """Columns for a trajectory's changes of slope outside the training range; zero inside it.

        ``time`` is ``row_data["time"]``. With independent coefficients of `compute_extrapolation_variance`,
        they continue the spline's prior, an integrated Wiener process, on intervals that double in length.
        """
        if not self.knot_values:
            return np.empty((len(time), 0))
        first, last = self.knots[0], self.knots[-1]
        edges = (last - first) * np.append(0, 2.0 ** np.arange(-3, 3))
        distance = np.column_stack([first - time * self.step, time * self.step - last])
        hinges = np.maximum(distance[..., None] - (edges[:-1] + edges[1:]) / 2, 0)
        scale = np.sqrt(np.diff(edges) * compute_roughness(self.spline)[0, 0])
        return (hinges * scale).reshape(len(time), 2 * len(scale))

    def compute_extrapolation_variance(
        self, second_moment: Float[np.ndarray, "*draw d1"]
    ) -> Float[np.ndarray, "*draw"]:
        """The variance of each coefficient of `encode_extrapolation`, from the prior ``E[beta_tj^2]``."""
        if not self.knot_values:
            return np.zeros(second_moment.shape[:-1])
        weights = np.square(self.knot_values).sum(axis=1)
        return second_moment[..., -len(weights) :] @ (weights / weights.sum())

    def describe(self) -> str:
        parts = ["trajectory by task", *["serially correlated residuals"] * self.is_serial]
        origin = " (detected; time=False turns it off)" if self.is_detected else ""
        return f"{self.column}: time{origin}, {' and '.join(parts)}"
