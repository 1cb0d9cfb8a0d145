"""The model's options, and point fits."""

import dataclasses

import made_up
import numpy as np
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import bayes_metatensor as bmt
from bayes_metatensor.estimators import meta_test

MODEL = made_up.create_model()
ROWS, NEW = made_up.simulate_rows(range(40), 20, seed=0), made_up.simulate_rows(["new"], 30, seed=1)
point_methods = pytest.mark.parametrize("method", ["moments", "regression"])


def test_a_model_is_a_value_that_prints_its_priors():
    model = dataclasses.replace(MODEL, features=["two  spaces " * 12], rank=3, priors=bmt.Priors(mean=0.25))
    assert eval(repr(model), vars(bmt)) == model
    assert all(name in repr(model) for name in vars(model.priors))
    assert len({model, dataclasses.replace(model), MODEL}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.rank = 2


@pytest.mark.parametrize("option", [{"rank": 0}, {"rank": 2.5}, {"structure": "Paper"}, {"priors": {}}])
def test_bad_model_options_are_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        dataclasses.replace(MODEL, **option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibs"}, "'gibbs', 'nuts', 'regression', 'moments'"),
        ({"chains": 0}, "chains"),
        ({"draws": 1e3}, "draws"),
        ({"seed": None}, "seed"),
        ({"init": "moment"}, "init"),
        ({"init": made_up.create_fit()}, "point fit"),
        ({"numpyro_model": print}, "method='nuts'"),
        ({"method": "moments", "draws": 100}, "takes no draws"),
    ],
)
def test_bad_fit_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        MODEL.fit(ROWS, **options)


@pytest.mark.parametrize(
    "option",
    [
        {"family": "poisson"},
        {"weights": "w"},
        {"shared_features": ["s"]},
        {"smooth": ["x0"]},
        {"groups": ["g"]},
        {"time": "order"},
    ],
)
def test_the_papers_model_refuses_families_and_terms(option):
    model, name = dataclasses.replace(MODEL, **option), next(iter(option))
    with pytest.raises(ValueError, match=f"structure='paper' .* {name}="):
        dataclasses.replace(model, structure="paper")
    with pytest.raises(ValueError, match=f"method='moments' .* {name}="):
        model.fit(ROWS, method="moments")


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(bmt.Priors)])
def test_the_papers_structure_refuses_the_priors_that_it_lacks(name):
    priors = bmt.Priors(**{name: False if name == "gated" else 0.123})
    if name in ("factors", "gate", "gate_slopes", "log_noise"):
        model = dataclasses.replace(MODEL, structure="paper", priors=priors)
        assert eval(repr(model), vars(bmt)) == model and "remainder" not in repr(model)
    else:
        with pytest.raises(ValueError, match=rf"Priors\.{name}\b"):
            dataclasses.replace(MODEL, structure="paper", priors=priors)


def test_shared_noise_needs_a_family_with_noise():
    with pytest.raises(ValueError, match="family='bernoulli' has no noise"):
        dataclasses.replace(MODEL, noise="shared").fit(ROWS.assign(r=ROWS.r > 0))


def test_a_point_fit_is_gaussian_and_has_no_priors(tmp_path):
    fit = dataclasses.replace(MODEL, priors=bmt.Priors(mean=9)).fit(
        ROWS.assign(r=ROWS.r > 0), method="moments"
    )
    fit.save(tmp_path / "fit.nc")
    assert fit.priors is None and bmt.load(tmp_path / "fit.nc").priors is None
    assert fit.encoder.family.name == "gaussian"


@point_methods
def test_a_point_fit_is_the_meta_test_on_the_raw_rows(method):
    fit = dataclasses.replace(MODEL, rank=2).fit(ROWS, method=method)
    adapted, batch = fit.adapt(NEW[:3]).adapt(NEW[3:20]), fit.encoder.encode(NEW, response=True)
    reference = meta_test(fit.parameters, batch.x[:20], batch.y[0], batch.r[:20])
    center, scale = fit.encoder.response_center, fit.encoder.response_scale
    for kind in ("mean", "response"):
        actual = adapted.predict(NEW, kind=kind)
        expected = [reference.predict(batch.x), *reference.interval(batch.x, kind=kind)]
        np.testing.assert_allclose(actual[["mean", "lower", "upper"]].T, center + scale * np.array(expected))
    t = stats.t(18, actual["mean"], (actual.upper - actual["mean"]) / stats.t.ppf(0.95, 18))
    np.testing.assert_allclose(actual.sd, t.std())
    np.testing.assert_allclose(adapted.log_density(NEW), t.logpdf(NEW.r))
    assert stats.kstest(t.cdf(adapted.sample(NEW, draws=4000))[:, -1], "uniform").pvalue > 1e-3


@point_methods
def test_a_point_fit_says_what_it_cannot_give(method):
    fit = dataclasses.replace(MODEL, rank=3).fit(ROWS, method=method).adapt(NEW[:2])
    with pytest.warns(bmt.NoIntervalWarning, match="30 of 30 rows"):
        actual = fit.predict(NEW)
    np.testing.assert_allclose(actual["mean"][:2], NEW.r[:2])
    assert actual[["sd", "lower", "upper"]].isna().all(axis=None)
    for call in (fit.log_density, fit.sample):
        with pytest.warns(bmt.NoIntervalWarning):
            assert np.isnan(call(NEW)).all()
    with pytest.raises(ValueError, match="no posterior"):
        fit.adaptation()


@point_methods
def test_a_point_fit_finds_the_rank_without_task_features_in_any_row_order(method):
    rows, model = (
        made_up.simulate_rows(range(100), 25, seed=2, sd=0.2),
        dataclasses.replace(MODEL, task_features=()),
    )
    fit = model.fit(rows, method=method)
    assert fit.parameters.A1.shape[1] >= 2
    assert np.mean((fit.predict(rows)["mean"] - rows.r) ** 2) < 0.06
    assert_frame_equal(model.fit(rows[::-1], method=method).coef(), fit.coef(), check_exact=True)


@point_methods
@pytest.mark.filterwarnings("ignore::bayes_metatensor.NoIntervalWarning")
@pytest.mark.parametrize(
    ("rows", "rank"), [(ROWS[::20], None), (ROWS.assign(x0=1.0, y=2.0), 50), (ROWS[19:21], None)]
)
def test_point_fits_of_degenerate_data(method, rows, rank):
    fit = dataclasses.replace(MODEL, rank=rank).fit(rows, method=method)
    assert np.mean((fit.predict(rows)["mean"] - rows.r) ** 2) < 0.5 * rows.r.var()
