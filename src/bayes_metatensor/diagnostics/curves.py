"""The expected response along one column, with every other column at its training mean."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import Encoder, RowData
from bayes_metatensor.data.columns import Column
from bayes_metatensor.data.features import Feature, iterate_slices
from bayes_metatensor.data.labels import format_list
from bayes_metatensor.diagnostics.context import DiagnosticContext, Draws, get_columns
from bayes_metatensor.models.task_prior import compute_coefficient_moments
from bayes_metatensor.prediction import TaskStore, sample_linear_predictor
from bayes_metatensor.terms import TermLayout, compute_offset, encode_terms
from bayes_metatensor.terms.spline import SplineTerm


def get_numeric_encoding(encoder: Encoder, column: str | None) -> Feature:
    """The encoding of ``column``, which must be a numeric feature or the time."""
    numeric = [feature.name for feature in encoder.encodings if feature.levels is None]
    if column not in numeric:
        raise ValueError(
            f"column must be a numeric feature or the time, not {column!r}. This fit has "
            f"{format_list(numeric) or 'none'}. plot.effects() shows the levels of a category."
        )
    return encoder.get_encoding(str(column))


@dataclass(frozen=True)
class CurveGrid:
    """Rows in which ``column`` has the standardised ``values``. It is a ``ColumnSource`` for the terms.

    ``y`` holds a task's features, in place of their means.
    """

    encoder: Encoder
    column: str
    values: Float[np.ndarray, " row"]
    y: Float[np.ndarray, " d2"] | None = None

    @classmethod
    def from_context(cls, context: DiagnosticContext, column: str) -> CurveGrid:
        """A grid over the training range or, if the fit does not hold that, two sds around the mean."""
        encoder = context.encoder
        get_numeric_encoding(encoder, column)
        knots = [t.knots for t in encoder.terms if isinstance(t, SplineTerm) and t.column == column]
        rows = context.uncompressed_rows
        values = knots[0] if knots else get_columns(encoder, rows.x, rows.row_data, rows.y)[column]
        low, high = (np.min(values), np.max(values)) if len(values) else (-2, 2)
        return cls(encoder, column, np.linspace(low, high, 80))

    @property
    def task(self) -> Int[np.ndarray, " row"]:
        return np.zeros(len(self.values), int)

    def get_names(self, column: str) -> tuple[str, ...]:
        return self.encoder.get_encoding(column).names

    def get_values(self, column: str) -> Float[np.ndarray, "row width"]:
        for feature, columns in iterate_slices(self.encoder.task_features):
            if feature.name == column and self.y is not None:
                return np.tile(self.y[columns], (len(self.values), 1))
        return np.outer(self.values * (column == self.column), np.ones(len(self.get_names(column))))

    def get_levels(self, columns: tuple[str, ...]) -> Int[np.ndarray, " row"]:
        return self.task - 1

    def encode_rows(self) -> tuple[Float[np.ndarray, "row d1"], RowData]:
        """``x`` and ``row_data``, with unseen levels, one trial, one unit of exposure and a weight of 1."""
        x, row_data = encode_terms(self.encoder.terms, self)
        columns = {role: Column(name, x[:, 0]) for role, name in self.encoder.roles.family_columns.items()}
        return x, row_data | self.encoder.family.encode_row_data(columns, len(x))

    def sample_population_curve(self, draws: Draws) -> Float[np.ndarray, "draw row"]:
        """The expected response of a task whose coefficients are at their prior mean."""
        x, row_data = self.encode_rows()
        y = np.column_stack([x[:, 0], *(self.get_values(f.name) for f in self.encoder.task_features)])
        mean = compute_coefficient_moments(
            draws, y if self.column in self.encoder.roles.task_features else y[:1]
        )[0]
        predictor = np.vecdot(mean, x) + compute_offset(draws, x[:, 0], row_data)
        rng = np.random.default_rng(0)
        return self.encoder.family.sample_response(
            predictor, draws["sigma"] ** 2, draws, row_data, "mean", rng
        )

    def sample_task_curve(self, draws: Draws, store: TaskStore, index: int) -> Float[np.ndarray, "draw row"]:
        """The expected response of one task, in its own nested levels and in unseen crossed ones."""
        task, position = store.added.take(np.array([index])), np.array([index])
        if index < len(store.trained):
            task = store.trained.take(position).combine(task)
        x, row_data = replace(self, y=task.y[0]).encode_rows()
        if "levels" in row_data:
            is_nested = [factor.is_nested for factor in TermLayout.from_terms(self.encoder.terms).factors]
            row_data["levels"][:, is_nested] = task.row_data["levels"][0, is_nested]
        predictor, noise, _ = sample_linear_predictor(draws, task, self.encoder, x, self.task, row_data, 0)
        rng = np.random.default_rng(0)
        return self.encoder.family.sample_response(predictor, noise[:, 0], draws, row_data, "mean", rng)
