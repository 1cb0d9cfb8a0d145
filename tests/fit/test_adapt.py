"""Adapting and predicting through the public interface."""

import tracemalloc
import warnings

import made_up
import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

from bayes_metatensor import MetaTensor, RefitWarning
from bayes_metatensor.data import Encoder
from bayes_metatensor.prediction import compute_task_log_likelihood, sample_tasks, thin_draws

pytestmark = pytest.mark.filterwarnings("error")
FEATURES = ["x0", "x1", "x2", "x3"]


@pytest.fixture(scope="module")
def fit():
    return made_up.create_fit()


@pytest.fixture(scope="module")
def rows():
    """Support and query rows of three new tasks and a training task."""
    new = made_up.simulate_rows([500, 501, 502, 3], 14, seed=1)
    new.loc[new.task == 3, "y"] = made_up.simulate_rows(range(100), 30, 0).y[90]
    return new[new.order < 8], new[new.order >= 8]


def compute_coverage(prediction, query):
    return query.r.between(prediction.lower, prediction.upper).mean()


def test_two_batches_give_what_one_gives(fit, rows):
    support, query = rows
    before = fit.predict(query)
    once, twice = fit.adapt(support), fit.adapt(support[support.order >= 2]).adapt(support[support.order < 2])
    assert_frame_equal(once.predict(query), twice.predict(query), rtol=1e-9)
    np.testing.assert_allclose(once.log_density(query), twice.log_density(query), rtol=1e-9)
    assert_frame_equal(fit.predict(query), before)
    assert (once.predict(query, kind="mean").sd < fit.predict(query, kind="mean").sd)[query.task != 3].all()


@pytest.mark.parametrize("task", [501, 3])
def test_a_task_does_not_depend_on_the_others_in_the_call(fit, rows, task):
    support, query = rows
    is_task = (query.task == task).to_numpy()
    together, alone = fit.adapt(support), fit.adapt(support[support.task == task])
    assert_frame_equal(together.predict(query)[is_task], alone.predict(query[is_task]), check_exact=True)
    np.testing.assert_array_equal(together.sample(query[is_task]), alone.sample(query[is_task]))


def test_many_tasks_on_threads_give_what_each_gives_alone(fit):
    support = made_up.simulate_rows(range(500, 570), 6, seed=2)
    query = pd.concat([support, made_up.simulate_rows(range(100), 30, 0)[:300]]).sample(
        frac=1, random_state=0
    )
    adapted = fit.adapt(support)
    together = adapted.predict(query).to_numpy(), adapted.log_density(query)
    coef = adapted.coef()
    for task in (0, 9, 500, 537, 569):
        is_task = (query.task == task).to_numpy()
        own = query[is_task]
        alone = adapted.predict(own), adapted.log_density(own)
        for whole, part in zip(together, alone, strict=True):
            np.testing.assert_array_equal(whole[is_task], part)
        assert_frame_equal(coef[coef.task == task].reset_index(drop=True), adapted.coef(ids=[task]))


def test_the_query_keeps_its_order_index_and_kind(fit, rows):
    support, query = rows
    adapted = fit.adapt(support)
    expected, shuffled = adapted.predict(query), query.sample(frac=1, random_state=0)
    assert list(expected) == ["mean", "sd", "lower", "upper"]
    assert_frame_equal(adapted.predict(shuffled.drop(columns=["r", "y"])), expected.loc[shuffled.index])
    assert_frame_equal(adapted.predict(query.iloc[[7]]), expected.iloc[[7]], rtol=1e-9)
    np.testing.assert_allclose(adapted.predict(pl.from_pandas(query)).to_numpy(), expected)
    assert isinstance(fit.adapt(pl.from_pandas(support)).coef(ids=[500]), pl.DataFrame)


def test_no_rows(fit, rows):
    query = rows[1]
    assert_frame_equal(fit.adapt(query[:0]).predict(query), fit.predict(query))
    assert fit.predict(query[:0]).shape == (0, 4)
    assert fit.log_density(query[:0]).shape == (0,)
    assert fit.sample(query[:0], draws=5).shape == (5, 0)
    assert fit.adaptation().shape == (0, 5)


def test_density_intervals_and_samples_describe_one_distribution(fit, rows):
    support, query = rows
    adapted, row = fit.adapt(support), query.iloc[[0]]
    mean, sd, lower, upper = adapted.predict(row, level=0.8).iloc[0]
    grid = np.linspace(lower, upper, 201)
    density = np.exp(adapted.log_density(row.loc[row.index.repeat(201)].assign(r=grid)))
    assert np.trapezoid(density, grid) == pytest.approx(0.8, abs=1e-4)
    size = 20_000
    draws = adapted.sample(pd.concat([row, row]), draws=size, seed=3)
    assert abs(draws[:, 0].mean() - mean) < 4 * sd / size**0.5
    assert abs(np.mean((lower < draws[:, 0]) & (draws[:, 0] < upper)) - 0.8) < 4 * (0.16 / size) ** 0.5
    # Two equal rows share their coefficients and nothing else.
    shared = adapted.predict(row, kind="mean").sd.iloc[0] ** 2
    assert abs(np.cov(draws.T)[0, 1] - shared) < 4 * sd**2 / size**0.5


def test_coef_is_the_line_that_predict_uses(fit, rows):
    support, query = rows
    adapted = fit.adapt(support)
    table, query = adapted.coef(ids=[501.0]), query[query.task == 501]
    assert list(table.feature) == ["(intercept)", *FEATURES]
    line = table["mean"][0] + query[FEATURES].to_numpy() @ table["mean"][1:].to_numpy()
    np.testing.assert_allclose(adapted.predict(query)["mean"], line)
    origin = adapted.predict(query[:1].assign(**dict.fromkeys(FEATURES, 0.0)), kind="mean")
    np.testing.assert_allclose(table.iloc[0, 2:].astype(float), origin.iloc[0], rtol=1e-8)
    assert len(adapted.coef()) == 103 * 5


def test_units_change_nothing_else(fit, rows):
    def rescale(frame):
        return frame.assign(r=frame.r * 1e6 + 5, x0=frame.x0 * 1e-3 + 2)

    support, query = rows
    plain = fit.adapt(support)
    other = made_up.create_fit(rescale(made_up.simulate_rows(range(100), 30, 0))).adapt(rescale(support))
    np.testing.assert_allclose(
        other.predict(rescale(query)), plain.predict(query) * 1e6 + [5, 0, 5, 5], rtol=1e-6
    )
    np.testing.assert_allclose(other.log_density(rescale(query)), plain.log_density(query) - np.log(1e6))


def test_rows_are_not_counted_twice_by_accident(fit, rows):
    support = rows[0]
    with pytest.raises(ValueError, match="new_rows=True"):
        fit.adapt(support).adapt(support)
    assert list(fit.adapt(support).adapt(support, new_rows=True).adaptation().rows) == [16] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, query: fit.predict(query, level=90), "level must be"),
        (lambda fit, query: fit.predict(query, level=np.nan), "level must be"),
        (lambda fit, query: fit.predict(query, level=[0.5, 1]), "level must be"),
        (lambda fit, query: fit.predict(query, level=[]), "level must be"),
        (lambda fit, query: fit.sample(query, kind="linear"), "'response', 'mean'"),
        (lambda fit, query: fit.select_rows(query, count=0), "count must be"),
        (lambda fit, query: fit.coef(ids=[0], tasks=query), "not both"),
        (lambda fit, query: fit.coef(level=1), "level must be"),
        (lambda fit, query: fit.predict(query, kind="means"), "'response', 'mean'"),
        (lambda fit, query: fit.sample(query, draws=0), "draws must be"),
        (lambda fit, query: fit.coef(ids=[777]), "no task 777"),
        (lambda fit, query: fit.log_density(query.drop(columns="r")), "'r'"),
    ],
)
def test_bad_options_are_named(fit, rows, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit, rows[1])


def test_ordinary_tasks_are_covered_and_raise_no_warning(fit):
    new = made_up.simulate_rows(range(1000, 1150), 40, seed=2)
    adapted, query = fit.adapt(new[new.order < 20]), new[new.order >= 20]
    assert compute_coverage(adapted.predict(query), query) == pytest.approx(0.9, abs=0.025)
    assert not adapted.adaptation().refit.any()


def test_barely_known_factors_stay_calibrated():
    fit = made_up.create_fit(features=40, jitter=5, paper=True)
    new = made_up.simulate_rows(range(1000, 1080), 50, seed=3, features=40)
    with warnings.catch_warnings(action="ignore", category=RefitWarning):
        adapted, query = fit.adapt(new[new.order < 20]), new[new.order >= 20]
    assert adapted.adaptation().efficiency.min() < 0.02
    assert compute_coverage(adapted.predict(query), query) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(("slopes", "sd"), [(2.0, 0.5), (0.0, 0.01), (0.0, 20.0)])
def test_a_task_unlike_any_other_approaches_its_own_least_squares(fit, slopes, sd):
    new = made_up.simulate_rows(["odd"], 5200, seed=4, slopes=slopes * np.arange(5.0), sd=sd)
    support, query = new[:5000], new[5000:]
    with pytest.warns(RefitWarning, match="'odd'"):
        adapted = fit.adapt(support)
    assert adapted.adaptation().refit.all()
    x = np.column_stack([np.ones(5000), support[FEATURES]])
    own, error = np.linalg.lstsq(x, support.r)[0], sd / 5000**0.5
    assert np.abs(adapted.coef(ids=["odd"])["mean"] - own).max() < (0.5 if slopes else 2) * error
    prediction = adapted.predict(query)
    np.testing.assert_allclose(prediction.upper - prediction.lower, 2 * stats.norm.ppf(0.95) * sd, rtol=0.05)


def test_memory_does_not_grow_with_draws_times_rows(fit):
    query = made_up.simulate_rows(["long"], 8000, seed=5)
    tracemalloc.start()
    fit.predict(query)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 256 * 8


def test_task_likelihoods_and_draws_agree_with_prediction(fit, rows):
    row = rows[1].iloc[[0]]
    added = fit.adapt(row).task_store.added.take(np.array([100]))
    draws, scale = thin_draws(fit.posterior.draws), fit.encoder.response_scale
    marginal = np.exp(compute_task_log_likelihood(draws, added)).mean()
    assert np.log(marginal / scale) == pytest.approx(
        fit.log_density(row)[0], abs=3e-3
    )  # Outlier classes are screened.
    beta, sigma = sample_tasks(draws, fit.task_store.trained.take(np.arange(2)))
    matrix, offset = fit.encoder.compute_coefficient_map()
    table = fit.coef(ids=[0, 1], draws=1000)
    error = ((beta @ matrix.T + offset).mean(axis=0).ravel() - table["mean"]) / table.sd
    assert sigma.shape == (256, 2)
    assert error.abs().max() < 4 / 256**0.5


def test_separate_sample_calls_are_independent_and_reproducible(fit, rows):
    query, count = rows[1], 4000
    for other in (query.iloc[[1]], query.iloc[[0]].assign(task=777)):
        first, second = (fit.sample(row, draws=count)[:, 0] for row in (query.iloc[[0]], other))
        assert abs(np.corrcoef(first, second)[0, 1]) < 4 / count**0.5
    np.testing.assert_array_equal(fit.sample(query), fit.sample(pl.from_pandas(query)))
    assert not np.array_equal(fit.sample(query), fit.sample(query, seed=1))


def test_adapted_tasks_keep_their_dependence_through_the_shared_parameters():
    fit = made_up.create_fit(jitter=0.001)
    fit.posterior.draws["A1"] *= 0.1
    fit.posterior.draws["W"][..., 1:3, 0] = np.random.default_rng(0).normal(0, 0.3, (2, 128, 2))
    new = made_up.simulate_rows([500, 501], 3, seed=6, slopes=np.zeros(5))
    query = new[new.order == 0].assign(x0=4.0, x1=0.0, x2=0.0, x3=0.0)
    adapted = fit.adapt(new[new.order > 0])
    assert adapted.adaptation().efficiency.max() < 0.95
    samples = adapted.sample(query, draws=4000, kind="mean")
    expected = adapted.predict(query, kind="mean")
    assert np.abs((samples.mean(axis=0) - expected["mean"]) / expected.sd).max() < 4 / 4000**0.5
    assert np.corrcoef(samples.T)[0, 1] > 0.8  # The shared slope holds about 95% of the variance.


def test_several_levels_give_what_each_gives_alone(fit, rows):
    query = rows[1]
    actual = fit.predict(query, level=[0.5, 0.95])
    assert list(actual) == ["mean", "sd", "lower_0.5", "upper_0.5", "lower_0.95", "upper_0.95"]
    np.testing.assert_allclose(actual.iloc[:, :4], fit.predict(query, level=0.5), atol=2e-3)
    np.testing.assert_allclose(actual.iloc[:, 4:], fit.predict(query, level=0.95).iloc[:, 2:], atol=2e-3)
    np.testing.assert_allclose(fit.cdf(query.assign(r=actual["upper_0.5"])), 0.75, atol=1e-3)


def test_is_known_marks_the_rows_of_tasks_that_the_fit_holds(fit, rows):
    support, query = rows
    np.testing.assert_array_equal(fit.is_known(query[["task"]]), query.task == 3)
    np.testing.assert_array_equal(
        fit.adapt(support[support.task == 501]).is_known(query), query.task.isin([3, 501])
    )


def test_coef_of_a_new_task_comes_from_its_features(fit, rows):
    query = rows[1]
    table = fit.coef(tasks=query[["task", "y"]])
    assert list(table.task[::5]) == [500, 501, 502, 3]
    assert_frame_equal(table[15:].reset_index(drop=True), fit.coef(ids=[3]))
    line = table["mean"][0] + query[FEATURES][:6].to_numpy() @ table["mean"][1:5].to_numpy()
    np.testing.assert_allclose(fit.predict(query[:6])["mean"], line)


def test_the_representations_state_the_choices_and_escape_names():
    rows = made_up.simulate_rows(range(6), 5, 0).rename(columns={"r": "<b>r</b>"})
    encoder = Encoder.learn(MetaTensor("<b>r</b>", "task", FEATURES, ["y"]), rows)
    fit = made_up.assemble_fit(encoder, rows, made_up.simulate_draws())
    for text in ("30 rows in 6 tasks", "gaussian family", "rank at most 2", "a noise variance for each task"):
        assert text in repr(fit) and text in fit._repr_html_()
    assert "<b>" not in fit._repr_html_() and "&lt;b&gt;r" in fit._repr_html_()
