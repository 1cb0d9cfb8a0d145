"""Move tasks between the typical and the wide component of the noise prior."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock
from bayes_metatensor.inference.blocks.noise import evaluate_noise_prior
from bayes_metatensor.inference.blocks.regression import compute_explained, compute_score_prior
from bayes_metatensor.inference.linalg.batched import invert_cholesky, sum_weighted
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.parameters import compute_noise_dof
from bayes_metatensor.models.task_prior import NOISE_COMPONENTS, compute_noise_features


@dataclass(frozen=True)
class NoiseSwapBlock(GibbsBlock):
    """A Metropolis step between the first two noise components, with ``c_t`` and ``u_t`` integrated out.

    A task's rows may be explained either by unusual coefficients or by large noise. Given its coefficients it
    keeps one explanation for tens of sweeps, and among many tasks the slowest sets the length of the run.

    Attributes
    ----------
    probability
        The share of sweeps that run the block.
    """

    probability: float = 0.5
    name = "noise_swap"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return DrawCount(data.likelihood.normal_count + state.scores.c.size, len(data.y) + 1)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        likelihood, noise, A1, c = state.workspace.likelihood, state.noise, state.factors.A1, state.scores.c
        component, beta = noise.noise_component, state.coefficients.beta
        gate, score_variance = compute_score_prior(state, data)
        prior_scores = (state.scores.m[:, None] * gate).T

        def swap_components() -> tuple[Array, Array, Array, Array]:
            covariance, normal = likelihood.compute_covariance(state.tau), rng.normal(*gate.shape)

            def condition_tasks(variance: Array) -> tuple[Array, Array, Array]:
                """The log marginal likelihood at this noise variance, and a draw of ``c`` and ``beta``."""
                mean = compute_explained(state.replace_sites(noise=variance, c=prior_scores), data)
                residuals = likelihood.subtract_fitted(mean)
                whitened, sample_effects = residuals.whiten_rows(covariance, state.tau, variance, rng)
                xx, xr = whitened.project_loadings(A1, mean)[0]
                root = invert_cholesky(xx + jnp.eye(len(xr))[..., None] / score_variance)
                half = sum_weighted(lambda s: root[:, s], xr)
                density = residuals.compute_log_likelihood(covariance, variance, data.count)
                density += jnp.sum(half**2 / 2 + jnp.log(jnp.diagonal(root).T), axis=0)
                deviation = sum_weighted(lambda s: root[s], half + normal).T
                low_rank = deviation @ A1.T
                return (
                    density - data.rss / (2 * variance),
                    prior_scores + deviation,
                    mean + low_rank + sample_effects(low_rank),
                )

            proposal, log_ratio = _reflect_noise(state, data)
            density, new_c, new_beta = lax.map(condition_tasks, jnp.stack([noise.noise, proposal]))
            is_accepted = jnp.log(rng.uniform(len(c))) < density[1] - density[0] + log_ratio
            return (
                jnp.where(is_accepted, proposal, noise.noise),
                jnp.where(is_accepted, 1 - component, component),
                jnp.where(is_accepted[:, None], new_c[1], c),
                jnp.where(is_accepted[:, None], new_beta[1], beta),
            )

        variance, component, c, beta = lax.cond(
            rng.uniform() < self.probability, swap_components, lambda: (noise.noise, component, c, beta)
        )
        return state.replace_sites(noise=variance, noise_component=component, c=c, beta=beta), None


def _reflect_noise(state: State, data: SweepData) -> tuple[Array, Array]:
    """Each task's proposed variance, and its log prior ratio with the Jacobian; -inf in other components.

    The standardised log variance changes its sign, since an ambiguous task lies between the components.
    """
    noise, (scale, dof) = state.noise, (NOISE_COMPONENTS.scale[1], NOISE_COMPONENTS.dof[1])
    typical = jnp.exp(noise.log_noise + compute_noise_features(data.y) @ noise.gamma)
    is_typical, slope = noise.noise_component == 0, jnp.sqrt(compute_noise_dof(noise.log_dof) / dof)
    ratio = noise.noise / typical
    proposal = typical * jnp.where(is_typical, scale * ratio**-slope, (ratio / scale) ** (-1 / slope))
    old, new = (evaluate_noise_prior(noise._replace(noise=v), data) for v in (noise.noise, proposal))
    log_ratio = jnp.where(is_typical, new[1] - old[0] + jnp.log(slope), new[0] - old[1] - jnp.log(slope))
    return proposal, jnp.where(noise.noise_component < 2, log_ratio, -jnp.inf)
