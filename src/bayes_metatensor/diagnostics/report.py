"""The convergence diagnostics of a fit's chains, and the recommended next step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_metatensor.data import Label
from bayes_metatensor.data.labels import format_count
from bayes_metatensor.diagnostics.rendering import Printable
from bayes_metatensor.inference.convergence import (
    MAX_RHAT,
    compute_min_ess,
    compute_rank_diagnostics,
    get_worst_statistics,
    is_converged,
)
from bayes_metatensor.inference.posterior import Posterior


class Check(NamedTuple):
    """The worst values among ``size`` monitored numbers of one kind. ``min_ess`` covers bulk and tails."""

    quantity: str
    size: int
    max_rhat: float
    min_ess: float


@dataclass(frozen=True, repr=False)
class Report(Printable):
    """What `Fit.diagnose` returns. It prints as text, and as HTML in a notebook.

    Attributes
    ----------
    ok
        Whether every R-hat is at most 1.01, every bulk and tail effective sample size (ESS) is at least
        ``required_ess``, and no step diverged. It judges the sampler; `Fit.check_residuals` judges the model.
    max_rhat, min_ess
        The worst of each.
    required_ess
        The ESS that this number of chains needs.
    components, rank
        The number of components in use, and the maximum rank.
    divergences
        NUTS's divergent steps after warm-up. The Gibbs sampler has none.
    checks
        The worst R-hat and ESS of each kind of quantity.
    acceptance_rates, exhaustion_rates
        By Gibbs block, the share of Metropolis proposals accepted, and of slice updates that reached their
        step limit.
    run
        The sampler and the length of the run, in words.
    notes
        Further warnings, if any.
    next_step
        The recommended action.
    """

    ok: bool
    max_rhat: float
    min_ess: float
    required_ess: int
    components: int
    rank: int
    divergences: int
    checks: tuple[Check, ...]
    acceptance_rates: dict[str, float]
    exhaustion_rates: dict[str, float]
    run: str
    notes: tuple[str, ...]
    next_step: str

    def _get_parts(self) -> list[str | pd.DataFrame]:
        headline = (
            f"{'Converged' if self.ok else 'NOT converged'}: worst R-hat {self.max_rhat:.3f} (limit "
            f"{MAX_RHAT}), least ESS {self.min_ess:,.0f} (needs {self.required_ess:,})"
            + (f", {format_count(self.divergences, 'divergence')}." if self.divergences else ".")
        )
        rows = [(c.quantity, f"{c.size:,}", f"{c.max_rhat:.3f}", f"{c.min_ess:,.0f}") for c in self.checks]
        exhausted = {block: rate for block, rate in self.exhaustion_rates.items() if rate >= 0.0005}
        rates = {"Acceptance rates": self.acceptance_rates, "Exhausted slice updates": exhausted}
        return [
            headline,
            self.run,
            pd.DataFrame(rows, columns=["quantity", "number", "R-hat", "ESS"]),
            *(
                f"{title}: {', '.join(f'{block} {rate:.1%}' for block, rate in by_block.items())}."
                for title, by_block in rates.items()
                if by_block
            ),
            *(f"Note: {note}" for note in self.notes),
            f"Next: {self.next_step}",
        ]


def diagnose(posterior: Posterior, ids: Sequence[Label] = (), features: Sequence[str] = ()) -> Report:
    """Report the sampler's recorded statistics. ``ids`` and ``features`` name the worst coefficient."""
    checks, info = posterior.checks, posterior.info
    chain_count, draw_count, d1, rank = posterior.draws["A1"].shape
    components, divergences = int(info["components"]), int(np.sum(posterior.stats.get("diverging", 0)))
    ok = is_converged(checks, chain_count) and not divergences
    run = (
        f"{info['method']}, {format_count(chain_count, 'chain')} of {format_count(draw_count, 'draw')}. "
        f"Components in use: {components} of {rank}, {'gated' if info['gated'] else 'not gated'} by the task "
        "features."
    )

    notes = []
    if len(ids) and not checks["rhat_coef"].max() <= MAX_RHAT:
        task, feature = divmod(int(checks["rhat_coef"].argmax()), d1)
        notes.append(f"the worst coefficient is that of {features[feature]!r} in task {ids[task]!r}.")
    if is_rank_saturated := components == rank < d1:
        notes.append(
            "every component is in use, so the maximum rank may be too low. Try "
            f"MetaTensor(..., rank={min(2 * rank, d1)}), and keep it if more components come into use."
        )
    if chain_count == 1:
        notes.append("one chain cannot detect another mode. The default is chains=4.")
    if ok:
        next_step = "the draws are ready to use. This judges the sampler; check_residuals() judges the model."
    elif divergences:
        next_step = (
            f"NUTS diverged in {divergences:,} of {chain_count * draw_count:,} draws, so it may have missed "
            "part of the posterior. Fit again with a longer warmup=, or with method='gibbs'."
        )
    else:
        next_step = _recommend_action(posterior, is_rank_saturated)
    return Report(
        ok,
        *get_worst_statistics(checks),
        compute_min_ess(chain_count),
        components,
        rank,
        divergences,
        _summarize_checks(checks),
        _get_block_rates(checks, "acceptance_"),
        _get_block_rates(checks, "exhausted_"),
        run,
        tuple(notes),
        next_step,
    )


def _summarize_checks(checks: Mapping[str, np.ndarray]) -> tuple[Check, ...]:
    descriptions = {
        "sigma": "noise level",
        "task_noise": "tasks' noise",
        "coef": "each task's coefficients",
        "traced_coef": "traced coefficients",
        "new_mean": "a new task's mean",
        "new_spread": "a new task's sd",
    }
    summaries = []
    for name in sorted(key.removeprefix("rhat_") for key in checks if key.startswith("rhat_")):
        own = {
            key: checks[key] for key in (f"rhat_{name}", f"ess_{name}", f"ess_tail_{name}") if key in checks
        }
        size = own[f"rhat_{name}"].size
        summaries.append(
            Check(descriptions.get(name, name.removeprefix("traced_")), size, *get_worst_statistics(own))
        )
    return tuple(summaries)


def _get_block_rates(checks: Mapping[str, np.ndarray], prefix: str) -> dict[str, float]:
    return {k.removeprefix(prefix): float(np.mean(checks[k])) for k in sorted(checks) if k.startswith(prefix)}


def _recommend_action(posterior: Posterior, is_rank_saturated: bool) -> str:
    """The remedy for a failed R-hat or ESS. With too low a rank, chains can find different components."""
    info, (rhat, ess) = posterior.info, get_worst_statistics(posterior.checks)
    if (chain := _find_outlier_chain(posterior)) is not None:
        return (
            f"each chain is stationary, but they disagree, chain {chain} the most. More draws are unlikely "
            f"to help. Refit with warmup={max(4 * int(info['warmup']), 1000)}, with init='regression', or "
            f"with a {'higher' if is_rank_saturated else 'lower'} rank."
        )
    if not info["adaptive"]:
        return "the run is too short. Omit draws= and warmup=, and it continues until it converges."
    # ESS grows, and R-hat's excess over 1 falls, about in proportion to the length of the run.
    required_ess = compute_min_ess(len(posterior.draws["sigma"]))
    factor = np.nanmax([1.5, required_ess / ess, (rhat - 1) / (MAX_RHAT - 1)])
    draws = np.ceil(factor * int(info["sweeps"]) / 1000) * 1000
    return f"the run reached its sweep limit. Fit again with draws={draws:.0f}, or with fewer features."


def _find_outlier_chain(posterior: Posterior) -> int | None:
    """The chain furthest from the others in the worst trace, if the chains are in different modes.

    That is taken to hold if R-hat is at least 1.2 among the chains, and at most 1.1 within each.
    """
    if not posterior.traces:
        return None
    name = max(posterior.traces, key=lambda name: np.nan_to_num(posterior.checks[f"rhat_{name}"]).max())
    rhat, trace = np.nan_to_num(posterior.checks[f"rhat_{name}"]), posterior.traces[name]
    trace = trace.reshape(*trace.shape[:2], -1)[..., rhat.argmax()]
    if rhat.max() < 1.2 or trace.shape[1] < 100 or compute_rank_diagnostics(trace.T[None])[0].max() > 1.1:
        return None
    means = trace.mean(axis=1)
    return int(np.abs(means - np.median(means)).argmax())
