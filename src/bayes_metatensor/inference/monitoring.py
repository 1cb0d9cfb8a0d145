"""What is recorded of each draw, by either sampler."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from bayes_metatensor.models.parameters import get_shared_parameters


def select_traced(size: int, count: int = 192) -> Int[np.ndarray, " traced"]:
    """The indices of the elements whose draws get rank-normalised checks and trace plots."""
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def observe_sites(
    sites: Mapping[str, Any], parameter_names: tuple[str, ...], traced: Int[ArrayLike, " traced"]
) -> tuple[dict[str, Any], Float[Array, "task d1+1"]]:
    """The draws to keep, with traces under ``traced_*``; and each task's coefficients and noise sd.

    ``parameter_names`` are the family's and the terms' sites, and ``traced`` indexes the flattened ``beta``.
    """
    kept, beta = get_shared_parameters(sites), sites["beta"]
    noise_sd = jnp.sqrt(sites["noise"]) if "noise" in sites else jnp.full(len(beta), kept["sigma"])
    kept["traced_coef"] = beta.ravel()[traced]
    for name in parameter_names:
        kept[name] = sites[name]
        kept[f"traced_{name}"] = sites[name].ravel()[select_traced(sites[name].size, 64)]
    return kept, jnp.column_stack([beta, noise_sd])
