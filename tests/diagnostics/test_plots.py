"""The labels here are not valid mathtext, so drawing a figure fails if one is read as mathematics."""

import numpy as np
import polars as pl
import pytest

NEW = "$\\new$"


@pytest.fixture
def new(rows):
    return rows[rows["task"] == 0].assign(task=NEW)


def render_axes(figure):
    figure.draw_without_rendering()
    return figure.axes


@pytest.mark.parametrize("kind", [lambda rows: rows, pl.from_pandas, lambda rows: rows.to_dict("list")])
def test_intervals_are_those_of_adapt(fit, new, kind):
    axes = render_axes(fit.plot.intervals(kind(new[:5]), kind(new[5:]), shots=[0, 5]))
    for ax, seen in zip(axes, (fit, fit.adapt(new[:5])), strict=True):
        expected = seen.predict(new[5:])
        heights = sorted(bar.get_height() for bar in ax.containers[0])
        np.testing.assert_allclose(heights, np.sort(expected["upper"] - expected["lower"]))


def test_intervals_need_one_task_and_enough_rows(fit, rows, new):
    with pytest.raises(ValueError, match="one task"):
        fit.plot.intervals(new, rows[:3])
    with pytest.raises(ValueError, match="support has 4 rows"):
        fit.plot.intervals(new[:4], new[4:])


def test_calibration_plots_the_coverage(fit, rows):
    query = rows[:160]
    (ax,) = render_axes(fit.plot.calibration(query))
    prediction, points = fit.predict(query), dict(ax.containers[0].lines[0].get_xydata())
    expected = query["$\\r$"].between(prediction["lower"], prediction["upper"]).mean()
    assert points[0.9] == pytest.approx(expected)


def test_strengths_and_loadings_show_the_components_in_use(fit, ungated, shared_only):
    (ax,) = render_axes(fit.plot.strengths())
    heights = [bar.get_height() for bar in ax.patches]
    np.testing.assert_allclose(heights, fit.posterior.checks["strength"], atol=0.02)
    assert len(render_axes(fit.plot.loadings())) == len(render_axes(shared_only.plot.loadings())) == 2 * 2
    assert len(render_axes(ungated.plot.loadings())) == ungated.diagnose().components


def test_slopes_are_per_standard_deviation(fit, point, rows, new, model):
    fits = fit.adapt(new), point.adapt(new)
    (ax,) = render_axes(fits[0].plot.slopes(NEW, fits[1]))
    assert ax.get_yticklabels()[0].get_text() == "$\\x$ <b>"
    for line, one in zip(ax.get_legend_handles_labels()[0], fits, strict=True):
        expected = one.coef(ids=[NEW])["mean"].to_numpy()[1:] * rows[list(model.features)].std(ddof=0)
        np.testing.assert_allclose(line.get_xdata(), expected)


def test_effects_are_per_standard_deviation(fit, rows, model):
    ax = render_axes(fit.plot.effects())[0]
    expected = (
        fit.summarize_effects().query("kind == 'mean'")["mean"][1:] * rows[list(model.features)].std().values
    )
    np.testing.assert_allclose(ax.get_legend_handles_labels()[0][0].get_xdata(), expected, atol=0.01)


def test_a_tasks_curve_and_trajectory_follow_its_predictions(fit, rows, model):
    own = rows[rows["task"] == 3]
    x, curve = render_axes(fit.plot.curve("x1", [3]))[0].lines[1].get_data()
    grid = own.iloc[[0] * len(x)].assign(**rows[list(model.features)].mean()).assign(x1=x)
    expected = fit.predict(grid, kind="mean")
    assert (abs(curve - expected["mean"]) < 0.3 * expected["sd"]).all()
    (ax,) = render_axes(fit.plot.trajectory(own, column="x1"))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), fit.predict(own.sort_values("x1"))["mean"])
    np.testing.assert_allclose(ax.lines[1].get_ydata(), own["$\\r$"])
