"""Gaussian updates of a dense vector of effects, bordered by the effects of a grouping's levels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from bayes_metatensor.inference.blocks.base import StepCounts
from bayes_metatensor.inference.blocks.densities import evaluate_half_t
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample
from bayes_metatensor.inference.linalg.gaussian import compute_log_marginal, sample_gaussian
from bayes_metatensor.inference.randomness import RandomPool


class DenseLikelihood(NamedTuple):
    """The log likelihood ``score . step - step' precision step / 2`` of a change to the dense effects."""

    precision: Float[Array, "p p"]
    score: Float[Array, " p"]

    def sample_step(self, value: Float[Array, " p"], sd: Float[Array, " p"], rng: RandomPool) -> Array:
        """Sample the change to ``value``, whose prior is ``N(0, sd^2)``. Takes ``p`` normals."""
        return sample_gaussian(self.precision + jnp.diag(sd**-2), self.score - value / sd**2, rng)


class LevelLikelihood(NamedTuple):
    """The same for the levels' effects, whose precision is diagonal; ``border`` couples the two."""

    precision: Float[Array, " level"]
    score: Float[Array, " level"]
    border: Float[Array, "level p"]

    def sample_sd(
        self, effect: Float[Array, " level"], sd: Array, rng: RandomPool
    ) -> tuple[Array, StepCounts]:
        """Sample the levels' prior sd with their effects integrated out. Takes `SLICE_DRAWS`."""
        return sample_marginal_sd(sd, 1.0, self.precision, self.score + self.precision * effect, rng)

    def eliminate_levels(
        self, dense: DenseLikelihood, effect: Float[Array, " level"], sd: Array
    ) -> tuple[DenseLikelihood, Callable[[Array, RandomPool], Array]]:
        """Integrate out the levels' effects, by a Schur complement.

        Returns the marginal likelihood of the dense effects, and a function that samples the change to the
        levels' effects given the change to the dense ones. It takes one normal for each level.
        """
        variance, score = 1 / (self.precision + sd**-2), self.score - effect / sd**2
        gain = self.border.T * variance

        def sample_level_step(dense_step: Array, rng: RandomPool) -> Array:
            return variance * score - dense_step @ gain + jnp.sqrt(variance) * rng.normal(len(effect))

        return DenseLikelihood(
            dense.precision - gain @ self.border, dense.score - gain @ score
        ), sample_level_step


def sample_marginal_sd(
    sd: Array, unit: Any, precision: Array, shift: Array, rng: RandomPool
) -> tuple[Array, StepCounts]:
    """A slice step for the half-t ``sd`` of independent effects, which are integrated out.

    ``precision`` and ``shift`` are the likelihood of the effects in multiples of ``unit``.
    """

    def evaluate_density(step: Array) -> Array:
        proposal = sd * jnp.exp(step)
        likelihood = compute_log_marginal(0.0, (proposal / unit) ** 2, precision, shift, is_local=False)
        return likelihood + evaluate_half_t(proposal, 1.0)

    step, counts = slice_sample(evaluate_density, 5.0, rng)
    return sd * jnp.exp(step), counts


def sample_smooth_sd(
    dense: DenseLikelihood,
    value: Float[Array, " p"],
    sd: Float[Array, " p"],
    sizes: tuple[int, ...],
    rng: RandomPool,
) -> tuple[Float[Array, " smooth"], StepCounts]:
    """Sample each curve's sd in turn, with all the dense effects integrated out.

    The curves' coefficients are the last of ``value``, in groups of ``sizes``. Each takes `SLICE_DRAWS`.
    """
    start, offset = len(value) - np.cumsum(sizes[::-1])[::-1], np.arange(max(sizes))
    indices = jnp.asarray(np.where(offset < np.array(sizes)[:, None], start[:, None] + offset, -1))
    shift = dense.score + dense.precision @ value

    def sample_curve_sd(
        curve: Any, carry: tuple[Array, StepCounts], rng: RandomPool
    ) -> tuple[Array, StepCounts]:
        # In units of the prior sds, the curve's posterior over its prior is its marginal likelihood.
        sd, counts = carry
        index = indices[curve]
        selection = 1.0 * (jnp.arange(len(sd))[:, None] == index)
        root = jnp.linalg.cholesky(jnp.eye(len(sd)) + sd[:, None] * dense.precision * sd)
        covariance = cho_solve((root, True), selection)
        variance, rotation = jnp.linalg.eigh(selection.T @ covariance + jnp.diag(1.0 * (index < 0)))
        mean, current = (sd * shift) @ covariance @ rotation, sd[index[0]]
        new, new_counts = sample_marginal_sd(current, current, 1 / variance - 1, mean / variance, rng)
        return jnp.where(selection.any(axis=1), new, sd), counts + new_counts

    sd, counts = rng.run_loop(len(sizes), sample_curve_sd, (sd, StepCounts.create()), SLICE_DRAWS)
    return sd[start], counts
