import pickle
from dataclasses import replace

import arviz_plots as azp
import arviz_stats as azs
import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import bayes_metatensor as bmt
from bayes_metatensor.data import KnownTasks
from bayes_metatensor.diagnostics import datatree
from bayes_metatensor.models.task_prior import compute_task_prior
from bayes_metatensor.prediction import classes, thin_draws

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")


@pytest.fixture(scope="module")
def tree(fit, rows):
    return fit.to_datatree(rows[::-1], task_draws=True, prior=True, draws=48)


def test_the_default_is_light_and_labelled(fit, monkeypatch):
    monkeypatch.setattr(datatree, "compute_task_log_likelihood", None)
    tree = fit.to_datatree()
    assert set(tree.children) == {
        "posterior",
        "log_likelihood",
        "log_prior",
        "observed_data",
        "constant_data",
    }
    assert "task" not in tree.posterior.dims and "log_likelihood" in repr(tree)
    assert tree.posterior["A1"].dims == ("chain", "draw", "feature", "component")
    assert tuple(tree.posterior["feature"].to_numpy()) == fit.encoder.x_names
    assert tree.posterior["sigma"].mean() == pytest.approx(0.5, abs=0.04)


def test_fixed_parameters_and_absent_tasks_are_left_out(ungated, shared_only):
    assert not {"A2", "m"} & set(ungated.to_datatree().posterior.data_vars)
    tree = shared_only.to_datatree()
    assert set(tree.children) == {"posterior", "log_prior"} and "A2" in tree.posterior
    with pytest.raises(ValueError, match="shared_only"):
        shared_only.to_datatree(task_draws=True)


def test_task_draws_and_predictions_are_in_the_users_units(tree, fit, rows):
    count, coef, predicted = 4 * 48, fit.coef(), fit.predict(rows[::-1])
    np.testing.assert_allclose(tree.observed_data["response"], rows["$\\r$"][::-1])
    np.testing.assert_array_equal(tree.observed_data["row_task"], rows["task"][::-1])
    for draws, exact in ((tree.posterior["coef"], coef), (tree.posterior_predictive["response"], predicted)):
        draws = draws.to_numpy().reshape(count, -1)
        z = (draws.mean(axis=0) - exact["mean"]) / exact["sd"] * count**0.5
        assert np.abs(z).max() < 5.5
        assert np.mean(draws.std(axis=0) / exact["sd"]) == pytest.approx(1, abs=0.03)


def test_screening_the_outlier_classes_leaves_the_coefficients_unchanged(fit, monkeypatch, tmp_path):
    screened = fit.coef()
    fit.save(tmp_path / "fit.nc")
    monkeypatch.setattr(classes, "MAX_SCREENED_PROBABILITY", -1.0)
    exact = bmt.load(tmp_path / "fit.nc").coef()
    assert 0 < np.max(abs(screened["mean"] - exact["mean"]) / exact["sd"]) < 0.05
    np.testing.assert_allclose(screened["sd"], exact["sd"], rtol=0.05)


def test_the_prior_is_the_models(tree, fit):
    log_noise = 2 * np.log(tree.prior["sigma"].to_numpy().ravel() / fit.encoder.family.scale)
    assert stats.kstest(log_noise / fit.priors.log_noise, "norm").pvalue > 1e-3
    assert np.isfinite(tree.prior_predictive["response"]).all()


def test_log_likelihood_is_a_tasks_dense_marginal_density(fit, rows):
    """With one noise variance for all tasks, and no outlier tasks, a task's rows are jointly normal."""
    draws = {name: value.copy() for name, value in fit.posterior.draws.items()}
    draws["eta"][:], draws["gamma"][:], draws["delta"][:] = np.inf, 0, 0
    tree = replace(fit, parameters=replace(fit.posterior, draws=draws)).to_datatree(draws=1)
    own, family = rows[rows["task"] == 7], fit.encoder.family
    batch = fit.encoder.encode(own, response=True)
    prior = compute_task_prior(thin_draws(draws, 1), batch.y)
    mean, loadings, variance, idiosyncratic, noise = (np.squeeze(value) for value in prior[:5])
    x = batch.x * family.scale
    covariance = x @ (loadings * variance @ loadings.T + np.diag(idiosyncratic)) @ x.T
    covariance += noise * family.scale**2 * np.eye(len(x))
    expected = stats.multivariate_normal.logpdf(own["$\\r$"], x @ mean + family.center, covariance)
    assert tree.log_likelihood["task_mean"].sel(chain=0, draw=0, task=7).item() == pytest.approx(
        expected, abs=1e-4
    )


def test_task_sd_replaces_tau(tree, fit, truth):
    assert "tau" not in tree.posterior
    sd = tree.posterior["task_sd"].sel(coefficient=["x1", "x2", "x3", "x4"])
    expected = np.sqrt(truth.A1[1:] ** 2 @ np.mean((truth.Y @ truth.A2) ** 2, axis=0))
    assert (abs(sd.mean(["chain", "draw"]) - expected) < 4 * sd.std(["chain", "draw"])).all()
    assert azs.rhat(fit.to_datatree(), var_names="task_sd").to_dataset()["task_sd"].max() < 1.02


def test_log_prior_is_the_density_of_the_top_level_sites(tree, fit):
    log_noise = 2 * np.log(tree.posterior["sigma"] / fit.encoder.family.scale)
    np.testing.assert_allclose(
        tree.log_prior["log_noise"], stats.norm.logpdf(log_noise, 0, fit.priors.log_noise)
    )
    m = fit.posterior.draws["m"][0, 0]
    assert tree.log_prior["m"][0, 0].item() == pytest.approx(
        stats.norm.logpdf(m, 0, fit.priors.latent_mean).sum()
    )
    sensitivity = azs.psense_summary(tree, var_names=["sigma"])
    assert 0 < sensitivity["prior"].item() < sensitivity["likelihood"].item()


def test_a_changed_model_gets_no_built_in_prior(fit):
    posterior = replace(fit.posterior, info=fit.posterior.info | {"custom_model": True})
    changed = replace(fit, parameters=posterior)
    assert "log_prior" not in changed.to_datatree(draws=4).children
    with pytest.raises(ValueError, match="numpyro_model"):
        changed.to_datatree(prior=True)


def test_leave_one_task_out_functions_agree_with_direct_calculations(fit, rows):
    tree = fit.to_datatree(rows[:5], draws=100)
    observed = rows.groupby("task")["$\\r$"].mean().to_numpy()
    np.testing.assert_allclose(tree.observed_data["task_mean"], observed, atol=1e-8)
    log_likelihood = np.reshape(tree.log_likelihood["task_mean"].to_numpy(), (400, 80))
    weights = special.softmax(-log_likelihood, axis=0)
    result = azs.loo(tree, pointwise=True)
    is_reliable = result.pareto_k.to_numpy() < 0.5
    elpd = special.logsumexp(log_likelihood, b=weights, axis=0)
    np.testing.assert_allclose(result.elpd_i[is_reliable], elpd[is_reliable], atol=0.05)

    predicted = tree.posterior_predictive["task_mean"].to_numpy().reshape(400, 80)
    pit = azs.loo_pit(tree, var_names="task_mean")["task_mean"].to_numpy()
    np.testing.assert_allclose(
        pit[is_reliable], np.sum(weights * (predicted < observed), 0)[is_reliable], atol=0.03
    )
    assert stats.kstest(pit, "uniform").pvalue > 0.01
    rmse = np.sqrt(np.mean((np.sum(weights * predicted, axis=0) - observed) ** 2))
    assert azs.loo_metrics(tree, round_to=4).mean == pytest.approx(rmse, rel=0.02)
    # A new task with the same design has the same distribution.
    new_means = fit.sample(rows.assign(task=rows["task"] + 1000), draws=400).reshape(400, 80, 16).mean(axis=2)
    assert np.mean(predicted.std(axis=0) / new_means.std(axis=0)) == pytest.approx(1, abs=0.05)
    azp.plot_loo_pit(tree, var_names=["task_mean"], backend="matplotlib")
    with pytest.raises(KeyError, match="response"):  # Rows have no log likelihood of their own.
        azs.loo_pit(tree, var_names="response")


def test_compare_warns_about_fits_of_different_rows(fit, ungated, rows):
    trees = {"first": fit.to_datatree(draws=20), "same rows": ungated.to_datatree(draws=20)}
    assert trees["first"].observed_data.identical(trees["same rows"].observed_data)
    other_store = type(fit.task_store).learn(fit.encoder.encode(rows[1:], response=True))
    with pytest.warns(UserWarning, match="same observed data"):
        azs.compare(trees | {"other rows": replace(fit, task_store=other_store).to_datatree(draws=20)})


@pytest.mark.parametrize(
    ("first", "step", "kind"),
    [(2**63 - 40, 1, "u"), (2**64 - 80, 1, "u"), (-(2**63), 2**57, "i"), (-1, 2**57, "U"), (2**100, 1, "U")],
)
def test_large_integer_ids_stay_distinct_through_netcdf(fit, first, step, kind, tmp_path):
    ids = [first + step * index for index in range(80)]
    store = replace(fit.task_store, known=KnownTasks(ids, fit.task_store.known.y))
    tree = replace(fit, task_store=store).to_datatree(draws=2)
    assert tree.log_likelihood["task"].dtype.kind == kind
    tree.constant_data.to_dataset().to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    with xr.open_dataset(tmp_path / "tree.nc") as loaded:
        assert list(map(int, loaded["task"].to_numpy())) == ids


def test_lazy_variables_behave_as_arrays(fit):
    lazy, expected = (fit.to_datatree(draws=3).log_likelihood["task_mean"] for _ in range(2))
    expected = expected.copy(data=expected.to_numpy())
    operations = [
        lambda a: pickle.loads(pickle.dumps(a)),
        lambda a: a.copy(deep=True).isel(task=[3, 1], chain=0),
        lambda a: (-a).stack(sample=["chain", "draw"]).max("sample"),
        lambda a: xr.concat([a, a], "chain").where(a.mean() < a.max()).transpose().astype("f4"),
    ]
    for operation in operations:
        xr.testing.assert_identical(operation(lazy), operation(expected))


def test_arviz_reads_it(tree, ungated, tmp_path):
    summary = azs.summary(tree, var_names=["sigma", "A1"], ci_prob=0.9, ci_kind="eti", round_to=3)
    assert len(summary) == 1 + 6 * 2 and np.isfinite(summary["r_hat"].astype(float)).all()
    assert azs.loo(tree, pointwise=True).elpd_i.sizes == {"task": 80}
    assert azs.compare({"shuffled": ungated.to_datatree(), "true": tree}).index[0] == "true"
    for plot in (azp.plot_trace, azp.plot_rank, azp.plot_forest):
        plot(tree, var_names=["sigma", "nu"], backend="matplotlib").savefig(tmp_path / "plot.png", dpi=20)
    azp.plot_ppc_dist(tree, num_samples=5, backend="matplotlib").savefig(tmp_path / "plot.png", dpi=20)
    tree.to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")


def test_adapted_tasks_are_not_part_of_it(fit, rows):
    new = rows[rows["task"] == 0].assign(task=1000)
    adapted = fit.adapt(new)
    assert adapted.to_datatree(draws=4).identical(fit.to_datatree(draws=4))
    with pytest.raises(ValueError, match="1000 was not in training"):
        adapted.to_datatree(new)
