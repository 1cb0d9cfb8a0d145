"""Successes among a known number of trials."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from jaxtyping import Float
from scipy.special import betaln, expit

from bayes_metatensor.families.base import Parameters, RowData, ScalingEstimator, require_values
from bayes_metatensor.families.discrete import DiscreteFamily, estimate_log_level, read_counts
from bayes_metatensor.families.logistic_kernel import LogisticKernel

if TYPE_CHECKING:
    from jaxtyping import Array

    from bayes_metatensor.data.frames import Column
    from bayes_metatensor.prediction.protocols import LinearPredictor


@dataclass(frozen=True)
class Binomial(DiscreteFamily):
    """``R_i ~ Binomial(trials_i, sigmoid(center + scale * eta_i))``."""

    name = "binomial"
    link = "logit"
    link_unit = 2.0  # About the sd of the logistic distribution, as 1 is that of a standardised response.
    column_roles: ClassVar[tuple[str, ...]] = ("trials",)
    required_roles: ClassVar[tuple[str, ...]] = ("trials",)

    @classmethod
    def learn(
        cls, response: Column, role_columns: Mapping[str, Column], estimate_scaling: ScalingEstimator
    ) -> Self:
        row_data = cls().encode_row_data(role_columns, len(response.values))
        return cls(cls()._estimate_center(response, row_data), cls.link_unit)

    def _estimate_center(self, response: Column, row_data: RowData) -> float:
        successes = self.encode_response(response, row_data)
        failures = row_data.get("trials", 1.0) - successes
        return estimate_log_level(successes, response.name, "success") - estimate_log_level(
            failures, response.name, "failure"
        )

    def encode_row_data(
        self, role_columns: Mapping[str, Column], row_count: int
    ) -> dict[str, Float[np.ndarray, " row"]]:
        row_data = {"offset": np.full(row_count, self.center / self.link_unit)}
        if "trials" in role_columns:
            row_data["trials"] = read_counts(role_columns["trials"], "trial counts")
        return row_data

    def encode_response(self, response: Column, row_data: RowData) -> Float[np.ndarray, " row"]:
        successes = read_counts(response, "success counts")
        is_valid = successes <= row_data["trials"]
        trials = row_data["trials"][~is_valid][:1].sum()
        return require_values(
            response, successes, is_valid, f"at most as many successes as trials ({trials:.0f})"
        )

    @classmethod
    def compute_kernel(
        cls, r: Any, row_data: RowData, parameters: Parameters, xp: Any = np
    ) -> tuple[Any, Any]:
        return row_data.get("trials", 1.0) - r, 0.0

    @classmethod
    def compute_log_constant(cls, r: np.ndarray, failures: np.ndarray) -> np.ndarray:
        return -betaln(r + 1, failures + 1) - np.log1p(r + failures)

    @classmethod
    def compute_initial_working_data(
        cls, r: Float[np.ndarray, " row"], row_data: RowData
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """The empirical logit, with one further trial at the typical rate, and its precision."""
        typical_rate = expit(cls.link_unit * row_data["offset"])
        trials = row_data.get("trials", 1.0)
        successes, failures = r + typical_rate, trials - r + (1 - typical_rate)
        weight = cls.link_unit**2 * successes * failures * np.maximum(trials, 1e-6) / (trials + 1) ** 2
        return np.log(successes / failures) / cls.link_unit - row_data["offset"], weight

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

        logits = cls.link_unit * (predictor + row_data["offset"])
        trials = jnp.asarray(row_data.get("trials", 1), int)
        numpyro.sample("R", dist.BinomialLogits(logits, trials).to_event(1), obs=response)

    def _invert_link(self, link: np.ndarray, row_data: RowData) -> np.ndarray:
        return row_data.get("trials", 1.0) * expit(link)

    def _sample_counts(
        self, link: np.ndarray, row_data: RowData, parameters: Parameters, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.binomial(np.asarray(row_data.get("trials", 1), int), expit(link))

    def _compute_moments(
        self, link: LinearPredictor, kind: str
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        # The moments of the rarer outcome's probability keep their digits.
        is_reflected = np.vecdot(link.mean, link.weight) > 0
        mean = np.where(is_reflected[:, None], -link.mean, link.mean)
        component_rate = _integrate_power(1, 0, mean, link.variance)
        rate = np.vecdot(component_rate, link.weight)
        trials = np.ravel(link.row_data.get("trials", 1.0))
        variance = trials * rate * (1 - rate)
        if kind == "mean" or "trials" in link.row_data:
            # A small variance would be lost to cancellation, and the delta method is accurate there.
            within = np.where(
                link.variance < 1e-2,
                link.variance * (component_rate * (1 - component_rate)) ** 2,
                np.maximum(_integrate_power(2, 0, mean, link.variance) - component_rate**2, 0),
            )
            rate_variance = np.vecdot(within + (component_rate - rate[:, None]) ** 2, link.weight)
            variance = trials**2 * rate_variance + (kind == "response") * (variance - trials * rate_variance)
        return trials * np.where(is_reflected, 1 - rate, rate), variance

    def compute_information(
        self, eta: LinearPredictor
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        link = self._to_link_scale(eta)
        curvature = link.row_data.get("trials", 1.0) * _integrate_power(1, 1, link.mean, link.variance)
        slope = self.link_unit * np.vecdot(curvature, link.weight)
        return self.link_unit * slope, slope


def _integrate_power(successes: int, failures: int, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """``E p^successes (1 - p)^failures`` for ``logit(p) ~ N(mean, variance)``."""
    kernel = LogisticKernel(np.array(successes), np.array(failures))
    return np.exp(np.minimum(kernel.integrate(mean, variance).log_value, 0))
