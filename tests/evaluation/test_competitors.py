"""Baselines and scikit-learn estimators in `evaluate`, for every family."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC

import bayes_metatensor as bmt
from bayes_metatensor.evaluation.forecasts import compute_rank_coverage

OPTIONS = dict(shots=[0, 5], folds=2, progress=False)


def simulate_family(family):
    """A model, rows with effects small enough to be nearly linear, and their true distribution."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(100), 25)
    x, size = rng.normal(size=len(task)), rng.integers(5, 30, len(task))
    eta = 0.15 * x
    truth, roles = {
        "gaussian": (stats.norm(eta, size**-0.5), dict(weights="size")),
        "lognormal": (stats.lognorm(0.5, scale=np.exp(3 + eta)), {}),
        "bernoulli": (stats.bernoulli(expit(3 * eta - 0.5)), {}),
        "binomial": (stats.binom(size, expit(3 * eta - 0.5)), dict(trials="size")),
        "poisson": (stats.poisson(size * np.exp(eta - 1)), dict(exposure="size")),
    }[family]
    rows = pd.DataFrame(dict(t=task, x=x, size=size, r=truth.rvs(len(task), random_state=rng)))
    return bmt.MetaTensor("r", "t", ["x"], family=family, **roles), rows, truth


@pytest.mark.parametrize("family", ["gaussian", "lognormal", "bernoulli", "binomial", "poisson"])
def test_competitors_are_calibrated_and_score_near_the_true_distribution(family):
    model, rows, truth = simulate_family(family)
    estimator = LogisticRegression() if family == "bernoulli" else LinearRegression()
    scores = bmt.evaluate(model, rows, methods=["mixed_model", "pooled_ridge", estimator], **OPTIONS).scores
    expected = (truth.logpmf if hasattr(truth.dist, "pmf") else truth.logpdf)(rows["r"]).mean()
    assert (abs(scores["log_score"] - expected) < 3 * scores["log_score_se"]).all()
    # A competitor matches only two moments of a count, which may cost it a point of coverage.
    assert (abs(scores["coverage"] - 0.9) < 0.01 + 4 * scores["coverage_se"]).all()
    assert (abs(scores["mse"] - ((truth.mean() - rows["r"]) ** 2).mean()) < 3 * scores["mse_se"]).all()


def test_rank_coverage_of_a_true_distribution_is_exactly_the_level():
    counts, truth = np.arange(60), stats.poisson(0.3)
    coverage = compute_rank_coverage(truth.cdf(counts - 1), truth.cdf(counts), 0.8)
    assert_allclose(truth.pmf(counts) @ coverage, 0.8)


def test_an_estimator_learns_from_the_support_as_theory_says():
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(300), 15)
    rows = {"t": task, "r": 3 * rng.normal(size=300)[task] + rng.normal(size=len(task))}
    scores = bmt.evaluate(bmt.MetaTensor("r", "t"), rows, methods=[LinearRegression()], **OPTIONS).scores
    assert (abs(scores["mse"] - [10, 1 + 1 / (5 + 1 / 9)]) < 3 * scores["mse_se"]).all()


def test_estimators_are_named_seeded_and_left_unfitted():
    model, rows, _ = simulate_family("gaussian")
    trees = ExtraTreesRegressor(2)
    first, second = (
        bmt.evaluate(model, rows[:300], methods=[trees, ("$deep$", trees)], **OPTIONS).scores
        for _ in range(2)
    )
    assert first["method"].unique().tolist() == ["ExtraTreesRegressor", "$deep$"] and first.equals(second)
    assert trees.random_state is None and not hasattr(trees, "estimators_")


@pytest.mark.parametrize(
    ("family", "methods", "message"),
    [
        ("gaussian", [LogisticRegression()], "classifier 'LogisticRegression'.*family is 'gaussian'"),
        ("bernoulli", [LinearSVC()], "predict_proba"),
        ("bernoulli", ["gibbs", "moments"], "method='moments' .* family='bernoulli'"),
        ("gaussian", [LinearRegression(), LinearRegression()], "two named 'LinearRegression'"),
        ("gaussian", [LinearRegression], "Unless it is a scikit-learn estimator"),
        ("gaussian", LinearRegression(), "methods must be a list"),
    ],
)
def test_unsuitable_methods_are_refused(family, methods, message):
    model, rows, _ = simulate_family(family)
    with pytest.raises(ValueError, match=message):
        bmt.evaluate(model, rows, methods=methods, **OPTIONS)
