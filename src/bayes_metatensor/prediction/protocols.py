"""The values that prediction exchanges with families, in standardised units."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.models.task_prior import compute_task_prior

type Draws = Mapping[str, np.ndarray]
type RowData = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class LatentPrior:
    """The Gaussian prior of one task's latent vector, and the prior of its noise variance, for each draw.

    The vector is the task's coefficients, followed by any latent effects of terms. Its covariance is
    ``loadings diag(score_variance) loadings' + diag(idiosyncratic_variance)``, and may be singular.
    The noise variance is ``v ~ InvGamma(dof / 2, dof noise / 2)``, and shifts the mean by
    ``noise_coupling * (sqrt(v) - noise_reference)``. ``parameters`` holds the scalar shared draws, from which
    a family reads its own.
    """

    mean: Float[np.ndarray, "draw latent"]
    loadings: Float[np.ndarray, "draw latent rank"]
    score_variance: Float[np.ndarray, "draw rank"]
    idiosyncratic_variance: Float[np.ndarray, "draw latent"]
    noise: Float[np.ndarray, " draw"]
    dof: Float[np.ndarray, " draw"]
    noise_coupling: Float[np.ndarray, "draw latent"]
    noise_reference: Float[np.ndarray, " draw"]
    parameters: Draws = field(default_factory=dict)

    @classmethod
    def from_draws(cls, draws: Draws, y: Float[np.ndarray, " d2"]) -> Self:
        """The prior of a task with features ``y``, from draws with one leading axis."""
        mean, loadings, variance, idiosyncratic, noise, dof = compute_task_prior(draws, y[None])
        return cls(
            mean[:, 0],
            loadings,
            variance[:, 0],
            idiosyncratic[:, 0],
            noise[:, 0],
            dof,
            draws["delta"],
            draws["sigma"],
            {name: value for name, value in draws.items() if value.ndim == 1},
        )

    def take(self, draw: Int[np.ndarray, " selected"]) -> Self:
        """Select the draws at these indices."""
        arrays = {name: value[draw] for name, value in vars(self).items() if name != "parameters"}
        return type(self)(**arrays, parameters={name: value[draw] for name, value in self.parameters.items()})

    def compute_variance(self, z: Float[np.ndarray, "*draw row latent"]) -> Float[np.ndarray, "draw row"]:
        """The variance of ``z @ latent`` given the noise variance."""
        low_rank = np.matvec((z @ self.loadings) ** 2, self.score_variance)
        return low_rank + np.matvec(z**2, self.idiosyncratic_variance)

    def compute_covariance(self) -> Float[np.ndarray, "draw latent latent"]:
        """The dense covariance."""
        low_rank = (self.loadings * self.score_variance[:, None]) @ self.loadings.mT
        return low_rank + self.idiosyncratic_variance[:, None] * np.eye(self.mean.shape[1])

    def compute_root(self) -> Float[np.ndarray, "draw latent latent"]:
        """A triangular ``root`` with ``root @ root.mT`` equal to the covariance, even a singular one."""
        diagonal = np.sqrt(self.idiosyncratic_variance)[:, None] * np.eye(self.mean.shape[1])
        low_rank = self.loadings.mT * np.sqrt(self.score_variance)[..., None]
        return np.linalg.qr(np.concatenate([low_rank, diagonal], axis=1), mode="r").mT

    def append_effects(
        self, mean: Float[np.ndarray, "draw effect"], variance: Float[np.ndarray, "draw effect"]
    ) -> Self:
        """This prior with further independent latent variables."""
        padding = (0, 0), (0, variance.shape[1])
        return replace(
            self,
            mean=np.hstack([self.mean, mean]),
            loadings=np.pad(self.loadings, (*padding, (0, 0))),
            idiosyncratic_variance=np.hstack([self.idiosyncratic_variance, variance]),
            noise_coupling=np.pad(self.noise_coupling, padding),
        )


@dataclass(frozen=True)
class TaskRows:
    """One task's ``count`` rows, whose linear predictor is ``x @ latent + offset``.

    If they are compressed, ``|R - X beta|^2 = |r - x beta|^2 + rss``. Only a Gaussian likelihood and
    ``DiscreteFamily.propagate_rows`` are given rows with a leading draw axis.
    """

    x: Float[np.ndarray, "*draw row latent"]
    r: Float[np.ndarray, "*draw row"]
    count: Any
    rss: float | Float[np.ndarray, " draw"] = 0.0
    row_data: RowData = field(default_factory=dict)
    offset: float | Float[np.ndarray, "draw row"] = 0.0


class Moments(NamedTuple):
    """For each draw, a normal mixture over nodes, and the noise variance at each node."""

    probability: Float[np.ndarray, "draw node"]
    mean: Float[np.ndarray, "draw node row"]
    variance: Float[np.ndarray, "draw node row"]
    noise: Float[np.ndarray, "draw node"]

    def merge_nodes(self) -> tuple[Float[np.ndarray, "draw row"], Float[np.ndarray, "draw row"]]:
        """The mean and variance under each draw."""
        mean = np.vecmat(self.probability, self.mean)
        return mean, np.vecmat(self.probability, self.variance + (self.mean - mean[:, None]) ** 2)


class ConditionedTask(Protocol):
    """One task's posterior under each draw: what ``Family.condition_task`` returns."""

    @property
    def log_likelihood(self) -> Float[np.ndarray, " draw"]:
        """The log density of the rows, with the latent vector and the noise variance integrated out."""

    def compute_moments(self, z: Float[np.ndarray, "*draw row latent"], tail: float) -> Moments:
        """The posterior of ``z @ latent``, accurate for tail probabilities down to ``tail``."""

    def sample(
        self, draw: Int[np.ndarray, " sample"], rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "sample latent"], Float[np.ndarray, " sample"]]:
        """A latent vector and a noise variance under each listed draw."""


class LinearPredictor(NamedTuple):
    """The posterior of each query row's linear predictor: a mixture of normal components.

    Only a conjugate or a discrete family is given ``weight`` and ``noise`` with a leading row axis.
    """

    weight: Float[np.ndarray, "*row component"]
    mean: Float[np.ndarray, "row component"]
    variance: Float[np.ndarray, "row component"]
    noise: Float[np.ndarray, "*row component"]
    parameters: Mapping[str, Float[np.ndarray, " component"]]
    row_data: RowData
