"""The protocol that every response family implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float

if TYPE_CHECKING:
    from jaxtyping import Array

    from bayes_metatensor.data.frames import Column
    from bayes_metatensor.prediction.protocols import ConditionedTask, LatentPrior, LinearPredictor, TaskRows

type RowData = Mapping[str, Any]
type Parameters = Mapping[str, Any]
type ScalingEstimator = Callable[[Float[np.ndarray, " row"]], tuple[float, float]]


@dataclass(frozen=True)
class Family(ABC):
    """A response's distribution given the linear predictor, and its encoding.

    An instance holds the numbers learned from the training rows. Class variables and class methods read none
    of them, so ``type(family)`` is the static argument of compiled code.

    Attributes
    ----------
    center, scale
        The linear predictor on the link scale is ``center + scale * eta``, for ``eta`` in standardised units.
    name
        The value of ``family=`` that selects it.
    link
        ``"identity"``, ``"log"`` or ``"logit"``.
    column_roles, required_roles
        Which of ``trials``, ``exposure`` and ``weights`` it accepts, and which it requires.
    has_noise
        Whether each task has a noise variance. Otherwise that variance is fixed at 1.
    is_conjugate
        Whether the encoded response is normal given the predictor and the noise variance. Rows then
        compress, and a task's posterior has a closed form.
    is_discrete
        Whether the response is a count.
    parameter_names
        Its own scalar NumPyro sites that become posterior draws.
    """

    center: float = 0.0
    scale: float = 1.0

    name: ClassVar[str]
    link: ClassVar[str]
    column_roles: ClassVar[tuple[str, ...]] = ()
    required_roles: ClassVar[tuple[str, ...]] = ()
    has_noise: ClassVar[bool]
    is_conjugate: ClassVar[bool]
    is_discrete: ClassVar[bool]
    parameter_names: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @abstractmethod
    def learn(
        cls, response: Column, role_columns: Mapping[str, Column], estimate_scaling: ScalingEstimator
    ) -> Self:
        """Validate the training response and learn its encoding.

        Parameters
        ----------
        response
            The response column.
        role_columns
            The columns given for `column_roles`, keyed by role.
        estimate_scaling
            Returns the centre and scale of one real value a row.
        """

    @abstractmethod
    def encode_row_data(
        self, role_columns: Mapping[str, Column], row_count: int
    ) -> dict[str, Float[np.ndarray, " row"]]:
        """Validate the columns of `column_roles`, and return the family's entries of ``row_data``."""

    @abstractmethod
    def encode_response(self, response: Column, row_data: RowData) -> Float[np.ndarray, " row"]:
        """Validate the response, and return it as the likelihood reads it."""

    @abstractmethod
    def decode_response(self, r: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Map encoded responses to the user's units. The map is increasing, so it also maps quantiles."""

    @abstractmethod
    def compute_log_jacobian(self, r: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
        """The term that turns the log density of encoded responses into that in the user's units."""

    @classmethod
    @abstractmethod
    def observe(
        cls,
        predictor: Float[Array, " row"],
        noise: Float[Array, " row"],
        response: Float[Array, " row"] | None,
        row_data: RowData,
    ) -> None:
        """Declare the family's own NumPyro sites, and the observed site ``R``.

        Parameters
        ----------
        predictor
            Each row's standardised linear predictor, without ``row_data["offset"]``.
        noise
            The noise variance of each row's task, before division by ``row_data["weights"]``.
        response
            Encoded responses, or None to simulate them.
        row_data
            The arrays from `encode_row_data`.
        """

    @classmethod
    def create_blocks(cls) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The Gibbs blocks that start a sweep, and those that end it."""
        return (), ()

    @classmethod
    def compute_initial_working_data(
        cls, r: Float[np.ndarray, " row"], row_data: RowData
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """A standardised response and a precision weight for each row, from the data alone.

        They are a Gaussian approximation to the likelihood, from which chains and searches start.
        """
        return r, row_data.get("weights", np.ones(len(r)))

    @abstractmethod
    def condition_task(self, prior: LatentPrior, rows: TaskRows) -> ConditionedTask:
        """One task's posterior under each draw, given its rows. No random numbers are used."""

    @abstractmethod
    def summarize(
        self, eta: LinearPredictor, probabilities: Float[np.ndarray, " quantile"], kind: str
    ) -> Float[np.ndarray, "row 2+quantile"]:
        """The predictive mean, sd and quantiles, in the user's units.

        ``kind`` is ``"response"`` for a new observation, or ``"mean"`` for its expected value.
        """

    @abstractmethod
    def compute_log_density(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> Float[np.ndarray, " row"]:
        """The log predictive density of each encoded response, in the user's units."""

    @abstractmethod
    def compute_cdf(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """The predictive probabilities ``P(R < r)`` and ``P(R <= r)``."""

    @abstractmethod
    def compute_information(
        self, eta: LinearPredictor
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """Each row's expected Fisher information about its predictor, and the expected slope of its mean."""

    @abstractmethod
    def sample_response(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        kind: str,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "sample row"]:
        """Responses in the user's units, or their expected values if ``kind="mean"``.

        ``eta`` and ``noise`` are standardised predictors and noise variances. ``parameters`` maps each of
        `parameter_names` to one value a sample.
        """

    @abstractmethod
    def compute_conditional_cdf(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        r: Float[np.ndarray, "*sample row"],
    ) -> tuple[Float[np.ndarray, "sample row"], Float[np.ndarray, "sample row"]]:
        """``P(R < r)`` and ``P(R <= r)`` for encoded ``r``, given the arguments of `sample_response`."""

    def describe(self) -> str:
        """The family and the choices made from the data, for ``print(fit)``."""
        return f"{self.name} family, {self.link} link"

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values from which `family_from_json` restores it."""
        return {"name": self.name, **asdict(self)}


def require_values(
    column: Column, values: Float[np.ndarray, " row"], is_valid: Bool[np.ndarray, " row"], requirement: str
) -> Float[np.ndarray, " row"]:
    """Return ``values``, or raise an error that names the column, the first invalid row and its value."""
    invalid = np.flatnonzero(~is_valid)
    if len(invalid):
        position = invalid[0] if column.rows is None else column.rows[invalid[0]]
        raise ValueError(
            f"Column {column.name!r} must hold {requirement}, but has {values[invalid[0]]:.15g} in the "
            f"row at position {position}. Invalid rows: {len(invalid):,} of {len(values):,}."
        )
    return values


def read_positive(column: Column, description: str) -> Float[np.ndarray, " row"]:
    """The column's numbers, which must be positive. ``description`` names them in the error."""
    values = column.read_numbers()
    return require_values(column, values, values > 0, f"positive {description}")
