"""A Hamiltonian step on a discrete family's true likelihood.

Polya-Gamma weights overstate the rows' information, by a factor of 3 for confident binary choices and of
hundreds for rare events or large counts. The Gaussian blocks then take small steps in everything that changes
a linear predictor. This step moves all of that at once, with the augmentation integrated out.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_metatensor.families.discrete import DiscreteFamily
from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint, StepCounts
from bayes_metatensor.inference.blocks.densities import evaluate_half_t
from bayes_metatensor.inference.blocks.regression import (
    compute_explained,
    compute_loading_sd,
    compute_score_prior,
    evaluate_row_scale_prior,
    get_loadings,
    replace_loadings,
)
from bayes_metatensor.inference.blocks.row_likelihood import RowKernel, compute_predictor
from bayes_metatensor.inference.blocks.term_offset import compute_term_offset, compute_term_prior_sds
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData

# The sd of the noise in the copy of each log scale that the mass matrix reads.
ANCHOR_SD = 0.3

type Position = dict[str, Array]


class InterceptMap(NamedTuple):
    """``u_0 = tau_0^(1 - weight) sd^weight (z - slopes . rest / sd)``, for ``rest = beta_t - u_0 e_0``.

    ``weight`` is the rows' share of the precision of ``u_0`` at the prior sd ``sd``. At 0, ``z`` is
    non-centred. At 1 it is the task's mean predictor, which stays fixed while the other coordinates move.
    """

    weight: Float[Array, " task"]
    slopes: Float[Array, "task d1"]
    sd: Array

    def compute_scale_and_shift(self, tau_0: Array, rest: Float[Array, "task d1"]) -> tuple[Array, Array]:
        return tau_0 * jnp.exp(self.weight * jnp.log(self.sd / tau_0)), jnp.vecdot(
            self.slopes, rest
        ) / self.sd


@dataclass(frozen=True)
class HamiltonianBlock(GibbsBlock):
    """``[W, A1]``, ``c``, ``u / tau``, the log scales of ``tau`` and the terms' coefficients, jointly.

    The mass matrix is the diagonal of the expected Hessian. It must not depend on what moves, so it reads
    each log scale from a noisy copy, an auxiliary variable to which the step then ties that scale. The rows'
    curvature and the step size adapt with gains that decay to zero. ``u_0`` moves in the coordinates of
    `InterceptMap`, since a diagonal mass matrix cannot express its confounding with everything else.

    Attributes
    ----------
    initial_sweep_count
        The sweeps at the start of a chain in which it proposes nothing.
    """

    family: type[DiscreteFamily]
    initial_sweep_count: int
    name = "hamiltonian"

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        assert data.rows is not None
        return state.replace_sites(
            sweep_count=np.zeros(()),
            log_step_size=np.log(np.asarray(0.1)),
            curvature=np.zeros(len(data.rows.r)),
        )

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        intercepts = InterceptMap(data.count, state.coefficients.beta, state.tau[0])  # Only shapes are read.
        position = jax.eval_shape(_get_position, state, data, intercepts)
        return DrawCount(sum(value.size for value in position.values()) + position["log_scales"].size, 2)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        kernel = RowKernel.from_state(self.family, state, data)
        predictor, adaptation = compute_predictor(state, data), state.extensions
        # At the first step the running mean of the curvature is the current value.
        age = jnp.maximum(adaptation["sweep_count"] - self.initial_sweep_count, 0)
        curvature = jnp.where(age > 0, adaptation["curvature"], kernel.compute_curvature(predictor))

        log_scales = _get_log_scales(state)
        anchor = log_scales + ANCHOR_SD * rng.normal(len(log_scales))
        mass, intercepts = _compute_geometry(_set_log_scales(state, anchor), data, curvature)
        start, step_scale = _get_position(state, data, intercepts), jax.tree.map(lax.rsqrt, mass)
        evaluate_position = partial(_evaluate_position, state, data, intercepts, anchor)

        # The Metropolis correction is in double precision, so the gradient's rounding causes no bias.
        single_arguments, single_kernel = _to_single((evaluate_position.args, kernel))

        def compute_gradient(position: Position) -> Position:
            evaluate = partial(_evaluate_position, *single_arguments)
            (predictor, log_prior), pull_back = jax.vjp(evaluate, _to_single(position))
            return pull_back((single_kernel.compute_score(predictor), jnp.ones_like(log_prior)))[0]

        step_size = jnp.exp(adaptation["log_step_size"]) * (0.6 + 0.8 * rng.uniform())
        is_active = adaptation["sweep_count"] >= self.initial_sweep_count
        # Trajectories lengthen while a chain runs, so that only slowly mixing posteriors pay for long ones.
        leapfrog_count = jnp.clip(age // 96, 12, 48).astype(int) * is_active

        def run_leapfrog(index: Array, carry: tuple[Position, Position]) -> tuple[Position, Position]:
            # Positions take the half steps, so that no gradient is needed at the ends.
            position, momentum = carry
            momentum = _add_scaled(momentum, step_size, step_scale, compute_gradient(position))
            fraction = jnp.where(index == leapfrog_count - 1, 0.5, 1.0)
            return _add_scaled(position, fraction * step_size, step_scale, momentum), momentum

        momentum = {name: rng.normal(*value.shape) for name, value in start.items()}
        first = _add_scaled(start, step_size / 2, step_scale, momentum)
        end, end_momentum = lax.fori_loop(0, leapfrog_count, run_leapfrog, (first, momentum))

        end_predictor, end_prior = evaluate_position(end)
        change = kernel.compute_log_likelihood(end_predictor) - kernel.compute_log_likelihood(predictor)
        log_ratio = lax.optimization_barrier(change).sum()  # Fused into the sum, the terms cost far more.
        log_ratio += end_prior - evaluate_position(start)[1]
        log_ratio -= sum(jnp.sum(end_momentum[name] ** 2 - momentum[name] ** 2) for name in start) / 2
        probability = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0))) * is_active
        is_accepted = rng.uniform() < probability

        moved = _set_position(
            state, data, intercepts, jax.tree.map(lambda *pair: jnp.where(is_accepted, *pair), end, start)
        )[0]
        current = kernel.compute_curvature(jnp.where(is_accepted, end_predictor, predictor))
        log_step_size = adaptation["log_step_size"] + is_active * (probability - 0.75) * 2 / (age + 10) ** 0.6
        return moved.replace_workspace(offset=compute_term_offset(moved, data)).replace_sites(
            sweep_count=adaptation["sweep_count"] + 1,
            log_step_size=log_step_size,
            curvature=curvature + (current - curvature) * 4 / (age + 4),
        ), StepCounts.create(accepted=is_accepted, proposals=is_active)


def _to_single[T](tree: T) -> T:
    return jax.tree.map(lambda a: jnp.asarray(a, "f") if jnp.result_type(a) == jnp.float64 else a, tree)


def _add_scaled(base: Position, step_size: Array, scale: Position, direction: Position) -> Position:
    return {name: base[name] + step_size * scale[name] * direction[name] for name in base}


def _get_log_scales(state: State) -> Float[Array, " d1+2"]:
    coefficients = state.coefficients
    return jnp.log(jnp.hstack([state.factors.A1_rows, coefficients.tau_scale, coefficients.tau_intercept]))


def _set_log_scales(state: State, log_scales: Float[Array, " d1+2"]) -> State:
    scales = jnp.exp(log_scales)
    return state.replace_sites(A1_rows=scales[:-2], tau_scale=scales[-2], tau_intercept=scales[-1])


def _get_position(state: State, data: SweepData, intercepts: InterceptMap) -> Position:
    beta = state.coefficients.beta
    u = beta - compute_explained(state, data)
    scale, shift = intercepts.compute_scale_and_shift(state.tau[0], beta.at[:, 0].add(-u[:, 0]))
    return {
        "loadings": get_loadings(state),
        "c": state.scores.c,
        "intercepts": u[:, 0] / scale + shift,
        "slopes": u[:, 1:] / state.tau[1:],
        "log_scales": _get_log_scales(state),
    } | {name: state.extensions[name] for name in compute_term_prior_sds(state, data)}


def _set_position(
    state: State, data: SweepData, intercepts: InterceptMap, position: Position
) -> tuple[State, Float[Array, " task"]]:
    """The state at ``position``, and each ``u_0``."""
    terms = {name: position[name] for name in compute_term_prior_sds(state, data)}
    state = replace_loadings(state, position["loadings"]).replace_sites(c=position["c"], **terms)
    state = _set_log_scales(state, position["log_scales"])
    rest = compute_explained(state, data) + state.tau * jnp.pad(position["slopes"], ((0, 0), (1, 0)))
    scale, shift = intercepts.compute_scale_and_shift(state.tau[0], rest)
    u_0 = scale * (position["intercepts"] - shift)
    return state.replace_sites(beta=rest + u_0[:, None] * (np.arange(rest.shape[1]) == 0)), u_0


def _evaluate_position(
    state: State, data: SweepData, intercepts: InterceptMap, anchor: Array, position: Position
) -> tuple[Float[Array, " row"], Array]:
    """The rows' predictors at ``position``, and the log prior of it and of the anchor."""
    state, u_0 = _set_position(state, data, intercepts, position)
    (gate, score_variance), loading_sd = compute_score_prior(state, data), compute_loading_sd(state, data)
    squares = jnp.sum((position["loadings"] / loading_sd) ** 2)
    squares += jnp.sum((position["c"].T - state.scores.m[:, None] * gate) ** 2 / score_variance)
    squares += sum(
        jnp.sum((position[name] / sd) ** 2) for name, sd in compute_term_prior_sds(state, data).items()
    )
    squares += jnp.sum(position["slopes"] ** 2) + jnp.sum((u_0 / state.tau[0]) ** 2)
    squares += jnp.sum((position["log_scales"] - anchor) ** 2) / ANCHOR_SD**2
    log_prior = evaluate_row_scale_prior(state.factors.A1_rows, np.arange(len(state.tau)), state).sum()
    log_prior -= len(gate) * position["log_scales"][:-2].sum()
    log_prior += evaluate_half_t(state.coefficients.tau_scale, data.scales.tau_scale)
    log_prior += evaluate_half_t(state.coefficients.tau_intercept, data.scales.tau_intercept)
    log_prior -= intercepts.weight.sum() * jnp.log(state.tau[0] / intercepts.sd)
    return compute_predictor(state, data), log_prior - squares / 2


def _compute_geometry(
    state: State, data: SweepData, curvature: Float[Array, " row"]
) -> tuple[Position, InterceptMap]:
    """The diagonal of the Hessian, averaged over the prior of ``A1``, ``c`` and ``u``; and the map."""
    rows = data.rows
    assert rows is not None
    # Any mass matrix is valid, so single precision is enough.
    rows, weight = replace(rows, x=_to_single(rows.x)), _to_single(curvature)
    # Adding zeros that depend on the state keeps XLA from holding the squares for the whole call.
    squared_rows = replace(
        rows,
        x=(rows.x + 0 * weight[0]) ** 2,
        row_data=jax.tree.map(lambda a: a if a.dtype.kind == "i" else a**2, rows.row_data),
    )
    tau, cross = state.tau, rows.compute_scores(weight).astype(float)
    intercept_precision = cross[:, 0] + tau[0] ** -2
    slopes = cross / intercept_precision[:, None]
    intercepts = InterceptMap(slopes[:, 0], slopes, tau[0])
    information = jnp.maximum(squared_rows.compute_scores(weight) - cross * slopes, 0)
    (gate, score_variance), loading_sd = compute_score_prior(state, data), compute_loading_sd(state, data)
    d2, rank = state.effects.W.shape[1], len(gate)
    regressor_squares = jnp.vstack(
        [data.y.T[:d2] ** 2, score_variance + (state.scores.m[:, None] * gate) ** 2]
    )
    mass = {
        "loadings": loading_sd**-2 + (regressor_squares @ information).T,
        "c": 1 / score_variance.T + information @ loading_sd[:, d2:] ** 2,
    }
    tau_scale, tau_intercept = state.coefficients.tau_scale, state.coefficients.tau_intercept
    total = information.sum(axis=0) * tau**2
    total = total.at[0].set(jnp.sum(intercepts.weight * (1 + intercepts.weight)))
    by_feature = total * (tau_scale * state.factors.A1_rows / tau) ** 4
    intercept = total[0] * (tau_intercept / tau[0]) ** 4
    mass["intercepts"] = intercept_precision * tau[0] ** 2
    mass["slopes"] = 1 + information[:, 1:] * tau[1:] ** 2
    mass["log_scales"] = jnp.hstack([by_feature + 2 * rank, by_feature.sum(), intercept]) + ANCHOR_SD**-2 + 2
    if sds := compute_term_prior_sds(state, data):
        # The offset is linear in the coefficients, so with squared columns its gradient is their information.
        squared_data = replace(data, rows=squared_rows)
        term_information = jax.grad(
            lambda sites: curvature @ compute_term_offset(state.replace_sites(**sites), squared_data)
        )(sds)
        mass |= {name: sd**-2 + term_information[name] for name, sd in sds.items()}
    return mass, intercepts
