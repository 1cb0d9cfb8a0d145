"""A linear mixed model by REML, as a baseline."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_metatensor.data import TaskData


class MixedModel(NamedTuple):
    """``r = design @ coef + design[:, :d] @ b_t + noise``, with ``b_t ~ N(0, noise * root @ root.T)``.

    Attributes
    ----------
    coef, coef_covariance
        The fixed effects, and their covariance divided by ``noise``.
    root
        A lower-triangular root of the random effects' covariance divided by ``noise``.
    noise
        The noise variance.
    deviance
        Minus twice the restricted log likelihood, up to a constant.
    """

    coef: Float[np.ndarray, " p"]
    coef_covariance: Float[np.ndarray, "p p"]
    root: Float[np.ndarray, "d d"]
    noise: float
    deviance: float

    def predict(
        self,
        design: Float[np.ndarray, "row p"],
        r: Float[np.ndarray, " row"],
        query: Float[np.ndarray, "query p"],
    ) -> tuple[Float[np.ndarray, " query"], Float[np.ndarray, " query"]]:
        """The predictive mean and variance at ``query``, for a new task with rows ``design`` and ``r``."""
        d = len(self.root)
        support, asked = design[:, :d] @ self.root, query[:, :d] @ self.root
        gain = np.linalg.solve(np.eye(d) + support.T @ support, asked.T).T
        unexplained = query - gain @ (support.T @ design)
        mean = unexplained @ self.coef + gain @ (r @ support)
        variance = 1 + np.vecdot(gain, asked) + np.vecdot(unexplained @ self.coef_covariance, unexplained)
        return mean, self.noise * variance


class RestrictedLikelihood:
    """The REML criterion with fixed effects and noise profiled out (Bates and others 2015, section 3.4).

    ``tasks.x`` has fixed and random effects, and ``tasks.row_data["shared"]`` only fixed ones.
    """

    def __init__(self, tasks: TaskData) -> None:
        rows = np.column_stack([tasks.x, tasks.row_data["shared"], tasks.r])
        self._cross = tasks.pad_array(tasks.x).mT @ tasks.pad_array(rows)
        self._gram = rows.T @ rows
        self._gram[-1, -1] += tasks.rss.sum()
        # A category's indicators are collinear, so the fixed effects are fitted in the design's row space.
        values, vectors = np.linalg.eigh(self._gram[:-1, :-1])
        self._basis = vectors[:, values > 1e-12 * values[-1]]
        self._dof = max(int(tasks.count.sum()) - self._basis.shape[1], 1)

    def evaluate(self, root: Float[np.ndarray, "d d"]) -> tuple[MixedModel, Float[np.ndarray, "d d"]]:
        """The profiled model at ``root``, and the gradient of its deviance with respect to ``root``."""
        d, rotated = len(root), root.T @ self._cross
        precision = np.eye(d) + rotated[..., :d] @ root
        solved = np.linalg.solve(precision, rotated)
        gram = self._gram - np.concatenate(rotated).T @ np.concatenate(solved)
        information = self._basis.T @ gram[:-1, :-1] @ self._basis
        covariance = self._basis @ np.linalg.solve(information, self._basis.T)
        coef = covariance @ gram[:-1, -1]
        noise = max(gram[-1, -1] - coef @ gram[:-1, -1], 1e-14 * self._gram[-1, -1]) / self._dof
        log_determinant = np.linalg.slogdet(precision)[1].sum() + np.linalg.slogdet(information)[1]

        whitened = self._cross - rotated[..., :d].mT @ solved  # x' V^-1 [design, r], by task.
        design, score = whitened[..., :-1], whitened @ np.append(-coef, 1)
        gradient = (design[..., :d] - design @ covariance @ design.mT).sum(axis=0) - score.T @ score / noise
        deviance = self._dof * np.log(noise) + log_determinant
        return MixedModel(coef, covariance, root, noise, deviance), 2 * gradient @ root


def fit_mixed_model(tasks: TaskData) -> MixedModel:
    """Fit independent random effects, then correlated ones if there are tasks enough. AIC chooses."""
    likelihood, d = RestrictedLikelihood(tasks), tasks.x.shape[1]
    independent = _minimize_deviance(likelihood, np.eye(d), np.eye(d, dtype=bool))
    correlation_count = d * (d - 1) // 2
    if not 0 < correlation_count <= len(tasks):
        return independent
    # A variance of 0 is a stationary point, so the search starts away from it.
    start = np.abs(independent.root) + 0.1 * np.eye(d)
    correlated = _minimize_deviance(likelihood, start, np.tri(d, dtype=bool))
    return correlated if correlated.deviance + 2 * correlation_count < independent.deviance else independent


def _minimize_deviance(
    likelihood: RestrictedLikelihood, start: np.ndarray, is_free: np.ndarray
) -> MixedModel:
    from scipy.optimize import minimize

    # The entries of the root are searched on an asinh scale: linear near 0, logarithmic for large ratios.
    def build_root(parameters: np.ndarray) -> np.ndarray:
        root = np.zeros(is_free.shape)
        root[is_free] = np.sinh(parameters)
        return root

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        model, gradient = likelihood.evaluate(build_root(parameters))
        return model.deviance, gradient[is_free] * np.cosh(parameters)

    initial = np.arcsinh(start[is_free])
    bounds = [(-13, 13)] * len(initial)
    result = minimize(
        compute_objective, initial, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 300}
    )
    return likelihood.evaluate(build_root(result.x))[0]
