"""The default model on ordinary data that are far from standard normal. All fits share one compiled sweep."""

import numpy as np
import pandas as pd
import pytest

import bayes_metatensor as bmt

MODEL = bmt.MetaTensor("r", "task", ["a", "b"], ["y"])
pytestmark = pytest.mark.filterwarnings(
    "ignore::bayes_metatensor.ConvergenceWarning", "ignore::bayes_metatensor.RefitWarning"
)


def simulate_rows(task_count=40, row_count=14, seed=7):
    """``r = level + slope a + noise``, with a mean slope of 2 and a noise sd of 1."""
    rng = np.random.default_rng(seed)
    task, order = np.divmod(np.arange(task_count * row_count), row_count)
    rows = pd.DataFrame(rng.normal(size=(len(task), 3)), columns=["a", "b", "noise"])
    rows[["y", "level", "slope"]] = rng.normal([0, 0, 2], [1, 2, 0.7], (task_count, 3))[task]
    return rows.assign(task=task + 1000 * seed, order=order, r=rows.level + rows.slope * rows.a + rows.noise)


ROWS = simulate_rows()


def fit_rows(rows):
    return MODEL.fit(rows, chains=2, draws=300, progress=False)


def get_slopes(fit):
    return fit.coef().query("feature == 'a'")["mean"].to_numpy()


def test_mostly_zero_counts_keep_their_total():
    rows = ROWS.assign(r=np.random.default_rng(0).poisson(np.exp(ROWS.level - 3)))
    assert (rows.groupby("task").r.max() == 0).mean() > 0.3
    assert fit_rows(rows).predict(rows)["mean"].sum() == pytest.approx(rows.r.sum(), rel=0.15)


def test_staggered_windows_give_the_slope_within_tasks():
    rows = ROWS.assign(a=ROWS.order + 17 * (ROWS.task % 40), r=ROWS.level + 0.5 * ROWS.order + ROWS.noise)
    assert get_slopes(fit_rows(rows)).mean() == pytest.approx(0.5, abs=0.04)


def test_large_differences_between_tasks_leave_the_noise_alone():
    rows = ROWS.assign(r=ROWS.r + 5e4 * ROWS.level)
    assert fit_rows(rows).predict(rows)["sd"].median() == pytest.approx(1.07, abs=0.12)


def test_one_extreme_cell_leaves_the_other_tasks_alone():
    rows = ROWS.assign(a=ROWS.a.mask(ROWS.index == 3, 99999))
    assert get_slopes(fit_rows(rows))[1:].mean() == pytest.approx(ROWS.slope[14:].mean(), abs=0.15)


def test_noise_stays_of_the_right_order_beyond_the_range_of_the_task_features():
    size = np.exp(ROWS.y)
    fit = fit_rows(ROWS.assign(y=size, r=size * (20 + ROWS.noise)))
    query = pd.DataFrame(dict(task=[1, 2], a=0.0, b=0.0, y=size.max() * np.array([3, 1e4])))
    assert (fit.predict(query).eval("upper - lower") / (3.29 * query.y)).between(0.1, 5).all()


def test_a_nearly_exact_task_gets_its_own_noise_and_noisy_new_tasks_are_covered():
    is_exact = ROWS.task == ROWS.task[0]
    fit = fit_rows(ROWS.assign(r=ROWS.r - 0.99 * is_exact * ROWS.noise))
    assert fit.predict(ROWS[is_exact])["sd"].between(0.005, 0.03).all()
    assert fit.predict(ROWS[~is_exact])["sd"].median() == pytest.approx(1.07, abs=0.12)
    new = simulate_rows(150, 30, seed=8).eval("r = r + 2 * noise")
    query = new[new.order >= 10]
    for count, expected in ((5, 0.72), (10, 0.84)):
        prediction = fit.adapt(new[new.order < count]).predict(query)
        assert query.r.between(prediction.lower, prediction.upper).mean() > expected


def test_irrelevant_features_do_not_shrink_a_varying_slope_to_zero():
    """The rows fix each task's slope, so the mean slope's posterior is near that of their sample mean."""
    rng, names = np.random.default_rng(0), [f"x{j}" for j in range(10)]
    slope = (ROWS.slope - ROWS.slope.mean()) / ROWS.slope.std() + 3 / 40**0.5
    rows = ROWS.assign(r=ROWS.level + slope * ROWS.a + 1e-3 * ROWS.noise)
    rows[names] = rng.normal(size=(len(rows), len(names)))
    fit = bmt.MetaTensor("r", "task", ["a", *names]).fit(rows, chains=2, draws=300, progress=False)
    effect = fit.summarize_effects().query("kind == 'mean' and feature == 'a'").iloc[0]
    assert effect["mean"] == pytest.approx(3 / 40**0.5, abs=0.12)
    assert effect["sd"] == pytest.approx(1 / 40**0.5, rel=0.3)
