"""The robust CP decomposition of Anandkumar, Ge and Janzamin (arXiv 1402.5180)."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayes_metatensor.estimators.arrays import ConvergenceWarning, check_rank, finite_array
from bayes_metatensor.estimators.distances import unit_columns
from bayes_metatensor.estimators.schatten import MODES, Tensor

Factors = list[np.ndarray]  # One matrix a mode, one column a component.

STARTS_PER_COMPONENT = 10
POWER_STEPS = 25
SAME_CLUSTER = 0.5  # |cosine|, in any one mode
MAX_SWEEPS = 2000


@dataclass(frozen=True)
class Decomposition:
    """``sum_s weights[s] a_s (x) b_s (x) c_s``, largest weight first.

    Attributes
    ----------
    weights : array of shape (rank,)
        Not negative; 0 for a component that the tensor has no use for.
    factors : three arrays of shape (dimension, rank)
        Unit columns.
    completed : bool
        Whether clustering found too few components, so that the rest came from the residual tensor.
    converged : bool
        Whether the coordinate descent came to rest.
    """

    weights: Float[np.ndarray, " rank"]
    factors: tuple[np.ndarray, ...]
    completed: bool
    converged: bool

    def tensor(self) -> Tensor:
        """The tensor that the components add up to."""
        return _compose(self.weights, list(self.factors))


def robust_decomposition(tensor: ArrayLike, rank: int, *, seed: int = 0) -> Decomposition:
    """Decompose a noisy order-3 tensor by alternating rank-one power updates.

    Parameters
    ----------
    tensor : array with three axes
        The tensor to decompose.
    rank : int
        The number of components returned, always. It may exceed a dimension.
    seed : int
        Seeds the random slices that the updates start from.

    Returns
    -------
    Decomposition

    Warns
    -----
    ConvergenceWarning
        If the coordinate descent is still moving at its last sweep.
    """
    array = np.ascontiguousarray(finite_array("tensor", tensor, d1=None, d2=None, d3=None))
    check_rank(rank)
    result = decompose(array, rank, seed)
    if not result.converged:
        warnings.warn(
            f"The decomposition was still moving after {MAX_SWEEPS} sweeps, so its columns are not "
            f"reliable one by one. The tensor may not have {rank} distinct components: try a lower rank.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def decompose(tensor: Tensor, rank: int, seed: int = 0) -> Decomposition:
    """`robust_decomposition` without its checks and its warning."""
    n0, n1, n2 = tensor.shape
    if n2 > 4 * n0 * n1:
        # Every update of a third factor lies in the span of the n0 n1 fibres, so work in a basis of that.
        basis, core = np.linalg.qr(tensor.reshape(-1, n2).T)
        result = decompose(np.ascontiguousarray(core.T).reshape(n0, n1, -1), rank, seed)
        return replace(result, factors=(*result.factors[:2], basis @ result.factors[2]))
    rng = np.random.default_rng(seed)
    # Random columns with no weight stand in for components that the tensor runs out before. They are
    # drawn transposed so as not to repeat the true factors of data simulated from the same seed.
    factors = [unit_columns(rng.normal(size=(rank, d)).T) for d in tensor.shape]
    weights, negligible = np.zeros(rank), 1e-12 * np.linalg.norm(tensor)
    residual, found, rounds = tensor, 0, 0
    while found < rank and np.linalg.norm(residual) > negligible:
        starts = _slice_starts(residual, STARTS_PER_COMPONENT * (rank - found + 1), rng)
        for centre in _cluster(residual, _power_updates(residual, starts), rank - found):
            weights[found] = _weights(residual, centre)[0]
            for factor, column in zip(factors, centre, strict=True):
                factor[:, found] = column[:, 0]
            found += 1
        residual, rounds = tensor - _compose(weights, factors), rounds + 1
    converged = _remove_residual(tensor, weights, factors)
    order = np.argsort(-weights, kind="stable")
    completed = rounds > 1 or found < rank
    return Decomposition(weights[order], tuple(f[:, order] for f in factors), completed, converged)


def _compose(weights: np.ndarray, factors: Factors) -> Tensor:
    a, b, c = factors
    return ((a[:, None] * b).reshape(-1, len(weights)) @ (c * weights).T).reshape(len(a), len(b), len(c))


def _slices(tensor: Tensor, c: np.ndarray) -> Float[np.ndarray, "column n0 n1"]:
    """``S(I, I, c)`` for each column."""
    return (c.T @ tensor.reshape(-1, len(c)).T).reshape(-1, *tensor.shape[:2])


def _contract(tensor: Tensor, factors: Factors, mode: int, slices: np.ndarray) -> np.ndarray:
    """``S(I, b, c)``, ``S(a, I, c)`` or ``S(a, b, I)`` for each column. The first two share ``slices``."""
    a, b = factors[:2]
    if mode == 2:
        return tensor.reshape(len(a) * len(b), -1).T @ (a[:, None] * b).reshape(-1, a.shape[1])
    return np.einsum("sij,js->is", slices, b) if mode == 0 else np.einsum("sij,is->js", slices, a)


def _weights(tensor: Tensor, factors: Factors) -> np.ndarray:
    """``S(a, b, c)`` for each column."""
    return np.einsum("sij,is,js->s", _slices(tensor, factors[2]), *factors[:2])


def _slice_starts(tensor: Tensor, count: int, rng: np.random.Generator) -> Factors:
    """Step 1: the top singular vectors ``a, b`` of random slices, and ``c = unit(S(a, b, I))``."""
    slices = _slices(tensor, rng.normal(size=(tensor.shape[2], count)))
    u, _, vt = np.linalg.svd(slices, full_matrices=False)
    pair = [u[:, :, 0].T, vt[:, 0].T]
    return [*pair, unit_columns(_contract(tensor, pair, 2, slices))]


def _power_updates(tensor: Tensor, factors: Factors) -> Factors:
    """Step 2: alternating rank-one updates, all three from the previous iterate."""
    for _ in range(POWER_STEPS):
        slices = _slices(tensor, factors[2])
        factors = [unit_columns(_contract(tensor, factors, mode, slices)) for mode in MODES]
    return factors


def _cluster(tensor: Tensor, candidates: Factors, count: int) -> list[Factors]:
    """Step 3: up to ``count`` times, iterate the heaviest triple further, keep it, and drop its like."""

    def alike(many: Factors, one: Factors) -> np.ndarray:
        return np.abs([f.T @ g[:, 0] for f, g in zip(many, one, strict=True)]).max(axis=0) > SAME_CLUSTER

    weight = np.abs(_weights(tensor, candidates))
    left = np.ones(len(weight), dtype=bool)
    centres: list[Factors] = []
    while left.any() and len(centres) < count:
        best = np.flatnonzero(left)[weight[left].argmax()]
        centre = _power_updates(tensor, [f[:, [best]] for f in candidates])
        # A slow start can still be on its way to a centre that is already kept.
        if not any(alike(kept, centre) for kept in centres):
            centres.append(centre)
        left &= ~alike(candidates, centre)
        left[best] = False
    return centres


def _remove_residual(tensor: Tensor, weights: np.ndarray, factors: Factors) -> bool:
    """Step 4, in place: refit each vector of each component to the tensor less the other components.

    Returns whether a sweep's steps became negligible beside the residual, or beside rounding error.
    """
    size = float(np.linalg.norm(tensor))
    for _ in range(MAX_SWEEPS):
        slices, moved = _slices(tensor, factors[2]), 0.0
        for mode, factor in enumerate(factors):
            target = _contract(tensor, factors, mode, slices)
            overlap = np.multiply(*(f.T @ f for f in factors if f is not factor))
            before = factor * weights
            scaled = before.copy()
            for s in range(len(weights)):
                scaled[:, s] += target[:, s] - scaled @ overlap[s]
            weights[:] = np.linalg.norm(scaled, axis=0)
            used = weights > 1e-12 * size
            factor[:, used] = scaled[:, used] / weights[used]
            weights[~used] = 0.0
            moved = max(moved, float(np.linalg.norm(factor * weights - before)))
        unexplained = size**2 - np.vdot(scaled, 2 * target - scaled @ overlap)
        if moved <= 1e-4 * np.sqrt(max(unexplained, 0.0)) + 1e-13 * size:
            return True
    return False
