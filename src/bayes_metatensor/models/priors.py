"""The scale of every prior. The NumPyro models and the Gibbs blocks both read `PriorScales`."""

import math
from dataclasses import asdict, dataclass
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:  # These names import JAX.
    from jaxtyping import ArrayLike, Float, ScalarLike

# The sd of the log of the main effects' scale. A few task features say little about that scale, and a
# prior with its mode at zero would shrink real effects by half.
LOG_MAIN_SD = 0.5
HALF_T_DOF = 3  # Degrees of freedom of the half-t priors on scales: the fewest with a finite variance.


@dataclass(frozen=True)
class Priors:
    """Prior scales, in units where the response and the features are standardised.

    Attributes
    ----------
    mean
        Size of the slopes that all tasks share: the constant column of ``W``.
    main_effects
        Size of the effects of task features on the intercept: the constant row of ``W``.
    interactions
        Size of the effects of task features on the slopes: the rest of ``W``.
    factors
        Size of the columns of ``A1``.
    gate
        Size of the constant in each column of ``A2``.
    gate_slopes
        Size of the rest of each column of ``A2``.
    floor
        Size of ``nu``, each component's baseline sd.
    latent_mean
        Size of ``m``, the mean of the latent task features.
    remainder
        Size of ``tau``, the sd of the slopes that the components miss.
    intercept
        Size of the intercept's further sd, which is independent of the slopes.
    log_noise
        Standard deviation of ``log sigma^2``.
    noise_effects
        Size of ``gamma``, the effects of task features on the log noise variance.
    noise_dof
        Median of ``eta - 2``. The larger ``eta``, the more alike the tasks' noise.
    noise_dof_spread
        Standard deviation of ``log(eta - 2)``.
    gated
        Whether task features scale the components, through ``A2``. By default a fit tests the data for this
        during warm-up. The paper's structure is always gated.
    noise_coupling
        Size of ``delta``, the effect of a task's noise sd on its intercept, and on its slopes together.
    """

    mean: float = 0.5
    main_effects: float = 0.5
    interactions: float = 0.1
    factors: float = 0.3
    gate: float = 1.0
    gate_slopes: float = 1.0
    floor: float = 1.0
    latent_mean: float = 1.0
    remainder: float = 0.3
    intercept: float = 0.5
    log_noise: float = 3.0
    noise_effects: float = 0.5
    noise_dof: float = 20.0
    noise_dof_spread: float = 1.5
    gated: bool | None = None
    noise_coupling: float = 0.5

    def __post_init__(self) -> None:
        scales = asdict(self)
        if not isinstance(scales.pop("gated"), bool | None):
            raise ValueError(f"Priors.gated must be True, False or None, not {self.gated!r}.")
        for name, value in scales.items():
            if not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ValueError(f"Priors.{name} must be a positive number, not {value!r}.")
            object.__setattr__(self, name, float(value))

    def may_gate(self, d2: int) -> bool:
        """Whether the default model can have gates, given ``d2 - 1`` task features."""
        return d2 > 1 and self.gated is not False


class PriorScales(NamedTuple):
    """`Priors` for given dimensions: the scale of each element of the site of the same name.

    The values are arguments of the compiled sweep, so other values need no compilation.
    """

    mean_slopes: ScalarLike  # Of W_columns[0].
    main_effects: ScalarLike  # The median of exp(log_main).
    W_scale: ScalarLike
    A1_scale: ScalarLike
    A2_constant: ScalarLike  # Of A2[0].
    A2_scale: ScalarLike
    nu: ScalarLike
    m: ScalarLike
    tau_scale: ScalarLike
    tau_intercept: ScalarLike
    log_noise: ScalarLike
    gamma_scale: ScalarLike
    log_dof: ScalarLike
    log_dof_mean: ScalarLike
    delta: Float[ArrayLike, " d1"]

    @classmethod
    def from_priors(cls, priors: Priors, d1: int, d2: int) -> PriorScales:
        return cls(
            mean_slopes=compute_element_scale(priors.mean, d1),
            main_effects=compute_element_scale(priors.main_effects, d2 - 1),
            W_scale=compute_element_scale(priors.interactions, d1, d2 - 1),
            A1_scale=compute_element_scale(priors.factors, d1),
            A2_constant=priors.gate,
            A2_scale=priors.gate_slopes,
            nu=priors.floor,
            m=priors.latent_mean,
            tau_scale=compute_element_scale(priors.remainder, d1),
            tau_intercept=priors.intercept,
            log_noise=priors.log_noise,
            gamma_scale=priors.noise_effects,
            log_dof=priors.noise_dof_spread,
            log_dof_mean=math.log(priors.noise_dof),
            delta=np.where(np.arange(d1) == 0, 1, compute_element_scale(1.0, d1 - 1)) * priors.noise_coupling,
        )


def compute_element_scale(norm: float, *shape: int) -> float:
    """The scale of each element of an array of ``shape`` whose norm is about ``norm``."""
    return norm / math.sqrt(max(math.prod(shape), 1))
