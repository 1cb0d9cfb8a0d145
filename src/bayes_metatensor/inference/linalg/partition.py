"""Choose which features have their loadings drawn together."""

import math

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import eigvalsh
from scipy.sparse.csgraph import connected_components

CHEAP_BLOCK_SIZE, MAX_BLOCK_SIZE = 130, 1200  # Loadings to a block. The cost is cubic.
MIN_CONVERGENCE_RATE = 0.1


def partition_features(
    gram: Float[np.ndarray, "d1 d1"], columns: int, allow_singletons: bool
) -> Int[np.ndarray, "n size"]:
    """The smallest blocks under which Gibbs sampling mixes well, or else the largest that are affordable.

    ``gram`` is that of all rows, and each feature has ``columns`` loadings. ``allow_singletons`` also tries
    blocks of one feature. Blocks may overlap.
    """
    d1, correlation = len(gram), _compute_correlation(gram)
    inverse = np.linalg.inv(correlation)
    # Nearly collinear features, such as the levels of a category, belong in one block.
    label = connected_components(inverse**2 > np.outer(*2 * [np.diag(inverse)]) / 2, directed=False)[1]
    groups = [np.flatnonzero(label == g) for g in np.argsort(-np.bincount(label), kind="stable")]

    max_count, min_count = (
        min(math.ceil(d1 * columns / limit), d1) for limit in (CHEAP_BLOCK_SIZE, MAX_BLOCK_SIZE)
    )
    # Few sizes are tried, so that similar data get the same one, and with it the same compiled code.
    counts = {max(math.ceil(max_count / 2**halvings), min_count) for halvings in range(6)}
    sizes = {math.ceil(d1 / count) for count in counts} | (
        {1} if allow_singletons and max_count > 1 else set()
    )
    if min_count == 1 < max_count and 2 * len(groups[0]) > d1:
        sizes.add(len(groups[0]))
    for size in sorted(sizes):
        blocks = _pack_groups(groups, size)
        if _compute_convergence_rate(correlation, inverse, blocks) > MIN_CONVERGENCE_RATE:
            break
    return blocks


def can_update_coordinatewise(gram: Float[np.ndarray, "d2 d2"]) -> bool:
    """Whether task features with this Gram matrix are many, and mix well when updated one at a time."""
    return len(gram) > 16 and bool(eigvalsh(_compute_correlation(gram))[0] > MIN_CONVERGENCE_RATE)


def _compute_correlation(gram: np.ndarray) -> np.ndarray:
    norm = np.sqrt(np.diag(gram)) + 1e-100
    correlation = gram / norm / norm[:, None] * 0.999
    np.fill_diagonal(correlation, 1)
    return correlation


def _pack_groups(groups: list[np.ndarray], size: int) -> Int[np.ndarray, "n size"]:
    """Put each group in the first block with room for it, then fill the blocks up with other features."""
    blocks: list[list[int]] = []
    for piece in (group[i : i + size] for group in groups for i in range(0, len(group), size)):
        if all(len(block) + len(piece) > size for block in blocks):
            blocks.append([])
        next(block for block in blocks if len(block) + len(piece) <= size).extend(piece)
    features = np.concatenate(groups)
    return np.array([[*block, *np.setdiff1d(features, block)][:size] for block in blocks], np.int32)


def _compute_convergence_rate(correlation: np.ndarray, inverse: np.ndarray, blocks: np.ndarray) -> float:
    """The convergence rate of blockwise updates of a regression, along its slowest direction."""
    local = np.zeros_like(correlation)
    for block in blocks:
        local[np.ix_(block, block)] += np.linalg.inv(correlation[np.ix_(block, block)])
    return float(eigvalsh(local, inverse, subset_by_index=(0, 0))[0])
