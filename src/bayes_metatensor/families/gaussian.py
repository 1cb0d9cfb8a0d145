"""The normal response, and the encoding that all continuous families share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from bayes_metatensor.families.base import Family, Parameters, RowData, ScalingEstimator, read_positive

if TYPE_CHECKING:
    from jaxtyping import Array

    from bayes_metatensor.data.frames import Column
    from bayes_metatensor.prediction.mixture import NormalMixture
    from bayes_metatensor.prediction.protocols import ConditionedTask, LatentPrior, LinearPredictor, TaskRows


@dataclass(frozen=True)
class Gaussian(Family):
    """``R_i ~ N(eta_i, sigma_t^2 / w_i)``, for the standardised response ``R``.

    Attributes
    ----------
    weight_scale
        The geometric mean of the training weights. Weights are divided by it, so that their unit does not
        interact with the prior on the noise.
    """

    weight_scale: float = 1.0

    name = "gaussian"
    link = "identity"
    column_roles = ("weights",)
    has_noise = True
    is_conjugate = True
    is_discrete = False

    @classmethod
    def learn(
        cls, response: Column, role_columns: Mapping[str, Column], estimate_scaling: ScalingEstimator
    ) -> Self:
        center, scale = estimate_scaling(cls._read_on_link_scale(response))
        weights = read_positive(role_columns["weights"], "weights") if "weights" in role_columns else [1.0]
        # Sorted, so that the sum rounds alike for rows in any order.
        return cls(float(center), float(scale), float(np.exp(np.log(np.sort(weights)).mean())))

    @staticmethod
    def _read_on_link_scale(response: Column) -> Float[np.ndarray, " row"]:
        return response.read_numbers()

    def encode_row_data(
        self, role_columns: Mapping[str, Column], row_count: int
    ) -> dict[str, Float[np.ndarray, " row"]]:
        if "weights" not in role_columns:
            return {}
        return {"weights": read_positive(role_columns["weights"], "weights") / self.weight_scale}

    def encode_response(self, response: Column, row_data: RowData) -> Float[np.ndarray, " row"]:
        return (self._read_on_link_scale(response) - self.center) / self.scale

    def decode_response(self, r: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        return self.center + self.scale * r

    def compute_log_jacobian(self, r: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
        return np.full(len(r), -np.log(self.scale))

    @classmethod
    def observe(
        cls,
        predictor: Float[Array, " row"],
        noise: Float[Array, " row"],
        response: Float[Array, " row"] | None,
        row_data: RowData,
    ) -> None:
        import numpyro
        import numpyro.distributions as dist

        sd = (noise / row_data.get("weights", 1.0)) ** 0.5
        numpyro.sample("R", dist.Normal(predictor, sd).to_event(1), obs=response)

    def condition_task(self, prior: LatentPrior, rows: TaskRows) -> ConditionedTask:
        from bayes_metatensor.prediction.gaussian import GaussianTask

        return GaussianTask(prior, rows)

    def summarize(
        self, eta: LinearPredictor, probabilities: Float[np.ndarray, " quantile"], kind: str
    ) -> Float[np.ndarray, "row 2+quantile"]:
        noise = compute_component_noise(eta) if kind == "response" else 0.0
        return self._decode_summary(create_mixture(eta, noise).summarize(probabilities))

    def _decode_summary(self, summary: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "row column"]:
        return self.scale * summary + self.center * (np.arange(summary.shape[1]) != 1)

    def compute_log_density(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> Float[np.ndarray, " row"]:
        mixture = create_mixture(eta, compute_component_noise(eta))
        return mixture.compute_log_density(r) + self.compute_log_jacobian(r)

    def compute_cdf(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        probability = create_mixture(eta, compute_component_noise(eta)).compute_cdf(r)
        return probability, probability

    def compute_information(
        self, eta: LinearPredictor
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        # The mean of log noise, unlike that of its inverse, is not dominated by an improbable low-noise
        # class.
        log_noise = np.vecdot(np.log(compute_component_noise(eta)), eta.weight)
        return np.exp(-log_noise), np.full(len(eta.mean), self.scale)

    def sample_response(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        kind: str,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "sample row"]:
        if kind == "response":
            eta = eta + np.sqrt(compute_row_noise(noise, row_data)) * rng.standard_normal(eta.shape)
        return self.decode_response(eta)

    def compute_conditional_cdf(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        r: Float[np.ndarray, "*sample row"],
    ) -> tuple[Float[np.ndarray, "sample row"], Float[np.ndarray, "sample row"]]:
        probability = ndtr((r - eta) / np.sqrt(compute_row_noise(noise, row_data)))
        return probability, probability


def compute_row_noise(
    noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"], row_data: RowData
) -> Float[np.ndarray, "sample #row"]:
    """Each sample's noise variance, divided by each row's weight."""
    return noise.reshape(len(noise), -1) / row_data.get("weights", 1.0)


def compute_component_noise(eta: LinearPredictor) -> Float[np.ndarray, "row component"]:
    """Each component's noise variance, divided by each row's weight."""
    return np.broadcast_to(eta.noise / np.reshape(eta.row_data.get("weights", 1.0), (-1, 1)), eta.mean.shape)


def create_mixture(
    eta: LinearPredictor, noise: Float[np.ndarray, "row component"] | float = 0.0
) -> NormalMixture:
    """The distribution of the linear predictor plus normal noise of variance ``noise``."""
    from bayes_metatensor.prediction.mixture import NormalMixture

    return NormalMixture(eta.weight, eta.mean, eta.variance + noise)
