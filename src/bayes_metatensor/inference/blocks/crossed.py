"""Updates of the effects of groupings that vary within tasks, and of groupings that contain others."""

from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StepCounts
from bayes_metatensor.inference.blocks.level_effects import (
    DenseLikelihood,
    LevelLikelihood,
    sample_marginal_sd,
)
from bayes_metatensor.inference.blocks.regression import compute_loading_sd
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS
from bayes_metatensor.inference.blocks.term_offset import compute_term_offset, get_cross_products
from bayes_metatensor.inference.linalg.gaussian import sample_scalars
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.terms import TermLayout
from bayes_metatensor.terms.sites import compute_shared_sd


class LevelFeatures(NamedTuple):
    """The task features that are constant within a grouping's levels: their columns of ``y``, and values."""

    columns: Int[Any, " k"]
    values: Float[Any, "level k"]


@dataclass(frozen=True)
class CrossedEffectsBlock(GibbsBlock):
    """Each crossed grouping's sd, then its effects jointly with ``shared_coef`` and columns of ``W``.

    The tasks' deviations ``beta_t - W y_t`` are fixed, so the levels' precision is diagonal. The columns of
    ``W`` are those whose task feature is constant within the levels: the effects of brand-by-week levels are
    confounded with each brand's intercept and price slopes. The cost is linear in rows and in levels.
    """

    layout: TermLayout
    name = "crossed_effects"

    @property
    def crossed_indices(self) -> list[int]:
        return [index for index, factor in enumerate(self.layout.factors) if not factor.is_nested]

    def prepare_data(self, data: SweepData, max_effects: int = 512) -> dict[int, LevelFeatures]:
        rows, features = data.rows, {}
        task = np.asarray(rows.task)[rows.mask > 0]
        for index in self.crossed_indices:
            levels = rows.row_data["levels"][rows.mask > 0, index] - self.layout.level_slices[index].start
            level_task = np.zeros(self.layout.factors[index].level_count, int)
            level_task[levels] = task
            first, second = np.divmod(
                np.unique(task.astype(int) * len(data.y) + level_task[levels]), len(data.y)
            )
            columns = np.flatnonzero([np.array_equal(y[first], y[second]) for y in data.y.T])
            columns = columns[: max(max_effects // rows.x.shape[1], 1)]
            features[index] = LevelFeatures(columns, data.y[:, columns][level_task])
        return features

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        count, d1 = DrawCount(), len(state.effects.W)
        for features in data.block_data[self.name].values():
            level_count, column_count = features.values.shape
            count += SLICE_DRAWS + DrawCount(level_count + d1 * column_count + self.layout.shared_count)
        return count

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        rows, working, counts = data.rows, state.workspace.working, StepCounts.create()
        d1, shared = rows.x.shape[1], rows.row_data.get("shared", rows.x[:, :0])
        noise, weight = state.noise.noise, working.weight / state.noise.noise[rows.task]
        products = get_cross_products(state, data) / noise[:, None, None]
        for index, (columns, level_y) in data.block_data[self.name].items():
            level_slice, y, sites = self.layout.level_slices[index], data.y[:, columns], state.extensions
            fitted = compute_term_offset(state, data) + rows.compute_fitted(state.coefficients.beta)
            row_score = weight * (working.response - fitted)
            dense_score = jnp.append(rows.compute_scores(row_score).T @ y, row_score @ shared)
            dense = DenseLikelihood(_build_precision(products, (shared.T * weight) @ shared, y), dense_score)
            level_index = rows.row_data["levels"][:, index] - level_slice.start
            by_row = jnp.hstack([rows.x, shared]) * weight[:, None], row_score
            sums, score = (jax.ops.segment_sum(values, level_index, len(level_y)) for values in by_row)
            border = jnp.hstack([_multiply_columns(sums[:, :d1], level_y), sums[:, d1:]])
            levels, effect = LevelLikelihood(sums[:, 0], score, border), sites["group_effect"][level_slice]

            sd, sd_counts = levels.sample_sd(effect, sites["group_sd"][index], rng)
            dense, sample_level_step = levels.eliminate_levels(dense, effect, sd)
            value = jnp.append(state.effects.W[:, columns], sites.get("shared_coef", jnp.empty(0)))
            prior_sd = jnp.append(
                compute_loading_sd(state, data)[:, columns], compute_shared_sd(self.layout, sites)
            )
            step = dense.sample_step(value, prior_sd, rng)
            W_step = step[: d1 * len(columns)].reshape(d1, -1)
            changed = {
                "group_effect": sites["group_effect"].at[level_slice].add(sample_level_step(step, rng)),
                "group_sd": sites["group_sd"].at[index].set(sd),
                "W": state.effects.W.at[:, columns].add(W_step),
                "beta": state.coefficients.beta + y @ W_step.T,
            } | ({"shared_coef": value[W_step.size :] + step[W_step.size :]} if shared.shape[1] else {})
            state, counts = state.replace_sites(**changed), counts + sd_counts
        return state.replace_workspace(offset=compute_term_offset(state, data)), counts


def _multiply_columns(left: Float[Array, "n a"], right: Float[Array, "n b"]) -> Float[Array, "n a*b"]:
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def _build_precision(
    products: Float[Array, "task d1 d1+q"], shared_precision: Float[Array, "q q"], y: Float[Array, "task k"]
) -> Float[Array, "d1*k+q d1*k+q"]:
    """The precision of ``[W[:, columns].ravel(), shared_coef]``, from each task's ``x' [x, shared]``."""
    d1, size = products.shape[1], products.shape[1] * y.shape[1]
    effects = jnp.einsum("tij,tkl->ikjl", products[..., :d1], y[:, :, None] * y[:, None]).reshape(size, size)
    border = jnp.einsum("tiq,tk->ikq", products[..., d1:], y).reshape(size, len(shared_precision))
    return jnp.block([[effects, border], [border.T, shared_precision]])


@dataclass(frozen=True)
class HierarchyBlock(GibbsBlock):
    """For a grouping whose levels contain another's, its sd and effects at fixed sums of the two effects.

    The likelihood does not change, so this mixes however precisely the data fix those sums.
    """

    layout: TermLayout
    name = "hierarchy"

    def prepare_data(self, data: SweepData) -> dict[tuple[int, int], Int[np.ndarray, " level"]]:
        """For each (child, parent) pair of groupings, the parent's level of each of the child's."""
        levels = data.rows.row_data["levels"][data.rows.mask > 0] - [
            s.start for s in self.layout.level_slices
        ]
        parents = {}
        for child, parent in permutations(range(levels.shape[1]), 2):
            parent_level = np.zeros(self.layout.factors[child].level_count, int)
            parent_level[levels[:, child]] = levels[:, parent]
            if np.array_equal(parent_level[levels[:, child]], levels[:, parent]):
                parents[child, parent] = parent_level
        return parents

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        level_counts = [self.layout.factors[parent].level_count for _, parent in data.block_data[self.name]]
        return SLICE_DRAWS * len(level_counts) + DrawCount(sum(level_counts))

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        effect, sd, counts = (
            state.extensions["group_effect"],
            state.extensions["group_sd"],
            StepCounts.create(),
        )
        for (child, parent), parent_level in data.block_data[self.name].items():
            child_slice, parent_slice = self.layout.level_slices[child], self.layout.level_slices[parent]
            current = effect[parent_slice]
            sums = jnp.stack([jnp.ones(len(parent_level)), effect[child_slice]], axis=1) / sd[child] ** 2
            precision, score = jax.ops.segment_sum(sums, parent_level, len(current)).T
            new_sd, sd_counts = sample_marginal_sd(
                sd[parent], 1.0, precision, score + precision * current, rng
            )
            step = (
                sample_scalars(jnp.zeros(()), new_sd**2, precision, score + precision * current, rng)
                - current
            )
            effect = effect.at[parent_slice].add(step).at[child_slice].add(-step[parent_level])
            sd, counts = sd.at[parent].set(new_sd), counts + sd_counts
        return state.replace_sites(group_effect=effect, group_sd=sd), counts
