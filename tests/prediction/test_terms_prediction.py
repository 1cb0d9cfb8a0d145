"""Every term at prediction, against one dense Gaussian over the rows of all tasks."""

from dataclasses import replace

import made_up
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayes_metatensor import MetaTensor
from bayes_metatensor.families import Gaussian
from bayes_metatensor.models.task_prior import compute_task_prior
from bayes_metatensor.prediction import compute_task_log_likelihood, sample_linear_predictor, thin_draws
from bayes_metatensor.terms import compute_offset, get_time_term

OPTIONS = {
    "shared": dict(shared_features=["price"], smooth=["x0", "y"], weights="weight"),
    "nested": dict(groups=["school", "room"]),
    "crossed": dict(groups=["item"], weights="weight"),
    "serial": dict(time="day", weights="weight"),
    "all": dict(shared_features=["price"], smooth=["x0"], groups=["school", "item"], time="day"),
}


class UnconjugatedGaussian(Gaussian):
    """Takes the path of the other families, on which the serial process joins the latent vector."""

    is_conjugate = False


def simulate_rows(ids, row_count, seed):
    rows, rng = made_up.simulate_rows(ids, row_count, seed, 2), np.random.default_rng(seed)
    return rows.assign(
        price=rng.normal(size=len(rows)),
        weight=rng.uniform(0.5, 2, len(rows)),
        day=rng.integers(60, size=len(rows)).astype(float),  # Unsorted, irregular and tied.
        item=rng.integers(5, size=len(rows)),
        school=rows.task // 4,
        room=rows.task // 2,
    )


@pytest.fixture(scope="module", params=[*OPTIONS, "not conjugate"])
def case(request):
    """A fit whose draws are all equal, the rows that it holds, and query rows."""
    model = MetaTensor("r", "task", ["x0", "x1"], ["y"], **OPTIONS.get(request.param, OPTIONS["all"]))
    training, new = simulate_rows(range(12), 60, 0), simulate_rows([20, 21, 22, 23, 24], 14, 1)
    fit = made_up.create_term_fit(model, training)
    if request.param == "not conjugate":
        fit = replace(
            fit, encoder=replace(fit.encoder, family=UnconjugatedGaussian(**vars(fit.encoder.family)))
        )
    known = simulate_rows([0], 14, 2).assign(y=training.y[0])
    new = pd.concat([new, known], ignore_index=True)
    new.loc[(new.task == 20) & (new.order % 3 == 0), "item"] = 77  # Its support teaches it this unseen level.
    new.loc[new.order == 13, "item"] = 78  # No support has this one.
    new.loc[new.order.isin([1, 12]), "day"] += 60 + 10 * new.order
    new.loc[new.order == 11, "day"] = -30.0
    support, query = new[(new.order < 9) & (new.task < 23)], new[new.order >= 9]
    return fit.adapt(support), pd.concat([training[training.task == 0], support]), query


def compute_dense_prior(fit, rows):
    """The mean and covariance of the rows' linear predictor, the noise variances, and the responses."""
    batch, draws = fit.encoder.encode(rows, response=True), thin_draws(fit.posterior.draws, 1)
    x, data, prior = batch.x, batch.row_data, compute_task_prior(draws, batch.y[batch.task])
    mean = np.vecdot(x, prior.mean[0]) + compute_offset(draws, x[:, 0], data).ravel()
    scores, noise = x @ prior.loadings[0] * np.sqrt(prior.variance[0]), draws["sigma"][0] ** 2
    covariance = scores @ scores.T + x * draws["tau"] ** 2 @ x.T
    if term := get_time_term(fit.encoder.terms):
        assert term.is_serial
        lag = np.abs(np.subtract.outer(data["time"], data["time"]))
        covariance += noise * draws["serial_ratio"] ** 2 * np.exp(-lag / draws["serial_range"])
        second_moment = prior.mean[0] ** 2 + prior.variance[0] @ prior.loadings[0].T ** 2 + draws["tau"] ** 2
        hinges = term.encode_extrapolation(data["time"])
        covariance += term.compute_extrapolation_variance(second_moment)[:, None] * hinges @ hinges.T
    covariance *= np.equal.outer(batch.task, batch.task)
    for grouping, codes in enumerate(data.get("levels", x[:, :0]).T):
        covariance += draws["group_sd"][0, grouping] ** 2 * np.equal.outer(codes, codes) * (codes < 0)
    return mean, covariance, noise / data.get("weights", np.ones(len(x))), batch.r


def compute_dense_posterior(fit, support, query):
    """The mean and covariance of the query's expected responses, and its noise, in the user's units."""
    mean, covariance, noise, r = compute_dense_prior(fit, pd.concat([support, query]))
    n, family = len(support), fit.encoder.family
    gain = np.linalg.solve(covariance[:n, :n] + np.diag(noise[:n]), covariance[:n, n:]).T
    return (
        family.decode_response(mean[n:] + gain @ (r - mean)[:n]),
        family.scale**2 * (covariance[n:, n:] - gain @ covariance[:n, n:]),
        family.scale**2 * noise[n:],
    )


def test_predictions_match_the_dense_posterior(case):
    fit, support, query = case
    mean, covariance, noise = compute_dense_posterior(fit, support, query)
    actual, sd = fit.predict(query, kind="mean"), np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((actual["mean"] - mean) / sd, 0, atol=2e-3)
    np.testing.assert_allclose(actual["sd"], sd, rtol=2e-3)
    response = stats.norm(mean, np.sqrt(sd**2 + noise))
    np.testing.assert_allclose(fit.predict(query)["upper"], response.ppf(0.95), atol=5e-3)
    np.testing.assert_allclose(fit.cdf(query)[0], response.cdf(query.r), atol=1e-3)
    observed = query.assign(r=response.ppf(0.8))
    np.testing.assert_allclose(fit.log_density(observed), response.logpdf(observed.r), atol=2e-3)


def test_samples_of_all_tasks_have_the_dense_covariance(case):
    fit, support, query = case
    mean, covariance, noise = compute_dense_posterior(fit, support, query)
    count, covariance = 8000, covariance + np.diag(noise)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (fit.sample(query, draws=count) - mean).T)
    assert np.abs(whitened.mean(axis=1)).max() < 4 / count**0.5
    assert np.abs(np.cov(whitened) - np.eye(len(query))).max() < 4 * (2 / count) ** 0.5


def test_a_row_does_not_depend_on_the_other_query_rows(case):
    fit, _, query = case
    np.testing.assert_allclose(fit.predict(query[::4]), fit.predict(query)[::4], rtol=1e-9)


def test_coefficients_are_a_line_through_the_predictions(case):
    fit, _, query = case
    table = fit.coef(ids=[0, 21]).set_index(["task", "feature"])
    assert list(table.loc[0].index) == ["(intercept)", "x0", "x1", *fit.encoder.roles.shared_features]
    row = query[query.task == 21][:1]
    for name in ("x1", *fit.encoder.roles.shared_features):
        difference = fit.predict(row.assign(**{name: row[name] + 1}))["mean"] - fit.predict(row)["mean"]
        assert difference.iloc[0] == pytest.approx(table.loc[(21, name), "mean"], abs=1e-6)
    if fit.encoder.roles.groups == ("school", "room"):
        origin = query.groupby("task").head(1).assign(x0=0.0, x1=0.0)
        intercepts = fit.coef(tasks=origin).query("feature == '(intercept)'")
        np.testing.assert_allclose(intercepts.iloc[:, 2:], fit.predict(origin, kind="mean"), rtol=1e-6)


def test_training_tasks_have_the_dense_likelihood_and_posterior(case):
    fit, support, _ = case
    rows, tasks, draws = support[:60], fit.task_store.trained, thin_draws(fit.posterior.draws)
    mean, covariance, noise, r = compute_dense_prior(fit, rows)
    actual = compute_task_log_likelihood(draws, tasks.take(np.arange(1)), fit.encoder)
    np.testing.assert_allclose(
        actual, stats.multivariate_normal.logpdf(r, mean, covariance + np.diag(noise)), atol=1e-3
    )
    batch, many = (
        fit.encoder.encode(rows, response=True),
        {k: v.repeat(250, axis=0) for k, v in draws.items()},
    )
    eta = sample_linear_predictor(many, tasks, fit.encoder, batch.x, batch.task, batch.row_data).predictor
    mean, covariance, _ = compute_dense_posterior(fit, rows, rows)
    standardized = (fit.encoder.family.decode_response(eta) - mean) / np.sqrt(np.diag(covariance))
    assert np.abs(standardized.mean(axis=0)).max() < 4 / len(eta) ** 0.5
    assert np.abs(standardized.std(axis=0) - 1).max() < 4 / (2 * len(eta)) ** 0.5
