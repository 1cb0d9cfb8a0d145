"""What the shared parameters say about one task, before any of its rows are seen.

The NumPyro models, the Gibbs blocks, prediction and the diagnostics all read this definition::

    typical_t = sigma^2 exp(gamma . clip(y_t))
    sigma_t^2 ~ sum_k weight_k InvGamma(dof_k / 2, dof_k scale_k typical_t / 2)
    beta_t    ~ N(mean_t + delta (sigma_t - sigma), A1 diag(variance_t) A1' + diag(tau^2))

Where ``eta``, the first ``dof_k``, is infinite, ``sigma_t^2 = typical_t``.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import poch


class NoiseComponents(NamedTuple):
    """A mixture of scaled inverse-gamma distributions. The first has the learned ``eta`` for its ``dof``."""

    weight: Float[np.ndarray, " component"]
    scale: Float[np.ndarray, " component"]
    dof: Float[np.ndarray, " component"]
    min_surplus: Float[np.ndarray, " component"]

    def compute_weights(self, surplus: Any) -> Any:
        """Each component's weight along a new last axis, for tasks with ``surplus`` more rows than ``d1``."""
        weight = self.weight * (surplus[..., None] >= self.min_surplus)
        return weight / weight.sum(axis=-1, keepdims=True)

    def get_dof(self, eta: Any) -> Any:
        """Each component's degrees of freedom along a new last axis, for a NumPy or JAX array ``eta``."""
        return eta.__array_namespace__().where(np.isnan(self.dof), eta[..., None], self.dof)


# An inverse gamma has a light lower tail, so one nearly exact task would otherwise pull `typical` to zero.
# The lower components overlap. With a gap between them, a task's posterior can have two distant modes.
# They need a row for each coefficient, and the lowest two 5 more: with fewer, `delta` or the task's own
# coefficients fit its rows by chance.
NOISE_COMPONENTS = NoiseComponents(
    weight=np.array([0.97, 0.02, 0.007, 0.0015, 0.0015]),
    scale=np.array([1.0, 7.0, 0.15, 3e-3, 1e-6]),
    dof=np.array([np.nan, 5.0, 3.0, 3.0, 3.0]),
    min_surplus=np.array([-np.inf, -np.inf, 0, 5, 5]),
)


class TaskPrior(NamedTuple):
    """The prior of each task, for each draw of the shared parameters, in the terms of the module's formulae.

    ``loadings`` is ``A1``, ``remainder`` is ``tau^2``, ``noise`` is ``typical`` and ``dof`` is ``eta``.
    """

    mean: Float[np.ndarray, "draw task d1"]
    loadings: Float[np.ndarray, "draw d1 rank"]
    variance: Float[np.ndarray, "draw task rank"]
    remainder: Float[np.ndarray, "draw task d1"]
    noise: Float[np.ndarray, "draw task"]
    dof: Float[np.ndarray, " draw"]


def compute_score_variance(gate: Any, nu: Any) -> Any:
    """The prior variance of a score ``c = gate alpha + nu e``, for NumPy or JAX arrays."""
    return gate**2 + nu**2


def compute_noise_features(y: Any) -> Any:
    """The task features on which the log noise variance is linear, without the constant.

    They are clipped at 2.5 standard deviations, so that the variance is bounded.
    """
    return y[..., 1:].clip(-2.5, 2.5)


def compute_task_prior(draws: Mapping[str, Any], y: Any) -> TaskPrior:
    """The prior of tasks with features ``y`` (task, d2), from draws with one leading axis."""
    gate = y @ draws["A2"]
    mean = (gate * draws["m"][:, None]) @ draws["A1"].mT + y @ draws["W"].mT
    variance = compute_score_variance(gate, draws["nu"][:, None])
    remainder = np.broadcast_to(draws["tau"][:, None] ** 2, mean.shape)
    noise = draws["sigma"][:, None] ** 2 * np.exp(draws["gamma"] @ compute_noise_features(y).T)
    return TaskPrior(mean, draws["A1"], variance, remainder, noise, draws["eta"])


def compute_noise_moments(eta: Float[np.ndarray, " draw"]) -> tuple[np.ndarray, np.ndarray]:
    """The prior mean of ``sigma_t / sqrt(typical_t)``, and its variance in the first component.

    The other components are rare. Unless training has such tasks, their effect through ``delta`` is that of
    its prior, which would put a floor under every reported sd.
    """
    is_fixed = np.isinf(eta)
    shape = NOISE_COMPONENTS.get_dof(np.where(is_fixed, 4.0, eta)) / 2
    means = np.sqrt(shape * NOISE_COMPONENTS.scale) / poch(shape - 0.5, 0.5)
    variance = np.maximum(shape[:, 0] / (shape[:, 0] - 1) - means[:, 0] ** 2, 0)
    return np.where(
        is_fixed, 1.0, means @ NOISE_COMPONENTS.compute_weights(np.zeros(()))
    ), variance * ~is_fixed


def compute_coefficient_moments(
    draws: Mapping[str, np.ndarray], y: Float[np.ndarray, "task d2"]
) -> tuple[Float[np.ndarray, "draw task d1"], Float[np.ndarray, "draw d1 d1"]]:
    """Each task's prior mean of ``beta_t``, and the mean over the tasks of its prior covariance.

    The noise variance is integrated out, as in `compute_noise_moments`.
    """
    prior, delta = compute_task_prior(draws, y), draws["delta"]
    noise_mean, noise_variance = compute_noise_moments(prior.dof)
    shift = noise_mean[:, None] * np.sqrt(prior.noise) - draws["sigma"][:, None]
    covariance = (prior.loadings * prior.variance.mean(axis=1)[:, None]) @ prior.loadings.mT
    covariance += draws["tau"][..., None] ** 2 * np.eye(delta.shape[1])
    covariance += (
        (noise_variance * prior.noise.mean(axis=1))[:, None, None] * delta[:, None] * delta[..., None]
    )
    return prior.mean + shift[..., None] * delta[:, None], covariance


def compute_mean_effects(draws: Mapping[str, np.ndarray]) -> np.ndarray:
    """The matrix (d1, d2) that maps task features to ``mean_t``, averaged over every leading axis."""
    A1, A2, W = (np.reshape(draws[name], (-1, *draws[name].shape[-2:])) for name in ("A1", "A2", "W"))
    weighted = A1 * np.reshape(draws["m"], (len(W), 1, -1))
    return W.mean(axis=0, dtype=float) + np.tensordot(weighted, A2, ((0, 2), (0, 2))) / len(W)


def compute_within_squares(
    constant: Float[np.ndarray, " row"],
    r: Float[np.ndarray, " row"],
    task: Int[np.ndarray, " row"],
    task_count: int,
) -> Float[np.ndarray, " task"]:
    """The stored rows' sum of squares about each task's mean. ``constant`` is column 0 of ``x``."""
    mean = np.bincount(task, constant * r, task_count) / np.maximum(
        np.bincount(task, constant**2, task_count), 1e-300
    )
    return np.bincount(task, (r - constant * mean[task]) ** 2, task_count)


def compute_rss_correction(count: Any, within_squares: Any, resolution: float, noise_floor: float) -> Any:
    """What is added to a task's residual sum of squares, so that no task has unbounded precision.

    Parameters
    ----------
    count, within_squares
        The task's number of rows, and the sum of squares of its responses about their mean.
    resolution
        The step to which responses are rounded. Equal responses get the rounding error of up to 3 rows.
    noise_floor
        The least noise variance. It grows with ``count`` where float64 could not resolve it.
    """
    rounding = np.maximum(np.minimum(count, 3) * resolution**2 / 12 - within_squares, 0)
    return rounding + count * np.maximum(noise_floor, 1e-14 * count)
