"""Algorithm 1: tensor regression, then a robust decomposition."""

import warnings
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayes_metatensor.estimators.admm import Iterate, penalty_ceiling, solve
from bayes_metatensor.estimators.arrays import ConvergenceWarning, Sample, check_rank, check_sample
from bayes_metatensor.estimators.decomposition import Decomposition, robust_decomposition
from bayes_metatensor.estimators.loss import SquaredLoss

HELD_OUT = 0.2
PATH = 0.6 ** np.arange(1, 28)  # Fractions of the ceiling, down to 1e-6.
PATH_TOLERANCE = 1e-2  # The held-out error settles long before the duality gap closes.
LEAST_GAIN = 1e-3
PATIENCE = 2


@dataclass(frozen=True)
class RegressionSolution:
    """Equation 6's minimiser.

    Attributes
    ----------
    B : array of shape (d1, d2, tasks)
        The estimate of ``A x_3 Z``.
    penalty : float
        Lambda, as given or as chosen.
    objective : float
        Equation 6's objective at ``B``.
    tolerance : float
        The tolerance reached: by duality, ``objective`` is at most this fraction above the minimum.
    converged : bool
        Whether that is within the tolerance asked for.
    iterations : int
        ADMM's iterations in the final solve.
    path : dict
        The held-out mean squared error of each penalty tried. Empty if the penalty was given.
    """

    B: Float[np.ndarray, "d1 d2 task"] = field(repr=False)
    penalty: float
    objective: float
    tolerance: float
    converged: bool
    iterations: int
    path: dict[float, float] = field(repr=False)


@dataclass(frozen=True)
class RegressionEstimate(RegressionSolution):
    """A `RegressionSolution` with the `Decomposition` of its ``B``, as ``decomposition``."""

    decomposition: Decomposition = field(repr=False)

    @property
    def A1(self) -> Float[np.ndarray, "d1 rank"]:
        """The first factor, with unit columns."""
        return self.decomposition.factors[0]

    @property
    def A2(self) -> Float[np.ndarray, "d2 rank"]:
        """The second factor, with unit columns."""
        return self.decomposition.factors[1]

    @property
    def alpha(self) -> Float[np.ndarray, "task rank"]:
        """The third factor times the weights: the estimate of ``Z A3``."""
        return self.decomposition.factors[2] * self.decomposition.weights


def tensor_regression(
    X: ArrayLike,
    Y: ArrayLike,
    R: ArrayLike,
    task: ArrayLike,
    rank: int,
    penalty: float | None = None,
    *,
    tolerance: float = 1e-6,
    max_iterations: int = 5000,
    seed: int = 0,
) -> RegressionEstimate:
    """Algorithm 1: `solve_regression`, then `robust_decomposition` of its tensor.

    Parameters
    ----------
    X, Y, R, task : arrays of shapes (rows, d1), (tasks, d2), (rows,) and (rows,)
        Row features, task features, responses, and each row's task as a row number of ``Y``.
    rank : int
        The number of components, at most ``min(d1, d2, tasks)``.
    penalty, tolerance, max_iterations, seed
        As for `solve_regression`.

    Returns
    -------
    RegressionEstimate
    """
    sample = check_sample(X, Y, R, task)
    check_rank(rank, d1=sample.X.shape[1], d2=sample.Y.shape[1], tasks=len(sample.Y))
    solution = solve_regression(
        *sample, penalty, tolerance=tolerance, max_iterations=max_iterations, seed=seed
    )
    if not solution.B.any():
        warnings.warn(
            f"B is zero at penalty={solution.penalty:.3g}, so A1 and A2 are arbitrary. "
            "Lower the penalty, or check that the responses and features are not all zero.",
            stacklevel=2,
        )
    return RegressionEstimate(
        **vars(solution), decomposition=robust_decomposition(solution.B, rank, seed=seed)
    )


def solve_regression(
    X: ArrayLike,
    Y: ArrayLike,
    R: ArrayLike,
    task: ArrayLike,
    penalty: float | None = None,
    *,
    tolerance: float = 1e-6,
    max_iterations: int = 5000,
    seed: int = 0,
) -> RegressionSolution:
    """Equation 6: minimise ``(1/N) sum_i (R_i - X_i' B_t Y_t)^2 + penalty |B|_S``.

    ``|B|_S`` is the mean of the three unfoldings' nuclear norms. Nothing is centred or scaled.

    Parameters
    ----------
    X, Y, R, task : arrays of shapes (rows, d1), (tasks, d2), (rows,) and (rows,)
        Row features, task features, responses, and each row's task as a row number of ``Y``.
    penalty : float, optional
        Lambda. By default, the one with a nonzero solution that best predicts a held-out fifth of the rows.
    tolerance : float
        The relative duality gap to stop at.
    max_iterations : int
        The most ADMM iterations for one penalty.
    seed : int
        Seeds the choice of held-out rows.

    Returns
    -------
    RegressionSolution

    Warns
    -----
    ConvergenceWarning
        If the tolerance was not reached.
    """
    sample = check_sample(X, Y, R, task)
    if penalty is not None and not 0 < penalty < np.inf:
        raise ValueError(f"penalty must be positive and finite, or None to have it chosen, not {penalty}.")
    if not tolerance > 0 or max_iterations < 1:
        raise ValueError("tolerance and max_iterations must be positive.")
    loss, start = SquaredLoss(sample), None
    path: dict[float, float] = {}
    if penalty is None:
        ceiling = penalty_ceiling(loss)
        start, path = _search_path(sample, ceiling, max_iterations, seed)
        penalty = ceiling / 2 if start is None else start.penalty
    end = solve(loss, penalty, tolerance, max_iterations, start)
    if end.gap > tolerance:
        warnings.warn(
            f"The tensor regression stopped after {end.iterations} iterations with a relative duality gap "
            f"of {end.gap:.1e}, short of tolerance={tolerance:g}. Raise max_iterations or the tolerance.",
            ConvergenceWarning,
            stacklevel=2,
        )
    tensor = np.ascontiguousarray(end.B.transpose(1, 2, 0))
    return RegressionSolution(
        tensor, penalty, end.objective, end.gap, end.gap <= tolerance, end.iterations, path
    )


def _search_path(
    sample: Sample, ceiling: float, max_iterations: int, seed: int
) -> tuple[Iterate | None, dict[float, float]]:
    """Lower the penalty, each solve starting from the last, until the held-out error stops falling."""
    held = _hold_out(sample.task, np.random.default_rng(seed))
    train, test = SquaredLoss(sample.rows(~held)), SquaredLoss(sample.rows(held))
    best, current, stalled = None, None, 0
    errors: dict[float, float] = {}
    for penalty in (ceiling * PATH).tolist():
        current = solve(train, penalty, PATH_TOLERANCE, max_iterations, current)
        errors[penalty] = error = test.value(test.residual(current.B))
        if not current.B.any():  # Zero may predict best, but it has no factors.
            continue
        if best is None or error < (1 - LEAST_GAIN) * errors[best.penalty]:
            best, stalled = current, 0
        elif (stalled := stalled + 1) == PATIENCE:
            break
    return best, errors


def _hold_out(task: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A mask of rows spread evenly over the tasks, which leaves every task at least one."""
    order = np.lexsort((rng.random(len(task)), task))
    spare = order[1:][np.diff(task[order]) == 0]
    if not len(spare):
        raise ValueError("No task has two rows, so none can be held out to choose a penalty. Pass penalty=.")
    count = min(len(spare), int(np.ceil(HELD_OUT * len(task))))
    held = np.zeros(len(task), dtype=bool)
    held[spare[np.linspace(0, len(spare) - 1, count).astype(int)]] = True
    return held
