"""Forecasts for any family from regressions that know none: the baselines and scikit-learn estimators."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayes_metatensor.data import Encoder, Roles
from bayes_metatensor.estimators.arrays import Sample
from bayes_metatensor.families import FAMILIES

from .baselines import BASELINES, BaselineOptions, TaskPredictor
from .forecasts import Forecast, Forecaster


@dataclass(frozen=True)
class RegressionProblem:
    """A model's data as a weighted linear regression.

    The target is the response, its logarithm for the lognormal family, or a count divided by its trials or
    exposure, which then weight the row. Shared features and the time column become the last features.

    Attributes
    ----------
    roles
        The model's columns, with its family resolved.
    encoder
        Standardises the target and the features.
    """

    roles: Roles
    encoder: Encoder

    @classmethod
    def learn(cls, roles: Roles, train: pd.DataFrame) -> Self:
        """Learn the scales from the training rows."""
        weights = roles.trials or roles.exposure or roles.weights
        linear = Roles(
            roles.response,
            roles.task,
            roles.row_features_and_time,
            roles.task_features,
            family="gaussian",
            weights=weights,
            time=False,
        )
        return cls(roles, Encoder.learn(linear, _transform_response(roles, train)))

    def encode(self, rows: pd.DataFrame) -> tuple[Sample, Float[np.ndarray, " row"]]:
        """The standardised rows, in the given order, and their weights."""
        batch = self.encoder.encode(_transform_response(self.roles, rows), response=True)
        assert batch.r is not None
        return Sample(batch.x, batch.y, batch.r, batch.task), batch.row_data.get(
            "weights", np.ones(len(rows))
        )

    def make_forecast(
        self,
        query: pd.DataFrame,
        location: np.ndarray,
        scale: np.ndarray,
        dof: np.ndarray | float,
        level: float,
    ) -> Forecast:
        """Turn a t distribution of the standardised target into a forecast of the response."""
        from scipy import stats

        location, scale = self.encoder.family.decode_response(location), self.encoder.response_scale * scale
        family, observed = FAMILIES[str(self.roles.family)], query[self.roles.response].to_numpy()
        if family.is_discrete:
            counts = self._match_count_distribution(_get_sizes(self.roles, query), location, scale)
            cdf = counts.cdf(observed - 1), counts.cdf(observed)
            mean = _get_sizes(self.roles, query) * self._clip_rate(location)
            lower, upper = counts.interval(level)
            return Forecast(mean, lower, upper, counts.logpmf(observed), cdf)
        target = stats.t(dof, location, scale)
        lower, upper = target.interval(level)
        if family.link == "identity":
            return Forecast(location, lower, upper, target.logpdf(observed), None)
        mean, logarithm = np.exp(location + np.nan_to_num(scale) ** 2 / 2), np.log(observed)
        return Forecast(mean, np.exp(lower), np.exp(upper), target.logpdf(logarithm) - logarithm, None)

    def _clip_rate(self, rate: np.ndarray) -> np.ndarray:
        """Keep a predicted rate inside its range, by a hundredth of the training mean's distance from it."""
        center = self.encoder.response_center
        is_probability = FAMILIES[str(self.roles.family)].link == "logit"
        return np.clip(rate, center / 100, 1 - (1 - center) / 100 if is_probability else np.inf)

    def _match_count_distribution(self, size: np.ndarray, rate: np.ndarray, rate_sd: np.ndarray) -> Any:
        """The beta-binomial or negative binomial with these moments, or else with the least variance."""
        from scipy import stats

        rate, variance = self._clip_rate(rate), (size * rate_sd) ** 2
        if FAMILIES[str(self.roles.family)].link == "logit":
            excess = variance / (size * rate * (1 - rate)) - 1
            concentration = 1 / np.clip(excess / np.maximum(size - 1, 1), 1e-6, 0.9) - 1
            return stats.betabinom(size.astype(int), rate * concentration, (1 - rate) * concentration)
        probability = np.minimum(size * rate / variance, 1 - 1e-6)
        return stats.nbinom(size * rate * probability / (1 - probability), probability)


def _get_sizes(roles: Roles, rows: pd.DataFrame) -> Float[np.ndarray, " row"]:
    name = roles.trials or roles.exposure
    return rows[name].to_numpy(float) if name else np.ones(len(rows))


def _transform_response(roles: Roles, rows: pd.DataFrame) -> pd.DataFrame:
    family, target = FAMILIES[str(roles.family)], rows[roles.response] / _get_sizes(roles, rows)
    return rows.assign(
        **{roles.response: np.log(target) if family.link == "log" and not family.is_discrete else target}
    )


def train_baseline(name: str, roles: Roles, rank: int | None, train: pd.DataFrame, seed: int) -> Forecaster:
    """Train one of `BASELINES`."""
    problem = RegressionProblem.learn(roles, train)
    varying_count = 1 + sum(len(problem.encoder.get_encoding(feature).names) for feature in roles.features)
    # The matrix methods build their own columns from unweighted rows.
    is_weighted = not name.startswith("matrix")
    sample, _ = _encode_weighted(problem, train, is_weighted)
    predictor = BASELINES[name](sample, BaselineOptions(rank, seed, varying_count))
    return partial(_forecast_with_baseline, problem, predictor, is_weighted)


def _encode_weighted(
    problem: RegressionProblem, rows: pd.DataFrame, is_weighted: bool
) -> tuple[Sample, np.ndarray]:
    sample, weights = problem.encode(rows)
    root = np.sqrt(weights) if is_weighted else np.ones(len(rows))
    return sample._replace(X=sample.X * root[:, None], R=sample.R * root), root


def _forecast_with_baseline(
    problem: RegressionProblem,
    predictor: TaskPredictor,
    is_weighted: bool,
    support: pd.DataFrame,
    query: pd.DataFrame,
    level: float,
) -> Forecast:
    sample, root = _encode_weighted(problem, pd.concat([query, support]), is_weighted)
    location, scale, dof = np.empty((3, len(query)))
    for t, rows in sample.groups().items():
        query_rows, support_rows = rows[rows < len(query)], rows[rows >= len(query)]
        result = predictor(sample.X[support_rows], sample.R[support_rows], sample.Y[t], sample.X[query_rows])
        location[query_rows], scale[query_rows], dof[query_rows] = result
    root = root[: len(query)]
    return problem.make_forecast(query, location / root, scale / root, dof, level)


def check_estimator(name: str, estimator: Any, family: str) -> None:
    """Refuse a scikit-learn classifier that cannot give the probability of this response."""
    from sklearn.base import is_classifier

    if is_classifier(estimator) and not (family == "bernoulli" and hasattr(estimator, "predict_proba")):
        raise ValueError(
            f"methods has the classifier {name!r}, which needs family='bernoulli' and a predict_proba "
            f"method; the family is {family!r}. Pass a regressor, or a classifier with probabilities."
        )


def train_estimator(estimator: Any, roles: Roles, train: pd.DataFrame, seed: int) -> Forecaster:
    """Prepare an estimator, which is fitted for each size of support. ``train`` is sorted by task."""
    return partial(_forecast_with_estimator, estimator, RegressionProblem.learn(roles, train), train, seed)


def _forecast_with_estimator(
    estimator: Any,
    problem: RegressionProblem,
    train: pd.DataFrame,
    seed: int,
    support: pd.DataFrame,
    query: pd.DataFrame,
    level: float,
) -> Forecast:
    """Fit one pooled model, with the mean target of a task's support as a further column."""
    (sample, weights), encoder = problem.encode(train), problem.encoder
    held_out, held_out_weights = problem.encode(pd.concat([query, support]))
    shots, is_query = len(support) // len(held_out.Y), np.arange(len(held_out.R)) < len(query)
    support_sum = np.bincount(held_out.task, held_out.R * ~is_query)
    features = _build_feature_frame(encoder, sample, _compute_training_support_means(sample, shots))
    query_features = _build_feature_frame(encoder, held_out, support_sum[held_out.task] / max(shots, 1))
    target = _transform_response(problem.roles, train)[problem.roles.response].to_numpy()

    def fit_and_predict(is_training: np.ndarray, rows: pd.DataFrame) -> np.ndarray:
        prediction = _fit_and_predict(estimator, features[is_training], target[is_training], rows, seed)
        return (prediction - encoder.response_center) / encoder.response_scale

    location = fit_and_predict(np.ones(len(train), bool), query_features[is_query])
    variance = 1.0  # A Bernoulli forecast is its mean.
    if problem.roles.family != "bernoulli":
        is_validation = np.random.default_rng(seed).permutation(len(sample.Y))[sample.task] % 5 == 0
        error = fit_and_predict(~is_validation, features[is_validation]) - sample.R[is_validation]
        variance = np.mean(weights[is_validation] * error**2)
    return problem.make_forecast(
        query, location, np.sqrt(variance / held_out_weights[is_query]), np.inf, level
    )


def _compute_training_support_means(sample: Sample, shots: int) -> Float[np.ndarray, " row"]:
    """For each row, the mean target of its task's first ``shots`` rows other than itself."""
    count = np.bincount(sample.task)
    index = np.arange(len(sample.task)) - (np.cumsum(count) - count)[sample.task]
    first, with_next = (
        np.bincount(sample.task, sample.R * (index < n))[sample.task] for n in (shots, shots + 1)
    )
    total = np.where(index < shots, with_next - sample.R, first)
    return total / np.clip(count[sample.task] - 1, 1, max(shots, 1))


def _build_feature_frame(encoder: Encoder, sample: Sample, support_mean: np.ndarray) -> pd.DataFrame:
    values = np.column_stack([sample.X[:, 1:], sample.Y[sample.task, 1:], support_mean])
    return pd.DataFrame(values, columns=[*encoder.x_names[1:], *encoder.y_names[1:], "(support mean)"])


def _fit_and_predict(
    estimator: Any, features: pd.DataFrame, target: np.ndarray, query: pd.DataFrame, seed: int
) -> np.ndarray:
    from sklearn.base import clone, is_classifier

    model = clone(estimator)
    unseeded = (
        key for key, value in model.get_params().items() if key.endswith("random_state") and value is None
    )
    model.set_params(**dict.fromkeys(unseeded, seed))
    if is_classifier(model):
        return model.fit(features, target.astype(int)).predict_proba(query)[:, 1]
    return np.ravel(model.fit(features, target).predict(query))
