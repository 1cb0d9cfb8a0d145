"""The block of the Student-t family."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array

from bayes_metatensor.families.student_t import StudentT
from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint
from bayes_metatensor.inference.blocks.row_likelihood import compute_predictor
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample
from bayes_metatensor.inference.randomness import DrawCount, RandomPool, count_gamma_draws
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData


@dataclass(frozen=True)
class StudentTBlock(GibbsBlock):
    """``dof`` with the rows' precision multipliers integrated out; then those multipliers.

    For a squared standardised residual ``s_i``, a multiplier is ``Gamma((dof + 1) / 2, (dof + s_i) / 2)``.
    """

    name = "student_t"

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        return state.replace_sites(dof=np.asarray(2.0) + 6 / (1 + start.sample_multiplier()))

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        assert data.rows is not None
        return SLICE_DRAWS + count_gamma_draws(len(data.rows.r))

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        rows = data.rows
        assert rows is not None
        working, prior = state.workspace.working, StudentT.create_parameter_prior()
        residual = working.response - compute_predictor(state, data)
        squares = working.weight * residual**2 / state.noise.noise[rows.task]

        def evaluate_density(step: Array) -> Array:
            dof = state.extensions["dof"] + step
            constant = gammaln((dof + 1) / 2) - gammaln(dof / 2) - jnp.log(dof) / 2
            value = data.count.sum() * constant - (dof + 1) / 2 * jnp.log1p(squares / dof).sum()
            return jnp.where(prior.support(dof), value + prior.log_prob(dof), -jnp.inf)

        step, step_counts = slice_sample(evaluate_density, 2.0, rng, is_cheap=False)
        dof = state.extensions["dof"] + step
        multiplier = 2 * rng.gamma(jnp.full(len(squares), (dof + 1) / 2)) / (dof + squares)
        working = working._replace(weight=working.weight * multiplier)
        return state.replace_sites(dof=dof).replace_workspace(working=working), step_counts
