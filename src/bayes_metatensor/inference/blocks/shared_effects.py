"""The update of shared slopes, curves and nested effects, with every task's coefficients integrated out."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StepCounts
from bayes_metatensor.inference.blocks.level_effects import DenseLikelihood, LevelLikelihood, sample_smooth_sd
from bayes_metatensor.inference.blocks.regression import (
    compute_explained,
    compute_loading_sd,
    compute_score_prior,
    get_regressors,
)
from bayes_metatensor.inference.blocks.serial import whiten_serial_rows
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS
from bayes_metatensor.inference.blocks.term_offset import compute_term_offset, get_cross_products
from bayes_metatensor.inference.linalg.batched import index_triangle, invert_cholesky
from bayes_metatensor.inference.linalg.grams import GramGroup
from bayes_metatensor.inference.linalg.groups import TaskGroups
from bayes_metatensor.inference.linalg.padded_rows import PaddedRows, WorkingData
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.terms import TermLayout
from bayes_metatensor.terms.sites import compute_shared_sd


class CoefficientPrior(NamedTuple):
    """``beta_t = mean_t + A1 (c_t - score_mean_t) + u_t``, and the precision of ``beta_t``."""

    mean: Float[Array, "task d1"]
    precision: Float[Array, "task d1 d1"]
    score_mean: Float[Array, "task rank"]
    score_variance: Float[Array, "task rank"]
    idiosyncratic_variance: Float[Array, " d1"]

    @classmethod
    def from_state(cls, state: State, data: SweepData) -> CoefficientPrior:
        gate, score_variance = compute_score_prior(state, data)
        score_mean, variance, A1 = (
            gate.T * state.scores.m,
            state.tau**2,
            state.factors.A1,
        )
        covariance = jnp.einsum("is,js,st->ijt", A1, A1, score_variance) + jnp.diag(variance)[..., None]
        root = invert_cholesky(covariance).transpose(2, 0, 1)
        mean = compute_explained(state.replace_sites(c=score_mean), data)
        return cls(mean, root.mT @ root, score_mean, score_variance.T, variance)

    def sample_scores(
        self, deviation: Float[Array, "task d1"], A1: Float[Array, "d1 rank"], rng: RandomPool
    ) -> Float[Array, "task rank"]:
        """Sample ``c_t`` given ``deviation = beta_t - mean_t``, by Matheron's rule."""
        scores = jnp.sqrt(self.score_variance) * rng.normal(*self.score_mean.shape)
        gap = deviation - scores @ A1.T - jnp.sqrt(self.idiosyncratic_variance) * rng.normal(*deviation.shape)
        return self.score_mean + scores + self.score_variance * (jnp.matvec(self.precision, gap) @ A1)


@dataclass(frozen=True)
class SharedEffectsBlock(GibbsBlock):
    """``shared_coef``, ``W``'s first row and column, nested effects and their sds; then ``c``, ``beta``.

    Integrating out ``beta_t`` leaves a Gaussian likelihood on ``shared_coef`` and on ``beta_t``'s prior mean.
    A nested effect shifts that mean's intercept. The serial process is integrated out too, by whitening the
    rows, and the block supplies the likelihood of those rows to the tensor's blocks.
    """

    layout: TermLayout
    name = "shared_effects"

    @property
    def nested_indices(self) -> list[int]:
        return [index for index, factor in enumerate(self.layout.factors) if factor.is_nested]

    @property
    def has_effects(self) -> bool:
        return bool(self.layout.shared_count or self.nested_indices)

    def prepare_data(self, data: SweepData) -> dict[int, Int[np.ndarray, " task"]]:
        """Each task's level in each nested grouping. A task without rows has no likelihood, and level 0."""
        rows, task_levels = data.rows, {}
        for index in self.nested_indices:
            levels = rows.row_data["levels"][rows.mask > 0, index] - self.layout.level_slices[index].start
            task_levels[index] = np.zeros(len(data.y), int)
            task_levels[index][np.asarray(rows.task)[rows.mask > 0]] = levels
        return task_levels

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        (task_count, rank), (d1, d2), layout = state.scores.c.shape, state.effects.W.shape, self.layout
        nested = self.nested_indices
        normals = max(len(nested), 1) * (d1 + d2 - 1 + layout.shared_count) + task_count * (2 * d1 + rank)
        normals += sum(layout.factors[index].level_count for index in nested)
        return (
            DrawCount(normals) + SLICE_DRAWS * (len(nested) + len(layout.smooth_sizes))
        ) * self.has_effects

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        rows, working, counts = data.rows, state.workspace.working, None
        d1, shared = rows.x.shape[1], rows.row_data.get("shared", rows.x[:, :0])
        working = working._replace(
            response=working.response - compute_term_offset(state, data, has_serial=False)
        )
        if self.layout.is_serial:
            design, working = whiten_serial_rows(jnp.hstack([rows.x, shared]), working, state, data)
            rows, shared = replace(rows, x=design[:, :d1]), design[:, d1:]
            products = rows.compute_cross_products(rows.x * working.weight[:, None], design)
        else:
            products = get_cross_products(state, data)
        if self.has_effects:
            state, offset_step, counts = self._sample_effects(
                rng, state, data, rows, shared, working, products
            )
            working = working._replace(response=working.response - offset_step)
            state = state.replace_workspace(offset=compute_term_offset(state, data))
        (template,), (i, j, _) = data.likelihood.members, index_triangle(d1)
        assert isinstance(template, GramGroup)
        grams = rows.build_grams(working, replace(template, xx=products[:, i, j].T), reuse_xx=True)
        return state.replace_workspace(likelihood=TaskGroups((grams,))), counts

    def _sample_effects(
        self,
        rng: RandomPool,
        state: State,
        data: SweepData,
        rows: PaddedRows,
        shared: Float[Array, "row q"],
        working: WorkingData,
        products: Float[Array, "task d1 d1+q"],
    ) -> tuple[State, Float[Array, " row"], StepCounts]:
        """Also returns the change to the offset of ``rows``."""
        (d1, d2), noise = state.effects.W.shape, state.noise.noise
        y = get_regressors(state, data)[1:d2].T
        prior, weight = CoefficientPrior.from_state(state, data), working.weight / noise[rows.task]
        residual = working.response - rows.compute_fitted(prior.mean)
        score = rows.compute_scores(weight * residual)
        products = jnp.dstack([products / noise[:, None, None], score])
        root = invert_cholesky((products[..., :d1] + prior.precision).transpose(1, 2, 0)).transpose(2, 0, 1)

        # The cross-products of [x, shared] with [x, shared, residual] under the rows' marginal covariance.
        # Those of x are in product form, which does not cancel when the rows dominate the prior.
        half, half_prior = root @ products, root @ prior.precision
        x_total, intercept = jnp.einsum("tij,tik->jk", half_prior, half), jnp.vecmat(half_prior[..., 0], half)
        shared_total = jnp.column_stack([(shared.T * weight) @ shared, (weight * residual) @ shared])
        shared_total -= jnp.einsum("tij,tik->jk", half[..., d1:-1], half[..., d1:])
        total = jnp.block([[x_total], [x_total[:, d1:-1].T, shared_total]])

        # The dense effects are [W[0, 1:], W[:, 0], shared_coef]; the first part shifts the intercept.
        intercept = jnp.hstack([intercept[:, :1] * y, intercept])
        main = y.T @ intercept
        total = jnp.block([[main], [main[:, d2 - 1 : -1].T, total]])
        dense = DenseLikelihood(total[:, :-1], total[:, -1])
        tasks = LevelLikelihood(intercept[:, d2 - 1], intercept[:, -1], intercept[:, :-1])
        state, step, shift, counts = self._sample_steps(rng, state, data, dense, tasks)

        main_step, mean_step, shared_step = jnp.split(step, [d2 - 1, d2 - 1 + d1])
        mean_steps = mean_step + jnp.outer(y @ main_step, jnp.arange(d1) == 0)
        half_mean = half[..., -1] - jnp.matvec(half[..., :d1], mean_steps) - half[..., 0] * shift[:, None]
        deviation = jnp.vecmat(half_mean - half[..., d1:-1] @ shared_step + rng.normal(*score.shape), root)
        state = state.replace_sites(
            W=state.effects.W.at[0, 1:].add(main_step).at[:, 0].add(mean_step),
            c=prior.sample_scores(deviation, state.factors.A1, rng),
            beta=prior.mean + mean_steps + deviation,
        )
        if self.layout.shared_count:
            state = state.replace_sites(shared_coef=state.extensions["shared_coef"] + shared_step)
        return state, shared @ shared_step + rows.x[:, 0] * shift[rows.task], counts

    def _sample_steps(
        self, rng: RandomPool, state: State, data: SweepData, dense: DenseLikelihood, tasks: LevelLikelihood
    ) -> tuple[State, Float[Array, " p"], Float[Array, " task"], StepCounts]:
        """Update the sds and the nested effects, each grouping jointly with the dense effects.

        Returns the state, the change to the dense effects, and that to each task's sum of nested effects.
        """
        layout, W, W_sd = self.layout, state.effects.W, compute_loading_sd(state, data)
        value = jnp.hstack([W[0, 1:], W[:, 0], state.extensions.get("shared_coef", jnp.empty(0))])
        step, shift, counts = jnp.zeros_like(value), jnp.zeros(len(data.y)), StepCounts.create()

        def sample_dense_step(likelihood: DenseLikelihood, samples_sd: bool) -> Array:
            nonlocal state, counts

            def get_prior_sd() -> Array:
                return jnp.hstack(
                    [W_sd[0, 1 : W.shape[1]], W_sd[:, 0], compute_shared_sd(layout, state.extensions)]
                )

            if samples_sd and layout.smooth_sizes:
                sd, sd_counts = sample_smooth_sd(
                    likelihood, value + step, get_prior_sd(), layout.smooth_sizes, rng
                )
                state, counts = state.replace_sites(smooth_sd=sd), counts + sd_counts
            return likelihood.sample_step(value + step, get_prior_sd(), rng)

        if not self.nested_indices:
            step = sample_dense_step(dense, samples_sd=True)
        for index, task_level in data.block_data[self.name].items():
            level_slice = layout.level_slices[index]
            effects, sds = state.extensions["group_effect"], state.extensions["group_sd"]
            effect = effects[level_slice]
            current_tasks = tasks._replace(score=tasks.score - tasks.border @ step - tasks.precision * shift)
            current_dense = dense._replace(score=dense.score - dense.precision @ step - shift @ tasks.border)
            levels = LevelLikelihood(
                *(jax.ops.segment_sum(part, task_level, len(effect)) for part in current_tasks)
            )
            sd, sd_counts = levels.sample_sd(effect, sds[index], rng)
            marginal, sample_level_step = levels.eliminate_levels(current_dense, effect, sd)
            dense_step = sample_dense_step(marginal, samples_sd=index == self.nested_indices[-1])
            level_step = sample_level_step(dense_step, rng)
            step, shift, counts = step + dense_step, shift + level_step[task_level], counts + sd_counts
            state = state.replace_sites(
                group_effect=effects.at[level_slice].add(level_step), group_sd=sds.at[index].set(sd)
            )
        return state, step, shift, counts
