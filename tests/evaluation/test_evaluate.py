import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from data.frames_for_tests import FORMS, ROLES, make_rows, replace_ids
from numpy.testing import assert_allclose

import bayes_metatensor as bmt
from bayes_metatensor.evaluation.baselines import BASELINES

ROWS, MODEL = make_rows(), bmt.MetaTensor(**ROLES, rank=2)
FAST_OPTIONS = dict(shots=[0, 6], methods=["moments", "task_ridge"], folds=2, progress=False)


@pytest.fixture(scope="module")
def baseline_result():
    return bmt.evaluate(MODEL, ROWS, **FAST_OPTIONS)


def test_scores_are_those_of_direct_fits_on_rows_in_time_order():
    days = np.random.default_rng(0).permutation(len(ROWS))
    rows = ROWS.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, unit="D"))
    options = dict(shots=[8, 5], methods=["moments"], order="day", query_rows=6, level=0.8)
    result = bmt.evaluate(MODEL, rows, **FAST_OPTIONS | options)
    by_task = result.by_task.set_index(["shots", "task"])
    rank = rows.groupby("school")["day"].rank() - 1
    held_out = rows["school"].isin(by_task.loc[5].query("fold == 1").index)
    fit, query = MODEL.fit(rows[~held_out], method="moments"), rows[held_out & rank.between(8, 13)]
    for shots in (5, 8):
        adapted = fit.adapt(rows[held_out & (rank < shots)])
        actual = adapted.predict(query, level=0.8)
        by_row = {
            "mse": (actual["mean"] - query["score"]) ** 2,
            "log_score": adapted.log_density(query),
            "coverage": query["score"].between(actual["lower"], actual["upper"]),
            "width": actual["upper"] - actual["lower"],
        }
        expected = pd.DataFrame(by_row).groupby(query["school"]).mean()
        assert_allclose(by_task.loc[shots].loc[expected.index, list(by_row)], expected)
    errors, scores = by_task.loc[8, "mse"], result.scores.set_index("shots")
    assert_allclose(scores.loc[8, ["mse", "mse_se"]].tolist(), [errors.mean(), errors.std() / 12**0.5])


@pytest.mark.parametrize(
    "form", ["levels reversed", "id in the index", "polars", "dict of lists", "task table"]
)
def test_the_form_and_order_of_the_rows_change_nothing(form, baseline_result):
    result = bmt.evaluate(MODEL, *FORMS[form](ROWS.sample(frac=1, random_state=1)), **FAST_OPTIONS)
    assert isinstance(result.scores, pl.DataFrame if form == "polars" else pd.DataFrame)
    np.testing.assert_array_equal(result.by_task["mse"], baseline_result.by_task["mse"])


def test_the_seed_changes_the_split_and_ids_come_back_as_given(baseline_result):
    other = bmt.evaluate(MODEL, replace_ids(ROWS, "text"), **FAST_OPTIONS, seed=1).by_task
    assert other["task"][0] == "é/000" and not other["fold"].equals(baseline_result.by_task["fold"])


def test_nothing_of_a_held_out_task_reaches_the_others_in_its_fold():
    rows = ROWS.assign(time=np.arange(len(ROWS)))
    changed = rows.copy()
    changed.loc[rows["school"] == 0, ["score", "age", "size"]] *= 1000
    options = FAST_OPTIONS | dict(
        order="time", methods=["moments", "mixed_model", "pooled_ridge", "task_ridge", "matrix_moments_kron"]
    )
    before, after = (bmt.evaluate(MODEL, frame, **options).by_task for frame in (rows, changed))
    is_same_fold = (before["fold"] == before["fold"][0]) & (before["task"] != 0)
    pd.testing.assert_frame_equal(before[is_same_fold], after[is_same_fold])
    assert (before["mse"] != after["mse"])[~is_same_fold].all()


@pytest.mark.filterwarnings("error")
def test_every_cheap_method_survives_a_level_in_one_fold_and_a_short_task():
    rows = pd.concat([ROWS, ROWS[:2].assign(school=99)])
    rows.loc[rows["school"] == 3, ["band", "sector"]] = "only here"
    methods = ["regression", "moments", *BASELINES]
    result = bmt.evaluate(MODEL, rows, **FAST_OPTIONS | dict(shots=[0, 10], methods=methods))
    scores = result.scores.set_index(["shots", "method"])
    assert np.isfinite(scores["mse"]).all() and np.isfinite(scores.loc[10]).all(axis=None)
    assert scores.loc[0].dropna().index.tolist() == ["mixed_model", "pooled_ridge", "task_ridge"]
    assert 99 not in set(result.by_task["task"]) and "training only: 1 task" in repr(result)


def test_baselines_are_calibrated_and_as_accurate_as_theory_on_their_own_model():
    rng = np.random.default_rng(0)
    task, x = np.repeat(np.arange(300), 30), rng.normal(size=9000)
    intercept, slope = rng.normal(size=(2, 300))[:, task]
    rows = {"t": task, "x": x, "r": 7 + 5 * (intercept + slope * x + rng.normal(size=9000))}
    methods = ["pooled_ridge", "task_ridge", "mixed_model", "matrix_moments"]
    scores = bmt.evaluate(
        bmt.MetaTensor("r", "t", ["x"]), rows, **FAST_OPTIONS | dict(shots=[10], methods=methods)
    ).scores
    # Least squares has Gaussian-design risk 1 + 1/n + (1 + 1/n)/(n - 3); the Bayes risk is simulated.
    design = np.dstack([np.ones((5000, 10)), rng.normal(size=(5000, 10))])
    bayes = 1 + np.linalg.trace(np.linalg.inv(design.mT @ design + np.eye(2))).mean()
    assert (abs(scores["mse"] - 25 * np.array([3, bayes, bayes, 1.1 + 1.1 / 7])) < 4 * scores["mse_se"]).all()
    assert (abs(scores["coverage"] - 0.9) < 4 * scores["coverage_se"]).all()
    gaussian = -0.5 * np.log(2 * np.pi * np.e * scores["mse"][0])
    assert abs(scores["log_score"][0] - gaussian) < scores["log_score_se"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(methods=["gibs"]), "methods must be one of 'gibbs'"),
        (dict(methods="gibbs"), "methods must be a list"),
        (dict(shots=5), "shots must be a list"),
        (dict(shots=[-1]), "shots must be a whole number"),
        (dict(shots=[30]), "more than 30 rows.*there are 0"),
        (dict(folds=1), "folds must be"),
        (dict(level=90), "level must be"),
        (dict(order="Age"), "lacks 1 column: 'Age'"),
        (dict(order="band"), "'band' gives the order in time"),
    ],
)
def test_options_are_checked(options, message):
    with pytest.raises(ValueError, match=message):
        bmt.evaluate(MODEL, ROWS, **FAST_OPTIONS | options)


def test_too_few_tasks_to_train_on_is_an_error():
    with pytest.raises(ValueError, match="fewer than two to train on"):
        bmt.evaluate(MODEL, ROWS[ROWS["school"] < 3], **FAST_OPTIONS)


def test_progress_and_a_plot_whose_title_stays_text(capsys):
    name = r"$\cost$"
    model = bmt.MetaTensor(**ROLES | dict(response=name), rank=2)
    result = bmt.evaluate(model, ROWS.rename(columns={"score": name}), **FAST_OPTIONS | dict(progress=True))
    assert "4/4" in capsys.readouterr().err
    figure = result.plot()
    figure.canvas.draw()  # Would raise if the name were read as mathematics.
    plt.close(figure)
    assert_allclose(figure.axes[0].containers[1].lines[0].get_ydata().astype(float), result.scores["mse"][2:])


def test_differences_are_paired_by_task():
    options = dict(shots=[0, 6], methods=["task_ridge", "mixed_model", "moments"])
    result = bmt.evaluate(MODEL, ROWS, **FAST_OPTIONS | options)
    by_task = result.by_task.query("shots == 6").pivot(index="task", columns="method", values="log_score")
    for reference in (None, "moments"):
        actual = result.compare_methods(reference).set_index(["method", "shots"])
        gain = by_task["mixed_model"] - by_task[reference or "task_ridge"]
        assert_allclose(
            actual.loc[("mixed_model", 6), ["log_score", "log_score_se"]], [gain.mean(), gain.sem()]
        )
    assert np.isnan(actual.loc[("mixed_model", 0), "log_score"]) and len(actual) == 4
    assert "Differences from task_ridge" in repr(result)
    with pytest.raises(ValueError, match="reference must be one of"):
        result.compare_methods("gibbs")


@pytest.mark.parametrize("time", ["day", None])
def test_a_declared_or_detected_time_term_makes_the_earliest_rows_the_support(time):
    rng = np.random.default_rng(0)
    task, day = np.divmod(np.arange(40 * 20), 20)
    rows = pd.DataFrame({"t": task, "day": day, "r": rng.normal(size=(40, 20)).cumsum(axis=1).ravel()})
    options = FAST_OPTIONS | dict(methods=["task_ridge"])
    result = bmt.evaluate(bmt.MetaTensor("r", "t", ["day"], time=time), rows, **options)
    without_term = bmt.MetaTensor("r", "t", ["day"], time=False)
    pd.testing.assert_frame_equal(
        result.by_task, bmt.evaluate(without_term, rows, order="day", **options).by_task
    )
    assert (
        "earliest rows by 'day'" in repr(result) and bmt.evaluate(without_term, rows, **options).order is None
    )
