"""Warm up the structured sampler. This also selects the maximum rank, and whether there are gates."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayes_metatensor.data import TaskData
from bayes_metatensor.inference.chains import Chains
from bayes_metatensor.inference.convergence import (
    MIN_EXPLAINED_VARIANCE_RATIO,
    compute_explained_variance_ratios,
)
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.inference.warmup.score_scales import initialize_score_scales, rotate_components
from bayes_metatensor.models.priors import Priors

MAX_RANKS = (6, 12, 24)


def disable_unidentified_factors(
    tasks: TaskData, rank: int | None, priors: Priors
) -> tuple[int | None, Priors]:
    """A rank and priors that shrink every component to zero, if there are under 12 rows a feature.

    No direction can be learned there, and a component would only mix slowly among many.
    """
    if rank or priors.gated or tasks.count.sum() >= 12 * tasks.x.shape[1]:
        return rank, priors
    return 1, replace(priors, factors=priors.factors / 1000, gated=False)


def select_rank(
    start_chains: Callable[[int], Chains], tasks: TaskData, rank: int | None, sweep_count: int
) -> Chains:
    """Run a quarter of ``sweep_count`` without gates, on the chains that ``start_chains`` makes for a rank.

    Unless ``rank`` is given, this restarts at a higher maximum while even the weakest component is in use.
    """
    d1 = tasks.x.shape[1]
    # With under 5 rows a loading, a component only fits noise, and mixes very slowly.
    limit = min(rank or max(int(tasks.count.sum()) // (5 * d1), 1), d1)
    for max_rank in [rank] if rank else MAX_RANKS:
        chains = start_chains(min(max_rank, limit))
        last = chains.unflatten_draws(chains.run(max(sweep_count // 4, 1)).draws[:, -10:])
        draws = {name: np.concatenate(value) for name, value in last.items()}
        weakest = np.median(compute_explained_variance_ratios(draws, tasks)[:, -1])
        if max_rank >= limit or weakest < MIN_EXPLAINED_VARIANCE_RATIO:
            break
    return chains


def select_gates(
    chains: Chains,
    data: SweepData,
    candidates: np.ndarray,
    sweep_count: int,
    is_required: bool,
    round_count: int = 5,
) -> bool:
    """Advance the chains to about ``sweep_count`` sweeps, and return whether they are then gated.

    For half of the sweeps each chain repeatedly searches for better gates, under a baseline sd that the
    paper's structure anneals to zero. The rest are plain sweeps.
    """
    has_rows, is_gated = data.count > 0, data.may_gate
    if is_gated:
        results = [
            initialize_score_scales(rotate_components(state, has_rows), data.y, has_rows, candidates)
            for state in chains.states
        ]
        is_gated = bool(
            not data.is_full or is_required or np.median([evidence for _, evidence in results]) > 0
        )
    if is_gated:
        chains.states = [state for state, _ in results]
        for remaining in reversed(range(round_count)):
            chains.run(max(sweep_count // (2 * round_count), 1))
            chains.states = [
                initialize_score_scales(s, data.y, has_rows, candidates)[0] for s in chains.states
            ]
            if not data.is_full:
                chains.states = [
                    s.replace_sites(nu=s.scores.nu * remaining / round_count) for s in chains.states
                ]
    chains.run(max(sweep_count - chains.step_count, 1))
    return is_gated
