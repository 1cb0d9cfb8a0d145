"""Gaussian variates and marginal likelihoods in information form."""

import math

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float

from bayes_metatensor.inference.randomness import RandomPool

# An overrelaxed update (Adler) has this correlation with the old value, about the conditional mean. It speeds
# up coupled blocks such as loadings and scores. A larger magnitude would slow the mixing of variances.
RELAXATION = -0.4


def overrelax_conditional(precision: Array, score: Array) -> tuple[Array, Array]:
    """The precision and shift of an overrelaxed step, from the conditional's precision and score at 0."""
    return precision / (1 - RELAXATION**2), score / (1 + RELAXATION)


def sample_gaussian(
    precision: Float[Array, "n n"], shift: Float[Array, " n"], rng: RandomPool
) -> Float[Array, " n"]:
    """Sample the density proportional to ``exp(shift . v - v' precision v / 2)``. Takes ``n`` normals."""
    if len(shift) == 1:
        return shift / precision[0] + rng.normal(1) * lax.rsqrt(precision[0])
    root = lax.linalg.cholesky(precision.T, symmetrize_input=False)  # Transposed, it has LAPACK's layout.
    half = solve_triangular(root, shift, lower=True) + rng.normal(len(shift))
    return solve_triangular(root, half, lower=True, trans=1)


def sample_multipliers(
    precision: Float[Array, "n n"], score: Float[Array, " n"], prior: Float[Array, " n"], rng: RandomPool
) -> Float[Array, " n"]:
    """Sample multipliers with priors ``N(0, 1 / prior)``, from the likelihood's precision and score at 1."""
    return 1 + sample_gaussian(precision + jnp.diag(prior), score - prior, rng)


def sample_multiplier(precision: Array, score: Array, prior: Array, rng: RandomPool) -> Array:
    """`sample_multipliers` for a scalar."""
    return (precision + score) / (precision + prior) + rng.normal() * lax.rsqrt(precision + prior)


def compute_log_marginal(
    mean: ArrayLike, variance: ArrayLike, precision: Array, shift: Array, is_local: bool
) -> Array:
    """``sum_t log E exp(shift_t v_t - precision_t v_t^2 / 2)`` for ``v_t ~ N(mean_t, variance_t)``.

    The logarithms cost the most, so if the tasks are on one device (``is_local``), up to four share one.
    """
    ratio = 1 + precision * variance
    squares = (variance * shift**2 + mean * (2 * shift - precision * mean)) / ratio
    squares, ratio = (a.reshape(math.gcd(len(a), 4 if is_local else 1), -1) for a in (squares, ratio))
    # Without the barrier, XLA passes the terms of a long sum to a slower library.
    return lax.optimization_barrier(sum(squares) - jnp.log(math.prod(ratio))).sum() / 2


def compute_scalar_posterior(
    mean: Array, variance: Array, precision: Array, shift: Array
) -> tuple[Array, Array]:
    """The posterior mean and sd of each ``v_t`` of `compute_log_marginal`."""
    ratio = 1 + precision * variance
    return (mean + variance * shift) / ratio, jnp.sqrt(variance / ratio)


def sample_scalars(mean: Array, variance: Array, precision: Array, shift: Array, rng: RandomPool) -> Array:
    """Sample each ``v_t`` of `compute_log_marginal` from its posterior."""
    posterior_mean, sd = compute_scalar_posterior(mean, variance, precision, shift)
    return posterior_mean + sd * rng.normal(len(shift))
