"""The blocks of the discrete families: the dispersion, and working data by Polya-Gamma augmentation."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array

from bayes_metatensor.families.discrete import DiscreteFamily
from bayes_metatensor.families.negative_binomial import NegativeBinomial
from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint
from bayes_metatensor.inference.blocks.hamiltonian import HamiltonianBlock
from bayes_metatensor.inference.blocks.polya_gamma import count_polya_gamma_draws, sample_polya_gamma
from bayes_metatensor.inference.blocks.row_likelihood import RowKernel, compute_predictor
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample
from bayes_metatensor.inference.linalg.padded_rows import WorkingData
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData

# The first sweeps of a chain use the family's initial working data. From a distant start, the augmentation of
# large counts would take thousands of sweeps to reach the posterior.
INITIAL_SWEEP_COUNT = 5


def create_discrete_blocks(family: type[DiscreteFamily]) -> tuple[GibbsBlock, ...]:
    """The updates on the true likelihood, and then the augmentation, which they integrate out."""
    dispersion = (DispersionBlock(),) if family.parameter_names else ()
    return HamiltonianBlock(family, INITIAL_SWEEP_COUNT), *dispersion, PolyaGammaBlock(family)


@dataclass(frozen=True)
class DispersionBlock(GibbsBlock):
    """The negative binomial's ``dispersion`` given the linear predictor, by a slice step on its log."""

    name = "dispersion"

    def prepare_data(self, data: SweepData) -> Any:
        """The distinct counts and their frequencies, padded to a power of two: log gamma is slow."""
        assert data.rows is not None
        counts, frequencies = np.unique(np.asarray(data.rows.r), return_counts=True)
        padding = (0, max(64, 2 ** (len(counts) - 1).bit_length()) - len(counts))
        return np.pad(counts * 1.0, padding), np.pad(frequencies * 1.0, padding)

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        return state.replace_sites(dispersion=np.asarray(10.0) * start.sample_multiplier())

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return SLICE_DRAWS

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        rows = data.rows
        assert rows is not None
        (counts, frequencies), prior = data.block_data[self.name], NegativeBinomial.create_parameter_prior()
        mean = jnp.exp(compute_predictor(state, data) + rows.row_data["offset"]) * rows.mask

        def evaluate_density(step: Array) -> Array:
            dispersion = state.extensions["dispersion"] * jnp.exp(step)
            constant = gammaln(counts + dispersion) - gammaln(dispersion) - counts * jnp.log(dispersion)
            kernel = (rows.r + dispersion) @ jnp.log1p(mean / dispersion)
            return frequencies @ constant - kernel + prior.log_prob(dispersion) + step

        step, step_counts = slice_sample(evaluate_density, 2.0, rng, is_cheap=False)
        step = jnp.where(state.extensions["sweep_count"] > INITIAL_SWEEP_COUNT, step, 0.0)
        return state.replace_sites(dispersion=state.extensions["dispersion"] * jnp.exp(step)), step_counts


@dataclass(frozen=True)
class PolyaGammaBlock(GibbsBlock):
    """``omega_i ~ PG(a_i + c_i, psi_i)``, so that ``(a_i - c_i) / (2 omega_i) ~ N(psi_i, 1 / omega_i)``."""

    family: type[DiscreteFamily]
    name = "polya_gamma"

    @property
    def has_unit_shape(self) -> bool:
        return self.family.name == "bernoulli"

    def prepare_data(self, data: SweepData) -> Any:
        rows = data.rows
        assert rows is not None
        response, weight = self.family.compute_initial_working_data(rows.r, rows.row_data)
        return WorkingData(response * rows.mask, weight * rows.mask)

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        assert data.rows is not None
        return count_polya_gamma_draws(len(data.rows.r), self.has_unit_shape)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        kernel = RowKernel.from_state(self.family, state, data)
        total = kernel.successes + kernel.failures
        psi = kernel.compute_psi(compute_predictor(state, data))
        omega = sample_polya_gamma(jnp.where(total > 0, total, 1.0), psi, self.has_unit_shape, rng)
        response = ((kernel.successes - kernel.failures) / (2 * omega) - kernel.origin) / kernel.unit
        working = response, kernel.unit**2 * omega * (total > 0)
        is_started = state.extensions["sweep_count"] > INITIAL_SWEEP_COUNT
        selected = (
            jnp.where(is_started, *pair) for pair in zip(working, data.block_data[self.name], strict=True)
        )
        return state.replace_workspace(working=WorkingData(*selected)), None
