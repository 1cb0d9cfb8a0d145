"""Each row's linear predictor and true likelihood, for the blocks of the non-Gaussian families."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_metatensor.families.discrete import DiscreteFamily
from bayes_metatensor.inference.blocks.term_offset import compute_term_offset
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData

# The Poisson likelihood has no Gaussian augmentation. It is sampled as the negative binomial whose dispersion
# is this multiple of one plus the task's largest count, so that the variance is too large by at most its
# inverse.
POISSON_DISPERSION_RATIO = 50


def compute_predictor(state: State, data: SweepData) -> Float[Array, " row"]:
    """Each row's standardised linear predictor, with the terms and without the family's offset."""
    assert data.rows is not None
    return data.rows.compute_fitted(state.coefficients.beta) + compute_term_offset(state, data)


class RowKernel(NamedTuple):
    """The likelihood ``sigmoid(psi)^successes sigmoid(-psi)^failures``, which is 1 in the padding."""

    successes: Float[Array, " row"]
    failures: Float[Array, " row"]
    origin: Float[Array, " row"]
    unit: float

    @classmethod
    def from_state(cls, family: type[DiscreteFamily], state: State, data: SweepData) -> RowKernel:
        rows = data.rows
        assert rows is not None
        parameters = {name: state.extensions[name] for name in family.parameter_names}
        if family.name == "poisson":
            largest = jax.ops.segment_max(
                rows.split_chunks(rows.r).max(axis=1), rows.chunk_task, rows.task_count
            )
            parameters["dispersion"] = POISSON_DISPERSION_RATIO * (1 + largest[rows.task])
        failures, shift = family.compute_kernel(rows.r, rows.row_data, parameters, jnp)
        return cls(
            rows.r, failures * rows.mask, family.link_unit * rows.row_data["offset"] + shift, family.link_unit
        )

    def compute_psi(self, predictor: Float[Array, " row"]) -> Float[Array, " row"]:
        return self.unit * predictor + self.origin

    def compute_log_likelihood(self, predictor: Float[Array, " row"]) -> Float[Array, " row"]:
        psi = self.compute_psi(predictor)
        shared = (self.successes + self.failures) * jnp.log1p(jnp.exp(-jnp.abs(psi)))
        return self.successes * jnp.minimum(psi, 0) - self.failures * jnp.maximum(psi, 0) - shared

    def compute_score(self, predictor: Float[Array, " row"]) -> Float[Array, " row"]:
        """The derivative of the log likelihood with respect to the predictor."""
        probability = jax.nn.sigmoid(self.compute_psi(predictor))
        return self.unit * (self.successes - (self.successes + self.failures) * probability)

    def compute_curvature(self, predictor: Float[Array, " row"]) -> Float[Array, " row"]:
        """The negative of its second derivative."""
        decay = jnp.exp(-jnp.abs(self.compute_psi(predictor)))
        return self.unit**2 * (self.successes + self.failures) * decay / (1 + decay) ** 2
