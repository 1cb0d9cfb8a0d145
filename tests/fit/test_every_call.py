"""Every public call, on sampled fits with all the terms."""

import io
from dataclasses import replace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from family_cases import simulate_response
from term_cases import ALL_TERMS, simulate_panel

import bayes_metatensor as bmt
from bayes_metatensor.families import FAMILIES

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings(
    "ignore::bayes_metatensor.ConvergenceWarning", "ignore::bayes_metatensor.RefitWarning"
)
QUICK_FAMILIES = ("negative_binomial",)


@pytest.fixture(
    scope="module",
    params=[
        name if name in QUICK_FAMILIES else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES
    ],
)
def case(request):
    """A fit, its training rows, and the rows of four new tasks in one unseen school."""
    rows = simulate_panel(0, task_count=36, row_count=28)
    columns = simulate_response(request.param, 0.4 * rows["r"].to_numpy(), np.random.default_rng(0))
    rows, is_new = rows.assign(**columns), rows["task"] >= 32
    model = replace(ALL_TERMS, family=request.param, **{role: role for role in columns.keys() - {"r"}})
    return (
        model.fit(rows[~is_new], chains=2, warmup=100, draws=100, progress=False),
        rows[~is_new],
        rows[is_new],
    )


def test_adapting_improves_the_score_and_the_calls_describe_one_distribution(case):
    fit, _, new = case
    adapted, query = fit.adapt(new[new.t % 2 == 0]), new[new.t % 2 == 1]
    assert adapted.log_density(query).mean() > fit.log_density(query).mean()
    prediction, samples, at_most = adapted.predict(query), adapted.sample(query), adapted.cdf(query)[1]
    assert (
        np.isfinite(prediction).all(axis=None)
        and query.r.between(prediction.lower, prediction.upper).mean() > 0.8
    )
    assert (abs(samples.mean(axis=0) - prediction["mean"]) < 0.25 * prediction.sd).all()
    np.testing.assert_allclose((samples <= query.r.to_numpy()).mean(axis=0), at_most, atol=0.08)
    assert adapted.select_rows(query, 2).task.value_counts().tolist() == [2] * 4
    assert adapted.coef(ids=[32]).feature.tolist() == ["(intercept)", "x", "t", "s"]


def test_effects_recover_the_truth_and_every_report_renders(case):
    fit, rows, _ = case
    table = fit.summarize_effects().set_index(["kind", "feature"]).sort_index()
    for key, expected in {("mean", "s"): 0.2, ("group_sd", "rater"): 0.4 * rows.rater_effect.std()}.items():
        assert abs(table.loc[key, "mean"].item() - expected) < 4 * table.loc[key, "sd"].item(), key
    assert "group_sd" in repr(fit) and "group_effect" in str(fit.diagnose()) and fit.check_residuals().checks
    tree = fit.to_datatree(rows[:30], task_draws=True, draws=4)
    assert np.isfinite(tree.log_likelihood["task_mean"]).all() and tree.posterior.sizes["group"] == 3
    for figure in (
        fit.plot.effects(),
        fit.plot.curve("s", [0]),
        fit.plot.trajectory(rows[:28]),
        fit.plot.calibration(rows[:56]),
    ):
        figure.draw_without_rendering()
        plt.close(figure)
    with pytest.raises(ValueError, match="Gaussian and linear"):
        fit.compare_bounds()


@pytest.mark.parametrize("shared_only", [False, True])
def test_a_loaded_fit_is_the_same(case, shared_only):
    (fit, _, new), stream = case, io.BytesIO()
    query = new[:9].assign(rater=99)
    fit.save(stream, shared_only=shared_only)
    loaded = bmt.load(io.BytesIO(stream.getvalue()))
    np.testing.assert_allclose(loaded.predict(query), fit.predict(query))
    assert (
        loaded.posterior.draws["group_effect"].size
        == (not shared_only) * fit.posterior.draws["group_effect"].size
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bernoulli", "poisson", "negative_binomial"])
def test_extreme_tasks_give_sensible_results(family):
    """All-zero tasks, beside complete separation or counts in the millions."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(32), 16)
    x = rng.normal(size=len(task))
    mean = 1.0 * (x > 0) if family == "bernoulli" else np.exp(0.5 * task + 0.3 * x)
    mean[task < 3] = 0
    rows = dict(task=task, x=x, r=mean if family == "bernoulli" else rng.poisson(mean))
    prediction = (
        bmt.MetaTensor("r", "task", ["x"], family=family).fit(rows, draws=200, progress=False).predict(rows)
    )
    assert np.isfinite(prediction).all(axis=None) and prediction["mean"][task < 3].mean() < 0.15
    assert np.median(abs(prediction["mean"] - mean)[mean > 0] / mean[mean > 0]) < 0.1


@pytest.mark.slow
def test_one_wrong_support_row_barely_moves_a_student_t_fit():
    rows, roles = bmt.datasets.simulate(d1=2, d2=1, rank=1, tasks=84, rows=16).frame()
    fit = bmt.MetaTensor(**roles, family="student_t").fit(rows[rows.task < 64], draws=200, progress=False)
    new = rows[rows.task >= 64]
    support, query = new[new.order < 5], new[new.order >= 5]
    clean = fit.adapt(support).predict(query)
    moved = fit.adapt(support.assign(response=support.response + 20 * (support.order == 0))).predict(query)
    distance = (((moved["mean"] - clean["mean"]) / clean.sd) ** 2).groupby(query.task).mean() ** 0.5
    assert distance.quantile(0.9) < 1 and distance.median() < 0.5
