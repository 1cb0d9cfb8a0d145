"""The paper's Theorems 1 to 5 and Lemma 1, as rates.

The paper gives no constants. Each is taken as 1 here, in the rates and in the sample sizes that they require,
and factors hidden by a tilde are dropped. So a rate shows how an error scales; it guarantees nothing.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from bayes_metatensor.estimators.arrays import check_rank, finite_array
from bayes_metatensor.estimators.assumptions import Design, Features, Precondition
from bayes_metatensor.estimators.distances import unit_columns


@dataclass(frozen=True)
class Bound:
    """The rate that one result gives for one error, and the hypotheses that it rests on."""

    name: str
    quantity: str
    rate: float
    preconditions: tuple[Precondition, ...]

    @property
    def applies(self) -> bool | None:
        """False if a precondition fails; otherwise ``None`` if one is unchecked; otherwise True."""
        met = {condition.met for condition in self.preconditions}
        return False if False in met else None if None in met else True

    def __str__(self) -> str:
        head = f"{self.name}: {self.quantity} has rate {self.rate:.3g}, up to an unknown constant"
        return "\n  ".join([head, *map(str, self.preconditions)])


def theorem_1(design: Design, rank: int, sigma: float) -> Bound:
    """The tensor regression's error: ``sigma T D1 sqrt(r / N) / (lmin(Sigma_y) lmin(Sigma))``.

    Parameters
    ----------
    design : Design
        From ``Design.of(X, Y, R, task)``.
    rank : int
        The true CP rank.
    sigma : float
        The noise's standard deviation.
    """
    x, y = design.x, design.y
    needed = _ratio(x.largest * rank * design.D1**2, y.smallest)
    conditions = (*_sampling(design), _at_least("N", x.count, needed))
    return Bound("Theorem 1", "|B_hat - B|_F", _regression_rate(design, rank, sigma), conditions)


def lemma_1(
    design: Design, rank: int, sigma: float, Z: ArrayLike, factors: tuple[ArrayLike, ...] = ()
) -> tuple[Bound, Bound]:
    """Algorithm 1's error in ``A1`` and ``A2``, and in ``Z A3``, in the formal version of Lemma 7.

    The first is ``sqrt(r / lmin(Z'Z))`` times Theorem 1's rate; the second ``sqrt(r lmax(Z'Z))`` times that.

    Parameters
    ----------
    design, rank, sigma
        As for `theorem_1`.
    Z : array of shape (tasks, d3)
        The latent task features, or ``Z A3`` in their place.
    factors : tuple of arrays, optional
        The true factors, to check that their columns are orthogonal.
    """
    tasks = len(design.counts)
    z = Features.of(finite_array("Z", Z, tasks=tasks, d3=None))
    low, high, d = tasks * z.smallest, tasks * z.largest, max(design.x.dimension, design.y.dimension, tasks)
    tensor_rate = _regression_rate(design, rank, sigma)
    # Lemma 7 prints min(1/36, log r / d); its proof needs the inverse. log 2 stands in at rank 1.
    needed = design.x.count * tensor_rate**2 * max(36, d / np.log(max(rank, 2)))
    spectrum = f"eigenvalues {low:.3g} to {high:.3g}"
    conditions = (
        *_sampling(design),
        _orthogonal(factors),
        Precondition("the rank is below the largest dimension", rank < d, f"{rank} against {d}"),
        Precondition("0 < Z'Z <= I / sqrt(d3)", bool(0 < low <= high <= z.dimension**-0.5), spectrum),
        Precondition(
            "cond(Z'Z) <= 1 + sqrt(r/d)", bool(_ratio(high, low) <= 1 + (rank / d) ** 0.5), spectrum
        ),
        _at_least("N", design.x.count, needed),
    )
    first = _ratio(tensor_rate * rank**0.5, low**0.5)
    third = tensor_rate * rank * _ratio(high, low) ** 0.5
    return (
        Bound("Lemma 1", "max(|A1_hat - A1|_F, |A2_hat - A2|_F)", first, conditions),
        Bound("Lemma 1", "|ZA3_hat - ZA3|_F", third, conditions),
    )


def theorem_3(design: Design, rank: int, Z: ArrayLike | None = None) -> tuple[Bound, Bound]:
    """Algorithm 2's sin-theta errors: ``sqrt(d1 r / (T N))`` for ``A1``, and ``sqrt(d2 r / N)`` for ``A2``.

    They hold with probability ``1 - T exp(-min(d1, d2))``, which a precondition requires to be at least 0.9.
    In simulation the first does not fall with ``T``, and the second stops falling with ``N``.

    Parameters
    ----------
    design, rank
        As for `theorem_1`.
    Z : array of shape (tasks, d3), optional
        The latent task features, to check that they are standard normal.
    """
    check_rank(rank)
    x, y, tasks = design.x, design.y, len(design.counts)
    conditions = (x.gaussian("X"), x.isotropic("X"), y.gaussian("Y"), y.isotropic("Y"))
    latent: tuple[Precondition, ...] = (Precondition("Z is standard normal", None, "Z not given"),)
    if Z is not None:
        z = Features.of(finite_array("Z", Z, tasks=tasks, d3=None))
        latent = (z.gaussian("Z"), z.isotropic("Z"))
    failure = tasks * np.exp(-min(x.dimension, y.dimension))
    statement = "the failure probability T exp(-min(d1, d2)) is at most 0.1"
    latent += (Precondition(statement, bool(failure <= 0.1), f"{failure:.3g}"),)
    first, second = (x.dimension * rank / (tasks * x.count)) ** 0.5, (y.dimension * rank / x.count) ** 0.5
    return (
        Bound("Theorem 3", "sin_theta(A1_hat, A1)", first, conditions + latent),
        Bound("Theorem 3", "sin_theta(A2_hat, A2)", second, conditions + latent),
    )


@dataclass(frozen=True)
class NewTask:
    """What Theorems 2, 4 and 5 need to know of the meta-test.

    Attributes
    ----------
    shots : int
        ``N2``, the task's number of rows.
    Y0 : array of shape (d2,)
        Its observed features.
    latent_norm : float
        ``|Z0|`` for Theorems 2 and 4, ``|A3' Z0|`` for Theorem 5.
    A2 : array of shape (d2, rank)
        The estimated second factor. ``eta`` is the largest that it allows: ``min_i |Y0' A2_i| / |Y0|``.
    delta : float
        The larger error of the estimated ``A1`` and ``A2``: Frobenius for Theorems 2 and 4, sin-theta for 5.
    sigma : float
        The noise's standard deviation. The theorems take it to be at most 1.
    failure : float
        The probability with which the theorem may fail.
    """

    shots: int
    Y0: np.ndarray
    latent_norm: float
    A2: np.ndarray
    delta: float
    sigma: float = 1.0
    failure: float = 0.1

    def __post_init__(self) -> None:
        finite_array("Y0", self.Y0, d2=len(finite_array("A2", self.A2, d2=None, rank=None)))
        if not (min(self.shots, self.latent_norm, self.delta, self.sigma) >= 0 and 0 < self.failure < 1):
            raise ValueError("shots, latent_norm, delta and sigma must be at least 0, and 0 < failure < 1.")

    @property
    def eta(self) -> float:
        """``min_i |Y0' A2_i| / |Y0|``."""
        return float(np.abs(np.dot(self.Y0, self.A2)).min() / (np.linalg.norm(self.Y0) or 1.0))


def theorem_4(design: Design, new: NewTask) -> Bound:
    """The meta-test's excess error after Algorithm 1: ``(B1 delta^2 + B2 / N2) r^2 / eta^2``."""
    x, rank, y_square = design.x, np.shape(new.A2)[1], np.dot(new.Y0, new.Y0)
    b2 = _ratio(x.eigenvalues.sum(), x.smallest)
    error = x.largest * y_square * (new.latent_norm * new.delta) ** 2 + _ratio(1, new.shots)
    needed = rank * _ratio(y_square * x.largest, x.smallest) ** 2 * np.log(2 / new.failure)
    rate = _ratio(b2 * error * rank**2, new.eta**2)
    return Bound("Theorem 4", "the meta-test's excess error", rate, _meta_test_conditions(x, new, needed))


def theorem_2(design: Design, new: NewTask) -> Bound:
    """The informal statement of `theorem_4`, which adds the noise ``sigma^2``."""
    formal = theorem_4(design, new)
    return replace(
        formal, name="Theorem 2", quantity="the meta-test's error", rate=formal.rate + new.sigma**2
    )


def theorem_5(design: Design, new: NewTask) -> Bound:
    """The meta-test's excess error after Algorithm 2: ``C1 r delta^2 + C2 r / N2``."""
    x, rank = design.x, np.shape(new.A2)[1]
    c2 = _ratio(x.eigenvalues.sum() * x.largest, x.smallest**2 * new.eta**4)
    error = x.largest * np.dot(new.Y0, new.Y0) * (new.latent_norm * new.delta) ** 2 + _ratio(1, new.shots)
    needed = (rank + np.log(2 / new.failure)) * _ratio(x.largest, x.smallest * new.eta**2) ** 2
    rate = float(c2 * error * rank)
    return Bound("Theorem 5", "the meta-test's excess error", rate, _meta_test_conditions(x, new, needed))


def _ratio(top: float, bottom: float) -> float:
    """Infinite where a hypothesis has failed so far that the formula divides by zero."""
    return float(top / bottom) if bottom > 0 else np.inf


def _regression_rate(design: Design, rank: int, sigma: float) -> float:
    check_rank(rank)
    if not sigma >= 0:
        raise ValueError(f"sigma must be at least 0, not {sigma}.")
    top = sigma * len(design.counts) * design.D1 * (rank / design.x.count) ** 0.5
    return _ratio(top, design.x.smallest * design.y.smallest)


def _at_least(name: str, have: int, needed: float) -> Precondition:
    return Precondition(f"{name} is large enough", bool(have >= needed), f"{have} against {needed:.3g}")


def _sampling(design: Design) -> tuple[Precondition, ...]:
    """Assumptions (A1) to (A3)."""
    x, y = design.x, design.y
    return x.gaussian("X"), x.full_rank("X"), y.gaussian("Y"), y.full_rank("Y"), design.uniform_tasks()


def _orthogonal(factors: tuple[ArrayLike, ...]) -> Precondition:
    """(B1), which for unit columns implies (B2)."""
    statement = "each factor has orthogonal columns"
    if not factors:
        return Precondition(statement, None, "factors not given")
    units = [unit_columns(finite_array("A factor", f, d=None, rank=None)) for f in factors]
    worst = max(np.abs(np.triu(f.T @ f, 1)).max() for f in units)
    return Precondition(statement, bool(worst < 1e-6), f"largest cosine {worst:.2g}")


def _meta_test_conditions(x: Features, new: NewTask, needed: float) -> tuple[Precondition, ...]:
    # Normal features are sub-Gaussian, but features that fail the test of normality may be so too.
    tails = replace(x.gaussian("X"), statement="X is sub-Gaussian with mean zero", met=x.normal or None)
    return (
        tails,
        x.full_rank("X"),
        Precondition("the noise variance is at most 1", bool(new.sigma <= 1), f"{new.sigma**2:.3g}"),
        Precondition("Y0 is orthogonal to no column of A2", new.eta > 0, f"eta {new.eta:.3g}"),
        _at_least("N2", new.shots, needed),
    )
