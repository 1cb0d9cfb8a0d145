"""Blocks that prepare the one weighted Gaussian likelihood that the tensor's blocks read."""

from dataclasses import dataclass

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock
from bayes_metatensor.inference.blocks.regression import compute_explained
from bayes_metatensor.inference.linalg.grams import GramGroup
from bayes_metatensor.inference.linalg.groups import TaskGroups
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData


@dataclass(frozen=True)
class LikelihoodBlock(GibbsBlock):
    """Build the likelihood of each ``beta_t`` from the working data and the offset, unless a term has.

    Attributes
    ----------
    has_fixed_weights
        Whether the working weights are the same in every sweep, so that ``x'x`` is too.
    """

    has_fixed_weights: bool
    name = "likelihood"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return DrawCount()

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        workspace = state.workspace
        if workspace.likelihood is not None:
            return state, None
        if data.rows is None:
            return state.replace_workspace(likelihood=data.likelihood), None
        (template,) = data.likelihood.members
        assert isinstance(template, GramGroup)
        working = workspace.working._replace(response=workspace.working.response - workspace.offset)
        grams = data.rows.build_grams(working, template, self.has_fixed_weights)
        return state.replace_workspace(likelihood=TaskGroups((grams,))), None


@dataclass(frozen=True)
class WhiteningBlock(GibbsBlock):
    """Integrate out every ``u_t``, and divide by the noise, for the blocks up to `IdiosyncraticBlock`."""

    name = "whitening"

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return DrawCount(data.likelihood.normal_count) * data.is_full

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        workspace, noise, explained = state.workspace, state.noise.noise, compute_explained(state, data)
        residuals = workspace.residuals or workspace.likelihood.subtract_fitted(explained)
        if not data.is_full:
            return state.replace_workspace(residuals=residuals.scale_rows(noise)), None
        covariance = workspace.covariance or residuals.compute_covariance(state.tau)
        whitened, sample_effects = residuals.whiten_rows(covariance, state.tau, noise, rng)
        return state.replace_workspace(
            residuals=whitened, sample_idiosyncratic=lambda beta: sample_effects(beta - explained)
        ), None
