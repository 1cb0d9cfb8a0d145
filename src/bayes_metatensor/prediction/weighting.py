"""Importance weights that turn draws made without a task's rows into draws given them."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammaincinv

from bayes_metatensor.prediction.protocols import LatentPrior


def compute_retention(weight: Float[np.ndarray, " draw"]) -> float:
    """How much of its own prior each draw keeps: all, down to a relative ESS of 1/8, and none at one draw."""
    return float(np.clip(-np.log(weight @ weight) / np.log(max(len(weight) / 8, 1.01)), 0, 1))


def truncate_weights(weight: Float[np.ndarray, " draw"]) -> Float[np.ndarray, " draw"]:
    """Truncated importance sampling (Ionides 2008), for normalised weights."""
    truncated = np.minimum(weight, len(weight) ** -0.5)
    return truncated / truncated.sum()


def shrink_prior(prior: LatentPrior, retention: float) -> LatentPrior:
    """Move each draw's prior towards the mean and covariance of their mixture, which keeps both.

    This is the kernel of Liu and West (2001), except that the pooled covariance is scaled for each draw: a
    few draws cannot cover the directions of the slopes, but they can cover their size. ``retention = 1``
    changes nothing.
    """
    draw_count, d1 = prior.mean.shape
    center = prior.mean.mean(axis=0)
    deviation, roots = prior.mean - center, (prior.loadings * np.sqrt(prior.score_variance)[:, None]).mT
    stacked = np.vstack([roots.reshape(-1, d1), deviation])
    pooled = (stacked.T @ stacked + np.diag(prior.idiosyncratic_variance.sum(axis=0))) / draw_count
    size = (roots**2).sum(axis=(1, 2)) + (deviation**2 + prior.idiosyncratic_variance).sum(axis=1)
    # |beta|^2 varies more in a few directions than in many. Gamma factors at quasi-random quantiles
    # (multiples of the golden ratio) restore the excess.
    excess = ((roots @ roots.mT) ** 2).sum(axis=(1, 2)) / size**2 - (pooled**2).sum() / np.trace(pooled) ** 2
    shape = 0.5 / np.maximum(excess, 1e-4)
    size *= gammaincinv(shape, (0.5 + (5**0.5 - 1) / 2 * np.arange(draw_count)) % 1) / shape
    eigenvalues, eigenvectors = np.linalg.eigh(pooled)
    pooled_variance = np.outer((1 - retention**2) * size / size.mean(), np.maximum(eigenvalues, 0))
    return replace(
        prior,
        mean=center + retention * deviation,
        loadings=np.concatenate(
            [prior.loadings, np.broadcast_to(eigenvectors, (draw_count, d1, d1))], axis=-1
        ),
        score_variance=np.hstack([retention**2 * prior.score_variance, pooled_variance]),
        idiosyncratic_variance=retention**2 * prior.idiosyncratic_variance,
    )


def couple_draws(
    weight: Float[np.ndarray, " draw"],
    order: Int[np.ndarray, " draw"],
    common_draw: Int[np.ndarray, " sample"],
    uniform: Float[np.ndarray, " sample"],
) -> Int[np.ndarray, " sample"]:
    """Draws with probabilities ``weight``, that equal the uniform ``common_draw`` as often as is possible.

    Tasks with different weights then keep their dependence through the shared parameters. The probability
    that a draw has in excess moves to those that lack some, monotonically in ``order``.
    """
    difference = 1 - len(weight) * weight[order]
    excess, deficit = np.maximum(difference, 0), np.maximum(-difference, 0)
    rank = np.argsort(order)[common_draw]
    target = np.searchsorted(deficit.cumsum()[:-1], (excess.cumsum() - excess)[rank] + uniform, side="right")
    return np.where(uniform < excess[rank], order[target], common_draw)
