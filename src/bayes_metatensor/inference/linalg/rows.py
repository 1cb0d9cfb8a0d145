"""The likelihood of some tasks' coefficients as rows: the cheap form for tasks with few of them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_metatensor.inference.linalg.batched import index_triangle, invert_cholesky, map_tiles, sum_weighted
from bayes_metatensor.inference.linalg.projection import Projection, ScalarProjection
from bayes_metatensor.inference.randomness import RandomPool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowGroup:
    """Features and residuals, padded with zeros. `TaskGroups` describes the methods."""

    x: Any  # task d1 row
    r: Any  # task row
    is_local: bool = field(default=False, metadata={"static": True})

    task_axis = 0

    @property
    def task_count(self) -> int:
        return len(self.r)

    @property
    def feature_count(self) -> int:
        return self.x.shape[1]

    @property
    def size(self) -> int:
        return self.x.size

    @property
    def normal_count(self) -> int:
        return self.r.size + self.task_count * self.x.shape[1]

    def _select_features(self, features: Any) -> Float[Array, "task n row"]:
        if features is None:
            return self.x
        if len(features) == 1:
            return lax.optimization_barrier(lax.dynamic_slice_in_dim(self.x, features[0], 1, axis=1))
        return jnp.take(self.x, features, axis=1, mode="clip")

    def compute_score(self, features: Any = None) -> Float[Array, "task n"]:
        return _compute_products(self._select_features(features), self.r)

    def get_diagonal(self) -> Float[Array, "d1 task"]:
        return jnp.sum(self.x**2, axis=2).T

    def compute_intercept_products(self) -> Float[Array, "d1 task"]:
        return _compute_products(self.x, self.x[:, 0]).T

    def sum_squares(self) -> Float[Array, " task"]:
        return jnp.sum(self.r**2, axis=1)

    def subtract_fitted(self, beta: Float[Array, "task n"], features: Any = None) -> "RowGroup":
        return replace(self, r=self.r - _compute_fitted(self._select_features(features), beta))

    def project_coefficients(self, beta: Float[Array, "task d1"]) -> ScalarProjection:
        return self._project_fitted(_compute_fitted(self.x, beta))

    def _project_fitted(self, fitted: Float[Array, "task row"]) -> ScalarProjection:
        return ScalarProjection(
            jnp.sum(fitted**2, axis=1), jnp.sum(fitted * self.r, axis=1), self.sum_squares()
        )

    def gather_blocks(self, features: Int[Array, "block size"]) -> Float[Array, "block pair task"]:
        if features.shape[1] == 1:
            return self.get_diagonal()[features]
        x, (i, j, _) = jnp.take(self.x, features, axis=1, mode="clip"), index_triangle(features.shape[1])
        return (x @ x.mT).transpose(1, 2, 3, 0)[:, i, j]

    def project_loadings(
        self, loadings: Float[Array, "d1 p"], beta: Float[Array, "task d1"]
    ) -> tuple[Projection, ScalarProjection, Float[Array, "p task"]]:
        x = jnp.broadcast_to(loadings.T, (self.task_count, *loadings.T.shape)) @ self.x
        fitted = _compute_fitted(self.x, beta)
        projection = Projection((x @ x.mT).transpose(1, 2, 0), _compute_products(x, self.r).T)
        return projection, self._project_fitted(fitted), _compute_products(x, fitted).T

    def scale_rows(self, noise: Float[Array, " task"]) -> "RowGroup":
        weight = lax.rsqrt(noise)[:, None]
        return RowGroup(self.x * weight[..., None], self.r * weight)

    def compute_covariance(self, tau: Float[Array, " d1"]) -> Float[Array, "row row task"]:
        def compute_tile(index: Int[Array, " tile"]) -> Array:
            x = lax.dynamic_slice_in_dim(self.x, index[0], len(index)) * tau[:, None]
            return (x.mT @ x).transpose(1, 2, 0)

        return map_tiles(compute_tile, jnp.arange(self.task_count), tiled=self.is_local)

    def whiten_rows(
        self, covariance: Array, tau: Float[Array, " d1"], noise: Float[Array, " task"], rng: RandomPool
    ) -> tuple["RowGroup", Callable[[Array], Array]]:
        root = map_tiles(_compute_whitener, covariance, noise, tiled=self.is_local).transpose(2, 0, 1)
        x, noisy = self.x @ root.mT, self.r + jnp.sqrt(noise)[:, None] * rng.normal(*self.r.shape)
        u = tau * rng.normal(*x.shape[:2])

        def sample_effects(beta: Array) -> Array:
            """A draw from the prior, corrected by the rows with simulated noise."""
            return (
                u
                + tau**2
                * RowGroup(x, _compute_products(root, noisy)).subtract_fitted(beta + u).compute_score()
            )

        return RowGroup(x, _compute_products(root, self.r)), sample_effects

    def compute_log_likelihood(
        self, covariance: Array, noise: Float[Array, " task"], count: Float[Array, " task"]
    ) -> Float[Array, " task"]:
        stored = map_tiles(_evaluate_residuals, covariance, noise, self.r.T, tiled=self.is_local)
        return stored - (count - len(covariance)) * jnp.log(noise) / 2


def _evaluate_residuals(covariance: Array, noise: Array, r: Float[Array, "row task"]) -> Array:
    root = _compute_whitener(covariance, noise)
    return jnp.sum(jnp.log(jnp.diagonal(root).T) - sum_weighted(lambda j: root[:, j], r) ** 2 / 2, axis=0)


def _compute_whitener(covariance: Array, noise: Array) -> Array:
    return invert_cholesky(covariance + jnp.eye(len(covariance))[..., None] * noise)


def _compute_fitted(x: Array, beta: Array) -> Array:
    return x[:, 0] * beta if x.shape[1] == 1 else jnp.einsum("tdk,td->tk", x, beta)


def _compute_products(x: Array, r: Array) -> Array:
    return jnp.sum(x * r[:, None], axis=2) if x.shape[1] == 1 else jnp.einsum("tdk,tk->td", x, r)
