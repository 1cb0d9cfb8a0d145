"""Draws from the paper's model, with the truth beside them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from bayes_metatensor.estimators.arrays import Sample, check_rank

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Simulation:
    """Rows of ``R = A(X, Y[task], Z[task]) + noise``, where ``A = [[I; A1, A2, A3]]``, and their truth."""

    X: Float[np.ndarray, "row d1"]
    Y: Float[np.ndarray, "task d2"]
    R: Float[np.ndarray, " row"]
    task: Int[np.ndarray, " row"]
    signal: Float[np.ndarray, " row"]
    Z: Float[np.ndarray, "task d3"]
    A1: Float[np.ndarray, "d1 rank"]
    A2: Float[np.ndarray, "d2 rank"]
    A3: Float[np.ndarray, "d3 rank"]
    sigma: float
    latent_mean: float = 0.0
    latent_variance: float = 1.0

    def __repr__(self) -> str:
        shape = f"{len(self.A1)} x {len(self.A2)} x {len(self.A3)}"
        return f"Simulation({len(self.R)} rows, {len(self.Y)} tasks, {shape}, rank {self.A1.shape[1]})"

    @property
    def arrays(self) -> Sample:
        """``(X, Y, R, task)``, as the estimators take them."""
        return Sample(self.X, self.Y, self.R, self.task)

    @property
    def alpha(self) -> Float[np.ndarray, "task rank"]:
        """``A3' Z_t``: all that the responses say about a task's latent features."""
        return self.Z @ self.A3

    @property
    def coef(self) -> Float[np.ndarray, "task d1"]:
        """Each task's coefficients on ``X``."""
        return (self.Y @ self.A2 * self.alpha) @ self.A1.T

    @property
    def B(self) -> Float[np.ndarray, "d1 d2 task"]:
        """The tensor ``A x_3 Z`` that equation 6 estimates."""
        return (self.A1[:, None] * self.A2) @ self.alpha.T

    def frame(self) -> tuple["pd.DataFrame", dict[str, Any]]:
        """The rows as a table, and the roles of its columns for ``MetaTensor(**roles)``.

        Two columns have no role: ``signal``, the response without its noise, and ``order``, the row's
        position in its task.
        """
        import pandas as pd

        features = [f"x{j}" for j in range(self.X.shape[1])]
        task_features = [f"y{j}" for j in range(self.Y.shape[1])]
        order = np.arange(len(self.task)) - np.searchsorted(self.task, self.task)
        labels = pd.DataFrame(dict(task=self.task, order=order, response=self.R, signal=self.signal))
        values = pd.DataFrame(np.hstack([self.X, self.Y[self.task]]), columns=features + task_features)
        roles = dict(response="response", task="task", features=features, task_features=task_features)
        return labels.join(values), roles


def simulate(
    d1: int = 20,
    d2: int = 5,
    rank: int = 3,
    tasks: int = 200,
    rows: ArrayLike = 20,
    *,
    d3: int | None = None,
    sigma: float = 1.0,
    latent_mean: float = 0.0,
    feature_variance: float | tuple[float, float, float] = 1.0,
    seed: int = 0,
) -> Simulation:
    """Draw from equations 1 and 2, with orthonormal factors and independent Gaussian features.

    The factors depend only on the seed, the rank and the dimensions. To have new tasks from the same
    factors, draw more tasks and hold some out.

    Parameters
    ----------
    d1, d2 : int
        The numbers of row features and of observed task features.
    rank : int
        The CP rank, at most each dimension.
    tasks : int
        The number of tasks.
    rows : int or array of shape (tasks,)
        The rows of every task, or of each one. Rows come sorted by task.
    d3 : int, optional
        The number of latent task features; ``rank`` if not given.
    sigma : float
        The noise's standard deviation.
    latent_mean : float
        The mean of every entry of ``A3' Z_t``. The paper's is 0.
    feature_variance : float or three floats
        The variance of the entries of ``X``, ``Y`` and ``Z``.
    seed : int
        Seeds every draw.

    Returns
    -------
    Simulation
    """
    d3 = rank if d3 is None else d3
    check_rank(rank, d1=d1, d2=d2, d3=d3)
    sizes, variance = np.asarray(rows), np.asarray(feature_variance)
    if sizes.shape not in ((), (tasks,)) or sizes.dtype.kind not in "iu" or (sizes < 0).any():
        raise ValueError(f"rows must be one count, or a count for each of the {tasks} tasks.")
    if variance.shape not in ((), (3,)) or (variance < 0).any() or sigma < 0:
        raise ValueError("sigma must be a number, and feature_variance one or three, none negative.")
    rng = np.random.default_rng(seed)
    a1, a2, a3 = (np.linalg.qr(rng.normal(size=(d, rank)))[0] for d in (d1, d2, d3))
    task = np.repeat(np.arange(tasks), sizes)
    x_sd, y_sd, z_sd = np.broadcast_to(np.sqrt(variance), 3)
    y = rng.normal(0, y_sd, (tasks, d2))
    z = rng.normal(latent_mean * a3.sum(axis=1), z_sd, (tasks, d3))
    x = rng.normal(0, x_sd, (len(task), d1))
    signal = np.vecdot(x @ a1, ((y @ a2) * (z @ a3))[task])
    return Simulation(
        x, y, rng.normal(signal, sigma), task, signal, z, a1, a2, a3, sigma, latent_mean, float(z_sd**2)
    )
