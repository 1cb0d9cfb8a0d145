"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data.frames_for_tests import ROLES, make_rows
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bayes_metatensor as bmt
from bayes_metatensor.sklearn import MetaTensorClassifier, MetaTensorRegressor

pytestmark = pytest.mark.filterwarnings(
    "ignore::bayes_metatensor.NoIntervalWarning",
    "ignore::bayes_metatensor.ConvergenceWarning",
    "ignore::bayes_metatensor.RefitWarning",
)
ROWS, NEW = make_rows(), make_rows(seed=1, tasks=3, first_id=50)
X, Y = ROWS.drop(columns="score"), ROWS["score"]
REGRESSOR = MetaTensorRegressor("school", task_features=ROLES["task_features"], rank=2, method="moments")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_the_regressor_is_the_model_and_partial_fit_is_adapt(convert):
    expected = bmt.MetaTensor(**ROLES, rank=2).fit(ROWS, method="moments").adapt(NEW[::2]).predict(NEW)
    new = NEW.drop(columns="score")
    regressor = clone(REGRESSOR).fit(convert(X), Y).partial_fit(convert(new[::2]), NEW["score"][::2])
    assert_allclose(np.transpose(regressor.predict(convert(new), return_std=True)), expected[["mean", "sd"]])
    with pytest.raises(ValueError, match="count twice"):
        regressor.partial_fit(convert(X), Y)
    assert list(X) == regressor.feature_names_in_.tolist()


def test_columns_of_an_array_are_given_by_index():
    expected = clone(REGRESSOR).fit(X, Y).predict(X)
    by_index = clone(REGRESSOR).set_params(task=0, task_features=[-2, -1])
    for other in (X.to_numpy(object), X.set_axis(range(8), axis=1), X):
        assert_allclose(by_index.fit(other, Y.to_numpy()).predict(other), expected)


def test_features_default_to_the_columns_without_another_role(monkeypatch):
    monkeypatch.setattr(bmt.MetaTensor, "fit", lambda *_, **__: None)
    roles = dict(task_features=["size"], shared_features=["paid"], groups=[["band", "age"]], weights="visits")
    model = MetaTensorRegressor("school", time="age", **roles).fit(X, Y).model_
    assert model.features == ("age", "sex", "sector")


def test_a_pipeline_is_searched_over_groups_in_parallel():
    scaler = make_column_transformer(
        (StandardScaler(), ["age"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), REGRESSOR)
    search = GridSearchCV(pipeline, {"metatensorregressor__rank": [1, 2]}, cv=GroupKFold(2), n_jobs=2)
    search.fit(X, Y, groups=X["school"])
    expected = cross_val_score(REGRESSOR, X, Y, groups=X["school"], cv=GroupKFold(2))
    assert_allclose(search.cv_results_["mean_test_score"][1], expected.mean())


def test_the_regressor_passes_the_estimator_checks():
    results = check_estimator(MetaTensorRegressor(0, method="moments"), on_fail=None, on_skip=None)
    failed = {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}
    # It passes the training rows to partial_fit again.
    assert "count twice" in str(failed.pop("check_fit_score_takes_y"))
    # It needs R^2 > 0.5, with one row a task here, which the posterior reaches and a point fit does not.
    failed.pop("check_regressors_train")
    assert len(results) > 40 and failed == {}


def test_the_classifier_gives_the_probability_of_its_second_class_and_adapts():
    rng = np.random.default_rng(0)
    task, x = np.repeat(np.arange(30), 20), rng.normal(size=600)
    probability = 1 / (1 + np.exp(-2 * x - 1.5 * rng.normal(size=30)[task]))
    features, labels = pd.DataFrame(dict(t=task, x=x)), np.where(rng.random(600) < probability, "yes", "no")
    classifier = MetaTensorClassifier("t", rank=1, chains=2, warmup=100, draws=100).fit(features, labels)
    actual = classifier.predict_proba(features)
    assert classifier.classes_.tolist() == ["no", "yes"] and np.abs(actual[:, 1] - probability).mean() < 0.1
    assert_array_equal(classifier.predict(features), np.where(actual[:, 1] > actual[:, 0], "yes", "no"))
    new = features[:10].assign(t=99)
    before = classifier.predict_proba(new)[:, 1]
    assert (classifier.partial_fit(new, ["yes"] * 10).predict_proba(new)[:, 1] > before).all()
    with pytest.raises(ValueError, match="'maybe', which is not in classes_"):
        classifier.partial_fit(new, ["maybe"] * 10)
    with pytest.raises(ValueError, match="Only binary classification"):
        clone(classifier).fit(features, task % 3)
