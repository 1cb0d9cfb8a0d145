"""The terms' priors, as NumPyro sites. This is the only module of the package's terms that imports JAX."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int

from bayes_metatensor.terms.layout import TermLayout, compute_offset

# The prior of smooth_sd, group_sd and serial_ratio is the absolute value of this Student-t (dof, scale),
# and each shared slope has the Student-t itself.
SCALE_DOF, SCALE_SIZE = 3.0, 1.0
# The mean and sd of log(serial_range), whose unit is the typical gap between a task's times.
LOG_RANGE_PRIOR = math.log(5.0), 1.5


def sample_term_sites(
    layout: TermLayout,
    constant: Float[Array, " row"],
    task: Int[Array, " row"],
    noise: Float[Array, " row"],
    row_data: Mapping[str, Any],
) -> Float[Array, " row"]:
    """Declare the terms' sites, and return their contribution to each row's linear predictor.

    Parameters
    ----------
    layout
        The sizes of the terms.
    constant
        ``x[:, 0]``.
    task
        Each row's task. With a serial process the rows must be sorted by task, then by time.
    noise
        The noise variance of each row's task.
    row_data
        The terms' arrays.
    """
    sites: dict[str, Any] = {}

    def sample_site(name: str, distribution: dist.Distribution, *shape: int) -> Any:
        sites[name] = numpyro.sample(name, distribution.expand(shape).to_event(len(shape)))
        return sites[name]

    scale_prior = dist.FoldedDistribution(dist.StudentT(SCALE_DOF, 0.0, SCALE_SIZE))
    if layout.slope_count:
        sample_site("shared_precision", dist.Gamma(SCALE_DOF / 2, SCALE_DOF / 2), layout.slope_count)
    if layout.smooth_sizes:
        sample_site("smooth_sd", scale_prior, len(layout.smooth_sizes))
    if layout.shared_count:
        sample_site("shared_coef", dist.Normal(0.0, compute_shared_sd(layout, sites)), layout.shared_count)
    if layout.factors:
        level_sd = sample_site("group_sd", scale_prior, len(layout.factors))[layout.level_factors]
        sample_site("group_effect", dist.Normal(0.0, level_sd), len(level_sd))
    offset = compute_offset(sites, constant, row_data)
    if not layout.is_serial:
        return offset
    ratio = sample_site("serial_ratio", scale_prior)
    serial_range = sample_site("serial_range", dist.LogNormal(*LOG_RANGE_PRIOR))
    innovations = sample_site("serial_innovation", dist.Normal(), len(task))
    return offset + ratio * jnp.sqrt(noise) * _accumulate_process(
        innovations, task, row_data["time"] / serial_range
    )


def compute_shared_sd(layout: TermLayout, sites: Mapping[str, Any]) -> Float[Array, " shared"]:
    """The prior sd of each entry of ``shared_coef``, given ``shared_precision`` and ``smooth_sd``."""
    smooth_index = np.repeat(np.arange(len(layout.smooth_sizes)), layout.smooth_sizes)
    precision, smooth_sd = (sites.get(name, jnp.empty(0)) for name in ("shared_precision", "smooth_sd"))
    return jnp.concatenate([SCALE_SIZE * precision**-0.5, smooth_sd[smooth_index]])


def _accumulate_process(innovations: Array, task: Array, time: Array) -> Array:
    """The Ornstein-Uhlenbeck process of unit variance and unit range that has these innovations."""
    is_first = jnp.diff(task, prepend=-1) != 0
    gap = jnp.diff(time, prepend=0.0)
    is_tied, positive_gap = ~is_first & (gap <= 0), jnp.where(gap > 0, gap, 1.0)  # Keeps gradients finite.
    decay = jnp.select([is_first, is_tied], [0.0, 1.0], jnp.exp(-positive_gap))
    sd = jnp.select([is_first, is_tied], [1.0, 0.0], jnp.sqrt(-jnp.expm1(-2 * positive_gap)))
    return jax.lax.associative_scan(
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, sd * innovations)
    )[1]
