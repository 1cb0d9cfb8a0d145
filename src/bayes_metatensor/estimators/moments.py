"""Algorithm 2: the method of moments."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayes_metatensor.estimators.arrays import check_rank, check_sample
from bayes_metatensor.estimators.representations import Factors


def top_eigenvectors(moment: Float[np.ndarray, "d d"], rank: int) -> Float[np.ndarray, "d k"]:
    """The eigenvectors of a symmetric matrix's ``min(rank, d)`` largest eigenvalues, largest first."""
    vectors = np.linalg.eigh(moment)[1][:, ::-1][:, :rank]
    # LAPACK builds differ in the signs that they return.
    return vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])])


def moment_factors(x: np.ndarray, y: np.ndarray, task: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, ...]:
    """Algorithm 2 on checked arrays, with every eigenvector kept."""
    weight = r**2 / len(r)
    moments = (x.T * weight) @ x, (y.T * np.bincount(task, weight, len(y))) @ y
    return tuple(top_eigenvectors(moment, len(moment)) for moment in moments)


def method_of_moments(X: ArrayLike, Y: ArrayLike, R: ArrayLike, task: ArrayLike, rank: int) -> Factors:
    """Algorithm 2: the top eigenvectors of ``mean(R^2 x x')`` and of ``mean(R^2 y y')``.

    The method assumes standard normal features. Nothing is centred or scaled here.

    Parameters
    ----------
    X : array of shape (rows, d1)
        Each row's features.
    Y : array of shape (tasks, d2)
        Each task's observed features.
    R : array of shape (rows,)
        Responses.
    task : array of shape (rows,)
        Each row's task, as a row number of ``Y``.
    rank : int
        The number of columns, at most ``min(d1, d2)``.

    Returns
    -------
    Factors
        Orthonormal bases of two spans. The columns are rotated and unpaired, so compare them with other
        factors by `sin_theta`, not one by one.
    """
    x, y, r, index = check_sample(X, Y, R, task)
    check_rank(rank, d1=x.shape[1], d2=y.shape[1])
    A1, A2 = moment_factors(x, y, index, r)
    return Factors(A1[:, :rank], A2[:, :rank])
