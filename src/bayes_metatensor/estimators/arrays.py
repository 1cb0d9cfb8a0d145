"""The bare arrays that the paper's methods take, checked once on the way in."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached its tolerance, or chains before they converged."""


class Sample(NamedTuple):
    """The paper's training data: row ``i`` has features ``X[i]``, ``Y[task[i]]`` and response ``R[i]``."""

    X: Float[np.ndarray, "row d1"]
    Y: Float[np.ndarray, "task d2"]
    R: Float[np.ndarray, " row"]
    task: Int[np.ndarray, " row"]

    def rows(self, keep: np.ndarray) -> "Sample":
        """The rows that a mask or an index picks, with every task kept."""
        return Sample(self.X[keep], self.Y, self.R[keep], self.task[keep])

    def groups(self) -> dict[int, np.ndarray]:
        """The row numbers of each task that has rows."""
        order = np.argsort(self.task, kind="stable")
        tasks, starts = np.unique(self.task[order], return_index=True)
        return dict(zip(tasks.tolist(), np.split(order, starts[1:]), strict=True))


def finite_array(name: str, value: ArrayLike, **axes: int | None) -> np.ndarray:
    """``value`` as finite floats with the named axes, of the given lengths (``None`` for any)."""
    try:
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if array.ndim != len(axes) or any(
        n not in (None, got) for n, got in zip(axes.values(), array.shape, strict=True)
    ):
        wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise ValueError(f"{name} must have shape ({wanted}), but has shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has missing or infinite values. Drop or fill them first.")
    return array


def check_sample(X: ArrayLike, Y: ArrayLike, R: ArrayLike, task: ArrayLike) -> Sample:
    """The arrays as a `Sample`, or an error that names the one at fault."""
    x = finite_array("X", X, rows=None, d1=None)
    y = finite_array("Y", Y, tasks=None, d2=None)
    r = finite_array("R", R, rows=len(x))
    index = finite_array("task", task, rows=len(x))
    if not (x.size and y.size):
        raise ValueError(f"X and Y must not be empty, but have shapes {x.shape} and {y.shape}.")
    if (index % 1).any() or index.min() < 0 or index.max() >= len(y):
        raise ValueError(
            f"task must hold whole numbers from 0 to {len(y) - 1}, the rows of Y, but runs from "
            f"{index.min():g} to {index.max():g}. numpy.unique(labels, return_inverse=True) numbers labels."
        )
    if len(y) == len(x) > index.max() + 1:
        raise ValueError(
            f"Y has {len(y)} rows, as X has, but task stops at {index.max():g}. "
            "Give Y one row a task, not one an observation."
        )
    return Sample(x, y, r, index.astype(np.intp))


def check_rank(rank: int, **dimensions: int) -> None:
    """Refuse a rank that is not a positive whole number, or exceeds one of the named dimensions."""
    if not isinstance(rank, Integral) or rank < 1:
        raise ValueError(f"rank must be a whole number of at least 1, not {rank!r}.")
    for name, size in dimensions.items():
        if rank > size:
            raise ValueError(
                f"rank={rank} is above {name}={size}. Use a rank of at most {min(dimensions.values())}."
            )
