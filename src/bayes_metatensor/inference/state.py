"""What a chain carries from sweep to sweep. Fields have the names of the NumPyro models' sites."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Scalar

from bayes_metatensor.inference.linalg.groups import Covariance, TaskGroups
from bayes_metatensor.inference.linalg.padded_rows import WorkingData
from bayes_metatensor.inference.linalg.projection import Projection
from bayes_metatensor.models.parameters import compute_idiosyncratic_sd

_UNSET: Any = None  # The order of the blocks ensures that a value is set before it is read.


class EffectSites(NamedTuple):
    """The effects of the task features, and their scales. Under the paper's structure there are none.

    If the noise is by task, ``W`` has ``delta`` as a further, last column.
    """

    W: Float[Any, "d1 effect"]
    log_main: Scalar
    W_rows: Float[Any, " d1-1"]
    W_columns: Float[Any, " d2"]
    W_scale: Scalar


class FactorSites(NamedTuple):
    """The components' loadings, and their scales."""

    A1: Float[Any, "d1 rank"]
    A1_rows: Float[Any, " d1"]
    A1_columns: Float[Any, " rank"]
    A1_scale: Scalar


class ScoreSites(NamedTuple):
    """The tasks' scores and their prior. Under the paper's structure ``nu`` is positive only in warm-up."""

    c: Float[Any, "task rank"]
    A2: Float[Any, "d2 rank"]
    A2_scale: Float[Any, " rank"]
    m: Float[Any, " rank"]
    nu: Float[Any, " rank"]
    is_gated: Bool[Any, ""]


class CoefficientSites(NamedTuple):
    """The tasks' coefficients, and the scales of their idiosyncratic effects."""

    beta: Float[Any, "task d1"]
    tau_scale: Scalar
    tau_intercept: Scalar


class NoiseSites(NamedTuple):
    """The tasks' noise variances and their prior."""

    noise: Float[Any, " task"]
    noise_component: Int[Any, " task"]
    log_noise: Scalar
    log_dof: Scalar
    gamma: Float[Any, " d2-1"]
    gamma_scale: Scalar


class Workspace(NamedTuple):
    """What one block leaves for a later one. A sweep starts and ends without it.

    Attributes
    ----------
    working
        The Gaussian likelihood by row, from the family.
    offset
        The terms' contribution to each row's linear predictor.
    likelihood
        The weighted Gaussian likelihood of each ``beta_t``, at unit noise variance.
    covariance
        That of ``x_t u_t``, in each group's own form.
    residuals
        The likelihood of a change to the current ``beta_t``. From `WhiteningBlock` until ``u`` is sampled, it
        is whitened.
    sample_idiosyncratic
        Samples ``u`` given ``beta - u``.
    projection
        The likelihood of the scores, with ``u`` integrated out.
    u
        The idiosyncratic effects.
    rss
        Each task's residual sum of squares in ``likelihood``.
    """

    working: WorkingData = _UNSET
    offset: Float[Array, " row"] | float = 0.0
    likelihood: TaskGroups = _UNSET
    covariance: Covariance = _UNSET
    residuals: TaskGroups = _UNSET
    sample_idiosyncratic: Callable[[Array], Array] = _UNSET
    projection: Projection = _UNSET
    u: Float[Array, "task d1"] = _UNSET
    rss: Float[Array, " task"] = _UNSET


class State(NamedTuple):
    """Every site of one chain. Those that a structure lacks keep a neutral value.

    Attributes
    ----------
    extensions
        The sites of the family and of the terms, and their blocks' other values, by name.
    """

    effects: EffectSites
    factors: FactorSites
    scores: ScoreSites
    coefficients: CoefficientSites
    noise: NoiseSites
    extensions: dict[str, Array]
    workspace: Workspace = _UNSET

    @classmethod
    def create_neutral(
        cls, task_count: int, d1: int, d2: int, rank: int, is_full: bool, has_task_noise: bool
    ) -> State:
        """A state without gates, effects or idiosyncratic variance, at unit noise."""
        zeros: Any = np.zeros
        ones: Any = np.ones
        return cls(
            EffectSites(
                zeros((d1, d2 * is_full + has_task_noise)),
                zeros(()),
                ones(d1 - 1),
                ones(d2 * is_full),
                ones(()),
            ),
            FactorSites(zeros((d1, rank)), ones(d1), ones(rank), ones(())),
            ScoreSites(
                zeros((task_count, rank)),
                zeros((d2, rank)),
                ones(rank),
                zeros(rank),
                ones(rank),
                zeros((), bool),
            ),
            CoefficientSites(zeros((task_count, d1)), zeros(()), zeros(())),
            NoiseSites(
                ones(task_count),
                zeros(task_count, int),
                zeros(()),
                np.inf * ones(()),
                zeros(d2 - 1),
                ones(()),
            ),
            {},
        )

    @property
    def tau(self) -> Float[Array, " d1"]:
        return compute_idiosyncratic_sd(
            self.factors.A1_rows, self.coefficients.tau_scale, self.coefficients.tau_intercept
        )

    def get_sites(self) -> dict[str, Array]:
        return {
            name: value for group in self[:5] for name, value in group._asdict().items()
        } | self.extensions

    def replace_sites(self, **sites: Any) -> State:
        """Set sites by name. A name that no group has is an extension."""
        groups = [
            group._replace(**{n: sites.pop(n) for n in group._fields if n in sites}) for group in self[:5]
        ]
        return State(*groups, self.extensions | sites, self.workspace)  # type: ignore[call-arg, arg-type]

    def replace_workspace(self, **values: Any) -> State:
        return self._replace(workspace=self.workspace._replace(**values))
