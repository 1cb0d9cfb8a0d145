"""Small linear algebra on every task at once. Tasks lie along the last axis, where XLA vectorises.

LAPACK's batched routines are slower at these sizes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from bayes_metatensor.inference.hardware import is_on_cpu

PIVOTS_PER_PASS = 3  # Eliminated in each pass over the matrices.
TILE_SIZE = 120  # Tasks whose matrices stay in a core's cache through all those passes.


def map_tiles(function: Callable[..., Any], *arrays: Any, tiled: bool) -> Any:
    """``function(*arrays)``, which treats each task independently; if ``tiled``, on a few tasks at a time."""
    tasks = jax.tree.leaves(arrays)[0].shape[-1]
    if not tiled or tasks < 4 * TILE_SIZE:
        return function(*arrays)
    count = math.ceil(tasks / TILE_SIZE)
    size = 8 * math.ceil(tasks / count / 8)  # The last tile overlaps its neighbour, as slices are clamped.

    def update_tile(tile: Array, whole: Any) -> Any:
        part = function(*jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, tile * size, size, -1), arrays))
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, tile * size, -1), whole, part)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
    return lax.fori_loop(0, count, update_tile, zeros)


def sum_weighted(term: Callable[[Any], Array], weights: Float[Array, "n task"], start: Any = 0.0) -> Array:
    """``start + sum_j term(j) weights[j]``.

    A CPU runs a loop faster than a sum. An accelerator would launch a kernel for each iteration.
    """
    if len(weights) == 1:
        return start + term(0) * weights[0]
    if not is_on_cpu():
        return start + jax.vmap(lambda j, weight: term(j) * weight)(jnp.arange(len(weights)), weights).sum(0)
    start = jnp.broadcast_to(start, jax.eval_shape(term, 0).shape)
    return lax.fori_loop(0, len(weights), lambda j, total: total + term(j) * weights[j], start)


def compute_inner_product(a: Float[Array, "n task"], b: Float[Array, "n task"]) -> Float[Array, " task"]:
    return sum_weighted(lambda j: a[j], b)


def index_triangle(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices of a symmetric matrix's distinct entries, and where each entry lies among them."""
    i, j = np.array(np.triu_indices(n), np.int32)
    packed_index = np.zeros((n, n), np.int32)
    packed_index[i, j] = packed_index[j, i] = np.arange(len(i))
    return i, j, packed_index


def take_unchecked(rows: Array, index: ArrayLike) -> Array:
    """``rows[index]``, without the checks that would keep XLA from vectorising it."""
    return jnp.asarray(rows).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def invert_cholesky(matrices: Float[Array, "n n task"]) -> Float[Array, "n n task"]:
    """The inverse of each matrix's lower Cholesky factor."""
    n = len(matrices)
    index = jnp.arange(n)[:, None]

    def eliminate_column(j: Array, work: Array) -> Array:
        row, ratio = _compute_unfused(
            j < n, lambda: (work[j], jnp.where(index > j, work[j] / work[j, j], 0.0))
        )
        # The cleared column j is free to hold the same column of the inverse.
        return jnp.where(
            ((index > j) & (j == index.T))[..., None], -ratio[:, None], work - ratio[:, None] * row
        )

    work = lax.fori_loop(0, n - 1, eliminate_column, matrices)
    lower = jnp.where((index > index.T)[..., None], work, jnp.eye(n)[..., None])
    return lower * lax.rsqrt(jnp.diagonal(work).T)[:, None]


def marginalize_offset(
    precision: Float[Array, "pair task"],
    shift: Float[Array, "n task"],
    variance: Float[Array, "n 1"],
    normal: Float[Array, "n task"],
) -> tuple[Array, ...]:
    """Average ``exp(shift . v - v' precision v / 2)`` over an offset of ``v`` that is ``N(0, variance)``.

    ``precision`` is packed by `index_triangle`. Returns the new precision and shift; the sum of squares the
    offset explains; the log determinant of ``I + variance precision``; and, made from ``normal``, a draw of
    the offset's deviation from its conditional mean.
    """
    n, index = len(shift), jnp.arange(len(shift))[:, None]
    left, right, packed_index = map(jnp.asarray, index_triangle(n))

    def eliminate_pivots(carry: tuple[Array, ...], first: Array) -> tuple[tuple[Array, ...], None]:
        precision, shift, squares, logs, deviation = carry
        done: list[tuple[Array, ...]] = []

        def compute_pivot(j: Array) -> tuple[Array, ...]:
            row = take_unchecked(precision, packed_index[j]) - sum(e[0][j] * e[0] for e in done)
            own = shift[j] - sum(e[0][j] * e[1] for e in done)
            sd = lax.rsqrt(1 / variance[j] + row[j])
            return row * sd, own * sd, variance[j] * row[j], sd

        for k in range(PIVOTS_PER_PASS):
            done.append(_compute_unfused(first + k < n, partial(compute_pivot, first + k)))
        for k, (row, own, ratio, sd) in enumerate(done):
            precision, shift = (
                precision - take_unchecked(row, left) * take_unchecked(row, right),
                shift - row * own,
            )
            squares, logs = squares + own**2, logs + jnp.log1p(ratio)
            # The entries before the pivot hold its column of the inverse Cholesky factor, over -variance.
            column = jnp.where(index < first + k, -variance * row, (index == first + k) * sd)
            deviation += column * normal[first + k]
        return (precision, shift, squares, logs, deviation), None

    zeros = jnp.zeros_like(shift)
    start: tuple[Array, ...] = (precision, shift, zeros[0], zeros[0], zeros)
    return lax.scan(eliminate_pivots, start, jnp.arange(0, n, PIVOTS_PER_PASS))[0]


def _compute_unfused(is_needed: Array, compute: Callable[[], Any]) -> Any:
    """``compute()``, or zeros. XLA fuses nothing across a branch, so an update that follows runs in place."""
    if not is_on_cpu():  # There a branch would wait for the host.
        return lax.optimization_barrier(jax.tree.map(lambda a: jnp.where(is_needed, a, 0.0), compute()))
    return lax.cond(is_needed, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)))
