"""The error of each estimator on held-out rows of held-out tasks, without refitting the posterior."""

import warnings
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from bayes_metatensor.data import Encoder, TaskData, compress_tasks, take_rows
from bayes_metatensor.diagnostics.context import Draws
from bayes_metatensor.diagnostics.estimates import PaperEstimates
from bayes_metatensor.estimators import ConvergenceWarning, meta_test
from bayes_metatensor.prediction import compute_task_log_likelihood, sample_tasks


class HeldOutErrors(NamedTuple):
    """Each estimator's mean squared error in each scored task, after ``shots`` of that task's rows."""

    shots: int
    by_estimator: dict[str, Float[np.ndarray, " task"]]

    def describe(self) -> str:
        """One sentence that ranks the estimators, with paired standard errors over tasks."""
        (best, least), *others = sorted(self.by_estimator.items(), key=lambda item: item[1].mean())
        differences = {name: errors - least for name, errors in others}
        standard_errors = {name: d.std(ddof=1) / np.sqrt(len(d)) for name, d in differences.items()}
        tied = [name for name, d in differences.items() if d.mean() < 2 * standard_errors[name]]
        gaps = " and ".join(
            f"{name} {d.mean():+.2g} ± {standard_errors[name]:.2g}" for name, d in differences.items()
        )
        return (
            f"Held-out rows are predicted best by {best}"
            + (f", but within two standard errors of {' and '.join(tied)}" if tied else "")
            + f": mean squared error {least.mean():.3g} in {len(least):,} held-out tasks with shots="
            f"{self.shots}; {gaps}."
        )


def compute_held_out_errors(
    draws: Draws,
    encoder: Encoder,
    rows: TaskData,
    estimates: PaperEstimates,
    max_shots: int,
    seed: int,
) -> HeldOutErrors | None:
    """Adapt each estimator to random rows of a task that it was not trained on, and score the other rows.

    The point estimates are cross-validated by task, at the penalty of ``estimates``. For the posterior,
    truncated importance weights remove the scored rows. None if fewer than two tasks have rows to score.
    """
    rng, task = np.random.default_rng(seed), rows.task
    shots = int(np.clip(2 * np.median(rows.count) // 3, 1, max_shots))
    scored = np.flatnonzero(rows.count > shots)
    if len(scored) < 2:
        return None
    position = np.argsort(np.lexsort((rng.random(len(task)), task))) - rows.start[task]
    index = np.flatnonzero(position < shots)
    support = compress_tasks(
        rows.x[index], rows.r[index], task[index], rows.y, take_rows(rows.row_data, index), keep_rows=True
    )
    query_rows = {t: np.flatnonzero((task == t) & (position >= shots)) for t in scored}
    predictions = {name: np.zeros(len(task)) for name in ("posterior", *estimates.factors)}

    for fold in np.array_split(rng.permutation(scored), min(4, len(scored))):
        training = rows.take(np.setdiff1d(np.arange(len(rows)), fold))
        # The fit to all tasks has already reported whether these solvers converge on the data.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            refitted = PaperEstimates.learn(training, estimates.alpha.shape[1], seed, estimates.penalty)
        for t in fold:
            given, x = support.take(np.array([t])), rows.x[query_rows[t]]
            for name, factors in refitted.factors.items():
                predictions[name][query_rows[t]] = x @ meta_test(factors, given.x, rows.y[t], given.r).coef
            complete = rows.take(np.array([t]))
            if not encoder.keeps_rows:
                complete = compress_tasks(complete.x, complete.r, complete.task, complete.y)
            log_ratio = compute_task_log_likelihood(draws, given, encoder)
            log_ratio -= compute_task_log_likelihood(draws, complete, encoder)
            weight = np.minimum(softmax(log_ratio[:, 0]), len(log_ratio) ** -0.5)
            beta = sample_tasks(draws, given, int(rng.integers(2**62)), encoder)[0][:, 0]
            predictions["posterior"][query_rows[t]] = x @ np.average(beta, axis=0, weights=weight)

    errors = {
        name: np.array([np.mean((values - rows.r)[query_rows[t]] ** 2) for t in scored])
        for name, values in predictions.items()
    }
    return HeldOutErrors(shots, errors)
