"""Data as users bring it, through fit, adapt and predict."""

import numpy as np
import pandas as pd
import pytest
from data.frames_for_tests import FORMS, IDS, ROLES, drop_task_features, make_rows, replace_ids
from numpy.testing import assert_allclose, assert_array_equal

import bayes_metatensor as bmt

# Runs this short need not converge.
pytestmark = pytest.mark.filterwarnings(
    "ignore::bayes_metatensor.RefitWarning", "ignore::bayes_metatensor.ConvergenceWarning"
)

MODEL = bmt.MetaTensor(**ROLES, rank=2)
ROWS, NEW = make_rows(), make_rows(seed=1, tasks=3, first_id=50)
SUPPORT, QUERY = NEW.groupby("school").head(8), pd.concat([NEW.groupby("school").tail(3), ROWS[::40]])


def fit_model(method, rows, tasks=None, model=MODEL):
    options = dict(chains=2, warmup=50, draws=50) if method == "gibbs" else {}
    return model.fit(rows, tasks, method=method, progress=False, **options)


def stack_summary(frame):
    return np.column_stack([np.asarray(frame[name]) for name in ("mean", "sd", "lower", "upper")])


@pytest.fixture(scope="module", params=["moments", "regression", "gibbs"])
def fit(request):
    return fit_model(request.param, ROWS)


@pytest.fixture(scope="module")
def expected(fit):
    result = stack_summary(fit.adapt(SUPPORT).predict(QUERY))
    assert np.isfinite(result).all()
    return result


@pytest.mark.parametrize("form", ["polars enum", "task table"])
def test_shuffled_training_rows_in_another_form_give_the_same_fit(fit, expected, form):
    other = fit_model(fit.method, *FORMS[form](ROWS.sample(frac=1, random_state=0)))
    assert_array_equal(stack_summary(other.adapt(SUPPORT).predict(QUERY)), expected)


def test_support_and_query_in_any_form_and_order_give_the_same_answer(fit, expected):
    rng = np.random.default_rng(0)
    for name, form in FORMS.items():
        order = rng.permutation(len(QUERY))
        adapted = fit.adapt(*form(SUPPORT.sample(frac=1, random_state=rng)))
        assert_allclose(
            stack_summary(adapted.predict(*form(QUERY.iloc[order]))), expected[order], 1e-7, err_msg=name
        )


def test_queries_of_any_length_need_no_response_and_no_known_features(fit, expected):
    adapted = fit.adapt(SUPPORT)
    for query in (drop_task_features(QUERY).drop(columns="score"), QUERY.assign(score="?")):
        assert_array_equal(stack_summary(adapted.predict(query)), expected)
    assert adapted.predict(QUERY).index.equals(QUERY.index)
    assert_allclose(stack_summary(adapted.predict(QUERY[:1])), expected[:1], 1e-7)
    assert adapted.predict(QUERY[:0]).shape == (0, 4) and adapted.log_density(QUERY[:0]).shape == (0,)
    assert_allclose(
        stack_summary(adapted.adapt(SUPPORT[:0]).predict(ROWS[::-1]))[::-40][:3], expected[9:12], 1e-7
    )


@pytest.mark.filterwarnings("ignore::bayes_metatensor.NoIntervalWarning")
def test_an_unknown_id_gets_no_other_tasks_effect(fit):
    row = ROWS[:1]
    means = [fit.predict(row.assign(school=label))["mean"][0] for label in (0, 12, -1, 0.5, "x", 2**40)]
    assert len(set(means[1:])) == 1 and means[0] != means[1]


def test_rows_are_not_counted_twice_by_accident(fit):
    with pytest.raises(ValueError, match="new_rows=True"):
        fit.adapt(ROWS[:3])
    with pytest.raises(ValueError, match="new_rows=True"):
        fit.adapt(SUPPORT).adapt(*FORMS["polars"](SUPPORT))
    once, twice = (
        f.predict(ROWS[:1], kind="mean")["sd"][0] for f in (fit, fit.adapt(ROWS[:12], new_rows=True))
    )
    assert twice < once


@pytest.mark.parametrize("kind", IDS)
def test_ids_of_every_kind_give_the_same_answer_after_saving(kind, tmp_path):
    clean = fit_model("moments", ROWS).adapt(SUPPORT)
    fit_model("moments", replace_ids(ROWS, kind)).adapt(replace_ids(SUPPORT, kind)).save(tmp_path / "fit.nc")
    loaded = bmt.load(tmp_path / "fit.nc")
    assert_allclose(loaded.predict(replace_ids(drop_task_features(QUERY), kind)), clean.predict(QUERY), 1e-12)
    assert_allclose(loaded.coef(ids=[IDS[kind](51)])["mean"], clean.coef(ids=[51])["mean"], 1e-12)
    with pytest.raises(ValueError, match="count twice"):
        loaded.adapt(replace_ids(SUPPORT, kind))


@pytest.mark.parametrize("method", ["moments", "regression"])
def test_other_units_change_only_the_units(method):
    def convert(rows):
        return rows.assign(score=rows["score"] * 1e6 - 3e7, age=rows["age"] + 1e4, size=rows["size"] / 1e3)

    plain = fit_model(method, ROWS).adapt(SUPPORT).predict(QUERY)
    other = fit_model(method, convert(ROWS)).adapt(convert(SUPPORT)).predict(convert(QUERY))
    assert_allclose(
        (stack_summary(other) + np.array([3e7, 0, 3e7, 3e7])) / 1e6, stack_summary(plain), atol=1e-4
    )


def simulate_degenerate_rows(seed):
    """Constant, repeated and collinear columns, a level never observed, one long task and many of one row."""
    rng = np.random.default_rng(seed)
    task = np.r_[np.zeros(200, int), np.repeat([1, 2, 3], 8), np.arange(4, 12)]
    a, b, noise = rng.normal(size=(3, len(task)))
    level = pd.Categorical(rng.choice(["p", "q"], len(task)), ["p", "q", "never"])
    columns = dict(
        a=a, copy=a, b=b, total=a + b, flat=3.0, level=level, same=1.0, size=task % 3, twice=task % 3 * 2
    )
    rows = pd.DataFrame(dict(columns, t=task, r=2 * a + 0.1 * noise))
    return rows, bmt.MetaTensor("r", "t", list(columns)[:6], list(columns)[6:], rank=30)


@pytest.mark.parametrize("method", ["moments", "regression", "gibbs"])
def test_degenerate_designs_are_fitted_sensibly(method):
    (rows, model), query = simulate_degenerate_rows(0), simulate_degenerate_rows(1)[0][:200]
    fit = fit_model(method, rows, model=model)
    actual = fit.predict(query)
    assert np.sqrt(np.mean((actual["mean"] - query["r"]) ** 2)) < 0.12
    assert query["r"].between(actual["lower"], actual["upper"]).mean() > 0.9 - 4 * np.sqrt(2 * 0.09 / 200)
    if method == "gibbs":
        known, never = (fit.predict(query[:1].assign(level=v), kind="mean")["sd"][0] for v in ("p", "never"))
        assert never > 2 * known


@pytest.mark.filterwarnings("ignore::bayes_metatensor.NoIntervalWarning")
@pytest.mark.parametrize("method", ["moments", "regression"])
@pytest.mark.parametrize(("size", "features"), [(1, 3), (3, 25), (5, 0)])
def test_single_rows_more_features_than_rows_and_no_features(method, size, features):
    values = np.random.default_rng(0).normal(size=(4 * size, features + 1))
    rows = pd.DataFrame(values).rename(columns=str).assign(t=np.repeat(range(4), size))
    fit = fit_model(method, rows, model=bmt.MetaTensor("0", "t", list(rows)[1:-1]))
    assert np.mean((fit.predict(rows)["mean"] - rows["0"]) ** 2) < rows["0"].var()


@pytest.mark.parametrize("method", ["gibbs", "nuts", "regression", "moments"])
def test_faults_are_found_before_any_method_starts(method, monkeypatch):
    monkeypatch.setattr("bayes_metatensor.model.TaskStore", None)
    rows = ROWS.assign(size=ROWS["age"])
    with pytest.raises(ValueError, match="'size' varies within 12 tasks"):
        MODEL.fit(rows, method=method)
    with pytest.raises(ValueError, match="'size' varies within 12 tasks"):
        bmt.evaluate(MODEL, rows, methods=[method])
