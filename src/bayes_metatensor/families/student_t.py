"""A continuous response with outliers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float
from scipy.special import gammaincinv, gammaln, ndtr, stdtr

from bayes_metatensor.families.base import Parameters, RowData
from bayes_metatensor.families.gaussian import (
    Gaussian,
    compute_component_noise,
    compute_row_noise,
    create_mixture,
)
from bayes_metatensor.families.quadrature import (
    NormalIntegral,
    compute_log_average,
    get_hermite_rule,
    summarize_nodes,
)

if TYPE_CHECKING:
    from jaxtyping import Array

    from bayes_metatensor.prediction.mixture import NormalMixture
    from bayes_metatensor.prediction.protocols import ConditionedTask, LatentPrior, LinearPredictor, TaskRows


@dataclass(frozen=True)
class StudentT(Gaussian):
    """``R_i ~ StudentT(dof, eta_i, sigma_t / sqrt(w_i))``.

    Equivalently, each row's precision is multiplied by a ``Gamma(dof / 2, dof / 2)`` variable.
    """

    name = "student_t"
    is_conjugate = False
    parameter_names = ("dof",)

    @staticmethod
    def create_parameter_prior() -> Any:
        """The prior of ``dof``, on (2, 8).

        The lower end keeps the variance finite. The upper end keeps `Fit.adapt` robust when the training rows
        have no outliers: with lighter tails, one wrong row would be explained as a noisy task.
        """
        import numpyro.distributions as dist

        bounds = dist.transforms.AffineTransform(2.0, 6.0, domain=dist.constraints.unit_interval)
        return dist.TransformedDistribution(dist.Beta(2.0, 1.0), bounds)

    @classmethod
    def observe(
        cls,
        predictor: Float[Array, " row"],
        noise: Float[Array, " row"],
        response: Float[Array, " row"] | None,
        row_data: RowData,
    ) -> None:
        import numpyro
        import numpyro.distributions as dist

        dof = numpyro.sample("dof", cls.create_parameter_prior())
        scale = (noise / row_data.get("weights", 1.0)) ** 0.5
        numpyro.sample("R", dist.StudentT(dof, predictor, scale).to_event(1), obs=response)

    @classmethod
    def create_blocks(cls) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        from bayes_metatensor.inference.blocks.student_t import StudentTBlock

        return (StudentTBlock(),), ()

    def condition_task(self, prior: LatentPrior, rows: TaskRows) -> ConditionedTask:
        from bayes_metatensor.prediction.generalized_student_t import condition_student_t

        return condition_student_t(prior, rows)

    def summarize(
        self, eta: LinearPredictor, probabilities: Float[np.ndarray, " quantile"], kind: str
    ) -> Float[np.ndarray, "row 2+quantile"]:
        if kind == "mean":
            return super().summarize(eta, probabilities, kind)
        tail = np.min(np.minimum(probabilities, 1 - np.asarray(probabilities)))
        summary = _create_scale_mixture(eta, 5 if tail > 0.02 else 21).summarize(probabilities)
        dof = eta.parameters["dof"]
        variance = eta.variance + compute_component_noise(eta) * dof / (dof - 2)
        summary[:, 1] = np.sqrt(np.vecdot(variance + (eta.mean - summary[:, :1]) ** 2, eta.weight))
        return self._decode_summary(summary)

    def compute_log_density(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> Float[np.ndarray, " row"]:
        noise, dof = compute_component_noise(eta), eta.parameters["dof"]
        log_value = [
            integrate_student_t(r[row], noise[row], dof, eta.mean[row], eta.variance[row]).log_value
            for row in range(len(r))
        ]
        log_density = compute_log_average(np.reshape(log_value, noise.shape), eta.weight)
        return log_density + self.compute_log_jacobian(r)

    def compute_cdf(
        self, eta: LinearPredictor, r: Float[np.ndarray, " row"]
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        probability = _create_scale_mixture(eta, 11).compute_cdf(r)
        return probability, probability

    def compute_information(
        self, eta: LinearPredictor
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        information, slope = super().compute_information(eta)
        dof = eta.parameters["dof"]
        return information * np.vecdot((dof + 1) / (dof + 3), eta.weight), slope

    def sample_response(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        kind: str,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "sample row"]:
        if kind == "response":
            errors = rng.standard_t(parameters["dof"][:, None], eta.shape)
            eta = eta + np.sqrt(compute_row_noise(noise, row_data)) * errors
        return self.decode_response(eta)

    def compute_conditional_cdf(
        self,
        eta: Float[np.ndarray, "sample row"],
        noise: Float[np.ndarray, " sample"] | Float[np.ndarray, "sample row"],
        parameters: Parameters,
        row_data: RowData,
        r: Float[np.ndarray, "*sample row"],
    ) -> tuple[Float[np.ndarray, "sample row"], Float[np.ndarray, "sample row"]]:
        probability = stdtr(
            parameters["dof"][:, None], (r - eta) / np.sqrt(compute_row_noise(noise, row_data))
        )
        return probability, probability


def _create_scale_mixture(eta: LinearPredictor, order: int) -> NormalMixture:
    """The predictive distribution as a normal mixture, with ``order`` nodes for each precision multiplier."""
    nodes, probability = get_hermite_rule(order)
    shape, index = np.unique(eta.parameters["dof"] / 2, return_inverse=True)
    multiplier = (gammaincinv(shape[:, None], np.minimum(ndtr(nodes), 1 - 1e-15)) / shape[:, None])[index]
    expanded = eta._replace(
        weight=np.kron(eta.weight, probability),
        mean=np.repeat(eta.mean, order, axis=1),
        variance=np.repeat(eta.variance, order, axis=1),
    )
    return create_mixture(
        expanded, np.repeat(compute_component_noise(eta), order, axis=1) / multiplier.ravel()
    )


def integrate_student_t(
    r: np.ndarray, noise: np.ndarray, dof: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> NormalIntegral:
    """The integral of ``StudentT(r | dof, eta, sqrt(noise))`` against ``eta ~ N(mean, variance)``.

    Given the row's precision multiplier the integral is Gaussian, so the trapezoid rule runs over its log.
    An outlier would lower the precision of ``eta``. Its precision is instead a small positive share of the
    expected one, which keeps the posterior of several rows proper, and the shift still matches the mean.
    """
    residual, shape = r - mean, dof / 2
    squared = residual**2
    lower = np.log((dof + 1) / (dof + squared / noise)) - 2 - 6 / (shape + 0.5)
    # The multiplier can be near 1 only if the variance of eta explains the residual.
    upper = 2.2 - np.log1p(np.maximum(squared - 64 * variance, 0) / (4 * dof * noise))
    step = (upper - lower) / 15
    log_multiplier = lower + np.multiply.outer(np.arange(16), step)
    multiplier = np.exp(log_multiplier)
    precision = multiplier / (variance * multiplier + noise)
    log_mass = shape * (log_multiplier - multiplier) + (np.log(precision) - squared * precision) / 2
    log_total, mass = summarize_nodes(log_mass)
    log_value = log_total + np.log(step / np.sqrt(2 * np.pi)) + shape * np.log(shape) - gammaln(shape)

    mass *= precision
    expected = mass.sum(axis=0)
    spread = squared * ((mass * precision).sum(axis=0) - expected**2)
    curvature = np.maximum(expected - spread, 0.1 * expected)
    # 1 - variance * curvature, in a form that keeps its digits when the row dominates.
    shrinkage = noise * (mass / multiplier).sum(axis=0) + variance * (expected - curvature)
    site_precision = curvature / shrinkage
    return NormalIntegral(log_value, site_precision, site_precision * mean + residual * expected / shrinkage)
