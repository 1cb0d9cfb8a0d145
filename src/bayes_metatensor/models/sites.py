"""The kinds of sample site that the models use."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike
from numpyro import sample

from bayes_metatensor.models.priors import HALF_T_DOF


class HalfT(dist.FoldedDistribution):
    """The absolute value of a Student-t variable with `HALF_T_DOF` degrees of freedom."""

    def __init__(self, scale: ArrayLike) -> None:
        super().__init__(dist.StudentT(HALF_T_DOF, 0.0, scale))


def sample_normal(name: str, sd: ArrayLike, *shape: int, mean: ArrayLike = 0.0) -> Array:
    return _sample_site(name, dist.Normal(mean, sd), shape)


def sample_half_normal(name: str, scale: ArrayLike, *shape: int) -> Array:
    return _sample_site(name, dist.HalfNormal(scale), shape)


def sample_half_t(name: str, scale: ArrayLike, *shape: int) -> Array:
    return _sample_site(name, HalfT(scale), shape)


def _sample_site(name: str, distribution: dist.Distribution, shape: tuple[int, ...]) -> Array:
    return jnp.asarray(sample(name, distribution.expand(shape).to_event(len(shape))))


def get_base_distribution(distribution: dist.Distribution) -> dist.Distribution:
    """A site's distribution before it was expanded to the site's shape."""
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution
