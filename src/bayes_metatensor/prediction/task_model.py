"""One task's model under each draw: its latent vector, and what the terms add to its rows.

The latent vector holds the coefficients, and then those of the following that the task's rows inform: the
sum of its unseen nested levels' effects, changes of slope outside the training times, unseen crossed levels'
effects and, for a family that is not conjugate, the serial process at the rows' times.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data.tasks import iterate_blocks, take_rows
from bayes_metatensor.models.task_prior import compute_rss_correction, compute_within_squares
from bayes_metatensor.prediction.protocols import (
    ConditionedTask,
    Draws,
    LatentPrior,
    Moments,
    RowData,
    TaskRows,
)
from bayes_metatensor.prediction.serial import SerialProcess, SerialSmoother
from bayes_metatensor.prediction.weighting import shrink_prior
from bayes_metatensor.terms import Term, TermLayout, compute_offset, get_time_term

if TYPE_CHECKING:
    from bayes_metatensor.families import Family

type Level = tuple[int, int]  # A grouping's index, and the negative code of a level that training lacks.
NO_LEVEL = np.iinfo(np.int64).min  # The code with which a query row leaves out a grouping's effect.


@dataclass(frozen=True)
class ModelStructure:
    """The family, the terms, and the arguments of `compute_rss_correction`.

    ``outlier_odds`` multiplies the prior odds of every noise component but the first.
    """

    family: Family
    terms: tuple[Term, ...]
    resolution: float = 0.0
    noise_floor: float = 0.0
    outlier_odds: float = 1.0

    def correct_rss(
        self, x: Float[np.ndarray, "*task row d1"], r: Float[np.ndarray, "*task row"], count: Any, rss: Any
    ) -> Any:
        """The residual sums of squares as the sampler reads them, given tasks' stored rows."""
        if not (self.family.has_noise and r.size):
            return rss
        task_count, size = np.size(count), r.shape[-1]
        task = np.repeat(np.arange(task_count), size)
        within = compute_within_squares(x[..., 0].ravel(), r.ravel(), task, task_count).reshape(
            np.shape(count)
        )
        return rss + compute_rss_correction(count, rss + within, self.resolution, self.noise_floor)

    @cached_property
    def layout(self) -> TermLayout:
        """The terms' sizes."""
        return TermLayout.from_terms(self.terms)

    def find_unseen_levels(self, row_data: RowData, *, is_nested: bool) -> tuple[Level, ...]:
        """The levels of the nested or of the crossed groupings that these rows have and training lacks."""
        if "levels" not in row_data:
            return ()
        return tuple(
            (grouping, code)
            for grouping, codes in enumerate(row_data["levels"].T)
            if self.layout.factors[grouping].is_nested == is_nested
            for code in np.unique(codes[(codes < 0) & (codes != NO_LEVEL)]).tolist()
        )

    def encode_extrapolation(self, row_data: RowData, row_count: int) -> Float[np.ndarray, "row hinge"]:
        """The time term's columns for changes of slope outside the training times."""
        term = get_time_term(self.terms)
        if term is None or "time" not in row_data:
            return np.empty((row_count, 0))
        return term.encode_extrapolation(row_data["time"])

    def compute_max_draw_count(self, rows: TaskRows) -> int:
        """The most draws, a power of two from 8 up, for which the arrays for ``rows`` stay within 64 MB."""
        row_count, latent_count = rows.x.shape
        latent_count += len(self.find_unseen_levels(rows.row_data, is_nested=False))
        if self.layout.is_serial and not self.family.is_conjugate:
            latent_count += len(np.unique(rows.row_data["time"]))
        if latent_count - rows.x.shape[1] > 1500:
            raise ValueError(
                f"A task's rows have {latent_count - rows.x.shape[1]:,} latent effects (unseen crossed "
                "levels, and distinct times if the family is not Gaussian or lognormal), and the limit is "
                "1,500 a task. Fit again with rows of those levels, or with time=False."
            )
        size = latent_count * max(row_count, latent_count)
        if self.family.is_conjugate and not self.layout.is_serial:
            size = max(row_count, latent_count * min(row_count, latent_count), 1)
        return 2 ** max(23 - size.bit_length(), 3)


class Normal(NamedTuple):
    """A normal distribution for each draw."""

    mean: Float[np.ndarray, " draw"]
    variance: Float[np.ndarray, " draw"]


class QueryDesign(NamedTuple):
    """Query rows' linear predictor: ``z @ latent + offset + N(0, variance + noise * noise_fraction)``."""

    z: Float[np.ndarray, "*draw row latent"]
    offset: Float[np.ndarray, "draw row"]
    variance: Float[np.ndarray, "draw row"]
    noise_fraction: Float[np.ndarray, "draw row"]

    def compute_moments(
        self, conditioned: ConditionedTask, draw: Int[np.ndarray, " conditioned"], tail: float
    ) -> Moments:
        """The linear predictor's posterior, given a task conditioned under the draws at ``draw``."""
        moments = conditioned.compute_moments(self.z if self.z.ndim == 2 else self.z[draw], tail)
        mean, variance = moments.mean, moments.variance
        if self.offset.any():
            mean = mean + self.offset[draw, None]
        if self.variance.any():
            variance = variance + self.variance[draw, None]
        if self.noise_fraction.any():
            variance = variance + moments.noise[..., None] * self.noise_fraction[draw, None]
        return moments._replace(mean=mean, variance=variance)


class TaskModel:
    """Turns a task's rows and its queries into rows of one linear model, which a family can condition on.

    Parameters
    ----------
    structure, draws, y, rows
        The model, shared draws with one leading axis, and the task's features and stored rows.
    nested_effect
        The prior of the summed effects of its unseen nested levels, if it has any.
    retention
        Below 1, each draw is moved towards the mixture of all, as in `shrink_prior`.

    Attributes
    ----------
    prior
        The latent vector's prior.
    outlier_variance
        The part of its variance that an outlier task has multiplied: ``tau^2``.
    """

    def __init__(
        self,
        structure: ModelStructure,
        draws: Draws,
        y: Float[np.ndarray, " d2"],
        rows: TaskRows,
        nested_effect: Normal | None = None,
        retention: float = 1.0,
    ) -> None:
        self.structure, self.draws, self.retention, self.row_count = structure, draws, retention, rows.count
        prior = LatentPrior.from_draws(draws, y)
        self.draw_count, self.feature_count = prior.mean.shape
        tau_squared, self._coefficient_prior = prior.idiosyncratic_variance, prior
        if retention < 1:
            prior = shrink_prior(prior, retention)

        self._has_nested_effect = nested_effect is not None
        self._is_hinge_latent = structure.encode_extrapolation(rows.row_data, len(rows.r)).any(axis=0)
        self._latent_levels = structure.find_unseen_levels(rows.row_data, is_nested=False)
        if nested_effect is not None:
            prior = prior.append_effects(nested_effect.mean[:, None], nested_effect.variance[:, None])
        variances = [self._hinge_variance for _ in np.flatnonzero(self._is_hinge_latent)]
        variances += [draws["group_sd"][:, grouping] ** 2 for grouping, _ in self._latent_levels]
        if variances:
            prior = prior.append_effects(np.zeros((self.draw_count, len(variances))), np.transpose(variances))

        self.prior = prior
        offset = self._compute_offset(rows.x, rows.row_data)[0]
        rss = structure.correct_rss(rows.x, rows.r, rows.count, rows.rss)
        self._rows = replace(rows, x=self._append_columns(rows.x, rows.row_data), rss=rss, offset=offset)
        self._process: SerialProcess | None = None
        self._smoother: SerialSmoother | None = None
        if structure.layout.is_serial:
            self._add_serial_process()
        self.outlier_variance = np.zeros_like(self.prior.mean)
        self.outlier_variance[:, : self.feature_count] = tau_squared

    def condition(self, prior: LatentPrior, draw: Int[np.ndarray, " conditioned"]) -> ConditionedTask:
        """Condition ``prior``, a variant of ``self.prior.take(draw)``, on the task's rows."""
        rows = self._rows
        x, r = (rows.x[draw], rows.r[draw]) if rows.x.ndim == 3 else (rows.x, rows.r)
        offset = np.asarray(rows.offset)[draw]
        return self.structure.family.condition_task(prior, replace(rows, x=x, r=r, offset=offset))

    @property
    def log_jacobian(self) -> Float[np.ndarray, " draw"]:
        """What whitening the rows leaves out of the log likelihood."""
        return np.zeros(self.draw_count) if self._smoother is None else self._smoother.log_determinant / -2

    def build_design(self, x: Float[np.ndarray, "row d1"], row_data: RowData) -> QueryDesign:
        """The query rows' linear predictor. What the task's rows do not inform keeps its prior variance."""
        z, (offset, variance) = self._append_columns(x, row_data), self._compute_offset(x, row_data)
        hinges = self._get_prior_hinges(row_data, len(x))
        if hinges.any():
            variance = variance + np.outer(self._hinge_variance, np.square(hinges).sum(axis=1))
        for level in self._find_prior_levels(row_data):
            is_level = row_data["levels"][:, level[0]] == level[1]
            variance = variance + np.outer(self.draws["group_sd"][:, level[0]] ** 2, is_level)

        noise_fraction, process = np.zeros_like(offset), self._process
        if process is None or "time" not in row_data:
            pass
        elif not len(process.time):
            noise_fraction += process.ratio[:, None] ** 2
        elif self._smoother is not None:
            mean, fraction = self._smoother.predict(row_data["time"])
            z, offset, noise_fraction = (
                z - mean[..., :-1].swapaxes(0, 1),
                offset + mean[..., -1].T,
                fraction.T,
            )
        else:
            index, weight, fraction = process.interpolate(row_data["time"])
            z, noise_fraction = np.repeat(z[None], self.draw_count, axis=0), fraction.T
            for column, value in zip(z.shape[-1] - len(process.time) + index, weight, strict=True):
                z[:, np.arange(len(x)), column] += value.T
        return QueryDesign(z, offset, variance, noise_fraction)

    def sample_linear_predictor(
        self,
        x: Float[np.ndarray, "row d1"],
        row_data: RowData,
        samples: LatentSamples,
        rng: np.random.Generator,
        sample_level: Callable[[Level], Float[np.ndarray, " sample"]],
    ) -> Float[np.ndarray, "sample row"]:
        """Joint samples for query rows. ``sample_level`` gives a level's standard normals, for all tasks."""
        draw, latent, noise = samples
        result = np.empty((len(draw), len(x)))
        width = max(len(draw), self.draw_count) * (1 if self._process is None else latent.shape[1])
        for block in iterate_blocks(len(x), width):
            block_data = take_rows(row_data, block)
            z, offset = self.build_design(x[block], block_data)[:2]
            result[:, block] = (latent @ z.T if z.ndim == 2 else np.matvec(z[draw], latent)) + offset[draw]
            if self.retention < 1:
                result[:, block] += rng.normal(
                    0, np.sqrt(self._compute_offset(x[block], block_data)[1])[draw]
                )
        hinges = self._get_prior_hinges(row_data, len(x))
        if hinges.any():
            sd = np.sqrt(self._hinge_variance)[draw, None]
            result += sd * rng.standard_normal((len(draw), hinges.shape[1])) @ hinges.T
        for level in self._find_prior_levels(row_data):
            effect = self.draws["group_sd"][draw, level[0]] * sample_level(level)
            result[:, row_data["levels"][:, level[0]] == level[1]] += effect[:, None]
        if self._process is not None and len(x):
            result += np.sqrt(noise)[:, None] * self._process.sample_deviations(row_data["time"], draw, rng)
        return result

    def _append_columns(
        self, x: Float[np.ndarray, "row d1"], row_data: RowData
    ) -> Float[np.ndarray, "row latent"]:
        """Add the further latent variables' columns. Those of the serial process are left at zero."""
        if self.prior.mean.shape[1] == self.feature_count:
            return x
        z, start = np.zeros((len(x), self.prior.mean.shape[1])), self.feature_count + self._has_nested_effect
        z[:, : self.feature_count] = x
        if "time" in row_data:
            hinges = self.structure.encode_extrapolation(row_data, len(x))[:, self._is_hinge_latent]
            z[:, start : start + hinges.shape[1]] = hinges
        if "levels" in row_data:
            z[:, self.feature_count : start] = x[:, :1]
            start += self._is_hinge_latent.sum()
            for column, (grouping, code) in enumerate(self._latent_levels, start):
                z[:, column] = row_data["levels"][:, grouping] == code
        return z

    def _compute_offset(
        self, x: Float[np.ndarray, "row d1"], row_data: RowData
    ) -> tuple[Float[np.ndarray, "draw row"], Float[np.ndarray, "draw row"]]:
        """The shared effects, and the variance that shrinking the draws has removed from them."""
        offset = np.zeros((self.draw_count, len(x))) + compute_offset(self.draws, x[:, 0], row_data)
        if self.retention == 1:
            return offset, np.zeros_like(offset)
        mean, variance = offset.mean(axis=0), (1 - self.retention**2) * offset.var(axis=0)
        return mean + self.retention * (offset - mean), np.broadcast_to(variance, offset.shape)

    def _get_prior_hinges(self, row_data: RowData, row_count: int) -> Float[np.ndarray, "row hinge"]:
        hinges = self.structure.encode_extrapolation(row_data, row_count)
        return hinges[:, ~self._is_hinge_latent] if hinges.size else hinges

    def _find_prior_levels(self, row_data: RowData) -> list[Level]:
        levels = self.structure.find_unseen_levels(row_data, is_nested=False)
        return sorted(set(levels).difference(self._latent_levels))

    @cached_property
    def _hinge_variance(self) -> Float[np.ndarray, " draw"]:
        prior, term = self._coefficient_prior, get_time_term(self.structure.terms)
        assert term is not None
        second_moment = prior.mean**2 + prior.compute_variance(np.eye(self.feature_count))
        return term.compute_extrapolation_variance(second_moment)

    def _add_serial_process(self) -> None:
        """Whiten the rows of a conjugate family; otherwise add the process to the latent vector."""
        rows, prior = self._rows, self.prior
        ratio, scale, time = self.draws["serial_ratio"], self.draws["serial_range"], rows.row_data["time"]
        if not len(time):
            self._process = SerialProcess(ratio, scale, time, time)
        elif self.structure.family.is_conjugate:
            order = np.argsort(time, kind="stable")
            weight = rows.row_data.get("weights", np.ones(len(time)))
            self._process = SerialProcess(ratio, scale, time[order], weight[order])
            columns = np.empty((len(time), self.draw_count, rows.x.shape[1] + 1))
            columns[..., :-1], columns[..., -1] = rows.x[order, None], (rows.r - rows.offset).T[order]
            self._smoother = SerialSmoother(self._process, columns)
            whitened = self._smoother.whitened.swapaxes(0, 1)
            offset = np.zeros((self.draw_count, 1))
            self._rows = TaskRows(whitened[..., :-1], whitened[..., -1], rows.count, rows.rss, offset=offset)
        else:
            time, index = np.unique(time, return_inverse=True)
            # Given the latent vector the process is known at these times, as if from rows of great weight.
            self._process = SerialProcess(ratio, scale, time, np.full(len(time), 1e12))
            prior = prior.append_effects(*np.zeros((2, self.draw_count, len(time))))
            root = np.pad(self._process.compute_root(), ((0, 0), (rows.x.shape[1], 0), (0, 0)))
            self.prior = replace(
                prior,
                loadings=np.concatenate([prior.loadings, root], axis=-1),
                score_variance=np.hstack([prior.score_variance, np.outer(prior.noise, np.ones(len(time)))]),
            )
            self._rows = replace(rows, x=np.hstack([rows.x, np.eye(len(time))[index]]))


class LatentSamples(NamedTuple):
    """Samples of a task's latent vector and noise variance, and the shared draw behind each."""

    draw: Int[np.ndarray, " sample"]
    latent: Float[np.ndarray, "sample latent"]
    noise: Float[np.ndarray, " sample"]
