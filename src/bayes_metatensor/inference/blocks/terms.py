"""The blocks that a model's terms add to the sweep."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayes_metatensor.families import Family
from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock, StartingPoint
from bayes_metatensor.inference.blocks.crossed import CrossedEffectsBlock, HierarchyBlock
from bayes_metatensor.inference.blocks.serial import SerialProcessBlock, SerialScalesBlock
from bayes_metatensor.inference.blocks.shared_effects import SharedEffectsBlock
from bayes_metatensor.inference.blocks.term_offset import TermOffsetBlock
from bayes_metatensor.inference.randomness import DrawCount, RandomPool, count_gamma_draws
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.terms import TermLayout
from bayes_metatensor.terms.sites import SCALE_DOF


@dataclass(frozen=True)
class TermPriorBlock(GibbsBlock):
    """The gamma variables of the shared slopes' Student-t priors. It also initialises the effects."""

    layout: TermLayout
    name = "term_prior"

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        layout = self.layout
        sites = {
            "shared_precision": np.ones(layout.slope_count),
            "shared_coef": np.zeros(layout.shared_count),
            "smooth_sd": 0.3 * 1.5 ** start.sample_normal((len(layout.smooth_sizes),)),
            "group_effect": np.zeros(len(layout.level_factors)),
            "group_sd": 0.3 * 1.5 ** start.sample_normal((len(layout.factors),)),
        }
        return state.replace_sites(**{name: value for name, value in sites.items() if value.size})

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return count_gamma_draws(self.layout.slope_count)

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        if not self.layout.slope_count:
            return state, None
        slopes = state.extensions["shared_coef"][: self.layout.slope_count]
        gamma = rng.gamma(jnp.full(len(slopes), (SCALE_DOF + 1) / 2))
        return state.replace_sites(shared_precision=2 * gamma / (SCALE_DOF + slopes**2)), None


def create_term_blocks(layout: TermLayout, family: type[Family]) -> tuple[tuple[GibbsBlock, ...], ...]:
    """The blocks that follow the family's leading blocks, and those that precede its trailing ones."""
    is_nested = [factor.is_nested for factor in layout.factors]
    leading = {
        TermOffsetBlock(layout, family.is_conjugate): layout != TermLayout(),
        TermPriorBlock(layout): layout.shared_count or layout.factors,
        HierarchyBlock(layout): len(layout.factors) > 1,
        CrossedEffectsBlock(layout): not all(is_nested),
        SerialScalesBlock(family.has_noise): layout.is_serial,
        SharedEffectsBlock(layout): layout.shared_count or any(is_nested) or layout.is_serial,
    }
    needs_process = layout.is_serial and not (family.is_conjugate and all(is_nested))
    return tuple(block for block, is_needed in leading.items() if is_needed), (
        SerialProcessBlock(),
    ) * needs_process
