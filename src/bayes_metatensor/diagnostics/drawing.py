"""Matplotlib helpers. Users' labels are drawn as written, never parsed as mathematics."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from bayes_metatensor.data.features import Feature

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def create_panels(
    row_count: int, column_count: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, Any]:
    """A figure and its two-dimensional array of axes."""
    import matplotlib.pyplot as plt

    return plt.subplots(row_count, column_count, figsize=size, squeeze=False, layout="constrained", **options)


def shorten_label(label: object, width: int = 36) -> str:
    """The label with its middle elided past ``width`` characters. Either end may identify it."""
    text = str(label)
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def measure_labels(labels: Sequence[str]) -> float:
    """The approximate width in inches of the longest label, once shortened."""
    return 0.08 * max(len(shorten_label(label)) for label in labels)


def compute_interval(draws: Float[np.ndarray, "draw item"], level: float) -> Float[np.ndarray, "3 item"]:
    """The lower end, the median and the upper end of the central interval."""
    return np.quantile(draws, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)


def draw_forest(
    ax: Any,
    names: Sequence[str],
    interval: Float[np.ndarray, "3 name"],
    shift: float = 0.0,
    color: str = "C0",
    label: str | None = None,
) -> None:
    """Draw one point and interval for each name, from top to bottom."""
    y, (lower, center, upper) = np.arange(len(names)), interval
    ax.axvline(0, color="0.8", linewidth=1, zorder=0)
    ax.hlines(y + shift, lower, upper, color=color)
    ax.plot(center, y + shift, "o", color=color, markersize=4, label=label)
    ax.set_yticks(y, names, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    if len(names) > 40:
        ax.tick_params(labeltop=True, top=True)


def draw_band(
    ax: Any, x: np.ndarray, interval: Float[np.ndarray, "3 point"], color: str, label: str | None
) -> None:
    """Draw a line with its interval."""
    ax.fill_between(x, interval[0], interval[2], color=color, alpha=0.2, linewidth=0)
    ax.plot(x, interval[1], color=color, label=label)


def label_feature_axis(ax: Any, feature: Feature) -> None:
    """Label the horizontal axis, whose values are a feature's raw numbers: days, for dates and durations."""
    from matplotlib.dates import ConciseDateFormatter

    ax.set_xlabel(
        shorten_label(feature.name, 60) + " (days)" * (feature.time_kind == "duration"), parse_math=False
    )
    if "date" in (feature.time_kind or ""):
        ax.xaxis_date()
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def add_legend(figure: Figure, ax: Any, column_count: int = 3) -> None:
    """Add the legend of ``ax`` below the figure."""
    handles, labels = ax.get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
