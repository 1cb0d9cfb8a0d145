"""Log densities of the logarithms of scales, up to constants."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.models.priors import HALF_T_DOF


def evaluate_half_t(value: Array, scale: ArrayLike) -> Array:
    """The log density of the log of a half-t variable."""
    ratio = value / scale
    return jnp.log(ratio / (HALF_T_DOF + ratio**2) ** ((HALF_T_DOF + 1) // 2))


def evaluate_half_normal(value: Array, scale: ArrayLike) -> Array:
    """The log density of the log of a half-normal variable."""
    return jnp.log(value / scale) - (value / scale) ** 2 / 2


def evaluate_normals(multiplier: Array, count: ArrayLike, squares: ArrayLike) -> Array:
    """The log density of ``count`` standardised normals with these ``squares``, as their sd is multiplied."""
    return -jnp.log(multiplier) * count - squares / (2 * multiplier**2)


def count_half_t_multiplier_draws(size: int) -> DrawCount:
    """What `sample_half_t_precision` and the multipliers' normal variates consume."""
    return DrawCount(1, (HALF_T_DOF + 1) // 2) * size


def sample_half_t_precision(value: Array, scale: ArrayLike, rng: RandomPool) -> Array:
    """The prior precision of a multiplier of a half-t ``value``, given the t's resampled mixing variable."""
    gamma = -jnp.log(rng.uniform((HALF_T_DOF + 1) // 2, *jnp.shape(value)).prod(axis=0))
    return 2 * gamma * value**2 / (HALF_T_DOF * scale**2 + value**2)
