"""The two NumPyro models. They define the posterior that every sampler targets."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float
from numpyro import deterministic, factor, sample

from bayes_metatensor.models.observations import Observations
from bayes_metatensor.models.parameters import (
    compute_column_scales,
    compute_effect_sd,
    compute_idiosyncratic_sd,
    compute_noise_dof,
)
from bayes_metatensor.models.priors import LOG_MAIN_SD, Priors, PriorScales, compute_element_scale
from bayes_metatensor.models.sites import sample_half_normal, sample_half_t, sample_normal
from bayes_metatensor.models.task_prior import (
    NOISE_COMPONENTS,
    compute_noise_features,
)
from bayes_metatensor.terms.sites import sample_term_sites


def full_model(data: Observations, rank: int, priors: Priors = Priors()) -> None:
    """The default model, which contains the paper's.

    ::

        R_i    ~ N(x_i . beta_t, sigma_t^2)
        beta_t = W y_t + delta (sigma_t - sigma) + A1 c_t + u_t
        c_t    = (A2' y_t) alpha_t + nu e_t,   alpha_t ~ N(m, I),  e_t ~ N(0, I)
        u_t    ~ N(0, diag(tau^2))

    ``data.likelihood`` gives any other family, and further terms.
    With ``priors.gated`` false, or with no task features, ``A2 = 0`` and ``nu = 1``.
    """
    y, d1 = jnp.asarray(data.y), jnp.shape(data.x)[1]
    task_count, d2 = y.shape
    scales = PriorScales.from_priors(priors, d1, d2)

    A1_rows = sample_half_t("A1_rows", 1.0, d1)
    W = sample_effects(A1_rows, d2, scales)
    A1 = sample_factors(A1_rows, rank, scales)
    if priors.may_gate(d2):
        A2 = sample_score_scales(d2, rank, scales)
        m = sample_normal("m", scales.m, rank)
        nu = sample_half_normal("nu", scales.nu, rank)
        alpha = sample_normal("alpha", 1.0, task_count, rank, mean=m)
    else:
        A2, alpha = deterministic("A2", jnp.zeros((d2, rank))), deterministic("m", jnp.zeros(rank))
        nu = deterministic("nu", jnp.ones(rank))
    tau_scale = sample_half_t("tau_scale", scales.tau_scale)
    tau = compute_idiosyncratic_sd(A1_rows, tau_scale, sample_half_t("tau_intercept", scales.tau_intercept))

    c = deterministic("c", (y @ A2) * alpha + nu * sample_normal("e", 1.0, task_count, rank))
    beta = y @ W.T + c @ A1.T + sample_normal("u", tau, task_count, d1)
    log_noise = sample_normal("log_noise", scales.log_noise) if data.likelihood.family.has_noise else 0.0
    noise = jnp.full(task_count, jnp.exp(log_noise))
    if data.likelihood.has_task_noise:
        count = jnp.bincount(jnp.asarray(data.task), length=task_count) + data.surplus
        noise = sample_task_noise(y, count - d1, log_noise, scales)
        beta += jnp.outer(jnp.sqrt(noise) - jnp.exp(log_noise / 2), sample_normal("delta", scales.delta, d1))
    observe_rows(data, deterministic("beta", beta), noise)


def paper_model(data: Observations, rank: int, priors: Priors = Priors()) -> None:
    """The paper's model, with standard normal latent features ``alpha_t = A3' Z_t``.

    ::

        R_i ~ N(sum_s (x_i . a_s) (y_t . b_s) alpha_ts, sigma^2)
    """
    y, d1 = jnp.asarray(data.y), jnp.shape(data.x)[1]
    task_count, d2 = y.shape
    scales = PriorScales.from_priors(priors, d1, d2)

    A1 = sample_factors(jnp.ones(d1), rank, scales)
    A2 = sample_score_scales(d2, rank, scales)
    c = deterministic("c", (y @ A2) * sample_normal("alpha", 1.0, task_count, rank))
    noise = jnp.exp(sample_normal("log_noise", scales.log_noise))
    observe_rows(data, deterministic("beta", c @ A1.T), jnp.full(task_count, noise))


def sample_effects(A1_rows: Float[Array, " d1"], d2: int, scales: PriorScales) -> Float[Array, "d1 d2"]:
    """``W``, shrunk by row and by column, so that irrelevant features of either kind cost little.

    A row's scale is relative to that of the feature's spread between tasks. Otherwise many irrelevant
    features would shrink a mean slope to zero, with a narrow interval, however much that slope varies.
    """
    d1 = len(A1_rows)
    log_main = sample_normal("log_main", LOG_MAIN_SD, mean=jnp.log(scales.main_effects))
    rows = sample_half_t("W_rows", A1_rows[1:], d1 - 1)
    W_scale = sample_half_t("W_scale", scales.W_scale)
    columns = sample_half_t("W_columns", compute_column_scales(d2, W_scale, scales), d2)
    return sample_normal("W", compute_effect_sd(log_main, rows, columns), d1, d2)


def sample_factors(rows: Float[Array, " d1"], rank: int, scales: PriorScales) -> Float[Array, "d1 rank"]:
    """``A1``. Each column has a scale that can shrink to zero, so ``rank`` is a maximum."""
    columns = sample_half_t("A1_columns", sample_half_t("A1_scale", scales.A1_scale), rank)
    return sample_normal("A1", rows[:, None] * columns, len(rows), rank)


def sample_score_scales(d2: int, rank: int, scales: PriorScales) -> Float[Array, "d2 rank"]:
    """``A2``, whose column ``b_s`` scales the scores of component ``s`` by ``y_t . b_s``."""
    slopes = sample_half_normal("A2_scale", scales.A2_scale, rank) * compute_element_scale(1.0, d2 - 1)
    return sample_normal("A2", jnp.where(jnp.arange(d2)[:, None] == 0, scales.A2_constant, slopes), d2, rank)


def sample_task_noise(
    y: Float[Array, "task d2"], surplus: Float[Array, " task"], log_noise: ArrayLike, scales: PriorScales
) -> Array:
    """``sigma_t^2``, from `NOISE_COMPONENTS` around ``sigma^2 exp(gamma . clip(y_t))``."""
    feature_count = y.shape[1] - 1
    gamma_scale = sample_half_normal("gamma_scale", scales.gamma_scale)
    gamma = sample_normal("gamma", gamma_scale * compute_element_scale(1.0, feature_count), feature_count)
    typical = jnp.exp(log_noise + compute_noise_features(y) @ gamma)
    eta = compute_noise_dof(sample_normal("log_dof", scales.log_dof, mean=scales.log_dof_mean))
    shape = NOISE_COMPONENTS.get_dof(eta) / 2
    components = dist.InverseGamma(shape, shape * NOISE_COMPONENTS.scale * typical[:, None])
    mixture = dist.MixtureSameFamily(dist.Categorical(NOISE_COMPONENTS.compute_weights(surplus)), components)
    return jnp.asarray(sample("noise", mixture.to_event(1)))


def observe_rows(data: Observations, beta: Float[Array, "task d1"], noise: Float[Array, " task"]) -> None:
    """The family's likelihood of each row, and that of the residuals that compression removed."""
    x, row_noise, row_data = jnp.asarray(data.x), noise[data.task], data.row_data or {}
    task, response = jnp.asarray(data.task), None if data.r is None else jnp.asarray(data.r)
    predictor = jnp.sum(x * beta[task], axis=1)
    predictor += sample_term_sites(data.likelihood.terms, x[:, 0], task, row_noise, row_data)
    data.likelihood.family.observe(predictor, row_noise, response, row_data)
    factor("surplus", -jnp.sum(data.surplus * jnp.log(2 * jnp.pi * noise) + data.rss / noise) / 2)
