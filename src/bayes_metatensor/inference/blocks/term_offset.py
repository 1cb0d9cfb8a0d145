"""The terms' current contribution to the linear predictor, and the current prior of their effects."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_metatensor.inference.blocks.base import BlockResult, GibbsBlock
from bayes_metatensor.inference.linalg.padded_rows import PaddedRows
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.terms import TermLayout, compute_offset
from bayes_metatensor.terms.sites import compute_shared_sd


@dataclass(frozen=True)
class TermOffsetBlock(GibbsBlock):
    """Compute the workspace's offset at the start of a sweep, before the family's blocks.

    Attributes
    ----------
    has_fixed_weights
        Whether the working weights are the same in every sweep, so that `get_cross_products` is too.
    """

    layout: TermLayout
    has_fixed_weights: bool
    name = "term_offset"

    def prepare_data(self, data: SweepData) -> Float[np.ndarray, "task d1 d1+q"] | None:
        if not self.has_fixed_weights:
            return None
        rows = data.rows
        weighted, design = map(
            rows.split_chunks, _stack_columns(rows, rows.row_data.get("weights", rows.mask), np)
        )
        products = np.zeros((rows.task_count, weighted.shape[2], design.shape[2]))
        np.add.at(products, rows.chunk_task, weighted.mT @ design)
        return products

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        return DrawCount()

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        return state.replace_workspace(offset=compute_term_offset(state, data)), None


def compute_term_offset(state: State, data: SweepData, has_serial: bool = True) -> Float[Array, " row"]:
    """The terms' contribution to each row's linear predictor, with or without the serial process."""
    offset = compute_offset(state.extensions, data.rows.x[:, 0], data.rows.row_data)
    return offset + state.extensions.get("serial_process", 0.0) if has_serial else offset


def get_cross_products(state: State, data: SweepData) -> Float[Array, "task d1 d1+q"]:
    """Each task's ``x' [x, shared]`` under the working weights, at unit noise variance."""
    if (products := data.block_data[TermOffsetBlock.name]) is not None:
        return products
    return data.rows.compute_cross_products(*_stack_columns(data.rows, state.workspace.working.weight, jnp))


def _stack_columns(rows: PaddedRows, weight: Any, namespace: ModuleType) -> tuple[Any, Any]:
    return rows.x * weight[:, None], namespace.hstack([rows.x, rows.row_data.get("shared", rows.x[:, :0])])


def compute_term_prior_sds(state: State, data: SweepData) -> dict[str, Array]:
    """The normal priors' sds of ``shared_coef`` and ``group_effect``, for those that the model has."""
    layout = next((block.layout for block in data.blocks if isinstance(block, TermOffsetBlock)), TermLayout())
    sds = {"shared_coef": compute_shared_sd(layout, state.extensions)} if layout.shared_count else {}
    return sds | (
        {"group_effect": state.extensions["group_sd"][layout.level_factors]} if layout.factors else {}
    )
