"""A positive response whose logarithm is normal."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from bayes_metatensor.families.base import Parameters, RowData, read_positive
from bayes_metatensor.families.gaussian import (
    Gaussian,
    compute_component_noise,
    compute_row_noise,
    create_mixture,
)
from bayes_metatensor.families.quadrature import bound_variances, compute_exponential_moments

if TYPE_CHECKING:
    from bayes_metatensor.data.frames import Column
    from bayes_metatensor.prediction.protocols import LinearPredictor


@dataclass(frozen=True)
class Lognormal(Gaussian):
    """`Gaussian` on the log of the response. Predictions and densities are those of the response itself."""

    name = "lognormal"
    link = "log"

    @staticmethod
    def _read_on_link_scale(response: Column) -> Float[np.ndarray, " row"]:
        return np.log(read_positive(response, "responses for family='lognormal'"))

    def decode_response(self, r: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        return np.exp(super().decode_response(r))

    def compute_log_jacobian(self, r: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
        return super().compute_log_jacobian(r) - super().decode_response(r)

    def summarize(
        self, eta: LinearPredictor, probabilities: Float[np.ndarray, " quantile"], kind: str
    ) -> Float[np.ndarray, "row 2+quantile"]:
        """Quantiles are exact. The mean and sd are those under `bound_variances`."""
        noise = compute_component_noise(eta)
        mean, factor = bound_variances(eta.weight, eta.mean, eta.variance + noise)
        if kind == "response":
            mixture, variance = create_mixture(eta, noise), eta.variance + noise
        else:  # The expected response is exp(eta + noise / 2) on the link scale.
            mixture, variance = (
                create_mixture(eta._replace(mean=eta.mean + self.scale * noise / 2)),
                eta.variance,
            )
            mean = mean + self.scale * factor * noise / 2
        average, relative_variance = compute_exponential_moments(
            eta.weight, self.center + self.scale * mean, self.scale**2 * factor * variance
        )
        quantiles = self.decode_response(mixture.summarize(probabilities)[:, 2:])
        return np.column_stack([average, average * np.sqrt(relative_variance), quantiles])

    def compute_information(
        self, eta: LinearPredictor
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        information, slope = super().compute_information(eta)
        return information, slope * self.summarize(eta, np.array([0.5]), "mean")[:, 0]

    def sample_response(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        kind: str,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "sample row"]:
        if kind == "mean":
            eta = eta + self.scale * compute_row_noise(noise, row_data) / 2
        return super().sample_response(eta, noise, parameters, row_data, kind, rng)
