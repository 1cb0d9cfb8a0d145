"""Frames to standardised arrays."""

import warnings
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.families import Family, learn_family
from bayes_metatensor.terms import (
    GroupTerm,
    LinearTerm,
    Term,
    TermLayout,
    encode_terms,
    get_time_term,
    learn_terms,
    remove_levels,
)

from .columns import Column
from .features import Feature, iterate_slices
from .frames import FrameReader
from .groupings import Grouping
from .known import KnownTasks
from .labels import format_count
from .limits import estimate_fit_bytes, require_within_limit
from .roles import Roles
from .rows import EncodedRows
from .scaling import estimate_resolution, estimate_scaling, is_constant, require_moderate_values
from .source import EncodedColumns
from .spelling import check_spellings
from .task_features import TaskSources

INTERCEPT = "(intercept)"


@dataclass(frozen=True)
class Encoder:
    """What was learned from the training rows in order to encode any rows.

    Attributes
    ----------
    roles
        The columns, with ``family`` and ``time`` as they were resolved from the data.
    family
        The response's family and encoding.
    encodings
        The encoding of every feature of any role, and of the time column.
    groupings
        The training levels of each entry of ``roles.groups``.
    terms
        The additive terms of the linear predictor.
    response_resolution
        The grid step of a rounded continuous response, in standardised units, or 0.
    """

    roles: Roles
    family: Family
    encodings: tuple[Feature, ...]
    groupings: tuple[Grouping, ...] = ()
    terms: tuple[Term, ...] = ()
    response_resolution: float = 0.0

    @classmethod
    def learn(cls, roles: Roles, rows: Any, tasks: Any = None) -> "Encoder":
        """Standardise features and response over the rows, and task features over the tasks."""
        reader = FrameReader(rows)
        reader.require([roles.task, roles.response, *roles.row_columns])
        task, ids = reader.column(roles.task).factorize()
        check_spellings(ids, roles.task)
        if len(ids) < 2:
            example = f", {ids[0]!r}" if ids else ""
            raise ValueError(
                f"Column {roles.task!r} has {format_count(len(ids), 'task')}{example}. Learning what tasks "
                "share needs at least two."
            )
        response, role_columns = reader.column(roles.response), _read_family_columns(roles, reader)
        family = learn_family(roles.family, response, role_columns, partial(_scale_response, response))
        row_data = family.encode_row_data(role_columns, len(task))
        r = family.encode_response(response, row_data)

        sources = TaskSources(reader, tasks, roles.task, task, ids)
        group_names = {name for columns in roles.group_columns for name in columns}
        if tasks is not None and not roles.task_features and group_names <= reader.names:
            warnings.warn("tasks= is not used, as the model names no task_features.", stacklevel=3)
        encodings = [
            (Feature.learn_time if name == roles.time else Feature.learn)(reader.column(name))
            for name in roles.row_features_and_time
        ]
        encodings += [Feature.learn(sources.read_task_column(name)) for name in roles.task_features]
        groupings = [Grouping.learn(list(map(sources.read_row_column, c))) for c in roles.group_columns]
        resolution = 0.0 if family.is_discrete else estimate_resolution(r)
        encoder = cls(roles, family, tuple(encodings), tuple(groupings), (), resolution)

        # Detecting a time column encodes the rows, so the limit is checked first, and again with the terms.
        count = np.bincount(task)
        encoder._check_size(count, 1 + sum(len(f.center) for f in encoder.features + encoder.shared_features))
        y = encoder._encode_task_features(sources, np.full((len(ids), len(encoder.y_names)), np.nan))
        levels = {grouping.columns: sources.encode_levels(grouping) for grouping in groupings}
        source = encoder._make_source(reader, task, y, levels)
        terms = learn_terms(
            roles, source, family.compute_initial_working_data(r, row_data)[0], family.is_discrete
        )
        time_term = get_time_term(terms)
        resolved = {field.name: getattr(roles, field.name) for field in fields(Roles)}
        resolved |= {"family": family.name, "time": time_term.column if time_term else False}
        encoder = replace(encoder, roles=Roles(**resolved), terms=terms)
        encoder._check_size(count, len(encoder.x_names) + len(encoder.shared_names))
        _require_distinct_names(encoder.x_names + encoder.shared_names)
        _require_distinct_names(encoder.y_names)
        return encoder

    def _check_size(self, count: Int[np.ndarray, " task"], width: int) -> None:
        d2 = len(self.y_names)
        require_within_limit(estimate_fit_bytes(count, width, d2, self.keeps_rows), count, width, d2)

    def encode(
        self, rows: Any, tasks: Any = None, *, response: bool, known: KnownTasks | None = None
    ) -> EncodedRows:
        """Validate and encode rows.

        Parameters
        ----------
        rows, tasks
            The rows, and optionally a table of task features keyed by the task column.
        response
            Whether to read the response.
        known
            Tasks whose features and nested levels need not be given again, and must not be contradicted.
        """
        roles, reader = self.roles, FrameReader(rows)
        reader.require([roles.task, *[roles.response] * response, *roles.row_columns])
        batch, sources = self._encode_tasks(reader, tasks, known)
        width = len(self.x_names) + len(self.shared_names)
        require_within_limit(8 * len(batch.task) * width, np.bincount(batch.task), width, len(self.y_names))

        assert batch.task_levels is not None
        levels = {
            grouping.columns: task_levels[batch.task]
            for grouping, task_levels in zip(self._nested_groupings, batch.task_levels.T, strict=True)
        }
        levels |= {g.columns: sources.encode_levels(g) for g in self.groupings if g.columns not in levels}
        x, row_data = encode_terms(self.terms, self._make_source(reader, batch.task, batch.y, levels))
        row_data |= self.family.encode_row_data(_read_family_columns(roles, reader), len(x))
        if not response:
            return replace(batch, x=x, row_data=row_data)
        self._check_feature_range(reader, x, row_data.get("shared", x[:, :0]))
        r = self.family.encode_response(reader.column(roles.response), row_data)
        return replace(batch, x=x, r=r, row_data=row_data)

    def encode_tasks(self, tasks: Any, known: KnownTasks | None = None) -> EncodedRows:
        """Encode a table of tasks, which needs no row features. Each row of ``x`` is ``[1, 0, ...]``.

        ``row_data["levels"]`` is -1 for a crossed grouping, and for a new task whose level is not given.
        """
        reader = FrameReader(tasks, "tasks")
        reader.require([self.task])
        batch, _ = self._encode_tasks(reader, None, known, requires_levels=False)
        x = np.eye(1, len(self.x_names)).repeat(len(batch.task), axis=0)
        if not self.groupings:
            return replace(batch, x=x)
        assert batch.task_levels is not None
        layout, levels = TermLayout.from_terms(self.terms), np.full((len(x), len(self.groupings)), -1)
        levels[:, [factor.is_nested for factor in layout.factors]] = batch.task_levels[batch.task]
        first_levels = np.array([part.start for part in layout.level_slices])
        return replace(batch, x=x, row_data={"levels": levels + first_levels * (levels >= 0)})

    def _encode_tasks(
        self, reader: FrameReader, tasks: Any, known: KnownTasks | None, requires_levels: bool = True
    ) -> tuple[EncodedRows, TaskSources]:
        """Encode all that belongs to tasks. The result's ``x`` has no columns yet."""
        task, ids = reader.column(self.task).factorize()
        y = np.full((len(ids), len(self.y_names)), np.nan)
        levels = np.full((len(ids), len(self._nested_groupings)), -1)
        if known is None:
            known = KnownTasks((), y[:0], levels[:0])
        position = known.find(ids, self.task)
        is_known = position >= 0
        y[is_known] = known.y[position[is_known]]
        if known.levels.shape[1]:
            levels[is_known] = known.levels[position[is_known]]
        sources = TaskSources(reader, tasks, self.task, task, ids)
        y = self._encode_task_features(sources, y)
        for index, grouping in enumerate(self._nested_groupings):
            levels[:, index] = sources.encode_nested_levels(grouping, levels[:, index], requires_levels)
        x = np.empty((len(task), 0))
        return EncodedRows(
            x, None, task, ids, y, position, reader.origin, {}, self.keeps_rows, levels
        ), sources

    def _encode_task_features(self, sources: TaskSources, y: Float[np.ndarray, "task d2"]) -> np.ndarray:
        """Fill in ``y``, which has the features of known tasks and NaN for new ones."""
        y[:, 0] = 1
        for feature, columns in iterate_slices(self.task_features):
            y[:, columns] = sources.encode(feature, y[:, columns])
        return y

    def _make_source(
        self, reader: FrameReader, task: np.ndarray, y: np.ndarray, levels: dict[tuple[str, ...], np.ndarray]
    ) -> EncodedColumns:
        task_values = {feature.name: y[:, columns] for feature, columns in iterate_slices(self.task_features)}
        return EncodedColumns(reader, task, self._encoding_by_name, task_values, levels)

    def _check_feature_range(self, reader: FrameReader, x: np.ndarray, shared: np.ndarray) -> None:
        """Refuse feature values that would take the precision of a task's Gram matrix."""
        for values, features, start in ((x, self.features, 1), (shared, self.shared_features, 0)):
            for feature, columns in iterate_slices(features, start):
                require_moderate_values(partial(reader.column, feature.name), values[:, columns.start])

    def remove_levels(self) -> "Encoder":
        """A copy to which every level of every grouping is unseen."""
        groupings = tuple(Grouping(grouping.columns, ()) for grouping in self.groupings)
        return replace(self, groupings=groupings, terms=remove_levels(self.terms))

    def describe_choices(self) -> list[str]:
        """The family and the terms other than slopes by task, one line each, for ``print(fit)``."""
        return [self.family.describe(), *(t.describe() for t in self.terms if not isinstance(t, LinearTerm))]

    @cached_property
    def _encoding_by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in self.encodings}

    @cached_property
    def _nested_groupings(self) -> list[Grouping]:
        nested = {term.columns for term in self.terms if isinstance(term, GroupTerm) and term.is_nested}
        return [grouping for grouping in self.groupings if grouping.columns in nested]

    def get_encoding(self, name: str) -> Feature:
        """The encoding of a feature of any role, or of the time column."""
        return self._encoding_by_name[name]

    @property
    def task(self) -> str:
        """The name of the task column."""
        return self.roles.task

    @property
    def response(self) -> Feature:
        """The name of the response, with the centre and scale of its linear predictor."""
        return Feature(self.roles.response, (self.family.center,), self.family.scale)

    @property
    def features(self) -> tuple[Feature, ...]:
        """The encodings of the first columns of ``x`` after the constant."""
        return tuple(map(self.get_encoding, self.roles.features))

    @property
    def shared_features(self) -> tuple[Feature, ...]:
        """The encodings of the first columns of ``row_data["shared"]``."""
        return tuple(map(self.get_encoding, self.roles.shared_features))

    @property
    def task_features(self) -> tuple[Feature, ...]:
        """The encodings of the columns of ``y`` after the constant."""
        return tuple(map(self.get_encoding, self.roles.task_features))

    @cached_property
    def x_names(self) -> tuple[str, ...]:
        """The names of the columns of ``x``."""
        return (INTERCEPT, *(name for term in self.terms for name in term.x_names))

    @cached_property
    def shared_names(self) -> tuple[str, ...]:
        """The names of the columns of ``row_data["shared"]``."""
        return tuple(name for term in self.terms for name in term.shared_names)

    @cached_property
    def y_names(self) -> tuple[str, ...]:
        """The names of the columns of ``y``."""
        return (INTERCEPT, *(name for feature in self.task_features for name in feature.names))

    @property
    def keeps_rows(self) -> bool:
        """Whether the family or a term needs the rows themselves, so that they cannot be compressed."""
        return not self.family.is_conjugate or any(term.keeps_rows for term in self.terms)

    @property
    def response_center(self) -> float:
        """The linear predictor on the link scale is ``response_center + response_scale * eta``."""
        return self.family.center

    @property
    def response_scale(self) -> float:
        """The unit of the standardised linear predictor ``eta``, on the link scale."""
        return self.family.scale

    def compute_coefficient_map(self) -> tuple[Float[np.ndarray, "d1 d1"], Float[np.ndarray, " d1"]]:
        """``matrix, offset`` such that ``matrix @ beta + offset`` is in the user's units, on the link scale.

        The result is the intercept, then the slope of each raw number or 0/1 indicator in `x_names`.
        """
        matrix = np.eye(len(self.x_names))
        for feature, columns in iterate_slices(self.features):
            matrix[columns] /= feature.scale
            matrix[0, columns] = -np.array(feature.center) / feature.scale
        offset = np.zeros(len(matrix))
        offset[0] = self.response_center
        return self.response_scale * matrix, offset

    coefficient_map = compute_coefficient_map


def _read_family_columns(roles: Roles, reader: FrameReader) -> dict[str, Column]:
    return {role: reader.column(name) for role, name in roles.family_columns.items()}


def _scale_response(column: Column, values: Float[np.ndarray, " row"]) -> tuple[float, float]:
    if is_constant(values):
        raise ValueError(
            f"The response {column.name!r} is constant: {column.read_numbers()[0]:g} in all "
            f"{len(values):,} rows. There is nothing to learn from it."
        )
    return estimate_scaling(column, values)


def _require_distinct_names(names: tuple[str, ...]) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        other = "the intercept" if name == INTERCEPT else "another column's level or basis function"
        raise ValueError(f"Column {name!r} has the name that results give to {other}. Rename the column.")
