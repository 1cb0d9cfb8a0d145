"""Sample the posterior of a set of tasks."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from bayes_metatensor.data import TaskData
from bayes_metatensor.estimators.arrays import ConvergenceWarning
from bayes_metatensor.estimators.moments import moment_factors
from bayes_metatensor.inference import convergence
from bayes_metatensor.inference.chains import Chains, Kernel
from bayes_metatensor.inference.collection import Collector
from bayes_metatensor.inference.hardware import create_task_mesh, put_on_device, select_device
from bayes_metatensor.inference.layout import lay_out_tasks
from bayes_metatensor.inference.monitoring import observe_sites, select_traced
from bayes_metatensor.inference.nuts import NUTS_STATISTICS, convert_state_to_sites, create_nuts_kernel
from bayes_metatensor.inference.posterior import Posterior
from bayes_metatensor.inference.sweep import get_model_sites, run_sweep
from bayes_metatensor.inference.warmup.initial_state import estimate_starting_point, initialize_state
from bayes_metatensor.inference.warmup.schedule import disable_unidentified_factors, select_gates, select_rank
from bayes_metatensor.models.observations import Likelihood, Observations, compute_noise_floor
from bayes_metatensor.models.priors import Priors
from bayes_metatensor.models.tensor import full_model, paper_model
from bayes_metatensor.threads import limit_blas_threads

DEFAULT_WARMUP = {"gibbs": 300, "nuts": 500}


def sample_posterior(
    tasks: TaskData,
    *,
    likelihood: Likelihood = Likelihood(),
    resolution: float = 0.0,
    method: str = "gibbs",
    structure: str = "full",
    rank: int | None = None,
    priors: Priors = Priors(),
    chains: int = 4,
    warmup: int | None = None,
    draws: int | None = None,
    seed: int = 0,
    init: tuple[np.ndarray, ...] | None = None,
    progress: bool = True,
    numpyro_model: Callable[..., None] | None = None,
    devices: Sequence[Any] | None = None,
) -> Posterior:
    """Run the chains. The options are those of `MetaTensor` and its ``fit``, in standardised units.

    ``init`` holds estimates of ``A1`` and ``A2``. By default they are Algorithm 2's, on the stored rows.
    """
    d1, is_full = tasks.x.shape[1], structure == "full"
    if is_full:
        rank, priors = disable_unidentified_factors(tasks, rank, priors)
    observations = Observations.from_tasks(tasks, likelihood, resolution)
    gaussian = observations.approximate_as_gaussian()
    A1, A2 = init or moment_factors(gaussian.x, gaussian.y, gaussian.task, gaussian.r)
    with select_device(tasks.x.size, devices):
        data, task_index = lay_out_tasks(observations, is_full, priors, len(devices or [None]))
    work = sum(group.size for group in data.likelihood.members) + (data.rows.x.size if data.rows else 0)
    rng, mesh = np.random.default_rng(seed), create_task_mesh(devices)
    seeds = rng.integers(2**32, size=(chains, 2), dtype=np.uint32)
    traced = select_traced(len(tasks) * d1)
    warmup = DEFAULT_WARMUP[method] if warmup is None else warmup
    sweep_count = warmup if method == "gibbs" else DEFAULT_WARMUP["gibbs"]
    bar = tqdm(total=chains * sweep_count, desc=method, unit=" steps", disable=not progress)

    def start_chains(rank: int) -> Chains:
        start = estimate_starting_point(gaussian, task_index, data, A1, rank)
        states = [initialize_state(data, start, rng.standard_normal) for _ in seeds]
        bar.reset()
        # A call's work space alone costs about a sweep, and a call cannot be interrupted.
        sweeps_per_call = max(int(1.5e8 // work), 16)
        kernel = create_gibbs_kernel(likelihood.parameter_names)
        return Chains(kernel, device_data, states, seeds, sweeps_per_call, bar, mesh)

    with jax.enable_x64(True), select_device(tasks.x.size, devices), limit_blas_threads(), bar:
        device_data = (
            data.put_on_device(mesh),
            put_on_device(task_index[traced // d1] * d1 + traced % d1, mesh),
        )
        run = select_rank(start_chains, tasks, rank, sweep_count)
        is_gated = select_gates(run, data, A2, sweep_count, bool(priors.gated))
        rank, priors = len(run.states[0].scores.m), replace(priors, gated=is_gated)
        if method == "nuts":
            model = partial(
                numpyro_model or (full_model if is_full else paper_model),
                observations,
                rank=rank,
                priors=priors,
            )
            sites = [convert_state_to_sites(state, data, task_index) for state in run.states]
            observe = partial(observe_sites, parameter_names=likelihood.parameter_names, traced=traced)
            kernel, states = create_nuts_kernel(model, sites, seeds, warmup, observe)
            bar.reset(chains * warmup)
            run, task_index = Chains(kernel, None, states, seeds, 1, bar, None), np.arange(len(tasks))
            run.run(max(warmup, 1))
        collector = Collector(run, convergence.Probes.from_tasks(tasks), task_index)
        kept, traces, checks, thin = (
            collector.collect_fixed(draws)
            if draws
            else collector.collect_until_converged(compute_max_steps(method, work))
        )

    stats = {name: kept.pop(name) for name in NUTS_STATISTICS if name in kept}
    thinned = {name: np.concatenate(value[:, :: value.shape[1] // 50 + 1]) for name, value in kept.items()}
    ratios = np.median(convergence.compute_explained_variance_ratios(thinned, tasks), axis=0)
    kept_steps = thin * kept["sigma"].shape[1]
    _warn_unless_converged(checks, chains, int(np.sum(stats.get("diverging", 0))))
    info = {
        "method": method,
        "structure": structure,
        "noise": likelihood.noise if is_full else "shared",
        "resolution": resolution,
        "noise_floor": compute_noise_floor(tasks),
        "custom_model": numpyro_model is not None,
        "gated": is_gated,
        "rank": rank,
        "components": int(np.sum(ratios >= convergence.MIN_EXPLAINED_VARIANCE_RATIO)),
        "warmup": run.step_count - kept_steps,
        "sweeps": kept_steps,
        "thin": thin,
        "adaptive": draws is None,
    }
    return Posterior(kept, traces, stats, checks | {"strength": ratios, "traced": traced}, info, priors)


def compute_max_steps(method: str, work: int) -> int:
    """The steps after which a chain stops unconverged, if a sweep reads ``work`` numbers."""
    return 4000 if method == "nuts" else int(np.clip(1e10 / work, 6000, 30000))


@cache
def create_gibbs_kernel(parameter_names: tuple[str, ...]) -> Kernel:
    """The sweep, on the data ``(SweepData, traced indices)``. It is cached, and so is its compiled code."""
    return Kernel(
        lambda state, data, key: run_sweep(state, data[0], key),
        lambda state, data: observe_sites(get_model_sites(state, data[0]), parameter_names, data[1]),
        cache_key=f"gibbs {parameter_names}",
    )


def _warn_unless_converged(checks: dict[str, np.ndarray], chain_count: int, divergence_count: int) -> None:
    if divergence_count or not convergence.is_converged(checks, chain_count):
        rhat, ess = convergence.get_worst_statistics(checks)
        divergences = f", {divergence_count:,} divergent transitions" if divergence_count else ""
        warnings.warn(
            f"The chains have not converged: R-hat {rhat:.3f}, ESS {ess:.0f}{divergences}. diagnose() gives "
            "the next step.",
            ConvergenceWarning,
            stacklevel=4,
        )
