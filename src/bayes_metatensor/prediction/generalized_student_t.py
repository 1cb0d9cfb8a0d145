"""One task's posterior under Student-t errors: expectation propagation at each node of the noise variance."""

import numpy as np
from jaxtyping import Float
from scipy.special import gammaln

from bayes_metatensor.families.quadrature import NormalIntegral, get_hermite_rule, summarize_nodes
from bayes_metatensor.families.student_t import integrate_student_t
from bayes_metatensor.prediction.generalized import (
    GeneralizedTask,
    Sites,
    WhitenedRows,
    condition_on_sites,
    propagate_sites,
)
from bayes_metatensor.prediction.protocols import LatentPrior, TaskRows


def condition_student_t(prior: LatentPrior, rows: TaskRows) -> GeneralizedTask:
    """The posterior of the latent vector and the noise variance, for each draw."""
    whitened, weights = WhitenedRows.from_prior(prior, rows.x), rows.row_data.get("weights", 1.0)
    dof = prior.parameters["dof"][:, None]
    mode, curvature, multiplier = _find_noise_mode(prior, rows, whitened)

    def condition_on_noise(noise: Float[np.ndarray, " draw"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        def integrate(draw: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> NormalIntegral:
            return integrate_student_t(rows.r, noise[draw, None] / weights, dof[draw], mean, variance)

        prior_mean = _compute_prior_mean(prior, noise)
        precision = multiplier * weights / noise[:, None]
        approximation, log_likelihood, _ = propagate_sites(
            whitened.design,
            prior_mean @ rows.x.T + rows.offset,
            integrate,
            Sites(precision, precision * rows.r),
        )
        return log_likelihood, *whitened.compose_posterior(prior_mean, approximation)

    noise, log_weight = _place_noise_nodes(prior, mode, curvature)
    log_likelihood, mean, root = map(np.stack, zip(*map(condition_on_noise, noise), strict=True))
    log_total, probability = summarize_nodes(log_likelihood + log_weight)
    return GeneralizedTask(log_total, probability.T, noise.T, mean.swapaxes(0, 1), root.swapaxes(0, 1))


def _compute_prior_mean(
    prior: LatentPrior, noise: Float[np.ndarray, " draw"]
) -> Float[np.ndarray, "draw latent"]:
    return prior.mean + prior.noise_coupling * (np.sqrt(noise) - prior.noise_reference)[:, None]


def _find_noise_mode(
    prior: LatentPrior, rows: TaskRows, whitened: WhitenedRows
) -> tuple[Float[np.ndarray, " draw"], Float[np.ndarray, " draw"], Float[np.ndarray, "draw row"]]:
    """The mode and curvature of ``log(v / prior.noise)``, and each row's expected precision multiplier.

    Fisher scoring on the noise alternates with variational updates of the multipliers. Those never diverge,
    so they also select the mode from which expectation propagation starts.
    """
    dof, noise_dof = prior.parameters["dof"][:, None], np.minimum(prior.dof, 1e12)
    weights, coupling = rows.row_data.get("weights", 1.0), prior.noise_coupling @ rows.x.T
    mode, multiplier = np.zeros(len(dof)), np.ones(coupling.shape)
    for _ in range(25):
        noise = prior.noise * np.exp(mode)
        base_precision = weights / noise[:, None]
        precision = multiplier * base_precision
        prior_mean = _compute_prior_mean(prior, noise) @ rows.x.T + rows.offset
        posterior = condition_on_sites(whitened.design, prior_mean, Sites(precision, precision * rows.r))
        residual = rows.r - posterior.mean
        squares = (residual**2 + posterior.variance) * base_precision
        previous, multiplier = multiplier, (dof + 1) / (dof + squares)

        # Twice the derivative of the log density, and twice its expected curvature.
        shift = coupling * np.sqrt(noise)[:, None]
        score = np.sum(
            multiplier * squares - 1 + shift * precision * residual, axis=1
        ) + noise_dof * np.expm1(-mode)
        explained = np.vecmat(np.vecmat(shift * precision, whitened.design), posterior.root)
        information = np.sum((1 - precision * posterior.variance) ** 2 * dof / (dof + 3), axis=1)
        information += (np.vecdot(shift * precision, shift) - np.vecdot(explained, explained)) / 2
        information += noise_dof * np.exp(-mode)
        # Far from the mode the density is that of a log inverse-gamma variable, for which this step is exact.
        step = np.log1p(np.clip(score / np.maximum(information, 0.5), -0.8, 100))
        mode += step
        is_moving = (step**2 * information > 0.02) | (np.abs(np.log(multiplier / previous)) > 0.2).any(axis=1)
        if not is_moving.any():
            break
    return mode, np.maximum(information, 1.0) / 2, multiplier


def _place_noise_nodes(
    prior: LatentPrior, mode: Float[np.ndarray, " draw"], curvature: Float[np.ndarray, " draw"]
) -> tuple[Float[np.ndarray, "node draw"], Float[np.ndarray, "node draw"]]:
    """Noise variances, and log weights that turn the likelihood at them into its prior expectation."""
    if np.isinf(prior.dof).all():
        return prior.noise[None], np.zeros((1, len(mode)))
    nodes, probability = (part[:, None] for part in get_hermite_rule(3 if np.median(curvature) > 3 else 5))
    # This series turns a normal variable into a log inverse-gamma one of the same mode and curvature.
    deviation, shape = nodes / np.sqrt(curvature), np.minimum(prior.dof, 1e8) / 2
    log_ratio = mode + deviation * (1 + deviation / 6 + deviation**2 / 36)
    jacobian = np.sqrt(2 * np.pi / curvature) * (1 + deviation / 3 + deviation**2 / 12)
    log_prior = shape * (np.log(shape) - 1 - log_ratio - np.expm1(-log_ratio)) - gammaln(shape)
    return prior.noise * np.exp(log_ratio), log_prior + np.log(probability * jacobian) + nodes**2 / 2
