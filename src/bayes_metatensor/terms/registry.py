"""The kinds of term, and the terms of one model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from bayes_metatensor.terms.base import ColumnSource, Term
from bayes_metatensor.terms.detection import detect_time_column
from bayes_metatensor.terms.group import MAX_GROUP_LEVELS, GroupTerm
from bayes_metatensor.terms.layout import TermLayout
from bayes_metatensor.terms.linear import LinearTerm, SharedTerm
from bayes_metatensor.terms.smooth import SmoothTerm
from bayes_metatensor.terms.time import TimeTerm

if TYPE_CHECKING:
    from bayes_metatensor.data.roles import Roles

TERMS: dict[str, type[Term]] = {
    term.kind: term for term in (LinearTerm, SharedTerm, SmoothTerm, GroupTerm, TimeTerm)
}


def learn_terms(
    roles: Roles, source: ColumnSource, response: Float[np.ndarray, " row"], has_link: bool = False
) -> tuple[Term, ...]:
    """Build the terms that ``roles`` asks for from the training rows, in the order of `TERMS`.

    With ``roles.time`` None, ``response`` (on the scale of the linear predictor) is tested for serial
    correlation by `detect_time_column`, which also documents ``has_link``.
    """
    terms: list[Term] = [LinearTerm(column, source.get_names(column)) for column in roles.features]
    terms += [SharedTerm(column, source.get_names(column)) for column in roles.shared_features]
    terms += [SmoothTerm.learn(column, source) for column in roles.smooth]
    groups = [GroupTerm.learn(columns, source) for columns in roles.group_columns]
    if (level_count := sum(group.level_count for group in groups)) > MAX_GROUP_LEVELS:
        largest = max(groups, key=lambda group: group.level_count)
        raise ValueError(
            f"groups has {level_count:,} levels, {largest.level_count:,} of them in {largest.name!r}; "
            f"the limit is {MAX_GROUP_LEVELS:,}. Merge its rare levels, or remove it from groups."
        )
    row_features, time = (*roles.features, *roles.shared_features), roles.time
    if time is None:
        numeric = {
            name: source.get_values(name)[:, 0] for name in row_features if source.get_names(name) == (name,)
        }
        x, row_data = encode_terms(terms, source)
        time = detect_time_column(
            numeric, x, row_data.get("shared", x[:, :0]), response, source.task, has_link
        )
    terms += groups
    if time:
        terms.append(TimeTerm.learn(time, source, time not in row_features, roles.time is None))
    return tuple(terms)


def encode_terms(
    terms: Sequence[Term], source: ColumnSource
) -> tuple[Float[np.ndarray, "row d1"], dict[str, np.ndarray]]:
    """Return ``x``, with the constant first, and the terms' entries of ``row_data``."""
    layout, row_count = TermLayout.from_terms(terms), len(source.task)
    x = np.ones((row_count, 1 + sum(len(term.x_names) for term in terms)))
    x_start, shared, row_data = 1, [], {}
    levels: list[np.ndarray] = []
    for term in terms:
        columns = term.encode(source)
        if columns.x is not None:
            x[:, x_start : x_start + len(term.x_names)] = columns.x
            x_start += len(term.x_names)
        if columns.shared is not None:
            shared.append(columns.shared)
        if columns.levels is not None:
            first_level = layout.level_slices[len(levels)].start
            levels.append(columns.levels + first_level * (columns.levels >= 0))
        if columns.time is not None:
            row_data["time"] = columns.time
    if shared:
        row_data["shared"] = np.hstack(shared)
    if levels:
        row_data["levels"] = np.column_stack(levels)
    return x, row_data


def get_time_term(terms: Sequence[Term]) -> TimeTerm | None:
    """The model's time term, declared or detected."""
    return next((term for term in terms if isinstance(term, TimeTerm)), None)


def remove_levels(terms: Sequence[Term]) -> tuple[Term, ...]:
    """The terms with no training levels, for a fit saved with ``shared_only=True``."""
    return tuple(replace(term, level_count=0) if isinstance(term, GroupTerm) else term for term in terms)


def term_from_json(value: Mapping[str, Any]) -> Term:
    """Restore the term that `Term.to_json` stored."""
    fields = dict(value)
    return TERMS[fields.pop("kind")].from_json(fields)
