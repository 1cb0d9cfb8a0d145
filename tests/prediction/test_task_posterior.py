"""The mixture over draws, classes and noise, against a dense grid; and the linearisation against it."""

import made_up
import numpy as np
import pandas as pd
import pytest
from family_cases import simulate_response
from scipy import optimize, stats
from scipy.special import logsumexp

from bayes_metatensor import MetaTensor
from bayes_metatensor.models.task_prior import compute_task_prior
from bayes_metatensor.prediction import linearized, thin_draws
from bayes_metatensor.prediction.classes import list_task_classes


def integrate_densely(fit, rows, query, may_scale_tau=False):
    """Log masses, means and variances of the query's response, by (draw, class, noise variance)."""
    batch, z = fit.encoder.encode(rows, response=True), fit.encoder.encode(query, response=False)
    draws, x, v = thin_draws(fit.posterior.draws), batch.x, np.exp(np.arange(-21, 9, 0.1))
    prior, z, result = compute_task_prior(draws, z.y), z.x[0], []
    for s, (probability, scale, dof, tau_scale) in (
        (s, task_class)
        for s in range(len(draws["sigma"]))
        for task_class in zip(*list_task_classes(True, len(x) - x.shape[1], may_scale_tau), strict=True)
    ):
        dof = draws["eta"][s] if np.isnan(dof) else dof
        log_prior = stats.invgamma.logpdf(v, dof / 2, scale=dof * scale * prior.noise[s, 0] / 2)
        sigma = prior.loadings[s] * prior.variance[s] @ prior.loadings[s].T + np.diag(
            tau_scale**2 * draws["tau"][s] ** 2
        )
        mean = prior.mean[s] + np.outer(np.sqrt(v) - draws["sigma"][s], draws["delta"][s])
        precision, residual = np.linalg.inv(sigma) + x.T @ x / v[:, None, None], batch.r - mean @ x.T
        covariance = np.linalg.inv(precision)
        shift = np.matvec(covariance, residual @ x / v[:, None])
        deviance = len(x) * np.log(2 * np.pi * v) + np.linalg.slogdet(sigma @ precision)[1]
        deviance += np.square(residual - shift @ x.T).sum(axis=1) / v
        deviance += np.vecdot(shift, shift @ np.linalg.inv(sigma))
        log_mass = np.log(probability * 0.1 * v) + log_prior - deviance / 2
        result.append([log_mass, (mean + shift) @ z, covariance @ z @ z + v])
    return np.transpose(result, (1, 0, 2)).reshape(3, len(draws["sigma"]), -1)


@pytest.mark.parametrize(
    ("task", "row_count", "sd"),
    [(500, 0, 0.5), (500, 3, 0.5), (500, 15, 0.5), (500, 8, 2), (500, 20, 0.005), (1, 0, 0.5), (1, 4, 1)],
)
def test_predictions_match_the_dense_mixture(task, row_count, sd):
    training = made_up.simulate_rows(range(10), 8, 0, 2)
    fit = made_up.create_fit(training, 2, shape=(2, 2), jitter=0.001, coupling=0.2, dof=8.0)
    new = made_up.simulate_rows([task], row_count + 1, 1, 2, sd=sd).assign(y=training.y[8])
    trained, support, query = training[training.task == task], new[1:], new[:1]
    log_mass, mean, variance = integrate_densely(fit, pd.concat([trained, support]), query, row_count > 0)
    log_mass -= logsumexp(integrate_densely(fit, trained, query)[0], axis=1, keepdims=True)
    weight, family = np.exp(log_mass - logsumexp(log_mass)).ravel(), fit.encoder.family
    components = stats.norm(family.decode_response(mean.ravel()), family.scale * np.sqrt(variance.ravel()))

    adapted = fit.adapt(support)
    for level in (0.5, 0.9, 0.999):
        lower, upper = (
            optimize.brentq(lambda q, p=p: weight @ components.cdf(q) - p, -1e3, 1e3)
            for p in ((1 - level) / 2, (1 + level) / 2)
        )
        actual = adapted.predict(query, level=level)[["mean", "lower", "upper"]].iloc[0]
        np.testing.assert_allclose(
            actual, [weight @ components.mean(), lower, upper], atol=0.005 * (upper - lower)
        )
        expected = logsumexp(components.logpdf(upper), b=weight)
        assert adapted.log_density(query.assign(r=upper))[0] == pytest.approx(expected, abs=0.02)


@pytest.fixture
def linearized_row_counts(monkeypatch):
    """The number of query rows in each linearised block so far."""
    row_counts, original = [], linearized.LinearizedTasks.compute_predictor

    def record_rows(self, x, *arguments):
        row_counts.append(len(x))
        return original(self, x, *arguments)

    monkeypatch.setattr(linearized.LinearizedTasks, "compute_predictor", record_rows)
    return row_counts


def simulate_ragged_rows():
    rows, rng = made_up.simulate_rows(range(400), 12, 0), np.random.default_rng(0)
    rows = rows[rows.order <= rows.task % 12]
    return rows.assign(school=rows.task // 20, item=rng.integers(6, size=len(rows)))


def assert_linearization_is_accurate(fit, query, row_counts, kind="response"):
    def predict_all():
        return fit.predict(query, kind=kind), fit.coef(ids=range(36))[["mean", "sd"]], fit.log_density(query)

    actual = predict_all()
    assert sum(row_counts) > 0.8 * sum(map(len, actual))
    np.testing.assert_allclose(fit.predict(query[5:6], kind=kind), actual[0][5:6], rtol=1e-4)
    vars(fit)["_predictor"] = fit._predictor.replace_draw_count(64)
    expected = predict_all()
    # With 64 draws, the ends of an interval have a Monte Carlo error of 0.1 sd or more.
    for approximate, exact in zip(actual[:2], expected[:2], strict=True):
        assert (approximate - exact).div(exact.sd, axis=0).abs().max(axis=None) < 0.1
    np.testing.assert_allclose(actual[2], expected[2], atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    "options", [{}, dict(shared_features=["x2"], groups=["school"], weights="weight"), dict(groups=["item"])]
)
def test_linearized_predictions_match_those_by_draw(options, linearized_row_counts):
    rows, rng = simulate_ragged_rows(), np.random.default_rng(1)
    rows["weight"] = rng.uniform(1, 2, len(rows))
    rows.loc[rows.task == 11, "r"] *= 0.01
    rows.loc[rows.task == 23, "r"] += 9 * rows.x3
    model = MetaTensor("r", "task", ["x0", "x1", "x3"], ["y"], **options)
    fit = made_up.create_term_fit(model, rows, jitter=0.02, shape=(2, 32), dof=8.0)
    query = rows[rows.task < 36]
    query = query.assign(r=query.r * rng.uniform(0.5, 1.5, len(query)), x0=query.x0 + 0.5)
    assert_linearization_is_accurate(fit, query, linearized_row_counts)


@pytest.mark.parametrize("options", [{}, dict(shared_features=["x2"], groups=["item"])])
@pytest.mark.parametrize("family", ["bernoulli", "binomial", "poisson", "negative_binomial"])
def test_linearized_discrete_predictions_match_those_by_draw(family, options, linearized_row_counts):
    rows = simulate_ragged_rows()
    columns = simulate_response(family, rows.r.to_numpy() / 2, np.random.default_rng(1))
    rows, roles = rows.assign(**columns), {name: name for name in columns.keys() - {"r"}}
    rows.loc[rows.task == 11, "r"] = 0
    model = MetaTensor("r", "task", ["x0", "x1", "x3"], ["y"], family=family, **roles, **options)
    fit = made_up.create_term_fit(model, rows, jitter=0.01, shape=(2, 32))
    query = rows[rows.task < 36].eval("x0 = x0 + 0.5")
    counts = fit.predict(query)[["lower", "upper"]]
    linearized_row_counts.clear()
    assert_linearization_is_accurate(fit, query, linearized_row_counts, kind="mean")
    assert (counts == fit.predict(query)[["lower", "upper"]]).mean(axis=None) > 0.97


def test_linearization_keeps_the_precision_of_huge_counts(linearized_row_counts):
    rows = simulate_ragged_rows()
    rows["r"] = np.random.default_rng(1).poisson(1e9 * np.exp(rows.task % 3 / 4 + rows.x0 / 5))
    model = MetaTensor("r", "task", ["x0", "x1", "x3"], ["y"], family="poisson")
    fit = made_up.create_term_fit(model, rows, jitter=0.01, shape=(2, 32))
    assert_linearization_is_accurate(fit, rows[rows.task < 36], linearized_row_counts, kind="mean")


def test_equal_rounded_responses_do_not_give_a_task_unbounded_precision():
    training = made_up.simulate_rows(range(30), 20, 0)
    fit = made_up.create_fit(training.assign(r=(3 * training.r).round()))
    support = made_up.simulate_rows([500], 12, 1).assign(r=0.0)
    fit.posterior.draws["tau"] *= 10
    assert fit.encoder.response_resolution > 0
    prediction = fit.adapt(support).predict(support)
    assert prediction.sd.between((3 / 12 / 15) ** 0.5, 0.6).all()
