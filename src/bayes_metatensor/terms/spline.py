"""The penalised natural cubic spline that curves and trajectories are built from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from bayes_metatensor.terms.base import Term


@dataclass(frozen=True)
class SplineTerm(Term):
    """A term with a spline basis of one column, in mixed-model form.

    Over the training values the basis functions are orthogonal to each other, to the constant and to the
    column itself, so the column's linear coefficient is the curve's least-squares slope. Independent
    coefficients of equal variance give the penalty ``integral f''^2``, and unit variance gives the curve a
    mean square of 1. Beyond the outer knots every function is linear.

    Attributes
    ----------
    column
        The column's name.
    knots
        Increasing standardised values, from the least to the greatest in training.
    knot_values
        For each basis function, its values at the knots. The smoothest function is first.
    """

    column: str
    knots: tuple[float, ...]
    knot_values: tuple[tuple[float, ...], ...]

    @classmethod
    def from_values(
        cls, column: str, values: Float[np.ndarray, " row"], knot_count: int, **fields: Any
    ) -> Self:
        """Build the basis on at most ``knot_count`` knots, at quantiles of the distinct ``values``."""
        distinct, counts = np.unique(values, return_counts=True)
        knots = np.quantile(distinct, np.linspace(0, 1, min(knot_count, len(distinct))))
        # Values that differ by rounding alone would give knots with a singular penalty.
        knots = knots[np.append(True, np.diff(knots) > 1e-6 * np.ptp(knots))]
        knot_values = _compute_knot_values(knots, distinct, counts) if len(knots) > 2 else np.empty((0, 0))
        return cls(column, tuple(knots.tolist()), tuple(map(tuple, knot_values.tolist())), **fields)

    @property
    def basis_names(self) -> tuple[str, ...]:
        """The names of the basis functions."""
        return tuple(f"{self.column}[{self.kind} {index + 1}]" for index in range(len(self.knot_values)))

    @cached_property
    def spline(self) -> Any:
        """The basis functions between the outer knots, as one vector-valued SciPy spline."""
        return _interpolate_knots(np.array(self.knots), np.array(self.knot_values).T)

    def evaluate_basis(self, values: Float[np.ndarray, " row"]) -> Float[np.ndarray, "row basis"]:
        """Evaluate the basis functions at standardised ``values``."""
        if not self.knot_values:
            return np.empty((len(values), 0))
        inside = np.clip(values, self.knots[0], self.knots[-1])
        return self.spline(inside) + (values - inside)[:, None] * self.spline(inside, 1)


def compute_roughness(spline: Any) -> Float[np.ndarray, "basis basis"]:
    """``integral f_j'' f_k''`` for a vector-valued cubic spline. Simpson's rule is exact on each interval."""
    left, right = spline(spline.x[:-1], 2), spline(spline.x[1:], 2)
    weights = np.diff(spline.x)[:, None] / 6
    return np.sum([(weights * values).T @ values for values in (left, left + right, right)], axis=0)


def _interpolate_knots(knots: np.ndarray, knot_values: np.ndarray) -> Any:
    from scipy.interpolate import CubicSpline  # Deferred: a fit without curves does not pay for the import.

    return CubicSpline(knots, knot_values, bc_type="natural")


def _compute_knot_values(knots: np.ndarray, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The Demmler-Reinsch basis, for distinct ``values`` that occur ``counts`` times."""
    interior = np.eye(len(knots))[:, 1:-1]
    root = np.linalg.cholesky(compute_roughness(_interpolate_knots(knots, interior)))
    knot_values = np.linalg.solve(root, interior.T).T
    weights = np.sqrt(counts / counts.sum())[:, None]
    design, line = weights * _interpolate_knots(knots, knot_values)(values), weights * np.vander(values, 2)
    trend = np.linalg.lstsq(line, design)[0]
    _, singular_values, rotation = np.linalg.svd(design - line @ trend, full_matrices=False)
    knot_values = rotation @ (knot_values - np.vander(knots, 2) @ trend).T / np.linalg.norm(singular_values)
    return knot_values * np.copysign(1, knot_values[:, -1:])
