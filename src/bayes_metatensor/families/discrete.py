"""What the discrete families share: a likelihood that is a logistic kernel of the linear predictor."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from jaxtyping import Float

from bayes_metatensor.families.base import Family, Parameters, RowData, require_values
from bayes_metatensor.families.gaussian import create_mixture
from bayes_metatensor.families.logistic_kernel import LogisticKernel
from bayes_metatensor.families.quadrature import NormalIntegral, compute_log_average

if TYPE_CHECKING:
    from bayes_metatensor.data.frames import Column
    from bayes_metatensor.prediction.generalized import Sites
    from bayes_metatensor.prediction.protocols import ConditionedTask, LatentPrior, LinearPredictor, TaskRows


@dataclass(frozen=True)
class DiscreteFamily(Family):
    """A count ``r`` with likelihood proportional to ``sigmoid(psi)^r sigmoid(-psi)^failures``.

    ``psi = link_unit * (eta + row_data["offset"]) + shift``. The offset holds `center` and the log exposure,
    so the likelihood reads no attribute of an instance.

    Attributes
    ----------
    link_unit
        The value of ``scale``: the size of one standardised unit on the link scale, on which the priors are
        set.
    """

    link_unit: ClassVar[float]
    has_noise = False
    is_conjugate = False
    is_discrete = True

    @classmethod
    @abstractmethod
    def compute_kernel(
        cls, r: Any, row_data: RowData, parameters: Parameters, xp: Any = np
    ) -> tuple[Any, Any]:
        """``failures`` and ``shift``, in the array namespace ``xp``."""

    @classmethod
    @abstractmethod
    def compute_log_constant(cls, r: np.ndarray, failures: np.ndarray) -> np.ndarray:
        """The log of the factor that turns the kernel into a probability."""

    @abstractmethod
    def _invert_link(self, link: np.ndarray, row_data: RowData) -> np.ndarray:
        """The expected response, given the predictor on the link scale."""

    @abstractmethod
    def _sample_counts(
        self, link: np.ndarray, row_data: RowData, parameters: Parameters, rng: np.random.Generator
    ) -> np.ndarray:
        """Responses, given the predictor on the link scale."""

    @abstractmethod
    def _compute_moments(
        self, link: LinearPredictor, kind: str
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """The predictive mean and variance, given the result of `_to_link_scale`."""

    @classmethod
    def create_blocks(cls) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        from bayes_metatensor.inference.blocks.discrete import create_discrete_blocks

        return create_discrete_blocks(cls), ()

    def decode_response(self, r: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        return r

    def compute_log_jacobian(self, r: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
        return np.zeros(len(r))

    def condition_task(self, prior: LatentPrior, rows: TaskRows) -> ConditionedTask:
        return self.propagate_rows(prior, rows)[0]

    def propagate_rows(self, prior: LatentPrior, rows: TaskRows) -> tuple[ConditionedTask, Sites]:
        """`condition_task`, and the Gaussian sites that replace the rows. Each draw may have its own rows."""
        from bayes_metatensor.prediction.generalized import condition_by_propagation

        parameters = self._select_parameters(prior.parameters)
        failures, shift = self.compute_kernel(rows.r, rows.row_data, parameters)
        shape, unit = (len(prior.mean), rows.r.shape[-1]), self.link_unit
        origin = np.broadcast_to(unit * rows.row_data["offset"] + shift, shape)
        log_constant = np.broadcast_to(self.compute_log_constant(rows.r, failures), shape)
        successes, failures = np.broadcast_to(rows.r, shape), np.broadcast_to(failures, shape)

        def integrate(draw: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> NormalIntegral:
            kernel = LogisticKernel(successes[draw], failures[draw])
            log_value, precision, shift = kernel.integrate(unit * mean + origin[draw], unit**2 * variance)
            return NormalIntegral(
                log_value + log_constant[draw], unit**2 * precision, unit * (shift - precision * origin[draw])
            )

        return condition_by_propagation(
            prior, rows, integrate, *self.compute_initial_working_data(rows.r, rows.row_data)
        )

    def summarize(
        self, eta: LinearPredictor, probabilities: Float[np.ndarray, " quantile"], kind: str
    ) -> Float[np.ndarray, "row 2+quantile"]:
        link = self._to_link_scale(eta)
        mean, variance = self._compute_moments(link, kind)
        sd = np.sqrt(variance)
        if kind == "response":
            quantiles = self._find_quantiles(link, mean, sd, np.asarray(probabilities))
        else:
            quantiles = self._invert_link(create_mixture(link).summarize(probabilities)[:, 2:], link.row_data)
        return np.column_stack([mean, sd, quantiles])

    def _find_quantiles(
        self,
        link: LinearPredictor,
        mean: Float[np.ndarray, " row"],
        sd: Float[np.ndarray, " row"],
        probabilities: Float[np.ndarray, " quantile"],
    ) -> Float[np.ndarray, "row quantile"]:
        """The least count whose cumulative probability reaches each of ``probabilities``, by bisection."""
        pooled = _pool_components(link)
        row = np.repeat(np.arange(len(mean)), len(probabilities))
        target = np.tile(probabilities, len(mean))
        # Cantelli's inequality brackets the quantile. Its upper end is doubled since sd may be a bounded one.
        odds = np.sqrt(target / (1 - target))
        lower = np.maximum(np.floor(mean[row] - 2 * sd[row] / odds), 0) - 1
        upper = np.minimum(np.ceil(mean[row] + 2 * sd[row] * odds), 2.0**52)
        upper = np.minimum(upper, link.row_data["trials"][row, 0]) if "trials" in link.row_data else upper
        while len(active := np.flatnonzero(upper - lower > 1)):
            geometric_middle = np.floor(np.sqrt((lower[active] + 2) * (upper[active] + 2)) - 2)
            middle = np.clip(geometric_middle, lower[active] + 1, upper[active] - 1)
            is_reached = self._compute_mixture_cdf(_take_rows(pooled, row[active]), middle) >= target[active]
            upper[active[is_reached]], lower[active[~is_reached]] = middle[is_reached], middle[~is_reached]
        return upper.reshape(len(mean), -1)

    def compute_log_density(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> Float[np.ndarray, " row"]:
        link, count = self._to_link_scale(eta), r[:, None]
        failures, shift = self.compute_kernel(count, link.row_data, link.parameters)
        log_value = LogisticKernel(count, failures).integrate(link.mean + shift, link.variance).log_value
        return compute_log_average(log_value + self.compute_log_constant(count, failures), link.weight)

    def compute_cdf(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        pooled = _pool_components(self._to_link_scale(eta))
        below = self._compute_mixture_cdf(pooled, r - 1)
        return below, np.maximum(self._compute_mixture_cdf(pooled, r), below)

    def _compute_mixture_cdf(
        self, link: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> Float[np.ndarray, " row"]:
        probability = self._compute_cdf(link.mean, link.variance, link.row_data, link.parameters, r[:, None])
        return np.clip(np.vecdot(probability, link.weight), 0, 1)

    def _compute_cdf(
        self,
        mean: np.ndarray,
        variance: np.ndarray | None,
        row_data: RowData,
        parameters: Parameters,
        r: np.ndarray,
    ) -> np.ndarray:
        """``P(R <= r) = P(T > psi)``, where ``sigmoid(T) ~ Beta(r + 1, failures)``."""
        count = np.maximum(r, 0)
        failures, shift = self.compute_kernel(count, row_data, parameters)
        kernel = LogisticKernel(count + 1, np.where(failures > 0, failures, 1.0))
        psi = mean + shift
        probability = (
            kernel.compute_survival(psi) if variance is None else kernel.compute_exceedance(psi, variance)
        )
        return np.where(r < 0, 0.0, np.where(failures > 0, probability, 1.0))

    def sample_response(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        kind: str,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "sample row"]:
        link = self.link_unit * (eta + row_data["offset"])
        if kind == "mean":
            return self._invert_link(link, row_data)
        return self._sample_counts(link, row_data, self._select_parameters(parameters), rng).astype(float)

    def compute_conditional_cdf(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        r: Float[np.ndarray, "*sample row"],
    ) -> tuple[Float[np.ndarray, "sample row"], Float[np.ndarray, "sample row"]]:
        arguments = (
            self.link_unit * (eta + row_data["offset"]),
            None,
            row_data,
            self._select_parameters(parameters),
        )
        return self._compute_cdf(*arguments, r - 1), self._compute_cdf(*arguments, r)

    def _select_parameters(self, draws: Parameters) -> dict[str, Float[np.ndarray, "draw 1"]]:
        return {name: draws[name][:, None] for name in self.parameter_names}

    def _to_link_scale(self, eta: LinearPredictor) -> LinearPredictor:
        """The predictor on the link scale with its offset, and its row data as columns."""
        row_data = {key: eta.row_data[key][:, None] for key in ("offset", "trials") if key in eta.row_data}
        return eta._replace(
            mean=self.link_unit * (eta.mean + row_data["offset"]),
            variance=self.link_unit**2 * eta.variance,
            parameters={name: eta.parameters[name] for name in self.parameter_names},
            row_data=row_data,
        )


# A count is its row's precision. From about 1e13, the sweep's Cholesky factorisations fail in float64.
MAX_COUNT = 10**11


def read_counts(column: Column, description: str) -> Float[np.ndarray, " row"]:
    """The column's numbers, which must be non-negative integers. ``description`` names them in the error."""
    values = column.read_numbers()
    is_valid = (values >= 0) & (values == np.floor(values)) & (values <= MAX_COUNT)
    return require_values(
        column, values, is_valid, f"{description} that are non-negative integers up to {MAX_COUNT:,}"
    )


def estimate_log_level(counts: Float[np.ndarray, " row"], name: str, description: str) -> float:
    """The typical log of ``counts``: the log mean if they are rare, and the mean log if they are large."""
    if not counts.any():
        raise ValueError(
            f"The response {name!r} is constant: it has no {description} in any of {len(counts):,} rows. "
            "There is nothing to learn from it."
        )
    counts = np.sort(counts)  # So that the sums round alike for rows in any order.
    return float(np.log(counts + min(counts.mean(), 0.5)).mean())


def _pool_components(link: LinearPredictor, group_count: int = 16) -> LinearPredictor:
    """Merge each row's components, in order of variance, into groups with the same first two moments."""
    order = np.argsort(link.variance, axis=1, kind="stable")
    starts = np.unique(np.arange(group_count) * order.shape[1] // group_count)

    def sort_components(values: np.ndarray) -> Float[np.ndarray, "row component"]:
        return np.take_along_axis(np.broadcast_to(values, order.shape), order, axis=1)

    weight = sort_components(np.maximum(link.weight, 1e-300))
    total = np.add.reduceat(weight, starts, axis=1)

    def average_groups(values: np.ndarray) -> Float[np.ndarray, "row group"]:
        return np.add.reduceat(weight * sort_components(values), starts, axis=1) / total

    mean = average_groups(link.mean)
    return link._replace(
        weight=total,
        mean=mean,
        variance=average_groups(link.variance) + np.maximum(average_groups(link.mean**2) - mean**2, 0),
        # The response's variance is linear in the inverse of the dispersion.
        parameters={name: 1 / average_groups(1 / value) for name, value in link.parameters.items()},
    )


def _take_rows(pooled: LinearPredictor, index: np.ndarray) -> LinearPredictor:
    return pooled._replace(
        weight=pooled.weight[index],
        mean=pooled.mean[index],
        variance=pooled.variance[index],
        parameters={name: value[index] for name, value in pooled.parameters.items()},
        row_data={key: value[index] for key, value in pooled.row_data.items()},
    )
