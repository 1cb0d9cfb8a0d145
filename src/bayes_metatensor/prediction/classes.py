"""A task's posterior over the classes of the task prior: the typical one, and the outliers."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_metatensor.models.task_prior import NOISE_COMPONENTS
from bayes_metatensor.prediction.noise import normalize_log_weights, sample_categories
from bayes_metatensor.prediction.protocols import ConditionedTask, LatentPrior
from bayes_metatensor.prediction.task_model import LatentSamples, TaskModel

# An outlier class is evaluated on this many draws, and on all of them if its probability then exceeds the
# limit. Through `delta`, a class of a few percent can hold half of a coefficient's variance.
SCREENING_DRAW_COUNT, MAX_SCREENED_PROBABILITY = 4, 0.01
# Hundreds of added rows can show that a task's slopes are unrelated to the others'. A refit would raise tau,
# which importance weights cannot do, so such a task may multiply its own. Fewer rows hardly notice this.
OUTLIER_PROBABILITY, OUTLIER_MULTIPLIER = 1e-5, 30.0


class TaskClasses(NamedTuple):
    """The prior's classes, the typical one first. ``dof`` is NaN where it is the draw's own."""

    probability: Float[np.ndarray, " task_class"]
    noise_scale: Float[np.ndarray, " task_class"]
    dof: Float[np.ndarray, " task_class"]
    tau_scale: Float[np.ndarray, " task_class"]

    def apply(
        self,
        prior: LatentPrior,
        tau_squared: Float[np.ndarray, "draw latent"],
        index: Int[np.ndarray, " draw"],
    ) -> LatentPrior:
        """The prior under the class at ``index``, for each draw."""
        added_variance = (self.tau_scale[index, None] ** 2 - 1) * tau_squared
        return replace(
            prior,
            idiosyncratic_variance=prior.idiosyncratic_variance + added_variance,
            noise=prior.noise * self.noise_scale[index],
            dof=np.where(np.isnan(self.dof[index]), prior.dof, self.dof[index]),
        )


def list_task_classes(
    has_task_noise: bool, surplus: int, may_scale_tau: bool, outlier_odds: float = 1.0
) -> TaskClasses:
    """The classes of a task with ``surplus`` more rows than ``d1``. `ModelStructure` has ``outlier_odds``."""
    weights = NOISE_COMPONENTS.compute_weights(np.asarray(surplus))
    weights[1:] *= outlier_odds
    weights /= weights.sum()
    components = np.column_stack([weights, NOISE_COMPONENTS.scale, NOISE_COMPONENTS.dof])[
        weights > 0
    ].tolist()
    components = components if has_task_noise else [(1.0, 1.0, np.nan)]
    rows = [
        (weight * (1 - may_scale_tau * OUTLIER_PROBABILITY), scale, dof, 1.0)
        for weight, scale, dof in components
    ]
    return TaskClasses(
        *np.transpose(rows + may_scale_tau * [(OUTLIER_PROBABILITY, 1.0, np.nan, OUTLIER_MULTIPLIER)])
    )


class ClassBatch(NamedTuple):
    """A task conditioned under pairs of a draw and a class."""

    conditioned: ConditionedTask
    draw: Int[np.ndarray, " pair"]
    task_class: Int[np.ndarray, " pair"]


class ClassPosterior:
    """A task conditioned under every draw, as a mixture over the classes.

    Outlier classes are improbable for most tasks, so they are first screened on a few draws. One that stays
    improbable is represented by those draws alone, with the same probability under every draw.
    """

    def __init__(self, model: TaskModel, has_added_rows: bool = False) -> None:
        self.model = model
        self._classes = list_task_classes(
            bool(np.isfinite(model.prior.dof).any()),
            model.row_count - model.feature_count,
            has_added_rows and bool(model.outlier_variance.any()),
            model.structure.outlier_odds,
        )
        self._all_draws = np.arange(model.draw_count)
        count = min(SCREENING_DRAW_COUNT, model.draw_count)
        self._screening_draws = (2 * np.arange(count) + 1) * model.draw_count // (2 * count)
        outliers = np.arange(1, len(self._classes.probability))
        first = self._condition_pairs(
            np.concatenate([self._all_draws, np.tile(self._screening_draws, len(outliers))]),
            np.concatenate([0 * self._all_draws, np.repeat(outliers, count)]),
        )
        self.batches = [first]

        log_joint = np.full((model.draw_count, len(outliers) + 1), -np.inf)
        log_joint[first.draw, first.task_class] = self._compute_log_joint(first)
        mean_probability = normalize_log_weights(log_joint[self._screening_draws])[0].mean(axis=0)
        self._is_major: Bool[np.ndarray, " task_class"] = mean_probability > MAX_SCREENED_PROBABILITY
        self._is_major[0] = True
        if len(major := outliers[self._is_major[1:]]):
            second = self._condition_pairs(
                np.tile(self._all_draws, len(major)), np.repeat(major, model.draw_count)
            )
            log_joint[second.draw, second.task_class] = self._compute_log_joint(second)
            self.batches.append(second)

        self._major_probability, log_total = normalize_log_weights(log_joint[:, self._is_major])
        log_total -= np.log(mean_probability[self._is_major].sum())
        self._screened = np.exp(log_joint - log_total[:, None])[self._screening_draws] * ~self._is_major
        self.log_likelihood = log_total + model.log_jacobian
        self.set_draw_weights(np.full(model.draw_count, 1 / model.draw_count))

    def set_draw_weights(self, weight: Float[np.ndarray, " draw"]) -> None:
        """Set the probability of each class under each draw, and the weights of each batch's pairs."""
        screened = self._screened * weight[self._screening_draws, None] * len(weight) / len(self._screened)
        screened /= max(2 * screened.sum(), 1)  # One draw of great weight must not outweigh all the others.
        self.probability = np.tile(screened.sum(axis=0), (len(weight), 1))
        self.probability[:, self._is_major] = (1 - screened.sum()) * self._major_probability
        joint = weight[:, None] * self.probability
        self.pair_weights = [joint[batch.draw, batch.task_class] for batch in self.batches]
        self.pair_weights[0][len(weight) :] = screened[:, 1:].T.ravel()

    def sample(self, draw: Int[np.ndarray, " sample"], rng: np.random.Generator) -> LatentSamples:
        """A class, and then a latent vector and a noise variance, under each listed draw."""
        task_class = sample_categories(self.probability[draw], rng)
        batches, index = list(self.batches), self._pair_index[draw, task_class]
        if (is_missing := index < 0).any():
            pairs, inverse = np.unique(
                np.stack([draw, task_class])[:, is_missing], axis=1, return_inverse=True
            )
            index[is_missing] = sum(len(batch.draw) for batch in batches) + inverse
            batches.append(self._condition_pairs(*pairs))
        latent, noise = np.empty((len(draw), self.model.prior.mean.shape[1])), np.empty(len(draw))
        for batch in batches:
            if (is_here := (index >= 0) & (index < len(batch.draw))).any():
                latent[is_here], noise[is_here] = batch.conditioned.sample(index[is_here], rng)
            index -= len(batch.draw)
        return LatentSamples(draw, latent, noise)

    @cached_property
    def _pair_index(self) -> Int[np.ndarray, "draw task_class"]:
        """Each pair's index in the concatenated batches, or -1."""
        index, start = np.full(self.probability.shape, -1), 0
        for batch in self.batches:
            index[batch.draw, batch.task_class] = start + np.arange(len(batch.draw))
            start += len(batch.draw)
        return index

    def _condition_pairs(
        self, draw: Int[np.ndarray, " pair"], task_class: Int[np.ndarray, " pair"]
    ) -> ClassBatch:
        model = self.model
        prior = self._classes.apply(model.prior.take(draw), model.outlier_variance[draw], task_class)
        return ClassBatch(model.condition(prior, draw), draw, task_class)

    def _compute_log_joint(self, batch: ClassBatch) -> Float[np.ndarray, " pair"]:
        log_prior = np.log(self._classes.probability)[batch.task_class]
        return log_prior + batch.conditioned.log_likelihood if self.model.row_count else log_prior
