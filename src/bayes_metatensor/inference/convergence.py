"""R-hat and ESS of quantities that the sign, scale and order of the components do not change."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from bayes_metatensor.data import TaskData
from bayes_metatensor.models.task_prior import (
    compute_noise_moments,
    compute_score_variance,
    compute_task_prior,
)

MAX_RHAT = 1.01
MAX_BATCH_DISTANCE = 2.5  # About the normal score of the most extreme 1% of the draws.
MIN_EXPLAINED_VARIANCE_RATIO = 0.02


class Probes(NamedTuple):
    """One row in each of some simulated new tasks, distributed like the training data."""

    x: Float[np.ndarray, "probe d1"]
    y: Float[np.ndarray, "probe d2"]

    @classmethod
    def from_tasks(cls, tasks: TaskData, count: int = 32) -> Probes:
        spectrum, basis = np.linalg.eigh(tasks.x.T @ tasks.x / tasks.count.sum())
        root = basis * np.sqrt(np.maximum(spectrum, 0)) @ basis.T
        x = np.random.default_rng(0).normal(size=(count, len(root))) @ root
        x[:, 0] = 1
        return cls(x, tasks.y[np.arange(count) * len(tasks) // count])

    def compute_traces(self, draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The noise sd, and each probe's predictive mean and sd, from draws with axes (chain, draw)."""
        means, sds = [], []
        for chain in range(len(draws["sigma"])):
            own = {name: value[chain] for name, value in draws.items()}
            prior, coupling = compute_task_prior(own, self.y), own["delta"] @ self.x.T
            noise_mean, noise_variance = (moment[:, None] for moment in compute_noise_moments(prior.dof))
            signal = np.vecdot((self.x @ prior.loadings) ** 2, prior.variance)
            signal += np.vecdot(prior.remainder, self.x**2) + coupling**2 * noise_variance * prior.noise
            shift = coupling * (noise_mean * np.sqrt(prior.noise) - own["sigma"][:, None])
            means.append(np.vecdot(prior.mean, self.x) + shift)
            sds.append(np.sqrt(signal + prior.noise))
        return {"sigma": draws["sigma"], "new_mean": np.stack(means), "new_spread": np.stack(sds)}


def compute_rank_diagnostics(
    trace: Float[np.ndarray, "chain draw *quantity"],
) -> tuple[np.ndarray, np.ndarray]:
    """ArviZ's rank-normalised split R-hat, and bulk ESS. A lone chain is compared with itself, in halves."""
    from arviz_stats.base import array_stats

    if len(trace) == 1:
        trace = trace[0, trace.shape[1] % 2 :].reshape(2, -1, *trace.shape[2:])
    if trace.shape[1] % 2:
        trace = np.delete(trace, trace.shape[1] // 2, axis=1)  # Neither half has the middle draw.
    bulk, folded = map(_normalize_ranks, (trace, abs(trace - np.median(trace, axis=(0, 1)))))
    axes = {"chain_axis": 0, "draw_axis": 1}
    rhat = np.fmax(*(array_stats.rhat(scores, method="split", **axes) for scores in (bulk, folded)))
    return np.asarray(rhat), np.asarray(array_stats.ess(bulk, method="mean", **axes))


def _normalize_ranks(trace: Float[np.ndarray, "chain draw *quantity"]) -> np.ndarray:
    """Blom's normal scores of the pooled draws. ArviZ ranks one quantity at a time, which is much slower."""
    from scipy.stats import rankdata

    ranks = rankdata(trace.reshape(len(trace) * trace.shape[1], -1), axis=0)
    return ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(trace.shape)


def compute_tail_ess(trace: Float[np.ndarray, "chain draw *quantity"]) -> np.ndarray:
    """ArviZ's tail ESS: the smaller of those of the 5% and 95% quantiles."""
    from arviz_stats.base import array_stats

    return np.asarray(array_stats.ess(trace, chain_axis=0, draw_axis=1, method="tail", prob=(0.05, 0.95)))


def compute_batch_diagnostics(
    means: Float[np.ndarray, "chain batch *quantity"],
    variances: Float[np.ndarray, "chain batch *quantity"],
    length: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Split R-hat and batch-means ESS, from the moments of an even number of batches of ``length`` sweeps.

    This needs no array of draws, so it can cover every coefficient of every task.
    """
    means, variances = _winsorize_batches(means, variances)
    chains, batches = means.shape[:2]
    halves = means.reshape(2 * chains, batches // 2, *means.shape[2:])
    n = length * batches // 2
    within = (variances.mean(axis=(0, 1)) + halves.var(axis=1).mean(axis=0)) * n / (n - 1) + 1e-300
    total = within * (n - 1) / n + halves.mean(axis=1).var(axis=0, ddof=1)
    # The batch means' share of the variance. Under AR(1) draws their correlation is close to its square, and
    # without that correction the ESS could not fall below the number of batches.
    share = np.minimum(means.var(axis=(0, 1), ddof=1) / total, 1) + 1e-300
    return np.sqrt(total / within), np.maximum(chains * batches / share * (1 - share**2) / (1 + share**2), 1)


def _winsorize_batches(means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each batch to an RMS distance from the median of at most `MAX_BATCH_DISTANCE` typical ones.

    This stands in for rank normalisation. Without it, one excursion into a heavy tail would dominate the
    variance, and its duration would set R-hat.
    """
    means = means - np.median(means, axis=(0, 1))
    squares = means**2 + variances
    limit = MAX_BATCH_DISTANCE**2 * np.median(squares, axis=(0, 1)) + 1e-300
    ratio = limit / np.maximum(squares, limit)
    return means * np.sqrt(ratio), variances * ratio


def get_worst_statistics(checks: Mapping[str, np.ndarray]) -> tuple[float, float]:
    """The largest R-hat and the smallest bulk or tail ESS; NaN if any is."""
    rhat, ess = ([v.ravel() for k, v in checks.items() if k.startswith(kind)] for kind in ("rhat_", "ess_"))
    return float(np.concatenate(rhat).max()), float(np.concatenate(ess).min())


def compute_min_ess(chain_count: int) -> int:
    """The ESS that convergence requires: 100 a chain, and at least 400."""
    return 100 * max(chain_count, 4)


def is_converged(checks: Mapping[str, np.ndarray], chain_count: int) -> bool:
    rhat, ess = get_worst_statistics(checks)
    return rhat <= MAX_RHAT and ess >= compute_min_ess(chain_count)


def compute_explained_variance_ratios(
    draws: Mapping[str, np.ndarray], tasks: TaskData
) -> Float[np.ndarray, "draw rank"]:
    """The share of a new task's predictive variance along each principal direction of the components.

    Principal directions, unlike the components themselves, do not depend on how these are rotated.
    """
    prior = compute_task_prior(draws, Probes.from_tasks(tasks).y)
    gram = tasks.x.T @ tasks.x / tasks.count.sum()
    gate_rms = np.sqrt(np.sum(draws["A2"] * (tasks.y.T @ tasks.y / len(tasks) @ draws["A2"]), axis=1).clip(0))
    loadings = prior.loadings * np.sqrt(compute_score_variance(gate_rms, draws["nu"]))[:, None]
    principal = np.linalg.eigvalsh(loadings.mT @ gram @ loadings)[:, ::-1].clip(0)
    total = principal.sum(axis=1) + prior.remainder.mean(axis=1) @ np.diag(gram) + prior.noise.mean(axis=1)
    return principal / total[:, None]
