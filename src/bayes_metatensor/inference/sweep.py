"""A sweep of the structured Gibbs sampler: a list of blocks, built from the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from bayes_metatensor.inference.blocks.base import GibbsBlock, StepCounts
from bayes_metatensor.inference.blocks.column_scales import ColumnScalesBlock
from bayes_metatensor.inference.blocks.factor_partition import FactorPartitionBlock
from bayes_metatensor.inference.blocks.idiosyncratic import IdiosyncraticBlock, IdiosyncraticScaleBlock
from bayes_metatensor.inference.blocks.likelihood import LikelihoodBlock, WhiteningBlock
from bayes_metatensor.inference.blocks.loadings import CoordinateLoadingsBlock, LoadingsBlock
from bayes_metatensor.inference.blocks.marginal_noise import MarginalNoiseBlock, VariancePartitionBlock
from bayes_metatensor.inference.blocks.noise import SharedNoiseBlock, TaskNoiseBlock
from bayes_metatensor.inference.blocks.noise_swap import NoiseSwapBlock
from bayes_metatensor.inference.blocks.score_scales import ScoreScalesBlock
from bayes_metatensor.inference.blocks.scores import ComponentScalesBlock, ScoresBlock, ShearBlock
from bayes_metatensor.inference.blocks.shrinkage import GlobalScalesBlock, LocalScalesBlock
from bayes_metatensor.inference.blocks.terms import create_term_blocks
from bayes_metatensor.inference.linalg.padded_rows import WorkingData
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State, Workspace
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.observations import Likelihood

type Blocks = tuple[GibbsBlock, ...]


def create_extension_blocks(likelihood: Likelihood) -> tuple[Blocks, Blocks]:
    """The blocks of the family and the terms that precede the tensor's blocks, and those that follow."""
    leading, trailing = likelihood.family.create_blocks()
    term_leading, term_trailing = create_term_blocks(likelihood.terms, likelihood.family)
    # The first of the terms' blocks computes the offset, which the family's blocks read.
    return (*term_leading[:1], *leading, *term_leading[1:]), (*term_trailing, *trailing)


class DataShape(NamedTuple):
    """The properties of the data that decide which blocks repay their cost.

    Attributes
    ----------
    rows_per_feature
        The median task's number of rows over ``d1``.
    is_coordinatewise
        Whether the loadings are many, and mix well when updated one at a time.
    """

    task_count: int
    feature_count: int
    rows_per_feature: float
    is_coordinatewise: bool = False


def create_sweep(likelihood: Likelihood, is_full: bool, shape: DataShape) -> Blocks:
    """The blocks that update every site once, in order."""
    leading, trailing = create_extension_blocks(likelihood)
    has_noise = likelihood.family.has_noise
    # A change of the noise variance would invalidate a latent variable of the family or of a term.
    can_marginalize = is_full and has_noise and not (leading or trailing)
    partitions_variance = can_marginalize and shape.rows_per_feature <= 1 / 3
    marginalizes_noise = can_marginalize and likelihood.has_task_noise and 1 / 3 < shape.rows_per_feature <= 2
    # With few tasks and a Gaussian likelihood, the other blocks cross its ridge about as fast.
    partitions_factors = is_full and (shape.task_count > 400 or not has_noise)
    # With more features, the factorisations of `NoiseSwapBlock` cost more than the sweeps that it saves.
    swaps_noise = (
        is_full and likelihood.has_task_noise and shape.task_count > 400 and shape.feature_count <= 12
    )
    return (
        *([FactorPartitionBlock()] if partitions_factors else []),
        *leading,
        LikelihoodBlock(has_fixed_weights=likelihood.family.is_conjugate),
        *([VariancePartitionBlock()] if partitions_variance else []),
        *([MarginalNoiseBlock()] if marginalizes_noise else []),
        WhiteningBlock(),
        CoordinateLoadingsBlock() if is_full and shape.is_coordinatewise else LoadingsBlock(),
        ColumnScalesBlock(),
        LocalScalesBlock(),
        GlobalScalesBlock(),
        ScoresBlock(),
        ScoreScalesBlock(),
        ShearBlock(),
        ComponentScalesBlock(),
        *([IdiosyncraticBlock(), IdiosyncraticScaleBlock()] if is_full else []),
        *(
            [TaskNoiseBlock() if is_full and likelihood.has_task_noise else SharedNoiseBlock()]
            if has_noise
            else []
        ),
        *([NoiseSwapBlock()] if swaps_noise else []),
        *trailing,
    )


def create_workspace(data: SweepData) -> Workspace:
    """The workspace at the start of a sweep. A family with blocks replaces the working data."""
    if (rows := data.rows) is None:
        return Workspace()
    return Workspace(WorkingData(rows.r, jnp.asarray(rows.row_data.get("weights", rows.mask))))


def run_sweep(state: State, data: SweepData, key: Array) -> tuple[State, dict[str, StepCounts]]:
    """Apply every block once. Also returns the step counts of the blocks that have any, by name."""
    rng = RandomPool.from_key(
        key, sum((block.count_draws(state, data) for block in data.blocks), DrawCount())
    )
    state, counts = state._replace(workspace=create_workspace(data)), {}
    for block in data.blocks:
        state, block_counts = block.update(rng, state, data)
        if block_counts is not None:
            counts[block.name] = block_counts
    return State(*state[:-1]), counts  # type: ignore[arg-type]


def get_model_sites(state: State, data: SweepData) -> dict[str, Array]:
    """The state as the NumPyro model's sites. Those of the default structure are left out of the paper's."""
    sites = state.get_sites()
    if data.has_task_noise:
        sites |= {"W": state.effects.W[:, :-1], "delta": state.effects.W[:, -1]}
    omitted: tuple[str, ...] = () if data.is_full else (*state.effects._fields, "tau_scale", "tau_intercept")
    omitted += () if data.has_task_noise else ("gamma_scale",)
    return {name: value for name, value in sites.items() if name not in omitted}


def set_model_sites(state: State, data: SweepData, sites: Mapping[str, Any]) -> State:
    """Set those of the NumPyro model's ``sites`` that the state has."""
    current = get_model_sites(state, data)
    values = {name: sites.get(name, value) for name, value in current.items()}
    if data.has_task_noise:
        values["W"] = jnp.column_stack([values["W"], values.pop("delta")])
    return state.replace_sites(**values)
