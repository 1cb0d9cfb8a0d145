"""The posterior of the point estimates' errors, beside the paper's rates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_metatensor.data import FrameBackend
from bayes_metatensor.datasets.simulate import Simulation
from bayes_metatensor.diagnostics.context import DiagnosticContext
from bayes_metatensor.diagnostics.errors import (
    compute_frobenius_error,
    compute_span_errors,
    compute_task_errors,
    standardize_truth,
)
from bayes_metatensor.diagnostics.estimates import (
    ErrorKey,
    PaperEstimates,
    compute_bounds,
    rebuild_rows,
    select_training_rows,
)
from bayes_metatensor.diagnostics.held_out import compute_held_out_errors
from bayes_metatensor.diagnostics.rendering import Printable
from bayes_metatensor.diagnostics.report import diagnose
from bayes_metatensor.estimators import Bound
from bayes_metatensor.inference.convergence import compute_rank_diagnostics
from bayes_metatensor.options import check_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLES = {
    "tensor": "Tensor\nFrobenius error",
    "coefficients": "Task coefficients\nRMS error of the mean",
    "A1 span": "Span of A1\nsin-theta",
    "A2 span": "Span of A2\nsin-theta",
    "excess risk": "A new task\nexcess risk",
}
COLORS = {"posterior": "C0", "regression": "C1", "moments": "C2"}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """What `Fit.compare_bounds` returns. It prints as text, and as HTML in a notebook.

    Errors are in standardised units. Each dict is keyed by ``(quantity, estimator, shots)``, with 0 shots
    for all but the excess risk.

    Attributes
    ----------
    conclusion
        Which theorems' conditions hold, which bounds are vacuous, and which estimator predicts best.
    held_out
        Each estimator's mean squared error on the held-out rows of each held-out task.
    draws
        The posterior draws of each error, with axes (chain, draw).
    actual
        The actual errors, if the truth was given.
    bounds
        The paper's `Bound` on each error that has one. Print one to see its preconditions.
    vacuous
        Whether each bound's rate reaches the trivial bound: 1 for a sine, otherwise the error of zero.
    level
        The probability of the intervals.
    notes
        The setting, and how to read the table.
    """

    conclusion: tuple[str, ...]
    held_out: dict[str, np.ndarray]
    draws: dict[ErrorKey, np.ndarray]
    actual: dict[ErrorKey, float]
    bounds: dict[ErrorKey, Bound]
    vacuous: dict[ErrorKey, bool]
    level: float
    notes: tuple[str, ...]
    _origin: FrameBackend = field(default_factory=FrameBackend)

    @property
    def table(self) -> Any:
        """A frame with a row for each error.

        The columns are ``quantity``, ``estimator`` and ``shots``; the error's posterior ``median``, ``lower``
        and ``upper``, with ``rhat`` and ``ess``; ``actual``, if known; and the ``theorem``, its ``rate``,
        whether it ``applies`` and whether it is ``vacuous``.
        """
        return self._origin.table({name: column.to_numpy() for name, column in self._table.items()})

    @cached_property
    def _table(self) -> pd.DataFrame:
        table = pd.DataFrame(list(self.draws), columns=["quantity", "estimator", "shots"])
        draws, tail = np.stack(list(self.draws.values()), axis=2), (1 - self.level) / 2
        table[["median", "lower", "upper"]] = np.quantile(draws, [0.5, tail, 1 - tail], axis=(0, 1)).T
        varies = np.ptp(draws, axis=(0, 1)) > 1e-9
        table[["rhat", "ess"]] = np.nan
        table.loc[varies, ["rhat", "ess"]] = np.column_stack(compute_rank_diagnostics(draws[..., varies]))
        if self.actual:
            table["actual"] = list(self.actual.values())
        bounds = [self.bounds.get(key) for key in self.draws]
        table["theorem"] = [bound.name if bound else "" for bound in bounds]
        table["rate"] = [bound.rate if bound else np.nan for bound in bounds]
        labels = {True: "yes", False: "no", None: "not checked"}
        table["applies"] = [labels[bound.applies] if bound else "" for bound in bounds]
        table["vacuous"] = [labels[self.vacuous[key]] if key in self.vacuous else "" for key in self.draws]
        return table

    def _get_parts(self) -> list[str | pd.DataFrame]:
        return [*self.conclusion, "", self.notes[0], self._format_table(), *self.notes[1:]]

    def _format_table(self) -> pd.DataFrame:
        table, formats = self._table.copy(), {"rhat": "{:.2f}", "ess": "{:.0f}", "shots": "{:.0f}"}
        table["shots"] = table["shots"].replace(0, np.nan)
        for name in table.select_dtypes("number"):
            table[name] = table[name].map(formats.get(name, "{:.3g}").format).replace("nan", "")
        return table

    def plot(self) -> "Figure":
        """A panel for each quantity: the posterior of each error, the paper's rate and any actual error."""
        import matplotlib.pyplot as plt
        from matplotlib.lines import Line2D

        groups = self._table.groupby("quantity", sort=False)
        widths = [1] * (len(groups) - 1) + [1.6]
        figure, axes = plt.subplots(
            1, len(groups), figsize=(12, 4), width_ratios=widths, layout="constrained"
        )
        for ax, (quantity, table) in zip(axes, groups, strict=True):
            is_curve = quantity == "excess risk"
            for i, (estimator, rows) in enumerate(table.groupby("estimator", sort=False)):
                x, color = rows["shots"] if is_curve else [i], COLORS[str(estimator)]
                ax.vlines(x, rows["lower"], rows["upper"], color=color, linewidth=7, alpha=0.4)
                ax.plot(x, rows["median"], "o-", color=color, markersize=4)
                ax.plot(x, rows["rate"], "v:", color=color, markerfacecolor="white")
                holds = rows["rate"].where(rows["applies"] == "yes")
                ax.plot(x, holds, "v", color=color)
                if self.actual:
                    ax.plot(x, rows["actual"], "kx", markersize=5)
            ax.set(title=TITLES[str(quantity)], yscale="log" if table["rate"].notna().any() else "linear")
            ax.grid(alpha=0.3, axis="y")
            if is_curve:
                ax.set(xscale="log", xlabel="Rows of the new task, N2")
                ax.set_xticks(table["shots"].unique(), table["shots"].unique())
                ax.set_xticks([], minor=True)
            else:
                ax.set(xlim=(-0.5, len(table) - 0.5))
                ax.set_xticks(range(len(table)), table["estimator"], rotation=30, ha="right")
        markers: dict[str, Any] = {
            **{name: dict(marker="s", color=color) for name, color in COLORS.items()},
            f"error: median and {100 * self.level:g}% interval": dict(marker="o", color="0.4"),
            "rate, preconditions met": dict(marker="v", color="0.4"),
            "rate, not met or not checked": dict(marker="v", color="0.4", markerfacecolor="white"),
            **({"actual error": dict(marker="x", color="k")} if self.actual else {}),
        }
        handles = [Line2D([], [], linestyle="", label=label, **style) for label, style in markers.items()]
        figure.legend(
            handles=handles,
            loc="outside lower center",
            ncols=7,
            frameon=False,
            handletextpad=0,
            columnspacing=1,
        )
        return figure


def compare_bounds(
    context: DiagnosticContext,
    origin: FrameBackend,
    rows: Any,
    tasks: Any,
    truth: Simulation | None,
    shots: Sequence[int] | None,
    level: float,
    max_tasks: int,
    draws: int,
    seed: int,
) -> Comparison:
    """See `Fit.compare_bounds`."""
    context.require_tasks("compare_bounds")
    encoder, task_count, rng = context.encoder, len(context.tasks), np.random.default_rng(seed)
    if encoder.family.name != "gaussian" or set(context.tasks.row_data) - {"time"} or encoder.roles.weights:
        raise ValueError(
            "compare_bounds needs family='gaussian' without weights, shared_features, smooth or groups: the "
            "paper's estimators and bounds are Gaussian and linear. This fit: "
            + "; ".join(encoder.describe_choices())
        )
    rank = context.component_count if truth is None else truth.A1.shape[1]
    if rank > int(context.posterior.info["rank"]):
        raise ValueError(
            f"truth has rank {rank}, above this fit's maximum rank. Fit with rank={rank} or more."
        )
    shots = [(rank + 3) * 2**i for i in range(4)] if shots is None else sorted(set(shots))
    check_count(f"At rank {rank}, the least of shots", min(shots, default=None), rank + 2)
    selected = np.sort(rng.permutation(task_count)[:max_tasks])
    subset, ids = context.tasks.take(selected), [context.ids[t] for t in selected]
    true_values = None if truth is None else standardize_truth(truth, encoder, ids, subset)
    training_rows = context.uncompressed_rows.take(selected)
    if is_rebuilt := rows is None and not np.array_equal(training_rows.count, subset.count):
        training_rows = rebuild_rows(subset, rng)
    elif rows is not None:
        training_rows = select_training_rows(context, rows, tasks, selected)
    estimates, (index, flat) = PaperEstimates.learn(training_rows, rank, seed), context.thin_draws(draws)

    distances = compute_span_errors(flat, estimates, true_values)
    distances |= compute_task_errors(flat, encoder, subset, estimates, shots, true_values, rng)
    draw_count = len(flat["sigma"])
    trivial = {key[0]: np.median(distances.pop(key)[:draw_count]) for key in [*distances] if key[1] == "zero"}
    keys = sorted(distances, key=lambda key: list(TITLES).index(key[0]))
    errors = {key: distances[key][:draw_count].reshape(-1, len(index)) for key in keys}
    actual = {} if truth is None else {key: float(distances[key][draw_count]) for key in keys}
    delta = compute_frobenius_error(flat, subset, estimates.factors["regression"])
    bounds = compute_bounds(estimates, errors, delta, float(np.median(flat["sigma"])), is_rebuilt, truth, ids)
    vacuous = {key: bool(bound.rate >= trivial.get(key[0], 1)) for key, bound in bounds.items()}
    held_out = compute_held_out_errors(flat, encoder, training_rows, estimates, 2 * (rank + 3), seed)

    conclusion = (
        *_describe_bounds(bounds, vacuous),
        held_out.describe() if held_out else "Too few tasks have two rows to score held-out rows.",
    )
    notes = {
        f"Errors of estimates of rank {rank} from N = {len(training_rows.r):,} rows in T = {len(subset):,} "
        f"tasks, in standardised units, with {100 * level:g}% posterior intervals.": True,
        "The chains have not converged, so these intervals are unreliable. See diagnose().": (
            not diagnose(context.posterior).ok
        ),
        f"The point estimates use {len(subset):,} of the {task_count:,} tasks; raise max_tasks for more. The "
        "posterior uses all.": len(subset) < task_count,
        "The point estimates and the held-out errors use rows rebuilt from each task's sums of squares. Pass "
        "the training rows for exact values, and for a test that X is normal.": is_rebuilt,
        "The data show no gating by the task features, so there is no A2 to compare.": not flat["A2"].any(),
        "The point estimates take the time term's trajectory columns as features, and ignore serial "
        "correlation.": "time" in subset.row_data,
        "A rate takes every unknown constant as 1: it shows how an error scales, and guarantees nothing. "
        "Print an entry of .bounds for its preconditions.": True,
    }
    return Comparison(
        conclusion,
        held_out.by_estimator if held_out else {},
        errors,
        actual,
        bounds,
        vacuous,
        level,
        tuple(filter(notes.get, notes)),
        origin,
    )


def _describe_bounds(bounds: dict[ErrorKey, Bound], vacuous: dict[ErrorKey, bool]) -> tuple[str, str]:
    """One sentence on the preconditions, and one on vacuous rates. Each theorem counts at its best entry."""
    by_status: dict[str, list[str]] = {"hold": [], "could not all be checked": [], "fail": []}
    vacuous_names = []
    for name in sorted({bound.name for bound in bounds.values()}):
        keys = [key for key, bound in bounds.items() if bound.name == name]
        status = min([True, None, False].index(bounds[key].applies) for key in keys)
        list(by_status.values())[status].append(name)
        if all(vacuous[key] for key in keys):
            vacuous_names.append(name)
    statuses = "; ".join(f"{status} for {', '.join(names)}" for status, names in by_status.items() if names)
    vacuous_list = ", ".join(vacuous_names) or "none"
    return (
        f"The conditions {statuses}.",
        f"Vacuous here, with a rate above a trivial estimate's error: {vacuous_list}.",
    )
