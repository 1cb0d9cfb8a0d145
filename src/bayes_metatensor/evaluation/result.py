"""The scores of a cross-validation, as tables and as a plot."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from bayes_metatensor.data import FrameBackend, Label
from bayes_metatensor.options import check_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRICS = ("mse", "log_score", "coverage", "width")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `evaluate` returns. Print it for a summary.

    ``mse`` is the mean squared error. ``log_score`` is the mean log predictive density, so higher is better.
    ``coverage`` and ``width`` describe the central intervals; a discrete response is covered by its
    randomised rank. Least squares has no interval until a task's rows outnumber the rank: ``with_interval``
    is the share of rows that have one, and the last three scores are over those rows. ``order`` is the column
    that ordered each task's rows, or None if their order was random.
    """

    _by_task: pd.DataFrame
    _ids: tuple[Label, ...]
    response: str
    level: float
    _origin: FrameBackend
    order: str | None = None

    @property
    def scores(self) -> Any:
        """A frame with a row for each method and number of shots.

        Each score is a mean over tasks, which count alike. Its standard error is in the column ``*_se``.
        """
        return self._convert_table(self._summary)

    @property
    def by_task(self) -> Any:
        """A frame with each held-out task's own scores."""
        table = self._by_task.sort_values(["shots", "task"], kind="stable")
        names = ("method", "shots", "task", "fold", *METRICS, "with_interval")
        columns = {name: table[name].to_numpy() for name in names}
        return self._origin.make_table(columns | {"task": [self._ids[t] for t in columns["task"]]})

    def compare_methods(self, reference: str | None = None) -> Any:
        """Each other method's scores minus those of ``reference``, paired by task.

        Parameters
        ----------
        reference
            The name of a method. By default, the first.

        Returns
        -------
        frame
            ``method`` and ``shots``, then the mean difference in ``mse``, ``log_score``, ``coverage`` and
            ``width``, each with its standard error in ``*_se``. The last three are over the tasks in which
            both methods have an interval for every row.
        """
        names = tuple(self._by_task["method"].unique())
        reference = names[0] if reference is None else reference
        check_choice("reference", reference, names)
        return self._convert_table(self._compute_differences(reference))

    def _compute_differences(self, reference: str) -> pd.DataFrame:
        scores = self._by_task.set_index(["method", "shots", "task"])
        scores.loc[scores["with_interval"] < 1, list(METRICS[1:])] = math.nan
        others = scores.drop(reference, level="method")[list(METRICS)]
        paired = scores.loc[reference].reindex(others.index.droplevel("method"))[list(METRICS)]
        return _average_over_tasks((others - paired.to_numpy()).reset_index())

    def _convert_table(self, table: pd.DataFrame) -> Any:
        return self._origin.make_table({name: column.to_numpy() for name, column in table.items()})

    @cached_property
    def _summary(self) -> pd.DataFrame:
        return _average_over_tasks(self._by_task, with_interval=("with_interval", "mean"))

    def __repr__(self) -> str:
        summary, scored_count = self._summary, self._by_task["task"].nunique()
        table = _format_table(summary, METRICS)
        if (summary["with_interval"] < 1).any():
            table["with_interval"] = summary["with_interval"].map("{:.1%}".format)
        lines = [
            f"{self.response!r} on {scored_count:,} held-out tasks in {self._by_task['fold'].nunique()} "
            f"folds, with {100 * self.level:g}% intervals; ± is a standard error over tasks",
            table.to_string(index=False),
        ]
        reference = summary["method"].iloc[0]
        if len(differences := self._compute_differences(reference)):
            lines.append(f"Differences from {reference}, paired by task")
            lines.append(_format_table(differences, METRICS[:2]).to_string(index=False))
        if self.order is not None:
            lines.append(f"Support: each task's earliest rows by {self.order!r}")
        if unscored_count := len(self._ids) - scored_count:
            lines.append(f"Too short to score, and used for training only: {unscored_count:,} tasks")
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Each score against the number of support rows, with bars of one standard error.

        A hollow marker stands for only the rows that have an interval. Under half of them get no marker.
        """
        import matplotlib.pyplot as plt

        summary = self._summary.copy()
        summary.loc[summary["with_interval"] < 0.5, list(METRICS[1:])] = math.nan
        figure, grid = plt.subplots(2, 2, figsize=(9, 6.5), sharex=True, layout="constrained")
        axes = dict(zip(METRICS, grid.flat, strict=True))
        for i, (method, scores) in enumerate(summary.groupby("method", sort=False)):
            style: dict[str, Any] = dict(color=f"C{i}", marker="osD^v<>"[i % 7], markersize=5)
            partial = scores[scores["with_interval"] < 1]
            for metric, ax in axes.items():
                ax.errorbar(scores["shots"], scores[metric], scores[f"{metric}_se"], label=method, **style)
                if metric != "mse":
                    ax.plot(partial["shots"], partial[metric], linestyle="", mfc="white", zorder=3, **style)
        labels = ("Mean squared error", "Log score (higher is better)", "Coverage", "Interval width")
        for (metric, ax), label in zip(axes.items(), labels, strict=True):
            ax.set(ylabel=label, xticks=summary["shots"].unique())
            ax.grid(alpha=0.3)
            # Least squares is off by orders of magnitude when a task has about as many rows as the rank.
            if metric in ("mse", "width") and summary[metric].max() > 30 * summary[metric].min():
                ax.set_yscale("log")
        axes["coverage"].axhline(self.level, color="0.3", linestyle=":", zorder=0)
        for ax in grid[1]:
            ax.set_xlabel("Support rows of the new task")
        figure.suptitle(f"{self.response}: held-out tasks, {100 * self.level:g}% intervals", parse_math=False)
        names = summary["method"].unique()
        legend = figure.legend(
            axes["mse"].containers, names, loc="outside lower center", ncols=4, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        return figure


def _average_over_tasks(by_task: pd.DataFrame, **aggregations: tuple[str, str]) -> pd.DataFrame:
    """The mean and standard error of each metric, for each method and number of shots."""
    columns = {
        m + suffix: (m, function) for m in METRICS for suffix, function in (("", "mean"), ("_se", "sem"))
    }
    return by_task.groupby(["method", "shots"], sort=False).agg(**columns, **aggregations).reset_index()


def _format_table(summary: pd.DataFrame, metrics: tuple[str, ...]) -> pd.DataFrame:
    texts = {m: list(map(_format_estimate, summary[m], summary[f"{m}_se"], strict=True)) for m in metrics}
    return summary[["method", "shots"]].assign(**texts)


def _format_estimate(mean: float, error: float) -> str:
    """Both numbers, to the second digit of the error."""
    if math.isnan(mean):
        return "-"
    if not (0 < error < math.inf and 1e-4 < abs(mean) < 1e6):
        return f"{mean:.3g} ± {error:.2g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{mean:.{decimals}f} ± {error:.{decimals}f}"
