from dataclasses import replace

import numpy as np
import pytest

import bayes_metatensor as bmt
from bayes_metatensor.data import compress_tasks
from bayes_metatensor.diagnostics import estimates
from bayes_metatensor.diagnostics.errors import sample_tensor_slice, standardize_truth
from bayes_metatensor.diagnostics.estimates import rebuild_rows
from bayes_metatensor.estimators import least_squares_risk, match_factors, sin_theta
from bayes_metatensor.prediction import sample_tasks, thin_draws


@pytest.fixture(scope="module")
def comparison(fit, rows, truth):
    return fit.compare_bounds(rows, truth=truth, shots=[6, 20])


def test_every_bounded_quantity_has_its_theorem(comparison):
    table = comparison.table
    assert set(table["theorem"]) == {"", "Theorem 1", "Lemma 1", "Theorem 3", "Theorem 4", "Theorem 5"}
    assert (table["rhat"] < 1.05).all() and (table["ess"] > 100).all()
    assert ((table["lower"] <= table["median"]) & (table["median"] <= table["upper"])).all()
    assert comparison.bounds["A1 span", "moments", 0].rate == pytest.approx((6 * 2 / (80 * 1280)) ** 0.5)
    # With 80 tasks and 4 task features, Theorem 3's failure probability is 80 exp(-4), above 1.
    assert comparison.bounds["A1 span", "moments", 0].applies is False
    assert "Theorem 1" in str(comparison) and "<table" in comparison._repr_html_()
    assert len(comparison.plot().axes) == 5


def test_actual_errors_are_those_of_the_point_fit(comparison, fit, point, rows, truth):
    batch, encoder = fit.encoder.encode(rows, response=True), fit.encoder
    # Least squares on exact responses carries the truth into the fit's units, by another route.
    A1 = np.linalg.lstsq(batch.x, truth.X @ truth.A1)[0]
    found = comparison.actual["A1 span", "regression", 0]
    assert found == pytest.approx(sin_theta(point.parameters.A1, A1), abs=1e-8)
    # The risk on a new task, by simulating its latent features.
    family, rng = encoder.family, np.random.default_rng(0)
    coefficients = (np.tile(truth.Y, (25, 1)) @ truth.A2 * rng.normal(size=(2000, 2))) @ truth.A1.T
    betas = np.linalg.lstsq(batch.x, (truth.X @ coefficients.T - family.center) / family.scale)[0].T
    gram, sigma = batch.x.T @ batch.x / len(rows), truth.sigma / family.scale
    risks = [least_squares_risk(point.parameters.A1, beta, sigma, 6, gram) for beta in betas]
    expected = pytest.approx(np.mean(risks), abs=4 * np.std(risks) / len(risks) ** 0.5)
    assert comparison.actual["excess risk", "regression", 6] == expected


def test_theorem_4_takes_the_frobenius_error_and_theorem_5_the_sine(fit, point, truth, monkeypatch):
    deltas = {}

    def record_delta(name):
        theorem = getattr(estimates, name)
        monkeypatch.setattr(
            estimates, name, lambda d, new: deltas.update({name: new.delta}) or theorem(d, new)
        )

    for name in ("theorem_4", "theorem_5"):
        record_delta(name)
    comparison = fit.compare_bounds(shots=[6], draws=10)
    sines = [np.median(comparison.draws[f"{name} span", "moments", 0]) for name in ("A1", "A2")]
    assert deltas["theorem_5"] == max(sines)
    true_values = standardize_truth(truth, fit.encoder, list(range(80)), fit.task_store.trained)
    true_factors = [true_values["A1"], true_values["A2"]]
    expected = max(match_factors([point.parameters.A1, point.parameters.A2], true_factors).errors)
    assert deltas["theorem_4"] == pytest.approx(expected, abs=0.15)


def test_the_conclusion_comes_first_and_agrees_with_the_table(comparison, fit, truth):
    conditions, vacuous, held_out = comparison.conclusion
    assert str(comparison).startswith(conditions) and "fail for Lemma 1" in conditions
    assert "Lemma 1" in vacuous and "Theorem 3" not in vacuous
    spans = comparison.table.query("quantity == 'A1 span' and theorem != ''")
    np.testing.assert_array_equal(spans["vacuous"] == "yes", spans["rate"] >= 1)
    assert "best by posterior" in held_out
    noise = (truth.sigma / fit.encoder.family.scale) ** 2
    errors = {name: values.mean() for name, values in comparison.held_out.items()}
    assert noise < errors["posterior"] < errors["regression"] < 1.6 * noise < errors["moments"]


def test_the_posterior_of_each_error_is_near_the_actual_one(comparison):
    for key, draws in comparison.draws.items():
        assert abs(draws.mean() - comparison.actual[key]) < 4 * draws.std(), key


def test_tensor_slices_follow_the_prior_when_the_coefficients_do(fit):
    """With beta from its prior, alpha given beta must have alpha's prior."""
    count, rng, y = 4000, np.random.default_rng(0), fit.task_store.trained.y[:1]
    one = thin_draws(fit.posterior.draws, 1)
    one |= {"A1": rng.normal(size=(1, 6, 3)), "A2": rng.normal(size=(1, 4, 3)), "m": np.array([[1.0, 0, -2]])}
    one |= {"nu": np.array([[0.5, 1, 2]]), "tau": np.full((1, 6), 0.7)}
    draws = {name: np.repeat(value, count, axis=0) for name, value in one.items()}
    beta = sample_tasks(draws, compress_tasks(np.empty((0, 6)), np.empty(0), np.empty(0, int), y))[0][:, 0]
    B = sample_tensor_slice(draws, y[0], beta, rng)
    np.testing.assert_allclose(B @ y[0], beta, atol=1e-10)
    outer = (one["A1"][0, :, None] * one["A2"][0, 1:]).reshape(-1, 3)
    alpha = np.linalg.lstsq(outer, (B - one["W"])[..., 1:].reshape(count, -1).T)[0]
    np.testing.assert_allclose(alpha.mean(axis=1), one["m"][0], atol=4 / count**0.5)
    np.testing.assert_allclose(np.cov(alpha), np.eye(3), atol=4 * (2 / count) ** 0.5)


def test_rebuilt_rows_keep_each_tasks_cross_products():
    rng, task = np.random.default_rng(0), np.repeat(np.arange(4), [1, 3, 4, 30])
    x, r = np.column_stack([np.ones(38), rng.normal(size=(38, 2))]), rng.normal(size=38)
    rebuilt = rebuild_rows(compress_tasks(x, r, task, np.ones((4, 1))), rng)
    np.testing.assert_allclose(rebuilt.x[:, 0], 1)
    for t in range(4):
        old, new = np.column_stack([x, r])[task == t], np.column_stack([rebuilt.x, rebuilt.r])[task == t]
        np.testing.assert_allclose(new.T @ new, old.T @ old, atol=1e-10)


def test_without_gates_rows_or_convergence_it_says_so(ungated):
    without_rows = replace(ungated, task_store=replace(ungated.task_store, retained=None))
    comparison = without_rows.compare_bounds(max_tasks=30)
    assert "A2 span" not in set(comparison.table["quantity"]) and "actual" not in comparison.table
    for phrase in ("no A2", "rebuilt", "not converged", "30 of the 80"):
        assert phrase in " ".join(comparison.notes)
    assert len(comparison.plot().axes) == 4


def test_wrong_inputs_are_named(fit, shared_only, rows):
    other = bmt.datasets.simulate(d1=5, d2=3, rank=2, tasks=80, seed=2)
    for options, pattern in [
        (dict(truth=other), "simulation whose"),
        (dict(rows=rows[1:]), "1,280 rows"),
        (dict(shots=[3, 10]), "at least 4"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            fit.compare_bounds(**options)
    with pytest.raises(ValueError, match="shared_only"):
        shared_only.compare_bounds()
