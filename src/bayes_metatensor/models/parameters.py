"""Deterministic functions of the models' sites, for the NumPyro models and the Gibbs blocks alike."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bayes_metatensor.models.priors import PriorScales

# Top-level scales. They are kept with the draws, so that the log prior of a draw can be evaluated.
HYPERPARAMETERS = ("log_main", "W_scale", "A1_scale", "tau_scale", "tau_intercept", "gamma_scale")


def compute_idiosyncratic_sd(
    rows: Float[Array, " d1"], scale: Array, intercept: Array
) -> Float[Array, " d1"]:
    """``tau``. It shares each feature's scale with ``A1``, and the intercept has a further term."""
    return jnp.sqrt((scale * rows) ** 2 + (jnp.arange(len(rows)) == 0) * intercept**2)


def compute_column_scales(d2: int, W_scale: ArrayLike, scales: PriorScales) -> Float[Array, " d2"]:
    """The prior scale of each element of ``W_columns``."""
    return jnp.where(jnp.arange(d2) == 0, scales.mean_slopes, W_scale)


def compute_effect_sd(
    log_main: Array, rows: Float[Array, " slopes"], columns: Float[Array, " d2"]
) -> Float[Array, "d1 d2"]:
    """The prior sd of ``W``: 1 for the grand mean, one scale for main effects, and products for the rest."""
    return jnp.vstack(
        [jnp.where(jnp.arange(len(columns)) > 0, jnp.exp(log_main), 1.0), rows[:, None] * columns]
    )


def compute_noise_dof(log_dof: ArrayLike) -> Array:
    """``eta``."""
    return 2 + jnp.exp(log_dof)


def get_shared_parameters(sites: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that `compute_task_prior` reads, and the `HYPERPARAMETERS` that the model has.

    A part of the default model that ``sites`` lacks takes the value that switches it off.
    """
    (d1, rank), d2 = sites["A1"].shape, len(sites["A2"])
    rows, zero = sites.get("A1_rows", jnp.ones(d1)), jnp.zeros(())
    return {
        "A1": sites["A1"],
        "A2": sites["A2"],
        "W": sites.get("W", jnp.zeros((d1, d2))),
        "m": sites.get("m", jnp.zeros(rank)),
        "nu": sites.get("nu", jnp.zeros(rank)),
        "tau": compute_idiosyncratic_sd(rows, sites.get("tau_scale", zero), sites.get("tau_intercept", zero)),
        "delta": sites.get("delta", jnp.zeros(d1)),
        "sigma": jnp.exp(sites.get("log_noise", zero) / 2),
        "gamma": sites.get("gamma", jnp.zeros(d2 - 1)),
        "eta": compute_noise_dof(sites.get("log_dof", jnp.inf)),
    } | {name: sites[name] for name in HYPERPARAMETERS if name in sites}
