"""Polya-Gamma variates, which make a logistic kernel conditionally Gaussian."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_metatensor.inference.randomness import DrawCount, RandomPool


def count_polya_gamma_draws(size: int, has_unit_shape: bool) -> DrawCount:
    """What `sample_polya_gamma` consumes for ``size`` variates."""
    return DrawCount(1 if has_unit_shape else 2, 2) * size


def sample_polya_gamma(
    shape: Float[Array, " row"], tilt: Float[Array, " row"], has_unit_shape: bool, rng: RandomPool
) -> Float[Array, " row"]:
    """``PG(shape, tilt) = sum_k Gamma(shape) / (2 pi^2 (k - 1/2)^2 + tilt^2 / 2)``, for positive shapes.

    The first term is sampled exactly, and the rest as one inverse Gaussian variable with their mean and
    variance.
    At a large tilt the whole sum is inverse Gaussian. The first two cumulants are exact, and the third is
    within 1% at shape 1 and 4% at any other.
    """
    size, tilt = len(tilt), jnp.maximum(jnp.abs(tilt), 1e-2)
    decay = jnp.exp(-tilt)
    tanh = (1 - decay) / (1 + decay)
    first = jnp.where(tilt < 8, 2 / (jnp.pi**2 + tilt**2), 0.0)
    mean = tanh / (2 * tilt) - first
    variance = (2 * tanh - tilt * (1 - tanh**2)) / (4 * tilt**3) - first**2

    exponential = -jnp.log(rng.uniform(size))
    gamma = (
        exponential
        if has_unit_shape
        else _transform_to_gamma(shape + 1, rng.normal(size)) * jnp.exp(-exponential / shape)
    )
    first, mean, variance, gamma = lax.optimization_barrier((first, mean, variance, gamma))
    # Michael, Schucany and Haas's transformation, for an inverse Gaussian variable of mean 1.
    half_square = rng.normal(size) ** 2 * variance / (2 * shape * mean**2)
    root = 1 + half_square + jnp.sqrt(half_square * (2 + half_square))
    remainder = shape * mean * jnp.where(rng.uniform(size) * (1 + root) < 1, root, 1 / root)
    return lax.optimization_barrier(first * gamma + remainder)


def _transform_to_gamma(shape: Float[Array, " row"], normal: Float[Array, " row"]) -> Float[Array, " row"]:
    """Wilson and Hilferty's cube, rescaled to the gamma distribution's exact mean and variance."""
    mode = shape - 1 / 3
    cube = mode * (1 + normal / jnp.sqrt(9 * mode)) ** 3
    return jnp.maximum(shape + (cube - shape) * jnp.sqrt(shape / (mode + 4 / 9 + 5 / (243 * mode))), 0)
