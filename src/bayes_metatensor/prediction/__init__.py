"""Conditioning on a task's rows, and the predictive distribution that follows. Nothing here imports JAX."""

from bayes_metatensor.prediction.draws import (
    ThinnedDraws,
    compute_task_log_likelihood,
    sample_linear_predictor,
    sample_tasks,
    thin_draws,
)
from bayes_metatensor.prediction.point import NoIntervalWarning, PointEstimate, PointPredictor
from bayes_metatensor.prediction.posterior import PosteriorPredictor
from bayes_metatensor.prediction.predictor import Predictor
from bayes_metatensor.prediction.task_store import TaskStore

__all__ = [
    "NoIntervalWarning",
    "PointEstimate",
    "PointPredictor",
    "PosteriorPredictor",
    "Predictor",
    "TaskStore",
    "ThinnedDraws",
    "compute_task_log_likelihood",
    "sample_linear_predictor",
    "sample_tasks",
    "thin_draws",
]
