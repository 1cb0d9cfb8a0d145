"""Collect draws until the convergence diagnostics pass, or a set number of them."""

from typing import NamedTuple

import jax
import numpy as np

from bayes_metatensor.inference.chains import BUFFER_SIZE, Chains, DrawBatch
from bayes_metatensor.inference.convergence import (
    Probes,
    compute_batch_diagnostics,
    compute_rank_diagnostics,
    compute_tail_ess,
    get_worst_statistics,
    is_converged,
)
from bayes_metatensor.inference.monitoring import select_traced

MIN_BATCH_COUNT = 16


class Collected(NamedTuple):
    draws: dict[str, np.ndarray]
    traces: dict[str, np.ndarray]
    checks: dict[str, np.ndarray]
    thin: int


class Collector:
    """Runs chains in equal batches, whose moments monitor every task.

    ``task_index`` gives each task's index in the streamed array, whose last column is its noise sd.
    """

    def __init__(self, chains: Chains, probes: Probes, task_index: np.ndarray) -> None:
        self.chains, self.probes, self.task_index = chains, probes, task_index

    def collect_fixed(self, draw_count: int) -> Collected:
        """Exactly ``draw_count`` draws of each chain."""
        batch_count = min(MIN_BATCH_COUNT, draw_count // 2 * 2)
        length, remainder = divmod(draw_count, batch_count)
        self.chains.extend_progress_bar(draw_count)
        first = [self.chains.run(remainder)] if remainder else []
        batches = [self.chains.run(length) for _ in range(batch_count)]
        return self._assemble_result(first + batches, self._check_tasks(batches, length), 1)

    def collect_until_converged(self, max_steps: int) -> Collected:
        """At least `MIN_BATCH_COUNT` batches, and more until convergence or ``max_steps``.

        Memory is bounded: once the batches double, the oldest join the warm-up and the rest are thinned.
        """
        batches: list[DrawBatch] = []
        thin, new_count, chain_count = 1, MIN_BATCH_COUNT, len(self.chains.seeds)
        while True:
            self.chains.extend_progress_bar(new_count * BUFFER_SIZE * thin)
            batches += [self.chains.run(BUFFER_SIZE, thin) for _ in range(new_count)]
            checks, new_count = self._check_tasks(batches, BUFFER_SIZE * thin), 2
            self.chains.progress_bar.set_postfix_str(
                "R-hat {:.3f}, ESS {:.0f}".format(*get_worst_statistics(checks))
            )
            is_capped = self.chains.step_count >= max_steps
            if is_capped or is_converged(checks, chain_count):
                result, new_count = self._assemble_result(batches, checks, thin), 4
                if is_capped or is_converged(result.checks, chain_count):
                    return result
            if len(batches) >= 2 * MIN_BATCH_COUNT:
                recent = batches[-(2 * MIN_BATCH_COUNT - 4) :]
                batches = list(map(_merge_batches, recent[::2], recent[1::2], strict=True))
                thin, new_count = 2 * thin, 2

    def _check_tasks(self, batches: list[DrawBatch], length: int) -> dict[str, np.ndarray]:
        parts = []
        for tasks in np.array_split(self.task_index, len(self.task_index) // 256 + 1):  # To bound the copies.
            means = np.stack([batch.mean[:, tasks] for batch in batches], axis=1, dtype=float)
            variances = np.stack([batch.variance[:, tasks] for batch in batches], axis=1, dtype=float)
            parts.append(compute_batch_diagnostics(means, variances, length))
        rhat, ess = np.concatenate(parts, axis=1)
        checks = {"rhat_coef": rhat[:, :-1], "ess_coef": ess[:, :-1]}
        if any((batch.mean[..., -1] != 1).any() for batch in batches):  # A family without noise streams 1.
            # A small task visits the noise prior's tails rarely, for tens of sweeps. Among thousands of tasks
            # the worst of those visits would set the run's length, though no kept draw depends on them.
            sampled = select_traced(len(rhat), 256)
            checks |= {"rhat_task_noise": rhat[sampled, -1], "ess_task_noise": ess[sampled, -1]}
        return checks

    def _assemble_result(
        self, batches: list[DrawBatch], checks: dict[str, np.ndarray], thin: int
    ) -> Collected:
        draws = self.chains.unflatten_draws(np.concatenate([batch.draws for batch in batches], axis=1))
        traces = self.probes.compute_traces(draws) | {
            name: draws.pop(name) for name in [*draws] if name.startswith("traced_")
        }
        # The paper's structure fixes a new task's mean, and a family without noise fixes sigma.
        traces = {
            name: trace for name, trace in traces.items() if name.startswith("traced_") or np.ptp(trace) != 0
        }
        checks = dict(checks)
        for name, trace in traces.items():
            checks[f"rhat_{name}"], checks[f"ess_{name}"] = compute_rank_diagnostics(trace)
            checks[f"ess_tail_{name}"] = compute_tail_ess(trace)
        totals = jax.tree.map(
            lambda *values: np.sum(values, axis=(0, 1)), *(batch.counts for batch in batches)
        )
        for name, counts in totals.items():
            checks |= {f"{kind}_{name}": rate for kind, rate in counts.compute_rates().items()}
        return Collected(draws, traces, checks, thin)


def _merge_batches(first: DrawBatch, second: DrawBatch) -> DrawBatch:
    draws = np.concatenate([first.draws[:, 1::2], second.draws[:, 1::2]], axis=1)
    variance = (first.variance + second.variance) / 2 + ((first.mean - second.mean) / 2) ** 2
    return DrawBatch(
        draws, (first.mean + second.mean) / 2, variance, jax.tree.map(np.add, first.counts, second.counts)
    )
