"""One task's posterior under a Gaussian likelihood, in closed form for each draw and noise variance."""

from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data.tasks import iterate_blocks
from bayes_metatensor.prediction.noise import NoisePosterior, Spectrum
from bayes_metatensor.prediction.protocols import LatentPrior, Moments, TaskRows

MAX_NODE_COUNT = 15


class GaussianTask:
    """The `ConditionedTask` of the conjugate families.

    With ``x Sigma x' = U diag(signal) U'`` and ``gain = Sigma x' U``, the latent vector's posterior at noise
    variance ``v`` has mean ``mean + gain (residual / (signal + v))`` and covariance
    ``Sigma - gain diag(1 / (signal + v)) gain'``. One eigendecomposition serves every ``v``, and ``Sigma`` is
    never formed or inverted, so it may be singular. The likelihood leaves out the weights' log determinant.
    """

    def __init__(self, prior: LatentPrior, rows: TaskRows) -> None:
        x, r, rss = _compress_rows(rows)
        scaled_scores = (x @ prior.loadings * prior.score_variance[:, None]).mT
        cross_covariance = prior.loadings @ scaled_scores
        cross_covariance += prior.idiosyncratic_variance[..., None] * np.ascontiguousarray(x.mT)
        signal, rotation = np.linalg.eigh(x @ cross_covariance)
        self.prior, self.gain, self.projection = prior, cross_covariance @ rotation, rotation.mT
        self._x = x
        self._base_mean = prior.mean - prior.noise_coupling * prior.noise_reference[:, None]
        self.spectrum = Spectrum(
            np.maximum(signal, 0),
            np.matvec(self.projection, r - np.matvec(x, self._base_mean)),
            np.matvec(self.projection, np.matvec(x, prior.noise_coupling)),
            np.full(len(signal), rss, float),
            np.full(len(signal), rows.count - x.shape[-2], float),
        )
        self.noise = NoisePosterior(self.spectrum, prior.noise, prior.dof)

    @property
    def log_likelihood(self) -> Float[np.ndarray, " draw"]:
        """The log density of the rows, with the latent vector and the noise variance integrated out."""
        return self.noise.integrate(self._min_node_count).log_likelihood

    def compute_moments(self, z: Float[np.ndarray, "*draw row latent"], tail: float) -> Moments:
        """The posterior of ``z @ latent``, accurate for tail probabilities down to ``tail``."""
        v, probability, _ = self.noise.integrate(MAX_NODE_COUNT if tail < 0.004 else self._min_node_count)
        return Moments(probability, *self.compute_conditional_moments(z, v), v)

    def compute_conditional_moments(
        self, z: Float[np.ndarray, "*draw row latent"], v: Float[np.ndarray, "draw node"]
    ) -> tuple[Float[np.ndarray, "draw node row"], Float[np.ndarray, "draw node row"]]:
        """The posterior mean and variance of ``z @ latent`` at the noise variances ``v``."""
        precision = 1 / (self.spectrum.signal[:, None] + v[..., None])
        latent_mean = (self.spectrum.compute_residual(v) * precision) @ self.gain.mT
        latent_mean += self._base_mean[:, None] + np.sqrt(v)[..., None] * self.prior.noise_coupling[:, None]
        variance = precision @ (self.gain.mT @ z.mT) ** 2
        np.subtract(self.prior.compute_variance(z)[:, None], variance, out=variance)
        return latent_mean @ z.mT, np.maximum(variance, 1e-100, out=variance)

    def sample(
        self, draw: Int[np.ndarray, " sample"], rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "sample latent"], Float[np.ndarray, " sample"]]:
        """A latent vector and a noise variance under each listed draw.

        A prior sample is moved by the gain times the difference between the rows and rows simulated from it
        (Matheron's rule), which needs no square root of the posterior covariance.
        """
        prior, spectrum, v = self.prior, self.spectrum, self.noise.sample(draw, rng)
        sd, rank = np.sqrt(v)[:, None], prior.loadings.shape[-1]
        scores = rng.standard_normal((len(draw), rank)) * np.sqrt(prior.score_variance)[draw]
        latent = rng.standard_normal((len(draw), prior.mean.shape[1]))
        latent *= np.sqrt(prior.idiosyncratic_variance)[draw]
        residual = spectrum.residual[draw]
        residual -= sd * (spectrum.shift[draw] + rng.standard_normal(residual.shape))
        rotated_x = self.projection @ self._x
        for block in iterate_blocks(len(draw), prior.loadings[0].size + 2 * rotated_x[0].size):
            index = draw[block]
            latent[block] += np.matvec(prior.loadings[index], scores[block])
            error = residual[block] - np.matvec(rotated_x[index], latent[block])
            latent[block] += np.matvec(self.gain[index], error / (spectrum.signal[index] + v[block, None]))
        return latent + self._base_mean[draw] + sd * prior.noise_coupling[draw], v

    @cached_property
    def _min_node_count(self) -> int:
        """The cost is proportional to the nodes, and few are needed where the noise is well known."""
        if self.noise.is_fixed:
            return 1
        curvature = self.noise.mode_and_curvature[1]
        return 3 if np.mean(curvature > 4) > 0.5 else 7


def _compress_rows(
    rows: TaskRows,
) -> tuple[Float[np.ndarray, "*draw row latent"], np.ndarray, float | Float[np.ndarray, " draw"]]:
    """Weighted ``x``, ``r - offset`` and ``rss``, with no more rows than latent variables."""
    x, r = rows.x, rows.r - rows.offset
    if "weights" in rows.row_data:
        root = np.sqrt(rows.row_data["weights"])
        x, r = root[:, None] * x, root * r
    if x.shape[-2] <= x.shape[-1]:
        return x, r, rows.rss
    basis, triangle = np.linalg.qr(x)
    projected = np.vecmat(r, basis)
    return triangle, projected, rows.rss + np.square(r - np.matvec(basis, projected)).sum(axis=-1)
