"""The rows themselves, for families and terms under which the Gaussian likelihood changes every sweep."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_metatensor.inference.linalg.batched import TILE_SIZE, index_triangle
from bayes_metatensor.inference.linalg.grams import GramGroup


class WorkingData(NamedTuple):
    """A Gaussian likelihood by row: ``response_i ~ N(eta_i, sigma_t^2 / weight_i)``. Padding has weight 0."""

    response: Float[Any, " row"]
    weight: Float[Any, " row"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PaddedRows:
    """Rows sorted by task, in chunks of equal length that each belong to one task.

    Attributes
    ----------
    x, r, row_data
        As in `TaskData`, so compressed where the family and the terms allow it. Zero in the padding.
    mask
        1 for a row, and 0 for the padding at the end of a task's last chunk and after the last task.
    chunk_task
        Each chunk's task, in non-decreasing order.
    task_count
        The number of tasks, those without rows included.
    """

    x: Float[Any, "row d1"]
    r: Float[Any, " row"]
    mask: Float[Any, " row"]
    row_data: dict[str, Any]
    chunk_task: Int[Any, " chunk"]
    task_count: int = field(metadata={"static": True})

    @property
    def task(self) -> Int[Array, " row"]:
        """Each row's task."""
        return jnp.repeat(self.chunk_task, len(self.r) // len(self.chunk_task))

    def split_chunks(self, values: Float[Array, "row *rest"]) -> Float[Array, "chunk length *rest"]:
        return values.reshape(len(self.chunk_task), -1, *values.shape[1:])

    def sum_chunks(self, values: Float[Array, "chunk *rest"]) -> Float[Array, "task *rest"]:
        return jax.ops.segment_sum(values, self.chunk_task, self.task_count, indices_are_sorted=True)

    def sum_by_task(self, values: Float[Array, "row *rest"]) -> Float[Array, "task *rest"]:
        """Sum over each task's rows and padding; ``values`` must be 0 in the padding."""
        return self.sum_chunks(self.split_chunks(values).sum(axis=1))

    def compute_fitted(self, beta: Float[Array, "task d1"]) -> Float[Array, " row"]:
        """``x_i . beta_t``."""
        return jnp.einsum("cld,cd->cl", self.split_chunks(self.x), beta[self.chunk_task]).ravel()

    def compute_scores(self, values: Float[Array, " row"]) -> Float[Array, "task d1"]:
        """``x_t' values_t``. XLA runs this product many times faster than the same sum by `sum_by_task`."""
        return self.sum_chunks(jnp.einsum("cl,cld->cd", self.split_chunks(values), self.split_chunks(self.x)))

    def compute_cross_products(
        self, left: Float[Array, "row m"], right: Float[Array, "row n"]
    ) -> Float[Array, "task m n"]:
        """``left_t' right_t``."""
        return self.sum_chunks(self.split_chunks(left).mT @ self.split_chunks(right))

    def build_grams(self, working: WorkingData, template: GramGroup, reuse_xx: bool = False) -> GramGroup:
        """The weighted cross-products of ``x`` and the working response.

        With ``reuse_xx``, ``x'x`` is that of ``template``, which must have the same weights.
        """
        weighted = working.weight * working.response
        xr, rr = self.compute_scores(weighted).T, self.sum_by_task(weighted * working.response)
        if reuse_xx:
            return replace(template, xr=xr, rr=rr)
        i, j, _ = index_triangle(self.x.shape[1])
        xx = self._sum_grams(working.weight, template.is_local)[:, i, j].T
        return replace(template, xx=xx, xr=xr, rr=rr)

    def _sum_grams(self, weight: Float[Array, " row"], is_local: bool) -> Float[Array, "task d1 d1"]:
        """``x_t' diag(weight_t) x_t``; on one CPU, from a tile of chunks at a time."""
        d1, chunk_count = self.x.shape[1], len(self.chunk_task)
        if not is_local or chunk_count < 16 * TILE_SIZE:
            return self.compute_cross_products(self.x * weight[:, None], self.x)

        chunks = (
            self.split_chunks(self.x),
            self.split_chunks(weight),
            self.chunk_task,
            jnp.arange(chunk_count),
        )

        def add_tile(tile: Array, total: Array) -> Array:
            # Slices are clamped, so the last tile overlaps its neighbour.
            x, weight, task, index = (
                lax.dynamic_slice_in_dim(a, tile * TILE_SIZE, TILE_SIZE) for a in chunks
            )
            weight *= index[:, None] >= tile * TILE_SIZE
            return total.at[task].add((x * weight[..., None]).mT @ x, indices_are_sorted=True)

        return lax.fori_loop(0, -(-chunk_count // TILE_SIZE), add_tile, jnp.zeros((self.task_count, d1, d1)))
