"""One task's posterior under a non-Gaussian likelihood, by expectation propagation.

Each row's likelihood is replaced by a Gaussian *site* ``exp(shift * eta - precision * eta^2 / 2)``, chosen so
that the posterior of that row's predictor has the mean and variance that the true likelihood would give it.
Unlike a Laplace approximation, this stays accurate for a few binary rows under a wide prior.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.families.quadrature import NormalIntegral
from bayes_metatensor.prediction.protocols import LatentPrior, Moments, TaskRows

# Takes indices of draws and, for those, each row's cavity mean and variance.
type Integrator = Callable[[np.ndarray, np.ndarray, np.ndarray], NormalIntegral]


@dataclass(frozen=True)
class GeneralizedTask:
    """A `ConditionedTask` whose latent vector is ``N(mean, root root')`` at each noise node."""

    log_likelihood: Float[np.ndarray, " draw"]
    probability: Float[np.ndarray, "draw node"]
    noise: Float[np.ndarray, "draw node"]
    mean: Float[np.ndarray, "draw node latent"]
    root: Float[np.ndarray, "draw node latent latent"]

    def compute_moments(self, z: Float[np.ndarray, "*draw row latent"], tail: float) -> Moments:
        """The posterior of ``z @ latent``."""
        projected = z[..., None, :, :] @ self.root
        variance = np.maximum(np.vecdot(projected, projected), 1e-100)
        return Moments(self.probability, self.mean @ z.mT, variance, self.noise)

    def sample(
        self, draw: Int[np.ndarray, " sample"], rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "sample latent"], Float[np.ndarray, " sample"]]:
        """A latent vector and a noise variance under each listed draw."""
        node = (self.probability.cumsum(axis=1)[draw, :-1] < rng.random((len(draw), 1))).sum(axis=1)
        latent = rng.standard_normal((len(draw), self.mean.shape[2]))
        for index in np.array_split(np.arange(len(draw)), 1 + len(draw) * self.root[0, 0].size // 2**20):
            latent[index] = np.matvec(self.root[draw[index], node[index]], latent[index])
        return self.mean[draw, node] + latent, self.noise[draw, node]


class Sites(NamedTuple):
    """The natural parameters of each row's Gaussian site."""

    precision: Float[np.ndarray, "draw row"]
    shift: Float[np.ndarray, "draw row"]


class Approximation(NamedTuple):
    """The posterior under Gaussian sites, of the whitened coordinates and of each row's predictor."""

    coordinates: Float[np.ndarray, "draw seen"]
    root: Float[np.ndarray, "draw seen seen"]
    mean: Float[np.ndarray, "draw row"]
    variance: Float[np.ndarray, "draw row"]

    def compute_cavity(
        self, sites: Sites
    ) -> tuple[Float[np.ndarray, "draw row"], Float[np.ndarray, "draw row"]]:
        """The mean and variance of each row's predictor without the row's own site."""
        variance = self.variance / np.maximum(1 - sites.precision * self.variance, 1e-14)
        return self.mean - variance * (sites.shift - sites.precision * self.mean), variance


class WhitenedRows(NamedTuple):
    """A task's rows in coordinates that are standard normal under the prior.

    The latent vector is its prior mean plus ``root @ coordinates``. The rows depend only on the first
    ``min(row, latent)`` coordinates, through ``design``.
    """

    root: Float[np.ndarray, "draw latent latent"]
    design: Float[np.ndarray, "draw row seen"]

    @classmethod
    def from_prior(cls, prior: LatentPrior, x: Float[np.ndarray, "*draw row latent"]) -> WhitenedRows:
        """Whiten the rows ``x``."""
        root = prior.compute_root()
        design, row_count = x @ root, x.shape[-2]
        if not 0 < row_count < x.shape[-1]:
            return cls(root, design[..., :row_count])
        rotation, triangle = np.linalg.qr(design.mT, mode="complete")
        return cls(root @ rotation, triangle[:, :row_count].mT)

    def compose_posterior(
        self, prior_mean: Float[np.ndarray, "draw latent"], approximation: Approximation
    ) -> tuple[Float[np.ndarray, "draw latent"], Float[np.ndarray, "draw latent latent"]]:
        """The latent vector's posterior mean, and a root of its covariance."""
        seen, unseen = np.split(self.root, [self.design.shape[2]], axis=2)
        root = np.concatenate([seen @ approximation.root, unseen], axis=2)
        return prior_mean + np.matvec(seen, approximation.coordinates), root


def condition_on_sites(
    design: Float[np.ndarray, "draw row seen"], prior_mean: Float[np.ndarray, "draw row"], sites: Sites
) -> Approximation:
    """The posterior when each row's predictor is ``prior_mean + design @ coordinates``."""
    precision = design.mT @ (sites.precision[..., None] * design)
    # The relative jitter keeps the matrix positive definite when sites outweigh the prior by 1e16.
    precision += np.eye(design.shape[2]) * (1 + 1e-14 * precision)
    root = _invert_upper_triangle(np.linalg.cholesky(precision, upper=True))
    projected = design @ root
    whitened = np.vecmat(sites.shift - sites.precision * prior_mean, projected)
    mean = prior_mean + np.matvec(projected, whitened)
    return Approximation(np.matvec(root, whitened), root, mean, np.vecdot(projected, projected))


def _invert_upper_triangle(triangle: Float[np.ndarray, "draw n n"]) -> Float[np.ndarray, "draw n n"]:
    """Back substitution on all draws at once, which is faster than LAPACK on each small matrix."""
    inverse = np.zeros(triangle.shape)
    for index in range(triangle.shape[1]):
        inverse[:, index, index] = reciprocal = 1 / triangle[:, index, index]
        column = np.matvec(inverse[:, :index, :index], triangle[:, :index, index])
        inverse[:, :index, index] = -reciprocal[:, None] * column
    return inverse


def propagate_sites(
    design: Float[np.ndarray, "draw row seen"],
    prior_mean: Float[np.ndarray, "draw row"],
    integrate: Integrator,
    initial_sites: Sites,
) -> tuple[Approximation, Float[np.ndarray, " draw"], Sites]:
    """The posterior, log marginal likelihood and sites, after parallel updates of the sites converge.

    Each draw stops when a full update would move no row's predictor by more than 0.03 posterior sds. Its step
    is halved whenever that distance grows, which ends oscillation.
    """
    draw_count = len(design)
    sites = Sites(*(np.array(np.broadcast_to(part, prior_mean.shape)) for part in initial_sites))
    result = condition_on_sites(design, prior_mean, sites)
    log_likelihood, active = np.empty(draw_count), np.arange(draw_count)
    damping, last_distance = np.ones(draw_count), np.full(draw_count, np.inf)
    for _ in range(60):
        current, old = (
            Approximation(*(part[active] for part in result)),
            Sites(*(part[active] for part in sites)),
        )
        cavity_mean, cavity_variance = current.compute_cavity(old)
        log_value, *proposal = integrate(active, cavity_mean, cavity_variance)
        score = old.shift - old.precision * current.mean
        log_likelihood[active] = (
            np.sum(
                log_value + (score**2 * cavity_variance + np.log1p(old.precision * cavity_variance)) / 2,
                axis=1,
            )
            + np.log(np.diagonal(current.root, axis1=1, axis2=2)).sum(axis=1)
            - np.vecdot(current.coordinates, current.coordinates) / 2
        )
        step = damping[active, None]
        new = Sites(*(part + step * (target - part) for part, target in zip(old, proposal, strict=True)))
        updated = condition_on_sites(design[active], prior_mean[active], new)
        for whole, part in zip((*sites, *result), (*new, *updated), strict=True):
            whole[active] = part

        sd, old_sd = np.sqrt(updated.variance), np.sqrt(current.variance)
        change = (np.abs(updated.mean - current.mean) + np.abs(sd - old_sd)) / np.maximum(sd, 1e-12)
        distance = change.max(axis=1, initial=0) / damping[active]
        is_diverging = distance > 0.8 * last_distance[active]
        damping[active] = np.clip(damping[active] * np.where(is_diverging, 0.5, 1.2), 0.1, 1)
        last_distance[active] = distance
        if not len(active := active[distance > 0.03]):
            break
    return result, log_likelihood, sites


def condition_by_propagation(
    prior: LatentPrior,
    rows: TaskRows,
    integrate: Integrator,
    initial_response: Float[np.ndarray, "*draw row"],
    initial_weight: Float[np.ndarray, "*draw row"],
) -> tuple[GeneralizedTask, Sites]:
    """The posterior for a family without noise, and its sites, which start at the given working data."""
    whitened = WhitenedRows.from_prior(prior, rows.x)
    prior_mean = np.matvec(rows.x, prior.mean) + rows.offset
    sites = Sites(initial_weight, initial_weight * initial_response)
    approximation, log_likelihood, sites = propagate_sites(whitened.design, prior_mean, integrate, sites)
    mean, root = whitened.compose_posterior(prior.mean, approximation)
    ones = np.ones((len(mean), 1))
    return GeneralizedTask(log_likelihood, ones, ones, mean[:, None], root[:, None]), sites
