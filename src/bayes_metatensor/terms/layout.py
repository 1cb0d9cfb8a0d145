"""The sizes of a model's terms, and their contribution to the linear predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from bayes_metatensor.terms.base import Factor, Term


@dataclass(frozen=True)
class TermLayout:
    """All that the priors and samplers read of the terms. It is a static argument of compiled code.

    Attributes
    ----------
    slope_count
        The number of shared slopes, which are the first entries of ``shared_coef``.
    smooth_sizes
        The number of entries of each shrinkage group that follows them.
    factors
        The groupings, in the order of ``group_sd`` and of their blocks in ``group_effect``.
    is_serial
        Whether the residuals have a serial process.
    """

    slope_count: int = 0
    smooth_sizes: tuple[int, ...] = ()
    factors: tuple[Factor, ...] = ()
    is_serial: bool = False

    @classmethod
    def from_terms(cls, terms: Sequence[Term]) -> Self:
        """Collect the sizes of ``terms``."""
        return cls(
            sum(len(term.shared_names) for term in terms if term.is_linear),
            tuple(len(term.shared_names) for term in terms if term.shared_names and not term.is_linear),
            tuple(term.factor for term in terms if term.factor is not None),
            any(term.is_serial for term in terms),
        )

    @property
    def shared_count(self) -> int:
        """The length of ``shared_coef``."""
        return self.slope_count + sum(self.smooth_sizes)

    @property
    def level_slices(self) -> tuple[slice, ...]:
        """Each grouping's part of ``group_effect``."""
        ends = np.cumsum([factor.level_count for factor in self.factors]).tolist()
        return tuple(
            slice(end - factor.level_count, end) for factor, end in zip(self.factors, ends, strict=True)
        )

    @property
    def level_factors(self) -> Int[np.ndarray, " level"]:
        """The grouping of each entry of ``group_effect``."""
        return np.repeat(np.arange(len(self.factors)), [factor.level_count for factor in self.factors])

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The terms' entries of ``Posterior.draws``."""
        is_present = {
            "shared_coef": self.shared_count,
            "smooth_sd": self.smooth_sizes,
            "group_effect": self.factors,
            "group_sd": self.factors,
            "serial_ratio": self.is_serial,
            "serial_range": self.is_serial,
        }
        return tuple(name for name, value in is_present.items() if value)


def compute_offset(draws: Mapping[str, Any], constant: Any, row_data: Mapping[str, Any]) -> Any:
    """``s_i . shared_coef + x_i0 sum_g group_effect[level_ig]``, in NumPy or JAX. An unseen level adds 0.

    ``constant`` is ``x[:, 0]``, which is not 1 in compressed rows. Without such terms the result is one row
    of zeros, which broadcasts over the draws.
    """
    offset = 0 * constant
    if "shared" in row_data:
        offset = offset + draws["shared_coef"] @ row_data["shared"].T
    if "levels" in row_data and draws["group_effect"].shape[-1]:
        for levels in row_data["levels"].T:
            is_known = levels >= 0
            offset = offset + constant * is_known * draws["group_effect"][..., levels * is_known]
    return offset
