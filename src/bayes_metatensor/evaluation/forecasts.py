"""Predictions in the form that is scored, and their scores."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayes_metatensor.fit import Fit, NoIntervalWarning, RefitWarning


class Forecast(NamedTuple):
    """Each query row's predictive distribution, summarised at its observed response.

    Attributes
    ----------
    mean, lower, upper
        The mean and central interval. The interval is NaN where the method has none.
    log_density
        The log density, or the log probability of a count.
    cdf
        ``P(R < r)`` and ``P(R <= r)`` for a discrete response, otherwise None.
    """

    mean: Float[np.ndarray, " row"]
    lower: Float[np.ndarray, " row"]
    upper: Float[np.ndarray, " row"]
    log_density: Float[np.ndarray, " row"]
    cdf: tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]] | None


# From support rows, query rows and the interval's probability.
type Forecaster = Callable[[pd.DataFrame, pd.DataFrame, float], Forecast]


def forecast_with_fit(fit: Fit, support: pd.DataFrame, query: pd.DataFrame, level: float) -> Forecast:
    """Adapt ``fit`` to ``support``, and predict ``query``."""
    with warnings.catch_warnings():
        # Both advise on calls that the user did not make, and the scores show what they would say.
        warnings.simplefilter("ignore", RefitWarning)
        warnings.simplefilter("ignore", NoIntervalWarning)
        adapted = fit.adapt(support)
        mean, lower, upper = adapted.predict(query, level=level)[["mean", "lower", "upper"]].to_numpy().T
        cdf = adapted.cdf(query) if fit.encoder.family.is_discrete else None
        return Forecast(mean, lower, upper, adapted.log_density(query), cdf)


def compute_row_scores(forecast: Forecast, observed: Float[np.ndarray, " row"], level: float) -> pd.DataFrame:
    """Score each row. All scores but the squared error are NaN where a row has no interval."""
    has_interval = np.isfinite(forecast.upper - forecast.lower)
    if forecast.cdf is None:
        coverage = (forecast.lower <= observed) & (observed <= forecast.upper)
    else:
        coverage = compute_rank_coverage(*forecast.cdf, level)
    scores = {
        "mse": (forecast.mean - observed) ** 2,
        "log_score": np.where(has_interval, forecast.log_density, np.nan),
        "coverage": np.where(has_interval, coverage, np.nan),
        "width": np.where(has_interval, forecast.upper - forecast.lower, np.nan),
        "with_interval": has_interval,
    }
    return pd.DataFrame(scores)


def compute_rank_coverage(below: np.ndarray, at_most: np.ndarray, level: float) -> np.ndarray:
    """The probability that a rank uniform on ``[below, at_most]`` lies in the central ``level``.

    An interval of whole counts covers more than its level. This randomised rank covers exactly the level when
    the forecast is calibrated, and integrating over it adds no noise (Czado, Gneiting and Held 2009).
    """
    low, high = (1 - level) / 2, (1 + level) / 2
    overlap = np.clip(at_most, low, high) - np.clip(below, low, high)
    is_inside = ((low <= below) & (below <= high)).astype(float)
    return np.divide(overlap, at_most - below, out=is_inside, where=at_most > below)
