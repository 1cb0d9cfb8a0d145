"""Updates of the noise variances, given each task's residual sum of squares."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy.special import xlogy

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint, StepCounts
from bayes_metatensor.inference.blocks.densities import evaluate_half_normal, evaluate_normals
from bayes_metatensor.inference.blocks.regression import compute_loading_sd
from bayes_metatensor.inference.blocks.steps import (
    SLICE_DRAWS,
    count_hamiltonian_draws,
    sample_task_feature_slopes,
    slice_sample,
)
from bayes_metatensor.inference.linalg.batched import take_unchecked
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import NoiseSites, State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.parameters import compute_noise_dof
from bayes_metatensor.models.task_prior import NOISE_COMPONENTS, compute_noise_features


@dataclass(frozen=True)
class SharedNoiseBlock(GibbsBlock):
    """One ``sigma`` for all tasks."""

    name = "noise"

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        noise = start.noise * start.sample_multiplier()
        return state.replace_sites(log_noise=np.log(start.noise), noise=noise * state.noise.noise)

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        residuals = state.workspace.likelihood.subtract_fitted(state.coefficients.beta)
        count, total = data.count.sum(), jnp.sum(data.rss + residuals.sum_squares())

        def evaluate_density(step: Array) -> Array:
            level = state.noise.log_noise + step
            return (
                evaluate_normals(jnp.exp(level / 2), count, total) - (level / data.scales.log_noise) ** 2 / 2
            )

        step, counts = slice_sample(evaluate_density, 2.0, rng)
        level = state.noise.log_noise + step
        return state.replace_sites(log_noise=level, noise=jnp.full(len(data.y), jnp.exp(level))), counts


class NoiseLikelihood(NamedTuple):
    """Each task's likelihood of ``p = 1 / sigma_t``: ``p^dof exp(linear p - squares p^2 / 2)``.

    The linear term arises because ``delta sigma_t`` is part of the task's coefficients.
    """

    dof: Float[Array, " task"]
    squares: Float[Array, " task"]
    linear: Float[Array, " task"]


class NoiseConditional(NamedTuple):
    """That likelihood times an inverse-gamma prior, as the log density of ``w = log p``."""

    constant: Array
    dof: Array
    squares: Array
    linear: Array

    @classmethod
    def create(
        cls, likelihood: NoiseLikelihood, dof: Array, log_scale: Array, log_gamma: Array
    ) -> NoiseConditional:
        """For the prior ``InvGamma(dof / 2, exp(log_scale) / 2)``; ``log_gamma = log Gamma(dof / 2)``."""
        constant = dof / 2 * (log_scale - math.log(2)) - log_gamma
        return cls(constant, likelihood.dof + dof, likelihood.squares + jnp.exp(log_scale), likelihood.linear)

    def find_mode(self) -> Array:
        """The value of ``p`` at the mode of ``w``."""
        return 2 * self.dof / (jnp.sqrt(self.linear**2 + 4 * self.dof * self.squares) - self.linear)

    def evaluate_density(self, p: Array) -> Array:
        return self.constant + self.dof * jnp.log(p) + p * (self.linear - self.squares * p / 2)


class TaskConstants(NamedTuple):
    """What `_sample_task_noise` reads of each task's row count."""

    log_weight: Float[Any, "component task"]
    reflection_probability: Float[Any, " task"]


@dataclass(frozen=True)
class TaskNoiseBlock(SharedNoiseBlock):
    """Each ``sigma_t`` and its mixture component; then ``gamma``, its scale, ``sigma`` and ``eta``.

    The last four are updated at fixed ``u``, and at each ``sigma_t``'s standardised distance from its
    conditional mode. That mixes about as well as integrating ``sigma_t`` out, which ``delta`` prevents.
    ``W[:, 0]`` moves with ``sigma``, so that the mean of ``W[:, 0] + delta (sigma_t - sigma)`` stays fixed.
    """

    def prepare_data(self, data: SweepData) -> TaskConstants:
        d1 = data.likelihood.feature_count
        return TaskConstants(
            xlogy(1, NOISE_COMPONENTS.compute_weights(data.count - d1).T),  # log(0) with no warning.
            0.9 * np.minimum(2 * d1 / (data.count + 1), 1),
        )

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        state = super().initialize(state, data, start)
        return state.replace_sites(log_dof=np.float64(2), gamma_scale=np.float64(0.2))

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        task_count, d2 = data.y.shape
        return (
            count_hamiltonian_draws(d2 - 1)
            + SLICE_DRAWS * (4 if d2 > 1 else 2)
            + DrawCount(uniforms=4 * task_count)
        )

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        noise, beta, delta = state.noise, state.coefficients.beta, state.effects.W[:, -1]
        xx, xr, _ = state.workspace.residuals.project_coefficients(jnp.broadcast_to(delta, beta.shape))
        rss, sd, sigma = data.rss + state.workspace.rss, jnp.sqrt(noise.noise), jnp.exp(noise.log_noise / 2)

        # The share of a change in sigma that W[:, 0] offsets: what the sigma_t do not follow, as far as the
        # rows are more precise than its prior. It reads nothing that the change moves.
        mean, mean_sd = state.effects.W[:, 0], compute_loading_sd(state, data)[:, 0]
        information = jnp.sum(
            xx * jnp.maximum(data.count - 1, 0) / (abs(rss - xr**2 / (xx + 1e-100)) + 1e-100)
        )
        share = data.count @ (data.count / (data.count + compute_noise_dof(noise.log_dof))) / data.count.sum()
        share *= information / (information + jnp.sum((delta / mean_sd) ** 2) + 1e-100)

        def compute_change(log_noise: Array) -> Array:
            return jnp.exp(log_noise / 2) - sigma

        def compute_likelihood(log_noise: Array) -> NoiseLikelihood:
            # The residuals at sigma_t = 0 gain shift x delta.
            shift = sd + (1 - share) * compute_change(log_noise)
            return NoiseLikelihood(data.count, rss + shift * (2 * xr + shift * xx), xr + shift * xx)

        def evaluate_mean_prior(log_noise: Array) -> Array:
            return -jnp.sum(((mean + share * compute_change(log_noise) * delta) / mean_sd) ** 2) / 2

        y = compute_noise_features(data.y)
        noise, task_counts = _sample_task_noise(
            noise, compute_likelihood(noise.log_noise), y, data.block_data[self.name], rng
        )
        noise, counts = _sample_noise_prior(noise, compute_likelihood, evaluate_mean_prior, y, data, rng)
        change = compute_change(noise.log_noise)
        return state._replace(noise=noise).replace_sites(
            beta=beta + jnp.outer(jnp.sqrt(noise.noise) - sd - (1 - share) * change, delta),
            W=state.effects.W.at[:, 0].add(share * change * delta),
        ), counts + task_counts


def _compute_component_constants(log_dof: Array) -> tuple[Array, Array, Array]:
    """Each component's ``dof``, ``log(dof scale)`` and ``log Gamma(dof / 2)``."""
    dof = NOISE_COMPONENTS.get_dof(compute_noise_dof(log_dof))
    return dof, jnp.log(dof * NOISE_COMPONENTS.scale), compute_log_gamma(dof / 2)


def _create_component_conditionals(
    noise: NoiseSites, likelihood: NoiseLikelihood, y: Float[Array, "task d2-1"]
) -> NoiseConditional:
    """Each task's conditional under each component, along a new first axis."""
    dof, log_scale, log_gamma = (a[:, None] for a in _compute_component_constants(noise.log_dof))
    return NoiseConditional.create(likelihood, dof, log_scale + noise.log_noise + y @ noise.gamma, log_gamma)


def evaluate_noise_prior(noise: NoiseSites, data: SweepData) -> Float[Array, "component task"]:
    """The joint log prior density of each component and ``log sigma_t``, up to a constant."""
    prior = _create_component_conditionals(
        noise, NoiseLikelihood(*jnp.zeros(3)), compute_noise_features(data.y)
    )
    return data.block_data[TaskNoiseBlock.name].log_weight + prior.evaluate_density(lax.rsqrt(noise.noise))


def compute_log_gamma(x: Array) -> Array:
    """``log Gamma(x)`` for ``x >= 1``, within 1e-8, by Stirling's series. XLA's own is many times slower."""
    z = x + 4
    series = (1 / 12 - (1 / 360 - 1 / (1260 * z**2)) / z**2) / z + math.log(2 * math.pi) / 2
    return (z - 0.5) * jnp.log(z) - z + series - jnp.log(x * (x + 1) * (x + 2) * (x + 3))


def _sample_task_noise(
    noise: NoiseSites,
    likelihood: NoiseLikelihood,
    y: Float[Array, "task d2-1"],
    constants: TaskConstants,
    rng: RandomPool,
) -> tuple[NoiseSites, StepCounts]:
    """A Metropolis step for each task's component and ``sigma_t``.

    The proposal is each component's Laplace approximation, with logistic tails so that no state is absorbing.
    With ``reflection_probability`` its quantile mirrors the current one. That overrelaxation about halves
    the autocorrelation time where ``u_t`` nearly fixes ``sigma_t``, as rows barely outnumber features.
    Both act on ``root = (p / mode)^(2/3)``, which is nearly symmetric (Wilson and Hilferty). On a skewed
    scale, the mirror image of a point in the long tail would be rejected sweep after sweep.
    """
    conditional = _create_component_conditionals(noise, likelihood, y)
    mode = conditional.find_mode()
    peak, width = (
        conditional.evaluate_density(mode),
        0.39 * lax.rsqrt(conditional.dof + conditional.squares * mode**2),
    )
    log_mass = peak + constants.log_weight
    mass = jnp.cumsum(width * jnp.exp(log_mass - log_mass.max(axis=0)), axis=0)
    selector, quantile, reflection, acceptance = rng.uniform(4, len(y))
    components = jnp.stack([noise.noise_component, jnp.sum(mass < selector * mass[-1], axis=0)])

    # From here on, the first axis holds the current value and the proposal.
    conditional, mode, peak, width = jax.tree.map(
        lambda a: jnp.take_along_axis(jnp.broadcast_to(a, mass.shape), components, axis=0, mode="clip"),
        (conditional, mode, peak, width),
    )
    # The Jacobian puts the mode of `root` slightly below 1.
    centre, root = 1 - 2.3 * width**2, jnp.exp(-jnp.log(noise.noise * mode[0] ** 2) / 3)
    current = (root - centre[0]) / width[0]
    proposal = jnp.where(
        reflection < constants.reflection_probability, -current, jnp.log(quantile / (1 - quantile))
    )
    root = jnp.stack([root, centre[1] + proposal * width[1]])
    p, distance = mode * root * jnp.sqrt(root), abs(jnp.stack([current, proposal]))
    # A negative root gives NaN, which is rejected.
    log_weight = conditional.evaluate_density(p) - peak + distance
    log_weight += jnp.log((1 + jnp.exp(-distance)) ** 2 / root)
    is_accepted = jnp.log(acceptance) < log_weight[1] - log_weight[0]
    return noise._replace(
        noise=jnp.where(is_accepted, p[1] ** -2, noise.noise),
        noise_component=jnp.where(is_accepted, components[1], components[0]),
    ), StepCounts.create(accepted=is_accepted.sum(), proposals=len(y))


def _sample_noise_prior(
    noise: NoiseSites,
    compute_likelihood: Callable[[Array], NoiseLikelihood],
    evaluate_mean_prior: Callable[[Array], Array],
    y: Float[Array, "task d2-1"],
    data: SweepData,
    rng: RandomPool,
) -> tuple[NoiseSites, StepCounts]:
    scales, feature_count, counts = data.scales, y.shape[1], StepCounts.create()

    def create_conditional(log_noise: Array, log_dof: Array, varying: Array) -> NoiseConditional:
        dof, log_scale, log_gamma = (
            take_unchecked(a, noise.noise_component) for a in _compute_component_constants(log_dof)
        )
        return NoiseConditional.create(
            compute_likelihood(log_noise), dof, log_scale + log_noise + varying, log_gamma
        )

    current = create_conditional(noise.log_noise, noise.log_dof, y @ noise.gamma)
    distance = jnp.log(lax.rsqrt(noise.noise) / current.find_mode()) * jnp.sqrt(current.dof)

    def transport_tasks(*parameters: Array) -> tuple[Array, Array]:
        """Each ``1 / sigma_t`` at its fixed distance, and their log density with the Jacobian."""
        conditional = create_conditional(*parameters)
        p = conditional.find_mode() * jnp.exp(distance * lax.rsqrt(conditional.dof))
        return p, lax.optimization_barrier(
            conditional.evaluate_density(p) - jnp.log(conditional.dof) / 2
        ).sum()

    gamma = noise.gamma
    if feature_count:
        information = jnp.mean((current.dof - data.count) * data.count / (2 * (current.dof + 2)))
        gamma, counts = sample_task_feature_slopes(
            lambda varying: transport_tasks(noise.log_noise, noise.log_dof, varying)[1],
            gamma,
            noise.gamma_scale,
            information,
            3,
            y,
            data,
            rng,
        )
    varying, squares = y @ gamma, feature_count * gamma @ gamma / noise.gamma_scale**2

    def sample_scalar(index: Any, carry: tuple[Any, ...], rng: RandomPool) -> tuple[Any, ...]:
        """Shift ``log sigma^2`` or ``log(eta - 2)``; scale ``gamma`` with its scale, or the scale alone."""
        point, counts = carry

        def evaluate_density(step: Array) -> Array:
            log_noise, log_dof, log_joint, log_alone = point + step * (jnp.arange(4) == index)
            prior = evaluate_half_normal(
                noise.gamma_scale * jnp.exp(log_joint + log_alone), scales.gamma_scale
            )
            prior += evaluate_normals(jnp.exp(log_alone), feature_count, squares)
            prior += evaluate_mean_prior(log_noise)
            prior -= (
                (log_noise / scales.log_noise) ** 2 + ((log_dof - scales.log_dof_mean) / scales.log_dof) ** 2
            ) / 2
            return transport_tasks(log_noise, log_dof, jnp.exp(log_joint) * varying)[1] + prior

        step, new_counts = slice_sample(evaluate_density, jnp.where(index == 0, 1.0, 3.0), rng)
        return point.at[index].add(step), counts + new_counts

    carry = jnp.stack([noise.log_noise, noise.log_dof, 0.0, 0.0]), counts
    (log_noise, log_dof, log_joint, log_alone), counts = rng.run_loop(
        4 if feature_count else 2, sample_scalar, carry, SLICE_DRAWS
    )
    return noise._replace(
        noise=transport_tasks(log_noise, log_dof, jnp.exp(log_joint) * varying)[0] ** -2,
        log_noise=log_noise,
        log_dof=log_dof,
        gamma=gamma * jnp.exp(log_joint),
        gamma_scale=noise.gamma_scale * jnp.exp(log_joint + log_alone),
    ), counts
