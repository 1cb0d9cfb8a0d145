"""Prediction from posterior draws: task by task, importance-weighted where rows were added."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import EncodedRows
from bayes_metatensor.data.labels import format_count
from bayes_metatensor.data.tasks import take_rows
from bayes_metatensor.prediction.draws import DRAW_COUNT, ThinnedDraws, sample_level_normals
from bayes_metatensor.prediction.linearized import evaluate_linearized
from bayes_metatensor.prediction.mixture import NormalMixture
from bayes_metatensor.prediction.nested import NestedEffects
from bayes_metatensor.prediction.predictor import Predictor
from bayes_metatensor.prediction.protocols import Draws, LatentPrior, LinearPredictor
from bayes_metatensor.prediction.task_model import LatentSamples, Level, ModelStructure, Normal
from bayes_metatensor.prediction.task_posterior import TaskPosterior
from bayes_metatensor.prediction.task_store import split_by_task
from bayes_metatensor.prediction.weighting import couple_draws
from bayes_metatensor.terms import compute_offset
from bayes_metatensor.threads import map_in_threads

if TYPE_CHECKING:
    from bayes_metatensor.inference.posterior import Posterior


@dataclass(frozen=True, eq=False)
class PosteriorPredictor(Predictor):
    """The `Predictor` of a posterior.

    Attributes
    ----------
    draws
        The draws to average over.
    economizes
        Whether training tasks, whose draws carry no weights, may use fewer draws or a linearisation.
    """

    posterior: Posterior
    draws: ThinnedDraws
    economizes: bool = True

    @property
    def method(self) -> str:
        return str(self.posterior.info["method"])

    def get_posterior(self) -> Posterior:
        return self.posterior

    def describe(self) -> list[str]:
        info, (chain_count, length) = self.posterior.info, self.posterior.draws["sigma"].shape
        choices = [f"rank at most {self.posterior.draws['A1'].shape[-1]}"]
        if "components" in info:
            choices.append(f"{format_count(int(info['components']), 'component')} in use")
        if "gated" in info:
            choices.append("scaled by task features" if info["gated"] else "not scaled by task features")
        lines = [", ".join(choices)]
        if self.encoder.family.has_noise:
            is_shared = np.isinf(self.posterior.draws["eta"]).all()
            lines.append(
                "one noise variance for all tasks" if is_shared else "a noise variance for each task"
            )
        return [*lines, f"{format_count(chain_count, 'chain')} of {format_count(length, 'draw')}"]

    def summarize(
        self, batch: EncodedRows, probabilities: Sequence[float], kind: str
    ) -> Float[np.ndarray, "row statistic"]:
        def summarize_rows(_: np.ndarray, eta: LinearPredictor) -> np.ndarray:
            if kind == "linear":
                return NormalMixture(eta.weight, eta.mean, eta.variance).summarize(probabilities)
            return self.encoder.family.summarize(eta, np.array(probabilities), kind)

        tail = min(min(p, 1 - p) for p in probabilities)
        return self._evaluate_rows(batch, summarize_rows, 2 + len(probabilities), tail)

    def compute_log_density(self, batch: EncodedRows) -> Float[np.ndarray, " row"]:
        family, r = self.encoder.family, np.asarray(batch.r)
        return self._evaluate_rows(
            batch, lambda rows, eta: family.compute_log_density(eta, r[rows])[:, None], 1, 0
        )[:, 0]

    def compute_cdf(self, batch: EncodedRows) -> Float[np.ndarray, "row 2"]:
        family, r = self.encoder.family, np.asarray(batch.r)
        return self._evaluate_rows(
            batch, lambda rows, eta: np.column_stack(family.compute_cdf(eta, r[rows])), 2, 0.005
        )

    def sample(
        self, batch: EncodedRows, count: int, seed: Sequence[int], kind: str
    ) -> Float[np.ndarray, "sample row"]:
        result, task_rows = np.empty((count, len(batch.x))), split_by_task(batch.task, len(batch.y))
        if not task_rows:
            return result
        # All tasks take their draws from one set, so that they depend on each other through it.
        draw_count = max(map(self._count_draws, batch.position))
        common_index, common_draws = self.draws.select(draw_count)
        rng = np.random.default_rng(seed)
        common_draw, uniform = rng.integers(len(common_index), size=count), rng.random(count)
        order = _order_draws(common_draws, batch)
        sample_level = partial(sample_level_normals, list(seed), count)
        conditioners = self.prepare_tasks(batch, task_rows, draw_count)

        def sample_task(i: int) -> None:
            posterior, rows, rng = conditioners[i](), task_rows[i], np.random.default_rng([*seed, 0, i + 1])
            model, row_data = posterior.classes.model, take_rows(batch.row_data, rows)
            draw = common_draw * model.draw_count // len(order)
            if posterior.relative_ess < 1:
                own_order = order if model.draw_count == len(order) else np.arange(model.draw_count)
                draw = couple_draws(posterior.draw_weight, own_order, draw, uniform)
            samples = posterior.classes.sample(draw, rng)
            if levels := self._find_nested_levels(batch, rows[0]):
                index = self.draws.select(model.draw_count)[0][draw]
                samples = _set_nested_effect(
                    posterior, samples, self._nested.sample_sum(levels, index, sample_level)
                )
            values = model.sample_linear_predictor(batch.x[rows], row_data, samples, rng, sample_level)
            if kind != "linear":
                family = self.encoder.family
                parameters = {name: model.draws[name][draw] for name in family.parameter_names}
                values = family.sample_response(values, samples.noise, parameters, row_data, kind, rng)
            result[:, rows] = values

        map_in_threads(sample_task, len(task_rows))
        return result

    def find_tasks_to_refit(self, indices: Int[np.ndarray, " task"]) -> Int[np.ndarray, " flagged"]:
        # One outlier with few rows is no reason to refit. One with many rows is, and so is a majority among
        # the tasks with most rows. Only those are examined, so that adapting stays cheap.
        count, probe_count = self.task_store.added.count[indices], 10
        has_many_rows, largest = count > 20, np.argsort(-count, kind="stable")
        examined = largest[: max(has_many_rows.sum(), probe_count * (len(count) >= probe_count))]
        flagged = examined[self.assess_adaptation(indices[examined])["refit"]]
        return indices[
            flagged if has_many_rows[flagged].any() or 2 * len(flagged) > probe_count else slice(0)
        ]

    def assess_adaptation(self, indices: Int[np.ndarray, " task"]) -> dict[str, np.ndarray]:
        """The columns of ``Fit.adaptation`` for the adapted tasks at ``indices``."""
        conditioners = [self.prepare_task(index) for index in indices]

        def assess_task(i: int) -> tuple[float, float, bool]:
            posterior = conditioners[i]()
            return posterior.relative_ess, posterior.outlier_probability, posterior.needs_refit

        efficiency, unusual, refit = np.reshape(map_in_threads(assess_task, len(indices)), (-1, 3)).T
        return {"efficiency": efficiency, "unusual": unusual, "refit": refit > 0}

    def prepare_task(
        self,
        index: int,
        y: Float[np.ndarray, " d2"] | None = None,
        levels: tuple[Level, ...] | None = None,
        draw_count: int | None = None,
    ) -> Callable[[], TaskPosterior]:
        """A function that conditions the task at ``index`` or, for -1, a new task with features ``y``.

        What tasks share is computed now, so that threads do not repeat it. ``levels`` are the unseen nested
        levels, by default those of its stored rows.
        """
        levels = self._nested.task_levels.get(index, ()) if levels is None else levels
        self._nested.infer_levels(levels)

        def condition() -> TaskPosterior:
            task = self.task_store.get_task(index, y)
            max_count = self._structure.compute_max_draw_count(task.rows)
            draw_index, draws = self.draws.select(min(draw_count or self._count_draws(index), max_count))
            effect = self._nested.compute_prior(levels, index)
            effect = effect and Normal(effect.mean[draw_index], effect.variance[draw_index])
            return TaskPosterior.condition(self._structure, draws, task, effect)

        return condition

    def prepare_tasks(
        self, batch: EncodedRows, task_rows: Sequence[np.ndarray], draw_count: int | None = None
    ) -> dict[int, Callable[[], TaskPosterior]]:
        """`prepare_task` for each task of ``batch`` that has ``task_rows``."""
        return {
            i: self.prepare_task(
                batch.position[i], batch.y[i], self._find_nested_levels(batch, rows[0]), draw_count
            )
            for i, rows in enumerate(task_rows)
            if len(rows)
        }

    def replace_draw_count(self, count: int) -> PosteriorPredictor:
        """A predictor that conditions every task on ``count`` draws."""
        return replace(self, draws=ThinnedDraws(self.posterior.draws, count), economizes=False)

    def _evaluate_rows(
        self,
        batch: EncodedRows,
        function: Callable[[Int[np.ndarray, " selected"], LinearPredictor], np.ndarray],
        width: int,
        tail: float,
    ) -> Float[np.ndarray, "row width"]:
        """Apply ``function`` to the indices and the linear predictor of each chunk of rows."""
        result, is_pending = np.empty((len(batch.x), width)), np.ones(len(batch.x), bool)

        def store_result(rows: Int[np.ndarray, " selected"], eta: LinearPredictor) -> None:
            result[rows], is_pending[rows] = function(rows, eta), False

        if self.economizes and self._training_draw_count == DRAW_COUNT // 4:
            draws = self.draws.select(self._training_draw_count)[1]
            evaluate_linearized(self._structure, draws, self.task_store, batch, tail, store_result)
        pending = np.flatnonzero(is_pending)
        task_rows = [pending[rows] for rows in split_by_task(batch.task[pending], len(batch.y))]
        jobs = list(self.prepare_tasks(batch, task_rows).items())

        def evaluate_task(i: int) -> None:
            rows, posterior = task_rows[jobs[i][0]], jobs[i][1]()
            for chunk, eta in posterior.iterate_predictors(
                batch.x[rows], take_rows(batch.row_data, rows), tail
            ):
                store_result(rows[chunk], eta)

        map_in_threads(evaluate_task, len(jobs))
        return result

    def _find_nested_levels(self, batch: EncodedRows, row: int) -> tuple[Level, ...]:
        return self._structure.find_unseen_levels(
            take_rows(batch.row_data, slice(row, row + 1)), is_nested=True
        )

    def _count_draws(self, index: int) -> int:
        is_unweighted = 0 <= index < len(self.task_store.trained) and not self.task_store.added.count[index]
        return self._training_draw_count if self.economizes and is_unweighted else self.draws.count

    @property
    def _training_draw_count(self) -> int:
        """The training tasks share a budget of 18,000 draws."""
        return min(max(18_000 // max(len(self.task_store.trained), 1), DRAW_COUNT // 4), DRAW_COUNT)

    @cached_property
    def _structure(self) -> ModelStructure:
        encoder, info = self.encoder, self.posterior.info
        settings = {name: float(info[name]) for name in ("noise_floor", "outlier_odds") if name in info}
        return ModelStructure(encoder.family, encoder.terms, encoder.response_resolution, **settings)

    @cached_property
    def _nested(self) -> NestedEffects:
        return NestedEffects(self._structure, self.draws, self.task_store)


def _order_draws(draws: Draws, batch: EncodedRows) -> Int[np.ndarray, " draw"]:
    """Sort the draws by a proxy of the rows' prior total, whose dependence matters most to sums."""
    rows = slice(None, None, len(batch.x) // DRAW_COUNT + 1)
    x, prior = batch.x[rows], LatentPrior.from_draws(draws, batch.y[batch.task[rows]].mean(axis=0))
    offset = compute_offset(draws, x[:, 0], take_rows(batch.row_data, rows))
    return np.argsort(prior.mean @ x.sum(axis=0) + offset.sum(axis=-1), kind="stable")


def _set_nested_effect(
    posterior: TaskPosterior, samples: LatentSamples, effect: Float[np.ndarray, " sample"]
) -> LatentSamples:
    """Set the nested levels' effect, and move the other latent variables by their regression on it."""
    model = posterior.classes.model
    identity, column = np.eye(samples.latent.shape[1]), model.feature_count
    z = np.vstack([identity + identity[column], identity - identity[column]])
    variance = posterior.classes.batches[0].conditioned.compute_moments(z, 0.05).merge_nodes()[1]
    covariance = np.subtract(*np.split(variance[samples.draw], 2, axis=1))
    change = (effect - samples.latent[:, column]) / covariance[:, column]
    return samples._replace(latent=samples.latent + change[:, None] * covariance)
