"""The likelihood of some tasks' coefficients as Gram matrices: the cheap form for tasks with many rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bayes_metatensor.inference.linalg.batched import (
    compute_inner_product,
    index_triangle,
    map_tiles,
    marginalize_offset,
    sum_weighted,
    take_unchecked,
)
from bayes_metatensor.inference.linalg.projection import Projection, ScalarProjection
from bayes_metatensor.inference.randomness import RandomPool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GramGroup:
    """``x'x``, ``x'r`` and ``r'r``. `TaskGroups` describes the methods.

    Reading the matrices is most of the cost, so only their upper triangles are held, and
    `subtract_fitted` only adds to ``offset``: the residuals are ``r - x offset``.
    """

    xx: Any  # pair task
    xr: Any  # d1 task
    rr: Any  # task
    offset: Any = None  # d1 task
    is_local: bool = field(default=False, metadata={"static": True})

    task_axis = -1

    @classmethod
    def from_rows(cls, x: Any, r: Any, is_local: bool = False) -> "GramGroup":
        """From features (task, d1, row) and residuals (task, row)."""
        i, j, _ = index_triangle(x.shape[1])
        return cls(
            (x @ x.mT)[:, i, j].T, (x @ r[..., None])[..., 0].T, (r * r).sum(axis=1), is_local=is_local
        )

    @property
    def task_count(self) -> int:
        return len(self.rr)

    @property
    def feature_count(self) -> int:
        return len(self.xr)

    @property
    def size(self) -> int:
        return self.xr.size * len(self.xr)

    @property
    def normal_count(self) -> int:
        return self.xr.size

    @property
    def _packed_index(self) -> Int[Array, "d1 d1"]:
        return jnp.asarray(index_triangle(len(self.xr))[2])

    def get_diagonal(self) -> Float[Array, "d1 task"]:
        return take_unchecked(self.xx, np.diag(index_triangle(len(self.xr))[2]))

    def compute_intercept_products(self) -> Float[Array, "d1 task"]:
        return self.xx[: len(self.xr)]

    def _multiply_gram(
        self, beta: Float[Array, "d1 task"], features: Any = slice(None)
    ) -> Float[Array, "n task"]:
        packed_index = self._packed_index[:, features]
        return sum_weighted(lambda j: take_unchecked(self.xx, packed_index[j]), beta)

    def _compute_score(self, features: Any = slice(None)) -> Float[Array, "n task"]:
        xr = self.xr[features]
        return xr if self.offset is None else xr - self._multiply_gram(self.offset, features)

    def _map_tiles(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return map_tiles(function, self, *arrays, tiled=self.is_local)

    def compute_score(self, features: Any = None) -> Float[Array, "task n"]:
        return self._compute_score(slice(None) if features is None else features).T

    def sum_squares(self) -> Float[Array, " task"]:
        return self._sum_squares(self._compute_score())

    def _sum_squares(self, score: Float[Array, "d1 task"]) -> Float[Array, " task"]:
        return (
            self.rr if self.offset is None else self.rr - compute_inner_product(self.offset, self.xr + score)
        )

    def subtract_fitted(self, beta: Float[Array, "task n"], features: Any = None) -> "GramGroup":
        offset = jnp.zeros_like(self.xr) if self.offset is None else self.offset
        if features is None:
            return replace(self, offset=offset + beta.T)
        if len(features) == 1:
            return replace(self, offset=offset.at[features[0]].add(beta[:, 0]))
        return replace(self, offset=offset.at[features].add(beta.T))

    def project_coefficients(self, beta: Float[Array, "task d1"]) -> ScalarProjection:
        return self._map_tiles(lambda tile, own: tile._project_fitted(own, tile._multiply_gram(own)), beta.T)

    def _project_fitted(
        self, beta: Float[Array, "d1 task"], product: Float[Array, "d1 task"]
    ) -> ScalarProjection:
        return ScalarProjection(
            compute_inner_product(beta, product),
            compute_inner_product(beta, self.xr) - compute_inner_product(self.offset, product),
            self.sum_squares(),
        )

    def gather_blocks(self, features: Int[Array, "block size"]) -> Float[Array, "block pair task"]:
        i, j, _ = index_triangle(features.shape[1])
        return take_unchecked(self.xx, self._packed_index[features[:, i], features[:, j]])

    def project_loadings(
        self, loadings: Float[Array, "d1 p"], beta: Float[Array, "task d1"]
    ) -> tuple[Projection, ScalarProjection, Float[Array, "p task"]]:
        d1, p = loadings.shape

        def project_tile(tile: GramGroup, beta: Array) -> tuple[Projection, ScalarProjection, Array]:
            whole = take_unchecked(tile.xx, tile._packed_index)
            half = jnp.broadcast_to(loadings.T, (d1, p, d1)) @ whole
            product = sum_weighted(lambda j: whole[j], beta)
            xx = (loadings.T @ half.reshape(d1, -1)).reshape(p, p, -1)
            xr = sum_weighted(lambda j: half[j], -tile.offset, loadings.T @ tile.xr)
            return Projection(xx, xr), tile._project_fitted(beta, product), loadings.T @ product

        return self._map_tiles(project_tile, beta.T)

    def scale_rows(self, noise: Float[Array, " task"]) -> "GramGroup":
        precision = 1 / noise
        return replace(self, xx=self.xx * precision, xr=self.xr * precision, rr=self.rr * precision)

    def compute_covariance(self, tau: Float[Array, " d1"]) -> Float[Array, "d1 1"]:
        return tau[:, None] ** 2

    def whiten_rows(
        self, covariance: Array, tau: Float[Array, " d1"], noise: Float[Array, " task"], rng: RandomPool
    ) -> tuple[GramGroup, Callable[[Array], Array]]:
        def whiten_tile(tile: GramGroup, noise: Array, normal: Array) -> tuple[GramGroup, Array]:
            tile = tile.scale_rows(noise)
            xx, xr, explained, _, deviation = marginalize_offset(tile.xx, tile.xr, covariance, normal)
            return replace(tile, xx=xx, xr=xr, rr=tile.rr - explained), deviation

        rows, deviation = self._map_tiles(whiten_tile, noise, rng.normal(*self.xr.shape))
        return rows, lambda beta: tau**2 * rows.subtract_fitted(beta).compute_score() + deviation.T

    def compute_log_likelihood(
        self, covariance: Array, noise: Float[Array, " task"], count: Float[Array, " task"]
    ) -> Float[Array, " task"]:
        def compute_tile(tile: GramGroup, noise: Array) -> Array:
            tile = tile.scale_rows(noise)
            score = tile._compute_score()
            _, _, explained, log_determinant, _ = marginalize_offset(
                tile.xx, score, covariance, jnp.zeros_like(score)
            )
            return explained - tile._sum_squares(score) - log_determinant

        return (self._map_tiles(compute_tile, noise) - count * jnp.log(noise)) / 2
