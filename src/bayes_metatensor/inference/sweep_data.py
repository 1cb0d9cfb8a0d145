"""What stays fixed while a chain runs."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from bayes_metatensor.inference.hardware import put_on_device
from bayes_metatensor.inference.linalg.groups import TaskGroups
from bayes_metatensor.inference.linalg.padded_rows import PaddedRows
from bayes_metatensor.models.priors import PriorScales

if TYPE_CHECKING:
    from bayes_metatensor.inference.blocks.base import GibbsBlock


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SweepData:
    """The data as a sweep reads them, and the choices that it is compiled for.

    Attributes
    ----------
    likelihood
        The Gaussian likelihood of each task's coefficients, without the family's working data or the terms.
    rows
        The rows, if a block of the family or of a term reads them. Otherwise None.
    count, rss
        Each task's number of rows, and the sum of squares that ``likelihood`` leaves out.
    basis, spectrum
        Eigenvectors and eigenvalues of the Gram matrix of the task features, without the constant.
    feature_blocks
        The row features whose loadings are sampled together.
    block_data
        What each block has precomputed, by its name.
    blocks
        The sweep.
    is_full
        Whether the structure is the default one, and not the paper's.
    has_task_noise
        Whether each task has a noise variance of its own.
    may_gate
        Whether the task features can scale the scores.
    """

    likelihood: TaskGroups
    rows: PaddedRows
    count: Float[Any, " task"]
    rss: Float[Any, " task"]
    y: Float[Any, "task d2"]
    basis: Float[Any, "d2-1 d2-1"]
    spectrum: Float[Any, " d2-1"]
    feature_blocks: Int[Any, "block size"]
    scales: PriorScales
    block_data: dict[str, Any]
    blocks: tuple[GibbsBlock, ...] = field(metadata={"static": True})
    is_full: bool = field(metadata={"static": True})
    has_task_noise: bool = field(metadata={"static": True})
    may_gate: bool = field(metadata={"static": True})

    def put_on_device(self, mesh: Mesh | None) -> SweepData:
        """Copy the arrays to the default device, or shard those by task over ``mesh``."""
        groups = tuple(put_on_device(group, mesh, group.task_axis) for group in self.likelihood.members)
        by_task = {
            name: put_on_device(getattr(self, name), mesh, 0) for name in ("count", "rss", "y", "rows")
        }
        replicated = {
            name: put_on_device(getattr(self, name), mesh)
            for name in ("basis", "spectrum", "feature_blocks", "scales", "block_data")
        }
        return replace(self, likelihood=TaskGroups(groups), **by_task, **replicated)
