"""Counts whose variance equals their mean."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Float
from scipy.special import betaln

from bayes_metatensor.families.base import Parameters, RowData, ScalingEstimator, read_positive
from bayes_metatensor.families.discrete import DiscreteFamily, estimate_log_level, read_counts
from bayes_metatensor.families.quadrature import bound_variances, compute_exponential_moments

if TYPE_CHECKING:
    from jaxtyping import Array

    from bayes_metatensor.data.frames import Column
    from bayes_metatensor.prediction.protocols import LinearPredictor


@dataclass(frozen=True)
class Poisson(DiscreteFamily):
    """``R_i ~ Poisson(exposure_i exp(center + eta_i))``.

    As a logistic kernel it is the limit of the negative binomial at infinite ``dispersion``.
    """

    name = "poisson"
    link = "log"
    link_unit = 1.0
    column_roles = ("exposure",)

    @classmethod
    def learn(
        cls, response: Column, role_columns: Mapping[str, Column], estimate_scaling: ScalingEstimator
    ) -> Self:
        log_exposure = cls().encode_row_data(role_columns, len(response.values))["offset"]
        level = estimate_log_level(read_counts(response, "counts"), response.name, "positive count")
        return cls(level - float(np.sort(log_exposure).mean()), cls.link_unit)

    def encode_row_data(
        self, role_columns: Mapping[str, Column], row_count: int
    ) -> dict[str, Float[np.ndarray, " row"]]:
        if "exposure" not in role_columns:
            return {"offset": np.full(row_count, self.center)}
        return {"offset": self.center + np.log(read_positive(role_columns["exposure"], "exposures"))}

    def encode_response(self, response: Column, row_data: RowData) -> Float[np.ndarray, " row"]:
        return read_counts(response, "counts")

    @classmethod
    def compute_kernel(
        cls, r: Any, row_data: RowData, parameters: Parameters, xp: Any = np
    ) -> tuple[Any, Any]:
        # Without a dispersion, one so large that the variance exceeds the mean by a part in 1e10.
        dispersion = parameters["dispersion"] if "dispersion" in parameters else 1e10 * (1 + r)
        return dispersion, -xp.log(dispersion)

    @classmethod
    def compute_log_constant(cls, r: np.ndarray, failures: np.ndarray) -> np.ndarray:
        return -betaln(r + 1, failures) - np.log(r + failures)

    @classmethod
    def compute_initial_working_data(
        cls, r: Float[np.ndarray, " row"], row_data: RowData
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """The log count, plus the typical count up to 0.5, and its precision."""
        count = r + np.exp(np.minimum(row_data["offset"], np.log(0.5)))
        return np.log(count) - row_data["offset"], count

    @classmethod
    def observe(
        cls,
        predictor: Float[Array, " row"],
        noise: Float[Array, " row"],
        response: Float[Array, " row"] | None,
        row_data: RowData,
    ) -> None:
        import jax.numpy as jnp
        import numpyro
        import numpyro.distributions as dist

        numpyro.sample("R", dist.Poisson(jnp.exp(predictor + row_data["offset"])).to_event(1), obs=response)

    def _invert_link(self, link: np.ndarray, row_data: RowData) -> np.ndarray:
        return np.exp(link)

    def _sample_counts(
        self, link: np.ndarray, row_data: RowData, parameters: Parameters, rng: np.random.Generator
    ) -> np.ndarray:
        rate = np.exp(np.minimum(link, 100))
        if "dispersion" in parameters:
            rate *= rng.gamma(parameters["dispersion"], size=link.shape) / parameters["dispersion"]
        return rng.poisson(np.minimum(rate, 2.0**53))  # NumPy refuses rates near the largest integer.

    def _compute_moments(
        self, link: LinearPredictor, kind: str
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        log_mean, factor = bound_variances(link.weight, link.mean, link.variance)
        variance = factor * link.variance
        if kind == "response" and "dispersion" in link.parameters:
            # The gamma multiplier of the rate has the first two moments of this lognormal one.
            added_variance = np.log1p(1 / link.parameters["dispersion"])
            log_mean, variance = log_mean - added_variance / 2, variance + added_variance
        mean, relative_variance = compute_exponential_moments(link.weight, log_mean, variance)
        return mean, mean**2 * relative_variance + (kind == "response") * mean

    def compute_information(
        self, eta: LinearPredictor
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        mean = self._compute_moments(self._to_link_scale(eta), "mean")[0]
        inverse_dispersion = (
            np.vecdot(1 / eta.parameters["dispersion"], eta.weight) if self.parameter_names else 0
        )
        return mean / (1 + mean * inverse_dispersion), mean
