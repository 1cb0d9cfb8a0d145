"""One task's posterior, as a mixture over the shared draws, the prior's classes and the noise variance."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from bayes_metatensor.data.tasks import take_rows
from bayes_metatensor.prediction.classes import ClassPosterior
from bayes_metatensor.prediction.noise import normalize_log_weights
from bayes_metatensor.prediction.protocols import Draws, LinearPredictor, RowData
from bayes_metatensor.prediction.task_model import ModelStructure, Normal, TaskModel
from bayes_metatensor.prediction.task_store import Task
from bayes_metatensor.prediction.weighting import compute_retention, truncate_weights
from bayes_metatensor.threads import raise_if_cancelled

ROW_CHUNK_SIZE = 50  # A chunk's arrays stay in the cache, and memory does not grow with draws times rows.


@dataclass(frozen=True)
class TaskPosterior:
    """A task conditioned under each draw, and the draws' importance weights.

    Attributes
    ----------
    relative_ess
        The effective number of draws under the raw weights, as a fraction of the draws.
    """

    classes: ClassPosterior
    draw_weight: Float[np.ndarray, " draw"]
    relative_ess: float

    @classmethod
    def condition(
        cls, structure: ModelStructure, draws: Draws, task: Task, nested_effect: Normal | None = None
    ) -> Self:
        """Condition on the task's rows, and weight each draw by the likelihood of those not in training."""

        def condition_and_weight(retention: float) -> tuple[ClassPosterior, Float[np.ndarray, " draw"]]:
            model = TaskModel(structure, draws, task.y, task.rows, nested_effect, retention)
            classes = ClassPosterior(model, task.has_added_rows)
            if not task.has_added_rows:
                return classes, np.full(model.draw_count, 1 / model.draw_count)
            log_weight = classes.log_likelihood
            if task.trained.count:
                model = TaskModel(structure, draws, task.y, task.trained, nested_effect, retention)
                log_weight = log_weight - ClassPosterior(model).log_likelihood
            return classes, normalize_log_weights(log_weight)[0]

        classes, weight = condition_and_weight(1.0)
        relative_ess = 1 / (len(weight) * weight @ weight) if task.has_added_rows else 1.0
        if relative_ess < 1 / 8:
            classes, weight = condition_and_weight(compute_retention(weight))
        if task.has_added_rows:
            classes.set_draw_weights(weight := truncate_weights(weight))
        return cls(classes, weight, float(relative_ess))

    @property
    def outlier_probability(self) -> float:
        """The posterior probability of the classes other than the typical one."""
        return float(self.draw_weight @ self.classes.probability[:, 1:].sum(axis=1))

    @property
    def needs_refit(self) -> bool:
        """Whether the task's rows would move the shared parameters further than weights can follow."""
        return self.relative_ess < 0.05 or self.outlier_probability > 0.5

    def iterate_predictors(
        self, x: Float[np.ndarray, "row d1"], row_data: RowData, tail: float
    ) -> Iterator[tuple[slice, LinearPredictor]]:
        """The linear predictor of chunks of query rows, accurate for tail probabilities down to ``tail``."""
        model, batches = self.classes.model, self.classes.batches
        for start in range(0, len(x), ROW_CHUNK_SIZE):
            raise_if_cancelled()
            rows = slice(start, start + ROW_CHUNK_SIZE)
            chunk_data = take_rows(row_data, rows)
            design, parts = model.build_design(x[rows], chunk_data), []
            for (conditioned, draw, _), pair_weight in zip(batches, self.classes.pair_weights, strict=True):
                probability, mean, variance, noise = design.compute_moments(conditioned, draw, tail)
                weight = pair_weight[:, None] * probability
                # The omitted components hold at most a thousandth of the tail probability.
                kept = np.nonzero(weight > max(1e-3 * tail / weight.size, 1e-200))
                parts.append((weight[kept], mean[kept], variance[kept], noise[kept], draw[kept[0]]))
            weight, mean, variance, noise, draw = (
                parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
            )
            parameters = {name: model.draws[name][draw] for name in model.structure.family.parameter_names}
            mean, variance = np.ascontiguousarray(mean.T), np.ascontiguousarray(variance.T)
            yield rows, LinearPredictor(weight / weight.sum(), mean, variance, noise, parameters, chunk_data)
