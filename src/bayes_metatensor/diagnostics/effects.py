"""Population-level effects in the data's units, on the link scale."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayes_metatensor.data import Encoder, FrameBackend, TaskData
from bayes_metatensor.data.features import Feature
from bayes_metatensor.diagnostics.alignment import compute_moment_root
from bayes_metatensor.diagnostics.context import DiagnosticContext, Draws
from bayes_metatensor.inference.convergence import compute_rank_diagnostics
from bayes_metatensor.models.task_prior import compute_coefficient_moments
from bayes_metatensor.options import check_level
from bayes_metatensor.terms import GroupTerm, get_time_term


class EffectDraws(NamedTuple):
    """The draws of effects of one kind, with each effect's ``feature`` and ``task_feature`` label."""

    kind: str
    labels: Sequence[tuple[str, str]]
    values: Float[np.ndarray, "draw effect"]


class Contrasts(NamedTuple):
    """Encoded rows whose products with standardised coefficients are the effects in the data's units.

    Attributes
    ----------
    names
        One for each number, and one for each level of a category after its first.
    baseline
        The encoded row with every number at 0 and every category at its first level.
    differences
        The change in the encoded row when a number rises by 1, or a category leaves its first level.
    """

    names: list[str]
    baseline: Float[np.ndarray, " width"]
    differences: Float[np.ndarray, "name width"]


def build_contrasts(features: Sequence[Feature]) -> Contrasts:
    """Treatment contrasts. The coefficients of all of a category's indicators are not identified."""
    width = sum(len(feature.center) for feature in features)
    names: list[str] = []
    baseline, differences, start = np.zeros(width), [np.empty((0, width))], 0
    for feature in features:
        steps = np.eye(len(feature.center), width, start) / feature.scale
        baseline -= np.array(feature.center) @ steps
        start += len(steps)
        if len(steps) > 1:
            baseline += steps[0]
            steps = steps[1:] - steps[0]
        names += feature.names[-len(steps) :]
        differences.append(steps)
    return Contrasts(names, baseline, np.vstack(differences))


def build_coefficient_rows(encoder: Encoder) -> tuple[list[str], Float[np.ndarray, "name d1"]]:
    """The names of the task-varying coefficients, and the linear map to them from the standardised ones."""
    names, baseline, differences = build_contrasts(encoder.features)
    rows = np.zeros((1 + len(names), len(encoder.x_names)))
    rows[0, 0], rows[:, 1 : 1 + len(baseline)] = 1, np.vstack([baseline, differences])
    return [encoder.x_names[0], *names], rows * encoder.family.scale


def compute_mean_effects(draws: Draws, encoder: Encoder) -> EffectDraws:
    """The expected coefficients of a task with average task features, followed by the shared slopes."""
    names, rows = build_coefficient_rows(encoder)
    values = compute_coefficient_moments(draws, np.eye(1, len(encoder.y_names)))[0][:, 0] @ rows.T
    values[:, 0] += encoder.family.center
    shared = build_contrasts(encoder.shared_features)
    if shared.names:
        slopes = draws["shared_coef"][:, : len(shared.baseline)] * encoder.family.scale
        values[:, 0] += slopes @ shared.baseline
        values = np.hstack([values, slopes @ shared.differences.T])
    return EffectDraws("mean", [(name, "") for name in names + shared.names], values)


def compute_interactions(draws: Draws, encoder: Encoder, is_centered: bool = False) -> EffectDraws:
    """The change in each expected coefficient for one unit of each task feature.

    The intercept is at the features' zeros or, if ``is_centered``, at their means.
    """
    (names, rows), contrasts = build_coefficient_rows(encoder), build_contrasts(encoder.task_features)
    if is_centered:
        rows[0, 1:] = 0
    y = np.eye(len(encoder.y_names))
    y[:, 0] = 1
    mean = compute_coefficient_moments(draws, y)[0] @ rows.T
    values = contrasts.differences @ (mean[:, 1:] - mean[:, :1])
    labels = [(name, task_feature) for task_feature in contrasts.names for name in names]
    return EffectDraws("interaction", labels, values.reshape(len(values), -1))


def compute_task_covariance(
    draws: Draws, encoder: Encoder, tasks: TaskData
) -> Float[np.ndarray, "draw name name"]:
    """The between-task covariance of the coefficients given the task features, averaged over those.

    The average is over points with the mean and covariance of the training tasks' features, which is exact
    for the quadratic gates. Without ``tasks``, the standardised features are taken to be uncorrelated.
    """
    y = np.ones((1, 1))
    if width := tasks.y.shape[1] - 1:
        root = compute_moment_root(tasks.y[:, 1:], len(tasks)) * width**0.5
        y = np.column_stack([np.ones(2 * width), np.vstack([root, -root])])
    rows = build_coefficient_rows(encoder)[1]
    return rows @ compute_coefficient_moments(draws, y)[1] @ rows.T


def compute_scale_effects(draws: Draws, encoder: Encoder) -> Iterator[EffectDraws]:
    """The group sds, the noise sd, the family's own parameters and those of a serial process."""
    family, response = encoder.family, [(encoder.roles.response, "")]
    if groups := [(term.name, "") for term in encoder.terms if isinstance(term, GroupTerm)]:
        yield EffectDraws("group_sd", groups, draws["group_sd"] * family.scale)
    noise_sd = draws["sigma"][:, None] * family.scale
    if family.has_noise:
        yield EffectDraws("noise", response, noise_sd * getattr(family, "weight_scale", 1.0) ** 0.5)
    for name in family.parameter_names:
        yield EffectDraws(name, response, draws[name][:, None])
    if (term := get_time_term(encoder.terms)) and term.is_serial:
        step = term.step * encoder.get_encoding(term.column).scale
        yield EffectDraws("serial_sd", [(term.column, "")], noise_sd * draws["serial_ratio"][:, None])
        yield EffectDraws("serial_range", [(term.column, "")], step * draws["serial_range"][:, None])


def compute_effects(draws: Draws, encoder: Encoder, tasks: TaskData) -> list[EffectDraws]:
    """Every kind of effect that the model has, from draws with one leading axis."""
    names, covariance = build_coefficient_rows(encoder)[0], compute_task_covariance(draws, encoder, tasks)
    sd, (first, second) = np.sqrt(np.linalg.diagonal(covariance)), np.triu_indices(len(names), 1)
    pairs = [(names[i], names[j]) for i, j in zip(first, second, strict=True)]
    effects = [
        compute_mean_effects(draws, encoder),
        compute_interactions(draws, encoder),
        EffectDraws("task_sd", [(name, "") for name in names], sd),
        EffectDraws("correlation", pairs, covariance[:, first, second] / (sd[:, first] * sd[:, second])),
        *compute_scale_effects(draws, encoder),
    ]
    return [effect for effect in effects if effect.labels]


def tabulate_effects(effects: Sequence[EffectDraws], level: float) -> dict[str, Any]:
    """The columns of `Fit.summarize_effects` up to ``upper``."""
    labels = [(effect.kind, *label) for effect in effects for label in effect.labels]
    values = np.hstack([effect.values for effect in effects])
    lower, upper = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=0)
    columns = dict(
        zip(("kind", "feature", "task_feature"), map(list, zip(*labels, strict=True)), strict=True)
    )
    return columns | {"mean": values.mean(axis=0), "sd": values.std(axis=0), "lower": lower, "upper": upper}


def summarize_effects(context: DiagnosticContext, origin: FrameBackend, level: float) -> Any:
    """See `Fit.summarize_effects`."""
    check_level(level)
    encoder, chain_count = context.encoder, context.chain_count
    d1, d2 = len(encoder.x_names), len(encoder.y_names)
    # Correlations and interactions are quadratic in the features, so wide fits are thinned to 1e7 numbers.
    draws = context.thin_draws(max(10**7 // (chain_count * d1 * (d1 // 2 + d2)), 100))[1]
    effects = compute_effects(draws, encoder, context.tasks)
    values = np.hstack([effect.values for effect in effects])
    varies = ~np.isclose(values.min(axis=0), values.max(axis=0), rtol=1e-9, atol=0)
    r_hat, ess = np.full((2, len(varies)), np.nan)
    r_hat[varies], ess[varies] = compute_rank_diagnostics(
        values[:, varies].reshape(chain_count, -1, varies.sum())
    )[:2]
    return origin.make_table(tabulate_effects(effects, level) | {"r_hat": r_hat, "ess": ess})


def format_main_effects(context: DiagnosticContext, max_rows: int = 10) -> pd.DataFrame:
    """The first mean effects and the scale parameters as text, with 90% intervals, for ``print(fit)``."""
    draws = context.thin_draws(250)[1]
    kind, labels, values = compute_mean_effects(draws, context.encoder)
    effects = [EffectDraws(kind, labels[:max_rows], values[:, :max_rows])]
    table = pd.DataFrame(tabulate_effects([*effects, *compute_scale_effects(draws, context.encoder)], 0.9))
    table = table.drop(columns="task_feature").rename(columns={"lower": "5%", "upper": "95%"})
    return table.map(lambda value: value if isinstance(value, str) else f"{value:.4g}")
