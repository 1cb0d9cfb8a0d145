"""Initialise the gates ``y . b_s`` during warm-up, and test whether the data have any.

A gate's likelihood has a mode for each way of splitting the tasks by its sign, and no local update crosses
between them. Each chain searches independently, from its own scores, so that R-hat stays a valid check.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from bayes_metatensor.inference.state import State
from bayes_metatensor.models.task_prior import compute_score_variance

BASELINE_VARIANCE = 0.1  # At a zero gate, for scores of unit variance.
SCORE_DOF = 6  # Scores get a Student-t likelihood, so that a few outlier tasks are not taken for a gate.

type Link = Callable[[np.ndarray, float], tuple[np.ndarray, np.ndarray]]


def rotate_components(state: State, has_rows: Bool[np.ndarray, " task"]) -> State:
    """Rotate ungated components until their scores are as heavy-tailed as possible, as gated scores are.

    This is FastICA with the log-cosh contrast, on scores that their prior has already whitened.
    """
    factors, scores = state.factors, state.scores.c
    _, singular, directions = np.linalg.svd(factors.A1, full_matrices=False)
    count = np.sum(singular > 0.3 * singular[0])  # Weaker directions hold mostly prior noise.
    c, unmixing = scores[has_rows] @ directions[:count].T, np.eye(count)
    for _ in range(60):
        contrast = np.tanh(2 * c @ unmixing)
        left, _, right = np.linalg.svd(
            c.T @ contrast / len(c) - 2 * unmixing * np.mean(1 - contrast**2, axis=0)
        )
        unmixing = left @ right
    rotation = np.column_stack([directions[:count].T @ unmixing, directions[count:].T])
    columns = np.sqrt(factors.A1_columns**2 @ rotation**2)
    return state.replace_sites(A1=factors.A1 @ rotation, A1_columns=columns, c=scores @ rotation)


def initialize_score_scales(
    state: State, y: np.ndarray, has_rows: Bool[np.ndarray, " task"], candidates: np.ndarray
) -> tuple[State, float]:
    """The state with each gate replaced by the best one found, if that is clearly better; and the evidence.

    The evidence is the components' gain in log likelihood over a variance that is log-linear in the task
    features, less a penalty for the search. Only a variance that has an interior minimum, as in the paper's
    model, makes it positive. ``candidates`` are further gates to start from.
    """
    scores = state.scores
    c, y = scores.c[has_rows], y[has_rows]
    (task_count, rank), d2 = c.shape, y.shape[1]
    sd = np.sqrt(np.mean(c**2, axis=0))
    squares = (c / sd) ** 2
    left, singular, right = np.linalg.svd(y / np.sqrt(task_count), full_matrices=False)
    is_nonzero = singular > 1e-6
    white, unwhiten = left[:, is_nonzero] * np.sqrt(task_count), right[is_nonzero].T / singular[is_nonzero]

    bounded = squares / (1 + squares)
    spectral = [np.linalg.eigh((white.T * w) @ white)[1][:, -2:] for w in (bounded - bounded.mean(axis=0)).T]
    candidates = white.T @ (y @ candidates[:, :rank]) / task_count
    common = np.column_stack([white.mean(axis=0), candidates / (np.linalg.norm(candidates, axis=0) + 1e-100)])
    starts = np.stack([np.column_stack([own, common]) for own in spectral], axis=1)
    starts = starts[:, :, : 3 + min(candidates.shape[1], 3)]
    repeated = np.repeat(squares, starts.shape[2], axis=1)
    optima, value = run_fisher_scoring(starts.reshape(len(starts), -1), white, repeated, _apply_gate_link)
    best = value.reshape(rank, -1).argmax(axis=1) + np.arange(rank) * starts.shape[2]
    gates, value = unwhiten @ optima[:, best] * sd, value[best]
    # Starts reach a gate with either sign, and rounding alone would choose between them.
    gates *= np.sign(gates[np.abs(gates).argmax(axis=0), np.arange(rank)])

    log_linear = run_fisher_scoring(np.zeros((len(starts), rank)), white, squares, _apply_log_link)[1]
    evidence = np.maximum(value - log_linear - d2, 0).sum() - np.log(task_count)
    # The current gate is a draw, not a mode, so it is optimised too: locally, at the final baseline.
    current = white.T @ (y @ scores.A2 / sd) / task_count
    current_value = run_fisher_scoring(current, white, squares, _apply_gate_link, BASELINE_VARIANCE)[1]
    is_better = (value > current_value + 3) | ~scores.is_gated
    return state.replace_sites(
        A2=np.where(is_better, gates, scores.A2),
        A2_scale=np.where(is_better, np.linalg.norm(gates[1:], axis=0) + sd / 100, scores.A2_scale),
        m=np.where(is_better, 0.0, scores.m),
        nu=np.where(is_better, sd * np.sqrt(BASELINE_VARIANCE), scores.nu),
        is_gated=np.True_,
    ), float(evidence)


def _apply_gate_link(predictor: np.ndarray, baseline: float) -> tuple[np.ndarray, np.ndarray]:
    """The variance, and the derivative of its log."""
    variance = compute_score_variance(predictor, baseline**0.5)
    return variance, 2 * predictor / variance


def _apply_log_link(predictor: np.ndarray, baseline: float) -> tuple[np.ndarray, np.ndarray]:
    return np.exp(predictor), np.ones_like(predictor)


def run_fisher_scoring(
    slopes: Float[np.ndarray, "d2 n"],
    white: np.ndarray,
    squares: Float[np.ndarray, "task n"],
    link: Link,
    first_baseline: float = 1.0,
) -> tuple[Float[np.ndarray, "d2 n"], Float[np.ndarray, " n"]]:
    """Fit many variance regressions at once, annealing the baseline. Also returns their log likelihoods."""
    for baseline in np.maximum(np.geomspace(first_baseline, BASELINE_VARIANCE / 2, 40), BASELINE_VARIANCE):
        variance, derivative = link(white @ slopes, baseline)
        residual = (SCORE_DOF + 1) * squares / (SCORE_DOF * variance + squares) - 1
        slopes = slopes + white.T @ (residual * derivative) / (np.sum(derivative**2, axis=0) + 1)
    variance = link(white @ slopes, BASELINE_VARIANCE)[0]
    deviance = np.log(variance) + (SCORE_DOF + 1) * np.log1p(squares / (SCORE_DOF * variance))
    return slopes, -deviance.sum(axis=0) / 2
