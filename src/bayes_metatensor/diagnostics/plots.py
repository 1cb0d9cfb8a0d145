"""The plots of a fit."""

from __future__ import annotations  # So that `inspect.signature` does not evaluate the deferred imports.

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from bayes_metatensor.data import EncodedRows, Encoder, take_rows
from bayes_metatensor.data.frames import FrameReader
from bayes_metatensor.data.labels import format_count
from bayes_metatensor.diagnostics.alignment import align_components
from bayes_metatensor.diagnostics.context import DiagnosticContext
from bayes_metatensor.diagnostics.curves import CurveGrid, get_numeric_encoding
from bayes_metatensor.diagnostics.drawing import (
    add_legend,
    compute_interval,
    create_panels,
    draw_band,
    draw_forest,
    label_feature_axis,
    measure_labels,
    shorten_label,
)
from bayes_metatensor.diagnostics.effects import (
    compute_interactions,
    compute_mean_effects,
    compute_task_covariance,
)
from bayes_metatensor.inference.convergence import (
    MIN_EXPLAINED_VARIANCE_RATIO,
    compute_explained_variance_ratios,
)
from bayes_metatensor.inference.posterior import Posterior
from bayes_metatensor.options import check_count, check_level
from bayes_metatensor.prediction import TaskStore

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FittedModel(Protocol):
    """The members of `Fit` that the plots use."""

    @property
    def encoder(self) -> Encoder: ...
    @property
    def task_store(self) -> TaskStore: ...
    @property
    def posterior(self) -> Posterior: ...
    @property
    def method(self) -> str: ...
    def adapt(self, support: Any, tasks: Any) -> Self: ...
    def predict(self, query: Any, tasks: Any, *, level: float, kind: str) -> Any: ...
    def cdf(self, query: Any, tasks: Any) -> tuple[np.ndarray, np.ndarray]: ...
    def coef(self, level: float, *, ids: Iterable[Any]) -> Any: ...


@dataclass(frozen=True)
class Plots:
    """What ``fit.plot`` holds. Each method returns its Matplotlib figure."""

    fit: FittedModel

    def effects(self, level: float = 0.9) -> Figure:
        """The mean slopes with their variation between tasks, and the 15 largest interactions.

        A numeric feature's effect is that of one standard deviation, and a level's is against the first
        level. Both are on the link scale. `Fit.summarize_effects` has them in the data's units.
        """
        from scipy.special import ndtri

        check_level(level)
        context, encoder, units = self._context, self.fit.encoder, _get_effect_units(self.fit.encoder)
        draws = context.thin_draws(200)[1]
        _, labels, means = compute_mean_effects(draws, encoder)
        task_sd = np.sqrt(np.linalg.diagonal(compute_task_covariance(draws, encoder, context.tasks)))
        shown = slice(len(labels) > 1, None)  # The intercept is on another scale, and is shown only if alone.
        names = [name for name, _ in labels[shown]]
        unit = np.array([units.get(name, 1.0) for name in names])
        interval = compute_interval(means[:, shown] * unit, level)
        half_width = np.pad(np.median(task_sd, axis=0), (0, len(labels) - task_sd.shape[1]))[shown] * unit
        half_width *= ndtri((1 + level) / 2)

        _, pairs, interactions = compute_interactions(draws, encoder, is_centered=True)
        interactions *= [units.get(a, 1.0) * units.get(b, 1.0) for a, b in pairs]
        largest = np.argsort(-np.abs(interactions.mean(axis=0)))[:15]
        pair_names = [
            shorten_label(b)
            if a == encoder.x_names[0]
            else f"{shorten_label(a, 20)} : {shorten_label(b, 20)}"
            for a, b in (pairs[i] for i in largest)
        ]
        heights = [0.22 * len(panel) + 0.6 for panel in (names, pair_names) if panel]
        size = 5 + measure_labels(names + pair_names), sum(heights) + 0.6 * len(heights) + 0.6
        figure, axes = create_panels(len(heights), 1, size, height_ratios=heights)
        ax, percent = axes[0, 0], f"{100 * level:g}%"
        draw_forest(ax, list(map(shorten_label, names)), interval, label=f"mean, {percent} interval")
        ends = interval[1] - half_width, interval[1] + half_width
        ax.hlines(range(len(names)), *ends, color="C0", alpha=0.2, linewidth=8, label=f"{percent} of tasks")
        ax.set_title("Mean effects")
        if pairs:
            draw_forest(axes[1, 0], pair_names, compute_interval(interactions[:, largest], level))
            axes[1, 0].set_title(
                "Effects of task features" + f" (largest 15 of {len(pairs):,})" * (len(pairs) > 15)
            )
        axes[-1, 0].set_xlabel(_describe_effect_axis(encoder), parse_math=False)
        add_legend(figure, ax)
        return figure

    def curve(self, column: str, ids: Iterable[Any] = (), *, level: float = 0.9) -> Figure:
        """The expected response along one column, for the population and for chosen tasks.

        Every other column is at its training mean, and trials, exposure and weights are 1. The population
        curve is that of a task with the mean coefficients; its interval omits the variation between tasks.

        Parameters
        ----------
        column
            A numeric feature of any role, or the time.
        ids
            Tasks that the fit holds, each of which gets its own curve.
        level
            The probability of the intervals.
        """
        check_level(level)
        context, encoder, store = self._context, self.fit.encoder, self.fit.task_store
        grid, draws, indices = (
            CurveGrid.from_context(context, column),
            context.thin_draws(200)[1],
            store.find_indices(ids),
        )
        if len(indices) and column in encoder.roles.task_features:
            raise ValueError(f"{column!r} is a task feature, so a task has no curve along it. Omit ids.")
        feature = encoder.get_encoding(column)
        x = feature.center[0] + feature.scale * grid.values
        figure, ((ax,),) = create_panels(1, 1, (6.5, 4.2 + 0.2 * (len(indices) // 3)))
        draw_band(ax, x, compute_interval(grid.sample_population_curve(draws), level), "k", "population")
        for number, index in enumerate(indices):
            interval = compute_interval(grid.sample_task_curve(draws, store, index), level)
            draw_band(ax, x, interval, f"C{number}", self._name_task(store.known.ids[index], 14))
        label_feature_axis(ax, feature)
        ax.set_ylabel(shorten_label(encoder.roles.response), parse_math=False)
        ax.set_title(f"Expected response, with {100 * level:g}% intervals")
        add_legend(figure, ax)
        return figure

    def trajectory(
        self, rows: Any, tasks: Any = None, *, column: str | None = None, level: float = 0.9
    ) -> Figure:
        """One task's predictions in time order, with their intervals and its observed responses.

        Parameters
        ----------
        rows, tasks
            Rows of one task, and optionally a table of task features. A future row may lack its response.
            The predictions use only the rows that the fit holds, so call `Fit.adapt` first for a new task.
        column
            The horizontal axis: by default the time, or else any numeric feature.
        level
            The probability of the intervals.
        """
        encoder, reader = self.fit.encoder, FrameReader(rows)
        feature = get_numeric_encoding(encoder, column or encoder.roles.time or None)
        task_id = _get_only_id("rows", self._encode_rows(rows, tasks, response=False))
        x = feature.read_numbers(reader.column(feature.name))
        order, percent = np.argsort(x, kind="stable"), f"{100 * level:g}%"
        figure, ((ax,),) = create_panels(1, 1, (7, 4.2))
        for kind, alpha, subject in (("response", 0.15, "a response"), ("mean", 0.35, "its mean")):
            band = self.fit.predict(rows, tasks, level=level, kind=kind)
            lower, mean, upper = (np.asarray(band[name])[order] for name in ("lower", "mean", "upper"))
            label = f"{percent} interval of {subject}"
            ax.fill_between(x[order], lower, upper, color="C0", alpha=alpha, linewidth=0, label=label)
        ax.plot(x[order], mean, color="C0")
        if encoder.roles.response in reader.names:
            response = reader.column(encoder.roles.response)
            observed = np.flatnonzero(
                np.isfinite(response.values) if response.labels is None else response.values >= 0
            )
            row_data = take_rows(self._encode_rows(rows, tasks, response=False).row_data, observed)
            r = encoder.family.encode_response(response.take(observed), row_data)
            ax.plot(x[observed], encoder.family.decode_response(r), "k.", label="observed")
        label_feature_axis(ax, feature)
        ax.set_ylabel(shorten_label(encoder.roles.response), parse_math=False)
        ax.set_title(self._name_task(task_id), parse_math=False)
        add_legend(figure, ax)
        return figure

    def intervals(
        self,
        support: Any,
        query: Any,
        tasks: Any = None,
        *,
        shots: Sequence[int] = (0, 2, 5, 10),
        level: float = 0.9,
    ) -> Figure:
        """One task's intervals as its rows arrive.

        Parameters
        ----------
        support, query, tasks
            Rows of one task to adapt to, in order; other rows of it to predict, with their responses; and
            optionally a table of task features.
        shots
            Each panel adapts to this many rows of ``support``.
        level
            The probability of the intervals.
        """
        fit, support_batch, query_batch = (
            self.fit,
            self._encode_rows(support, tasks),
            self._encode_rows(query, tasks),
        )
        task_id = _get_only_id("support and query", support_batch, query_batch)
        for count in shots:
            check_count("each of shots", count, 0)
        if max(shots) > len(support_batch.x):
            raise ValueError(
                f"shots goes up to {max(shots)}, but support has {format_count(len(support_batch.x), 'row')}."
            )
        fits = [fit.adapt(_take_first_rows(support, count), tasks) if count else fit for count in shots]
        bands = [[f.predict(query, tasks, level=level, kind=k) for k in ("response", "mean")] for f in fits]
        order, x = np.argsort(np.asarray(bands[-1][0]["mean"])), np.arange(len(query_batch.x)) + 1
        observed = fit.encoder.family.decode_response(np.asarray(query_batch.r))

        figure, axes = create_panels(1, len(shots), (max(2.7 * len(shots) + 0.6, 6.5), 3.8), sharey=True)
        for ax, count, pair in zip(axes[0], shots, bands, strict=True):
            for band, alpha, subject in zip(pair, (0.2, 0.6), ("a response", "its mean"), strict=True):
                lower, upper = (np.asarray(band[end])[order] for end in ("lower", "upper"))
                label = f"{100 * level:g}% interval of {subject}"
                ax.bar(x, upper - lower, 1, lower, color="C0", alpha=alpha, label=label)
            ax.plot(x, observed[order], "k.", markersize=5, label="observed")
            wide, narrow = (np.mean(np.asarray(b["upper"]) - np.asarray(b["lower"])) for b in pair)
            widths = f"widths {wide:.3g} and {narrow:.3g}" if narrow > 0 else "no interval"
            ax.set_title(f"{format_count(count, 'row')} seen\n{widths}", fontsize="medium")
            ax.set(xlabel="Query rows, by prediction", xticks=[])
            ax.use_sticky_edges = False
        axes[0, 0].set_ylabel(shorten_label(fit.encoder.roles.response, 30), parse_math=False)
        figure.suptitle(f"{self._name_task(task_id, 24)}, as its rows arrive", parse_math=False)
        add_legend(figure, ax)
        return figure

    def calibration(self, query: Any, tasks: Any = None) -> Figure:
        """How often intervals of each level cover held-out rows, with two standard errors over tasks.

        A discrete response's rank in its predictive distribution is randomised among ties; the plot shows
        the expectation over that randomisation.

        Parameters
        ----------
        query, tasks
            Rows that the fit has not seen, with their responses, and optionally a table of task features.
        """
        task, (below, at_most) = self._encode_rows(query, tasks).task, self.fit.cdf(query, tasks)
        has_interval = np.isfinite(below)
        if not has_interval.any():
            raise ValueError("No row of query has an interval, so there is no coverage to plot.")
        task, below, at_most = task[has_interval], below[has_interval], at_most[has_interval]
        row_counts, levels = np.bincount(task), np.array([0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95])
        ends = (1 + np.multiply.outer([-1, 1], levels))[..., None] / 2
        # The rank is uniform on [below, at_most], which is one point for a continuous response.
        rank_cdf = np.clip((ends - below) / np.maximum(at_most - below, 1e-300), 0, 1)
        covered = np.array([np.bincount(task, weights) for weights in rank_cdf[1] - rank_cdf[0]])
        coverage, task_count = covered.sum(axis=1) / len(task), np.count_nonzero(row_counts)
        squares = np.sum((covered - np.outer(coverage, row_counts)) ** 2, axis=1)
        error = 2 * np.sqrt(squares * task_count / (task_count - 1 or np.nan)) / len(task)
        figure, ((ax,),) = create_panels(1, 1, (4.6, 4.4))
        ax.plot([0, 1], [0, 1], ":", color="0.3", label="calibrated")
        ax.errorbar(levels, coverage, error, fmt="o-", markersize=4, label="observed ± 2 standard errors")
        title = f"{format_count(len(task), 'row')} in {format_count(task_count, 'task')}"
        ax.set(xlabel="Level of the interval", ylabel="Share of rows covered", title=title)
        ax.legend(frameon=False)
        return figure

    def strengths(self, level: float = 0.9) -> Figure:
        """The share of a new task's predictive variance along each principal direction of the components."""
        check_level(level)
        context = self._context
        context.require_tasks("plot.strengths")
        ratios = compute_explained_variance_ratios(context.thin_draws(200)[1], context.tasks)
        lower, median, upper = compute_interval(ratios, level)
        x, threshold = np.arange(len(median)) + 1, MIN_EXPLAINED_VARIANCE_RATIO
        figure, ((ax,),) = create_panels(1, 1, (max(5.5, 0.3 * len(x)), 3.6))
        colors = np.where(x <= int(context.posterior.info["components"]), "C0", "0.7")
        ax.bar(x, median, color=colors, yerr=[median - lower, upper - median])
        ax.axhline(threshold, color="0.3", linestyle=":", label=f"in use above {threshold:.0%}")
        title = f"Component strengths, with {100 * level:g}% intervals"
        ax.set(xticks=x, xlabel="Principal direction", ylabel="Share of a new task's variance", title=title)
        ax.legend(frameon=False)
        return figure

    def loadings(self, level: float = 0.9) -> Figure:
        """The aligned columns of ``A1``, and of ``A2`` if the fit is gated, for the components in use."""
        check_level(level)
        context, encoder = self._context, self.fit.encoder
        aligned, count = align_components(context.thin_draws(200)[1], context.tasks), context.component_count
        factors = {"A1": encoder.x_names} | ({"A2": encoder.y_names} if aligned["A2"].any() else {})
        heights = [0.2 * len(names) + 0.8 for names in factors.values()]
        size = (2.2 * count + 1.5 + max(map(measure_labels, factors.values())), sum(heights) + 0.8)
        figure, axes = create_panels(
            len(factors), count, size, sharex="row", sharey="row", height_ratios=heights
        )
        for row, (name, names) in zip(axes, factors.items(), strict=True):
            for s, ax in enumerate(row):
                draw_forest(
                    ax, list(map(shorten_label, names)), compute_interval(aligned[name][..., s], level)
                )
                ax.set_xlabel("Loading (A1)" if name == "A1" else "Gate (A2)")
                axes[0, s].set_title(f"Component {s + 1}")
        axes_note = "" if "A2" in factors else "\nWithout gates, these are principal axes"
        figure.suptitle(f"Standardised, with {100 * level:g}% intervals{axes_note}")
        return figure

    def slopes(self, task: Any, *others: FittedModel, level: float = 0.9) -> Figure:
        """One task's slopes, beside those of other fits, as the effect of one standard deviation.

        Parameters
        ----------
        task
            The id of a task that each fit holds.
        *others
            Fits of the same features, such as point fits.
        level
            The probability of the intervals.
        """
        encoder, fits = self.fit.encoder, (self.fit, *others)
        tables = [fit.coef(level, ids=[task]) for fit in fits]
        names, *other_names = (np.asarray(table["feature"])[1:].tolist() for table in tables)
        if any(other != names for other in other_names):
            raise ValueError("The fits to compare must have the same features and levels, in the same order.")
        if not names:
            raise ValueError(
                "The model has no features, so a task has no slopes. coef() gives its intercept."
            )
        scales = {name: feature.scale for feature in encoder.encodings for name in feature.names}
        size = 5.5 + measure_labels(names), (0.15 + 0.06 * len(fits)) * len(names) + 1.8
        figure, ((ax,),) = create_panels(1, 1, size)
        for i, (fit, table) in enumerate(zip(fits, tables, strict=True)):
            interval = np.array([np.asarray(table[column])[1:] for column in ("lower", "mean", "upper")])
            shift = 0.6 * (i - (len(fits) - 1) / 2) / len(fits)
            interval *= [scales[name] for name in names]
            draw_forest(ax, list(map(shorten_label, names)), interval, shift, f"C{i}", fit.method)
        ax.set_xlabel(_describe_effect_axis(encoder), parse_math=False)
        ax.set_title(f"{self._name_task(task, 16)}, with {100 * level:g}% intervals", parse_math=False)
        add_legend(figure, ax, 4)
        return figure

    @property
    def _context(self) -> DiagnosticContext:
        return DiagnosticContext(self.fit.posterior, self.fit.encoder, self.fit.task_store)

    def _encode_rows(self, rows: Any, tasks: Any, response: bool = True) -> EncodedRows:
        return self.fit.encoder.encode(rows, tasks, response=response, known=self.fit.task_store.known)

    def _name_task(self, task_id: object, width: int = 30) -> str:
        # Matplotlib omits a legend entry that starts with an underscore.
        return f"{shorten_label(self.fit.encoder.task, width).lstrip('_')} {shorten_label(task_id, width)}"


def _get_effect_units(encoder: Encoder) -> dict[str, float]:
    """The standard deviation of each numeric feature."""
    return {feature.name: feature.scale for feature in encoder.encodings if feature.levels is None}


def _describe_effect_axis(encoder: Encoder) -> str:
    response, link = shorten_label(encoder.roles.response, 24), encoder.family.link
    return f"Change in {response if link == 'identity' else f'{link}({response})'} for one standard deviation"


def _get_only_id(argument: str, *batches: EncodedRows) -> object:
    ids = {task_id for batch in batches for task_id in batch.ids}
    if len(ids) != 1:
        raise ValueError(f"{argument} must be rows of one task, and these have {len(ids):,}.")
    return ids.pop()


def _take_first_rows(rows: Any, count: int) -> Any:
    if isinstance(rows, Mapping):
        return {name: column[:count] for name, column in rows.items()}
    return rows[:count]
