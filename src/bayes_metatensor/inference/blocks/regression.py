"""The tasks' coefficients as a regression: ``beta_t = L z_t + u_t``, for ``L = [W, A1]``, ``z = [y, c]``.

With noise by task, ``delta`` is the last column of ``W``, and ``sigma_t - sigma`` follows ``y`` in ``z``.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayes_metatensor.inference.blocks.densities import evaluate_half_t
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.parameters import compute_effect_sd
from bayes_metatensor.models.task_prior import compute_score_variance


def get_loadings(state: State) -> Float[Array, "d1 p"]:
    return jnp.concatenate([state.effects.W, state.factors.A1], axis=1)


def replace_loadings(state: State, loadings: Float[Array, "d1 p"]) -> State:
    W, A1 = jnp.split(loadings, [state.effects.W.shape[1]], axis=1)
    return state.replace_sites(W=W, A1=A1)


def get_regressors(state: State, data: SweepData) -> Float[Array, "p task"]:
    deviation = [jnp.sqrt(state.noise.noise) - jnp.exp(state.noise.log_noise / 2)] * data.has_task_noise
    return jnp.vstack([data.y.T[: len(state.effects.W_columns)], *deviation, state.scores.c.T])


def compute_explained(state: State, data: SweepData) -> Float[Array, "task d1"]:
    """``beta_t - u_t``."""
    return (get_loadings(state) @ get_regressors(state, data)).T


def compute_loading_sd(state: State, data: SweepData) -> Float[Array, "d1 p"]:
    """The prior sd of each loading."""
    effects, factors = state.effects, state.factors
    W_sd = compute_effect_sd(effects.log_main, effects.W_rows, effects.W_columns)
    return jnp.column_stack(
        [W_sd, *[data.scales.delta] * data.has_task_noise, factors.A1_rows[:, None] * factors.A1_columns]
    )


def evaluate_row_scale_prior(scale: Array, j: ArrayLike, state: State) -> Array:
    """The log density of ``log A1_rows[j]`` at ``scale``, and of the entry of ``W_rows`` that it scales."""
    W_row = jnp.append(1.0, state.effects.W_rows)[j]
    return evaluate_half_t(scale, 1.0) + jnp.where(j != 0, evaluate_half_t(W_row, scale), 0.0)


def get_scaled_columns(state: State) -> Int[np.ndarray, " column"]:
    """The columns of the loadings that have a scale in ``W_columns`` or ``A1_columns``: all but ``delta``."""
    first_factor = state.effects.W.shape[1]
    return np.r_[: len(state.effects.W_columns), first_factor : first_factor + len(state.scores.m)]


def get_column_scale_mask(state: State) -> Bool[np.ndarray, "d1 p"]:
    """Which loadings have their column's scale in their prior. The first row of ``W`` does not."""
    d1, effect_count = state.effects.W.shape
    column = np.arange(effect_count + len(state.scores.m))
    return ((np.arange(d1)[:, None] > 0) | (column >= effect_count)) & np.isin(
        column, get_scaled_columns(state)
    )


def get_row_scale_mask(state: State) -> Bool[np.ndarray, "d1 p"]:
    """Which loadings have a scale of ``W_rows`` in their prior."""
    mask = get_column_scale_mask(state)
    return mask & (np.arange(mask.shape[1]) < state.effects.W.shape[1])


def compute_score_prior(
    state: State, data: SweepData
) -> tuple[Float[Array, "rank task"], Float[Array, "rank task"]]:
    """The gates ``g = y A2``, and the scores' prior variance. Their prior mean is ``m g``."""
    gate = state.scores.A2.T @ data.y.T
    return gate, compute_score_variance(gate, state.scores.nu[:, None])
