"""Posterior predictive checks of the model, each with the option that addresses a failure."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_metatensor.data import FrameBackend
from bayes_metatensor.data.frames import FrameReader
from bayes_metatensor.data.labels import format_count
from bayes_metatensor.diagnostics import discrepancies
from bayes_metatensor.diagnostics.context import DiagnosticContext, compute_task_means, get_columns
from bayes_metatensor.diagnostics.discrepancies import Residuals
from bayes_metatensor.diagnostics.rendering import Printable
from bayes_metatensor.diagnostics.residuals import ResidualSample
from bayes_metatensor.options import check_count
from bayes_metatensor.terms import GroupTerm
from bayes_metatensor.terms.base import get_task_values
from bayes_metatensor.terms.spline import SplineTerm


class ModelCheck(NamedTuple):
    """One test of the residuals: its ``statistic`` has the value ``size``. ``remedy`` applies if it fails."""

    check: str
    column: str
    statistic: str
    size: float
    p_value: float
    remedy: str

    def __str__(self) -> str:
        return f"{self.check} ({self.column}): {self.statistic} {self.size:.2g}. {self.remedy}"


@dataclass(frozen=True, repr=False)
class ResidualReport(Printable):
    """What `Fit.check_residuals` returns. It prints as text, and as HTML in a notebook.

    Attributes
    ----------
    checks
        Every test that was run, each with ``check``, ``column``, ``statistic``, ``size``, ``p_value`` and
        ``remedy``.
    notes
        The rows that were checked, and what could not be checked.
    """

    checks: tuple[ModelCheck, ...]
    notes: tuple[str, ...]
    _origin: FrameBackend = field(default_factory=FrameBackend)

    @property
    def findings(self) -> tuple[ModelCheck, ...]:
        """The checks that fail at level 0.05 after Bonferroni's correction, the most significant first."""
        failed = (check for check in self.checks if check.p_value * len(self.checks) < 0.05)
        return tuple(sorted(failed, key=lambda check: check.p_value))

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    @property
    def table(self) -> Any:
        """A frame with a row for each of ``checks``, and the further column ``is_finding``."""
        columns = {name: [getattr(check, name) for check in self.checks] for name in ModelCheck._fields}
        is_finding = np.isin(np.arange(len(self.checks)), [self.checks.index(c) for c in self.findings])
        return self._origin.make_table(columns | {"is_finding": is_finding})

    def _get_parts(self) -> list[str | pd.DataFrame]:
        count = format_count(len(self.findings), "finding") if self.findings else "No findings"
        headline = f"{count} in {format_count(len(self.checks), 'check')} of the residuals."
        return [headline, *(f"- {finding}" for finding in self.findings), *self.notes]


def check_residuals(
    context: DiagnosticContext, origin: FrameBackend, rows: Any, tasks: Any, seed: int
) -> ResidualReport:
    """See `Fit.check_residuals`."""
    check_count("seed", seed, 0)
    context.require_tasks("check_residuals")
    rng = np.random.default_rng(seed)
    sample = ResidualSample.from_context(context, rows, tasks, rng)
    row_residuals, task_residuals = sample.sample_row_residuals(rng), sample.compute_task_residuals()
    features = _get_numeric_features(sample)
    orderings, groupings = ({}, {}) if rows is None else _read_other_columns(sample, rows, tasks)
    checks = (
        *_check_distribution(sample, row_residuals),
        *_check_zeros(sample),
        *_check_curvature(sample, features, row_residuals, task_residuals),
        *_check_serial_correlation(sample, features | orderings, row_residuals, rng),
        *_check_groups(sample, groupings, row_residuals, task_residuals),
        *_check_between_task_slopes(sample, task_residuals),
    )
    notes = [f"Checked {len(sample.r):,} of {format_count(context.tasks.count.sum(), 'training row')}."]
    if rows is None:
        notes.append("To search their other columns for a missing group or time, pass the training rows.")
    report = ResidualReport(checks, tuple(notes), origin)
    if len(report.findings) > 1:
        notes.append("One cause can give several findings: apply one remedy, and check again.")
    return ResidualReport(checks, tuple(notes), origin)


def _get_numeric_features(sample: ResidualSample) -> dict[str, np.ndarray]:
    """The standardised values, by row, of each numeric feature of any role."""
    encoder = sample.encoder
    columns = get_columns(encoder, sample.x, sample.row_data, sample.tasks.y[sample.task])
    features = (*encoder.features, *encoder.shared_features, *encoder.task_features)
    return {feature.name: columns[feature.name] for feature in features if feature.levels is None}


def _read_other_columns(
    sample: ResidualSample, rows: Any, tasks: Any
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The columns without a role: each row's rank in those that are ordered, and its level in groupings."""
    roles, orderings, groupings = sample.encoder.roles, {}, {}
    used = {roles.response, roles.task, roles.trials, roles.exposure, roles.weights, roles.time}
    used |= {*roles.features, *roles.task_features, *roles.shared_features}
    used |= {term.name for term in sample.encoder.terms if isinstance(term, GroupTerm)}
    reader = FrameReader(rows)
    for name in sorted(reader.names - used, key=str):
        with suppress(ValueError):  # A column with missing or nested values cannot have either role.
            codes, labels = reader.column(name).factorize()
            codes = np.unique(codes[sample.frame_index], return_inverse=True)[1]
            if not any(isinstance(label, str | tuple) for label in labels):
                orderings[name] = codes
            if 1 < len(labels) <= len(codes) / 2 and not any(isinstance(label, float) for label in labels):
                groupings[name] = codes
    return orderings, groupings


def _check_distribution(sample: ResidualSample, residuals: Residuals) -> Iterator[ModelCheck]:
    family, response = sample.encoder.family, sample.encoder.roles.response
    if family.name in ("poisson", "binomial"):
        remedy = (
            "Use family='negative_binomial'."
            if family.name == "poisson"
            else "Add a column with one level for each row to groups."
        )
        variance = discrepancies.measure_variance(residuals)
        yield ModelCheck("overdispersion", response, "residual variance", *variance, remedy)
    elif family.name != "bernoulli" and len(sample.r) >= 20:
        remedy = {
            "gaussian": "Use family='student_t'.",
            "lognormal": "Use family='student_t' on the response's logarithm.",
        }.get(family.name, "Check the extreme rows, and add features or groups that explain them.")
        kurtosis = discrepancies.measure_kurtosis(residuals)
        yield ModelCheck("heavy tails", response, "excess kurtosis", *kurtosis, remedy)
    if not family.is_discrete:
        skewness = discrepancies.measure_skewness(residuals)
        if family.link == "log":
            remedy = "Use family='gaussian', or transform the response."
        elif skewness.size > 0 and family.decode_response(sample.r).min() > 0:
            remedy = "Use family='lognormal'."
        else:
            remedy = "Transform the response or, for counts, use family='negative_binomial'."
        yield ModelCheck("skewness", response, "skewness", *skewness, remedy)


def _check_zeros(sample: ResidualSample) -> Iterator[ModelCheck]:
    """For a continuous family, a zero is predicted by any value below half of the least positive response."""
    family = sample.encoder.family
    response = family.decode_response(sample.r)
    is_zero = np.abs(response) <= 1e-12 * np.abs(response).max()
    if (
        family.name in ("bernoulli", "lognormal")
        or not is_zero.any()
        or response[~is_zero].min(initial=1) < 0
    ):
        return
    threshold = 0 if family.is_discrete else (sample.r.min() + sample.r[~is_zero].min(initial=np.inf)) / 2
    probability = sample.compute_cdf(np.full(len(response), float(threshold)))[1]
    remedy = "Fit family='bernoulli' to whether the response is zero, and a second model to the other rows."
    if family.name not in ("negative_binomial", "binomial"):
        remedy = f"For counts, use family='negative_binomial'. Otherwise {remedy[0].lower()}{remedy[1:]}"
    excess = discrepancies.measure_excess_count(is_zero, probability)
    yield ModelCheck("excess zeros", sample.encoder.roles.response, "excess share of rows", *excess, remedy)


def _check_curvature(
    sample: ResidualSample,
    features: dict[str, np.ndarray],
    row_residuals: Residuals,
    task_residuals: Residuals,
) -> Iterator[ModelCheck]:
    curves = {term.column for term in sample.encoder.terms if isinstance(term, SplineTerm)}
    for name, values in features.items():
        task_values = get_task_values(values, sample.task)
        residuals, values = (row_residuals, values) if task_values is None else (task_residuals, task_values)
        if name not in curves and (basis := discrepancies.build_curvature_basis(values)).size:
            share = discrepancies.measure_projection(residuals, basis)
            yield ModelCheck(
                "curvature", name, "share of residual variance", *share, f"Use smooth=[{name!r}]."
            )


def _check_serial_correlation(
    sample: ResidualSample, orderings: dict[str, np.ndarray], residuals: Residuals, rng: np.random.Generator
) -> Iterator[ModelCheck]:
    # Ties are ordered at random, because the stored order of the rows depends on their responses.
    tie_breaker = rng.random(len(sample.r))
    for name, values in orderings.items():
        order = np.lexsort((tie_breaker, values, sample.task))
        step_count = np.sum((np.diff(sample.task[order]) == 0) & (np.diff(values[order]) != 0))
        if name != sample.encoder.roles.time and step_count >= 2 * len(sample.tasks):
            # A curve that all tasks share is curvature, and is removed first.
            basis = discrepancies.build_curvature_basis(values * 1.0)
            detrended = residuals - residuals @ basis @ basis.T
            correlation = discrepancies.measure_autocorrelation(detrended, order, sample.task)
            remedy = f"If it orders the rows in time, use time={name!r}."
            yield ModelCheck("serial correlation", name, "lag-1 autocorrelation", *correlation, remedy)


def _check_groups(
    sample: ResidualSample,
    groupings: dict[str, np.ndarray],
    row_residuals: Residuals,
    task_residuals: Residuals,
) -> Iterator[ModelCheck]:
    for name, levels in groupings.items():
        task_levels = get_task_values(levels, sample.task)
        residuals, levels = (row_residuals, levels) if task_levels is None else (task_residuals, task_levels)
        if 1 < levels.max() + 1 < len(levels):
            share = discrepancies.measure_group_variance(residuals, levels)
            remedy = f"Use groups=[{name!r}], or add it as a feature."
            yield ModelCheck("missing group", name, "share of residual variance", *share, remedy)


def _check_between_task_slopes(sample: ResidualSample, residuals: Residuals) -> Iterator[ModelCheck]:
    """Mundlak's test: a feature's task mean predicts the task's intercept only if the two slopes differ."""
    tasks, encoder = sample.tasks, sample.encoder
    columns = get_columns(encoder, tasks.x, tasks.row_data, tasks.y)
    for feature in (*encoder.features, *encoder.shared_features):
        means = np.column_stack([compute_task_means(tasks, columns[name]) for name in feature.names])
        if (basis := discrepancies.build_residual_basis(means, tasks.y)).size:
            share = discrepancies.measure_projection(residuals, basis)
            remedy = f"Add each task's mean of {feature.name!r} to task_features."
            yield ModelCheck(
                "between-task slope", feature.name, "share of intercept variance", *share, remedy
            )
