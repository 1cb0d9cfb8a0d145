"""Give every draw's components the same scale, sign and order.

Each step leaves every task's prior, and so every prediction, exactly as it was.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from bayes_metatensor.data import TaskData
from bayes_metatensor.diagnostics.context import Draws
from bayes_metatensor.estimators.moments import top_eigenvectors


def align_components(draws: Mapping[str, np.ndarray], tasks: TaskData) -> Draws:
    """Draws with one leading axis, with unit columns in ``A1`` and the strongest component first.

    Gated components are matched to their running mean. Without gates only ``A1 diag(nu^2) A1'`` matters, so
    each draw is rotated towards the principal axes of its posterior mean. ``tasks`` gives the features'
    second moments; if it is empty, they are taken as the identity.
    """
    x_root, y_root = compute_moment_root(tasks.x, tasks.count.sum()), compute_moment_root(tasks.y, len(tasks))
    if draws["A2"].any():
        return _match_components(_normalize_loadings(draws), x_root, y_root)
    loadings = draws["A1"] * draws["nu"][:, None]
    whitened = x_root @ loadings
    covariance = np.mean(whitened @ whitened.mT, axis=0)
    axes = top_eigenvectors(covariance, whitened.shape[2])
    left, _, right = np.linalg.svd(
        whitened.mT @ (axes * np.sqrt(np.vecdot(axes.T @ covariance, axes.T).clip(0)))
    )
    return _normalize_loadings({**draws, "A1": loadings @ left @ right, "nu": np.ones_like(draws["nu"])})


def compute_moment_root(rows: Float[np.ndarray, "row d"], count: int) -> Float[np.ndarray, "d d"]:
    """The symmetric square root of the features' second moment."""
    if not count:
        return np.eye(rows.shape[1])
    spectrum, basis = np.linalg.eigh(rows.T @ rows / count)
    return basis * np.sqrt(spectrum.clip(0)) @ basis.T


def _normalize_loadings(draws: Mapping[str, np.ndarray]) -> Draws:
    length = np.linalg.norm(draws["A1"], axis=1, keepdims=True) + 1e-300
    return {**draws, "A1": draws["A1"] / length, "A2": draws["A2"] * length, "nu": draws["nu"] * length[:, 0]}


def _match_components(draws: Draws, x_root: np.ndarray, y_root: np.ndarray) -> Draws:
    from scipy.optimize import linear_sum_assignment

    # A2 holds each component's scale, so a pruned component does not affect the assignment of the others.
    # The first reference is the last draw; later ones are the running mean.
    for reference in (slice(-1, None), *[slice(None)] * 4):
        a, b, nu = x_root @ draws["A1"], y_root @ draws["A2"], draws["nu"]
        loadings, gates = a[reference].mean(axis=0).T @ a, b[reference].mean(axis=0).T @ b
        similarity = np.abs(loadings) * (np.abs(gates) + nu[reference].mean(axis=0)[:, None] * nu[:, None])
        order = np.array([linear_sum_assignment(matrix, maximize=True)[1] for matrix in similarity])
        signs = (np.take_along_axis(overlap, order[..., None], 2)[..., 0] for overlap in (loadings, gates))
        draws = _relabel_components(draws, order, *signs)

    size = np.sum((x_root @ draws["A1"]) ** 2, axis=1)
    size *= np.sum((y_root @ draws["A2"]) ** 2, axis=1) + draws["nu"] ** 2
    order = np.argsort(-size.mean(axis=0))
    means = (draws[name].mean(axis=0) for name in ("A1", "A2"))
    largest = (mean[np.abs(mean).argmax(axis=0)[order], order][None] for mean in means)
    return _relabel_components(draws, order[None], *largest)


def _relabel_components(
    draws: Draws, order: np.ndarray, loading_sign: np.ndarray, gate_sign: np.ndarray
) -> Draws:
    """Reorder each draw's components, and flip the signs of ``A1`` and ``A2``, compensating in ``m``."""
    first, second = np.copysign(1, loading_sign), np.copysign(1, gate_sign)
    return {
        **draws,
        "A1": np.take_along_axis(draws["A1"], order[:, None], 2) * first[:, None],
        "A2": np.take_along_axis(draws["A2"], order[:, None], 2) * second[:, None],
        "m": np.take_along_axis(draws["m"], order, 1) * first * second,
        "nu": np.take_along_axis(draws["nu"], order, 1),
    }
