"""An estimate's distance from each posterior draw, which is a draw of its error given the data.

A known truth is appended as one more draw, so that the same code gives the actual error.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_metatensor.data import Encoder, TaskData
from bayes_metatensor.datasets.simulate import Simulation
from bayes_metatensor.diagnostics.alignment import align_components
from bayes_metatensor.diagnostics.context import Draws
from bayes_metatensor.diagnostics.estimates import ErrorKey, PaperEstimates
from bayes_metatensor.estimators import Factors, match_factors
from bayes_metatensor.estimators.moments import top_eigenvectors
from bayes_metatensor.models.task_prior import compute_coefficient_moments
from bayes_metatensor.prediction import sample_tasks
from bayes_metatensor.threads import map_in_threads


def standardize_truth(truth: Simulation, encoder: Encoder, ids: list[Any], tasks: TaskData) -> Draws:
    """A simulation in the fit's units.

    The result holds its factors, its noise sd, the tensor ``B`` of the tasks ``ids``, and the
    ``second_moment`` of the coefficients of a new task that has the features of one of those.
    """
    groups = (encoder.features, truth.A1), (encoder.task_features, truth.A2)
    if all(len(a) == len(group) and not any(f.levels for f in group) for group, a in groups) and all(
        isinstance(t, int) and 0 <= t < len(truth.Y) for t in ids
    ):
        # Each map takes coefficients on the raw features to those on the constant and the scaled features.
        x_map, y_map = (
            np.vstack([[f.center[0] for f in group], np.diag([f.scale for f in group])])
            for group, _ in groups
        )
        if np.allclose(tasks.y @ y_map, truth.Y[ids]):
            family, d1 = encoder.family, tasks.x.shape[1]
            # A time term's trajectory columns come last, and their true coefficients are zero.
            A1 = np.pad(x_map @ truth.A1, [(0, d1 - len(x_map)), (0, 0)]) / family.scale
            A2, shift = y_map @ truth.A2, np.eye(d1)[0] * family.center / family.scale
            B = (A1 * truth.alpha[ids, None]) @ A2.T
            B[..., 0] -= shift
            gate = tasks.y @ A2
            mean = truth.latent_mean * gate @ A1.T - shift
            covariance = truth.latent_variance * A1 * np.mean(gate**2, axis=0) @ A1.T
            second_moment, sigma = covariance + mean.T @ mean / len(ids), np.array(truth.sigma / family.scale)
            return {"A1": A1, "A2": A2, "B": B, "sigma": sigma, "second_moment": second_moment}
    raise ValueError(
        "truth must be the simulation whose frame() was fitted, with its task ids and all of its features in "
        "their order."
    )


def compute_task_errors(
    draws: Draws,
    encoder: Encoder,
    tasks: TaskData,
    estimates: PaperEstimates,
    shots: list[int],
    truth: Draws | None,
    rng: np.random.Generator,
) -> dict[ErrorKey, np.ndarray]:
    """The errors of the tensor and the coefficients, and a new task's excess risk.

    The estimator ``"zero"`` gives the trivial bound on the tensor's error and on the excess risk.
    """
    from scipy.linalg import orth

    draw_count, (x_span, y_span) = len(draws["sigma"]), estimates.bases
    whitener = np.linalg.qr(tasks.x, mode="r").T / np.sqrt(tasks.count.sum())
    streams = rng.spawn(len(tasks))

    def compute_squared_errors(t: int) -> dict[Any, np.ndarray]:
        y, seed = tasks.y[t], int(streams[t].integers(2**62))
        beta, sigma = (value[:, 0] for value in sample_tasks(draws, tasks.take(np.array([t])), seed, encoder))
        B = sample_tensor_slice(draws, y, beta, streams[t])
        if truth is not None:
            B, sigma = np.concatenate([B, truth["B"][t, None]]), np.append(sigma, truth["sigma"])
        squares: dict[Any, Any] = {"noise": sigma**2}
        slices = {"regression": estimates.B[..., t], "posterior": B[:draw_count].mean(axis=0), "zero": 0}
        for method, estimate in slices.items():
            squares["tensor", method, 0] = np.sum((x_span.T @ (B - estimate) @ y_span) ** 2, axis=(1, 2))
            squares["coefficients", method, 0] = np.sum(((B - estimate) @ y @ whitener) ** 2, 1) / len(tasks)
        return squares

    by_task = map_in_threads(compute_squared_errors, len(tasks))
    sums = {key: np.sum([squares[key] for squares in by_task], axis=0) for key in by_task[0]}
    noise = sums.pop("noise") / len(tasks)
    errors: dict[ErrorKey, np.ndarray] = {key: np.sqrt(value) for key, value in sums.items()}

    mean, covariance = compute_coefficient_moments(draws, tasks.y)
    second_moment = covariance + mean.mT @ mean / len(tasks)
    if truth is not None:
        second_moment = np.concatenate([second_moment, truth["second_moment"][None]])
    second_moment = whitener.T @ second_moment @ whitener
    signal = errors["excess risk", "zero", 0] = np.linalg.trace(second_moment)
    for method, factors in estimates.factors.items():
        span = orth(whitener.T @ factors.A1, 1e-8)
        missed, k = signal - np.linalg.trace(span.T @ second_moment @ span), span.shape[1]
        # Effects that may be exactly zero, such as tau, enter squared, so the variance beyond k directions
        # can only be overstated: by about 3 posterior sds if they all are zero. Allow for a bias up to that.
        trailing = np.linalg.eigvalsh(second_moment[:draw_count])[:, :-k].sum(axis=1)
        missed[:draw_count] -= rng.uniform(0, 3 * trailing.std(), draw_count)
        missed = np.maximum(missed, 0)
        # `least_squares_risk` is linear in both, so its mean over the tasks is its value at their means.
        errors |= {("excess risk", method, n): missed + (noise + missed) * k / (n - k - 1) for n in shots}
    return errors


def sample_tensor_slice(
    draws: Draws, y: Float[np.ndarray, " d2"], beta: Float[np.ndarray, "draw d1"], rng: np.random.Generator
) -> Float[np.ndarray, "draw d1 d2"]:
    """A task's slice ``W + A1 diag(alpha) A2'``, with ``alpha`` sampled given its coefficients.

    The terms that do not depend on the task's features, ``A1 nu e + u``, are added to the constant's column,
    so that the slice times ``y`` is ``beta``.
    """
    A1, A2, m, nu = draws["A1"], draws["A2"], draws["m"], draws["nu"]
    gate, tau = y @ A2, np.maximum(draws["tau"], 1e-6)
    score_sd = np.hypot(gate, nu)
    # The scores are gate m + score_sd z, and beta is a noisy linear observation of the standard normal z.
    design = A1 * score_sd[:, None] / tau[..., None]
    observation = rng.normal((beta - draws["W"] @ y - np.vecdot(A1, (gate * m)[:, None])) / tau)
    information = rng.normal(design.mT @ observation[..., None])
    z = np.linalg.solve(design.mT @ design + np.eye(m.shape[1]), information)[..., 0]
    alpha = m + (gate * z + nu * rng.standard_normal(m.shape)) / score_sd
    B = draws["W"] + (A1 * alpha[:, None]) @ A2.mT
    B[..., 0] += beta - B @ y
    return B


def compute_span_errors(
    draws: Draws, estimates: PaperEstimates, truth: Draws | None
) -> dict[ErrorKey, np.ndarray]:
    """Sin-theta distances from the leading directions of each factor, which are invariant to relabelling."""
    from scipy.linalg import orth

    A1, A2, (x_span, y_span) = draws["A1"], draws["A2"], estimates.bases
    y, rank = estimates.sample.Y, estimates.alpha.shape[1]
    gated = np.sum(A2 * (y.T @ y / len(y) @ A2), axis=1) * (1 + draws["m"] ** 2)
    weighted = {"A1": x_span.T @ A1 * np.sqrt(gated + draws["nu"] ** 2)[:, None]}
    if A2.any():
        weighted["A2"] = y_span.T @ A2 * np.linalg.norm(x_span.T @ A1, axis=1, keepdims=True)
    errors = {}
    for (name, factor), observed in zip(weighted.items(), (x_span, y_span), strict=False):
        bases = np.linalg.svd(factor, full_matrices=False)[0][..., :rank]
        spans = {m: orth(observed.T @ getattr(factors, name)) for m, factors in estimates.factors.items()}
        spans["posterior"] = top_eigenvectors(np.mean(bases @ bases.mT, axis=0), rank)
        if truth is not None:
            bases = np.concatenate([bases, np.linalg.svd(observed.T @ truth[name])[0][None, :, :rank]])
        for method, span in spans.items():
            missed = np.linalg.norm(bases - span @ (span.T @ bases), 2, axis=(1, 2))
            errors[f"{name} span", method, 0] = np.minimum(missed, 1)
    return errors


def compute_frobenius_error(draws: Draws, tasks: TaskData, estimate: Factors) -> float:
    """The posterior median of ``max(|A1_hat - A1|_F, |A2_hat - A2|_F)``, for matched unit columns.

    A fit without gates has no ``A2``, and its ``A1`` is the principal axes.
    """
    aligned, rank = align_components(draws, tasks), estimate.A1.shape[1]
    names = ["A1", "A2"] if draws["A2"].any() else ["A1"]
    estimated = [getattr(estimate, name) for name in names]
    references = zip(*(aligned[name][..., :rank] for name in names), strict=True)
    return float(np.median([max(match_factors(estimated, reference).errors) for reference in references]))
