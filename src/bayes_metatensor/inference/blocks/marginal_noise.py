"""Updates of the noise variances with every ``u_t`` integrated out."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StepCounts
from bayes_metatensor.inference.blocks.densities import evaluate_half_t
from bayes_metatensor.inference.blocks.noise import evaluate_noise_prior
from bayes_metatensor.inference.blocks.regression import compute_explained
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.parameters import compute_noise_dof


@dataclass(frozen=True)
class MarginalNoiseBlock(GibbsBlock):
    """A random-walk step for each ``sigma_t`` and its mixture component.

    Where ``u_t`` absorbs many of a task's rows it nearly fixes ``sigma_t``, and `TaskNoiseBlock` seldom
    crosses between the components of the prior.

    Attributes
    ----------
    min_absorbed_share
        The block is skipped while ``u`` absorbs a smaller share of the rows, at the typical noise.
    """

    min_absorbed_share: float = 0.1
    name = "marginal_noise"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return DrawCount(1, 2) * len(data.y)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        likelihood, noise = state.workspace.likelihood, state.noise
        covariance = likelihood.compute_covariance(state.tau)
        signal = state.tau**2 * likelihood.get_diagonal().mean(axis=1)
        absorbed_share = jnp.sum(signal / (signal + jnp.exp(noise.log_noise))) / data.count.mean()
        normal, (selector, acceptance) = rng.normal(len(data.y)), rng.uniform(2, len(data.y))

        def sample_noise() -> tuple[Array, Array, StepCounts]:
            dof = compute_noise_dof(noise.log_dof) + jnp.maximum(data.count - likelihood.feature_count, 0)
            # Steps near zero would cross nothing.
            step = (2.5 * jnp.sign(normal) + normal) * lax.rsqrt(dof)
            candidates, explained = (
                noise.noise * jnp.exp(jnp.arange(2)[:, None] * step),
                compute_explained(state, data),
            )

            def evaluate_density(variance: Array) -> tuple[Array, Array]:
                shift = jnp.outer(jnp.sqrt(variance) - jnp.sqrt(noise.noise), state.effects.W[:, -1])
                residuals = likelihood.subtract_fitted(explained + shift)
                stored = residuals.compute_log_likelihood(covariance, variance, data.count)
                prior = evaluate_noise_prior(noise._replace(noise=variance), data)
                mass = jnp.cumsum(jnp.exp(prior - prior.max(axis=0)), axis=0)
                density = stored - data.rss / (2 * variance) + prior.max(axis=0) + jnp.log(mass[-1])
                return density, jnp.sum(mass < selector * mass[-1], axis=0)

            densities, components = lax.map(evaluate_density, candidates)
            is_accepted = jnp.log(acceptance) < densities[1] - densities[0]
            return (
                jnp.where(is_accepted, candidates[1], noise.noise),
                jnp.where(is_accepted, components[1], noise.noise_component),
                StepCounts.create(accepted=is_accepted.sum(), proposals=len(step)),
            )

        variance, component, counts = lax.cond(
            absorbed_share > self.min_absorbed_share,
            sample_noise,
            lambda: (noise.noise, noise.noise_component, StepCounts.create()),
        )
        return state.replace_sites(noise=variance, noise_component=component), counts


@dataclass(frozen=True)
class VariancePartitionBlock(GibbsBlock):
    """Shift variance between ``tau`` and the noise at a fixed total, with every ``u_t`` integrated out.

    With far fewer rows in a task than features, ``x_t u_t`` resembles noise. Only the total is then well
    determined, and updates that condition on ``u`` move along the ridge in tiny steps.
    """

    name = "variance_partition"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        likelihood, scales = state.workspace.likelihood, data.scales
        coefficients, noise = state.coefficients, state.noise
        covariance, variance = likelihood.compute_covariance(state.tau), jnp.sum(state.tau**2)
        angle = jnp.arctan(jnp.sqrt(variance * data.count.sum() / (data.count @ noise.noise)))
        # The residuals are linear in the multiplier of the noise sds, through `delta`.
        start, end = (
            likelihood.subtract_fitted(compute_explained(source, data))
            for source in (state, state.replace_sites(log_noise=-jnp.inf, noise=0 * noise.noise))
        )

        def apply_step(step: Array) -> State:
            """Add ``step`` to ``angle``. The Jacobian of the log scales is ``1 / sin(2 angle)``."""
            tau_multiplier = abs(jnp.sin(angle + step) / jnp.sin(angle))
            noise_multiplier = abs(jnp.cos(angle + step) / jnp.cos(angle))
            return state.replace_sites(
                tau_scale=coefficients.tau_scale * tau_multiplier,
                tau_intercept=coefficients.tau_intercept * tau_multiplier,
                log_noise=noise.log_noise + 2 * jnp.log(noise_multiplier),
                noise=noise.noise * noise_multiplier**2,
            ).replace_workspace(
                covariance=tuple(tau_multiplier**2 * group for group in covariance),
                residuals=start.interpolate_residuals(end, 1 - noise_multiplier),
            )

        def evaluate_density(step: Array) -> Array:
            new = apply_step(step)
            prior = evaluate_half_t(new.coefficients.tau_scale, scales.tau_scale)
            prior += evaluate_half_t(new.coefficients.tau_intercept, scales.tau_intercept)
            prior -= (new.noise.log_noise / scales.log_noise) ** 2 / 2
            prior -= jnp.log(abs(jnp.sin(2 * (angle + step))))
            workspace, variances = new.workspace, new.noise.noise
            stored = workspace.residuals.compute_log_likelihood(workspace.covariance, variances, data.count)
            return stored.sum() - data.rss @ (0.5 / variances) + prior

        # Pairs of a task's rows identify `tau`. This is about 4 posterior sds of an angle near zero.
        pair_count = jnp.sum(jnp.minimum(data.count, likelihood.feature_count) ** 2) / 2
        width = jnp.minimum(3 * (likelihood.feature_count / pair_count) ** 0.25, 1.5)
        step, counts = slice_sample(evaluate_density, width, rng, is_cheap=False)
        return apply_step(step), counts
