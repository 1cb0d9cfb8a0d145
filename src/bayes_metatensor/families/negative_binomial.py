"""Overdispersed counts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from bayes_metatensor.families.base import RowData
from bayes_metatensor.families.poisson import Poisson

if TYPE_CHECKING:
    from jaxtyping import Array


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Counts with the mean ``mu`` of `Poisson`, and the variance ``mu + mu^2 / dispersion``."""

    name = "negative_binomial"
    parameter_names = ("dispersion",)

    @staticmethod
    def create_parameter_prior() -> Any:
        """The prior of ``dispersion``. Its central 95% runs from 0.2 to 500."""
        import numpyro.distributions as dist

        return dist.LogNormal(math.log(10), 2.0)

    @classmethod
    def compute_initial_working_data(
        cls, r: Float[np.ndarray, " row"], row_data: RowData
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        response, count = super().compute_initial_working_data(r, row_data)
        return response, count / (1 + count / 10)  # At the prior median of the dispersion.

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

        dispersion = numpyro.sample("dispersion", cls.create_parameter_prior())
        logits = predictor + row_data["offset"] - jnp.log(dispersion)
        numpyro.sample("R", dist.NegativeBinomialLogits(dispersion, logits).to_event(1), obs=response)
