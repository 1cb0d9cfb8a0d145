"""The likelihood of every task's coefficients, and the passes that a sweep makes over it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bayes_metatensor.inference.linalg.grams import GramGroup
from bayes_metatensor.inference.linalg.projection import Projection, ScalarProjection
from bayes_metatensor.inference.linalg.rows import RowGroup
from bayes_metatensor.inference.randomness import RandomPool

type Covariance = tuple[Array, ...]  # For each group, in its own form.


class TaskGroups(NamedTuple):
    """Each task's features ``x_t`` and residuals ``r_t``, in groups of consecutive tasks of similar size.

    Where a method takes ``features``, it works on those columns of ``x_t`` alone.
    """

    members: tuple[RowGroup | GramGroup, ...]

    @property
    def is_local(self) -> bool:
        """Whether all tasks lie on one CPU device, where it pays to work on a few of them at a time."""
        return self.members[0].is_local

    @property
    def feature_count(self) -> int:
        return self.members[0].feature_count

    @property
    def normal_count(self) -> int:
        """How many standard normal numbers `whiten_rows` takes."""
        return sum(group.normal_count for group in self.members)

    def _split_by_group(self, *by_task: Array) -> Iterator[tuple[Any, ...]]:
        start = 0
        for group in self.members:
            yield group, *(value[start : start + group.task_count] for value in by_task)
            start += group.task_count

    def compute_score(self, features: Any = None) -> Float[Array, "task n"]:
        """``x_t' r_t``."""
        return jnp.concatenate([group.compute_score(features) for group in self.members])

    def get_diagonal(self) -> Float[Array, "d1 task"]:
        """The diagonal of ``x_t' x_t``."""
        return _concatenate_groups([group.get_diagonal() for group in self.members])

    def compute_intercept_products(self) -> Float[Array, "d1 task"]:
        """The first column of ``x_t' x_t``."""
        return _concatenate_groups([group.compute_intercept_products() for group in self.members])

    def sum_squares(self) -> Float[Array, " task"]:
        """``r_t' r_t``."""
        return _concatenate_groups([group.sum_squares() for group in self.members])

    def subtract_fitted(self, beta: Float[Array, "task n"], features: Any = None) -> "TaskGroups":
        """With the residuals ``r_t - x_t beta_t``."""
        return TaskGroups(
            tuple(group.subtract_fitted(own, features) for group, own in self._split_by_group(beta))
        )

    def interpolate_residuals(self, other: "TaskGroups", fraction: Array) -> "TaskGroups":
        """With residuals ``fraction`` of the way to those of ``other``. Both come from `subtract_fitted`."""
        return jax.tree.map(lambda a, b: a if a is b else a + fraction * (b - a), self, other)

    def project_coefficients(self, beta: Float[Array, "task d1"]) -> ScalarProjection:
        """The products of ``x_t beta_t`` and ``r_t``."""
        return _concatenate_groups(
            [group.project_coefficients(own) for group, own in self._split_by_group(beta)]
        )

    def gather_blocks(self, features: Int[Array, "block size"]) -> Float[Array, "block pair task"]:
        """The upper triangle of ``x_t' x_t`` for each block of features."""
        return _concatenate_groups([group.gather_blocks(features) for group in self.members])

    def project_loadings(
        self, loadings: Float[Array, "d1 p"], beta: Float[Array, "task d1"]
    ) -> tuple[Projection, ScalarProjection, Float[Array, "p task"]]:
        """In one pass: the projections on ``x_t loadings`` and on ``x_t beta_t``, and their cross-product."""
        return _concatenate_groups(
            [group.project_loadings(loadings, own) for group, own in self._split_by_group(beta)]
        )

    def scale_rows(self, noise: Float[Array, " task"]) -> "TaskGroups":
        """Divided by each task's noise sd."""
        return TaskGroups(tuple(group.scale_rows(own) for group, own in self._split_by_group(noise)))

    def compute_covariance(self, tau: Float[Array, " d1"]) -> Covariance:
        """Of ``x_t u_t``, for ``u_t ~ N(0, diag(tau^2))``. It is linear in ``tau^2``."""
        return tuple(group.compute_covariance(tau) for group in self.members)

    def whiten_rows(
        self,
        covariance: Covariance,
        tau: Float[Array, " d1"],
        noise: Float[Array, " task"],
        rng: RandomPool,
    ) -> tuple["TaskGroups", Callable[[Float[Array, "task d1"]], Float[Array, "task d1"]]]:
        """Rows whose errors ``x_t u_t + noise`` are standard normal; and a function for a single use.

        The function draws each ``u_t`` from its Gaussian conditional, given ``beta_t - u_t``.
        """
        pairs = zip(self._split_by_group(noise), covariance, strict=True)
        whitened, draws = zip(
            *(group.whiten_rows(own, tau, variance, rng) for (group, variance), own in pairs), strict=True
        )
        return TaskGroups(whitened), lambda beta: jnp.concatenate(
            [draw(own) for draw, (_, own) in zip(draws, self._split_by_group(beta), strict=True)]
        )

    def compute_log_likelihood(
        self, covariance: Covariance, noise: Float[Array, " task"], count: Float[Array, " task"]
    ) -> Float[Array, " task"]:
        """Of the residuals as ``x_t u_t + noise``, and of zeros for the rest of ``count`` rows."""
        pairs = zip(self._split_by_group(noise, count), covariance, strict=True)
        return _concatenate_groups(
            [group.compute_log_likelihood(own, *rest) for (group, *rest), own in pairs]
        )


def _concatenate_groups(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1), *parts)
