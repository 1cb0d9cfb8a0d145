"""Agreement with plain non-centred NumPyro NUTS on the same model, and the least ESS a CPU second of each.

    taskset -c 0 python benchmarks/versus_nuts.py lenk schools shifted bernoulli groups

One core, because idle XLA threads spin and would be charged to both. Each sampler runs one chain, timed with
warm-up and without compilation, and is scored by ArviZ's bulk ESS on the same quantities.
"""

import argparse
import time
import warnings
from functools import partial

import jax
import numpy as np
from cases import encode_case, load_case
from numpyro.infer import NUTS, init_to_median

from bayes_metatensor.data import compress_tasks
from bayes_metatensor.inference import non_centred, sample_posterior
from bayes_metatensor.inference.convergence import Probes, compute_rank_diagnostics
from bayes_metatensor.inference.monitoring import observe_sites
from bayes_metatensor.models import Observations, full_model

CHUNK_SIZE = 5  # Steps a call. XLA's memory grows throughout a long one.


def run_nuts(observations, tasks, posterior, warmup, draw_count):
    """The monitored traces, the CPU seconds, and the gradients a draw."""
    model = partial(full_model, observations, posterior.info["rank"], posterior.priors)
    kernel = NUTS(non_centred(model), init_strategy=init_to_median)
    state = kernel.init(jax.random.key(0), warmup, model_args=(), model_kwargs={})

    def take_step(state, _):
        state = kernel.sample(state, (), {})
        sites = kernel.postprocess_fn((), {})(state.z)
        kept = observe_sites(sites, observations.likelihood.parameter_names, posterior.checks["traced"])[0]
        return state, (kept, state.num_steps)

    advance = jax.jit(partial(jax.lax.scan, take_step, length=CHUNK_SIZE)).lower(state).compile()
    start, parts = time.process_time(), []
    for _ in range((warmup + draw_count) // CHUNK_SIZE):
        state, part = advance(state)
        parts.append(jax.device_get(part))
    seconds = time.process_time() - start
    draws, step_counts = jax.tree.map(lambda *values: np.concatenate(values)[None, warmup:], *parts)
    return draws | Probes.from_tasks(tasks).compute_traces(draws), seconds, step_counts.mean()


def summarize_traces(traces, names):
    """Each quantity's mean, the Monte Carlo variance of that mean, and its ESS."""
    values = np.dstack([np.atleast_3d(traces[name]) for name in names])
    ess = compute_rank_diagnostics(values)[1]
    return values.mean(axis=(0, 1)), values.var(axis=(0, 1)) / ess, ess


def compare_case(case, warmup, draw_count):
    batch, encoder, likelihood = encode_case(*load_case(case))
    tasks, resolution = batch.group_by_task(), encoder.response_resolution
    sample = partial(
        sample_posterior, tasks, likelihood=likelihood, resolution=resolution, chains=1, progress=False
    )
    sample(draws=4)
    start, posterior = time.process_time(), sample(draws=3000)
    seconds = time.process_time() - start
    rows = compress_tasks(batch.x, batch.r, batch.task, batch.y, batch.row_data, keep_rows=True)
    with jax.enable_x64(True):
        observations = Observations.from_tasks(rows, likelihood, resolution)
        traces, nuts_seconds, step_count = run_nuts(observations, tasks, posterior, warmup, draw_count)
    gibbs, nuts = (summarize_traces(values, posterior.traces) for values in (posterior.traces, traces))
    z, ess, nuts_ess = (gibbs[0] - nuts[0]) / np.sqrt(gibbs[1] + nuts[1]), gibbs[2].min(), nuts[2].min()
    print(
        f"{case}: Gibbs ESS {ess:.0f} in {seconds:.1f} s; NUTS ESS {nuts_ess:.0f} in {nuts_seconds:.0f} s "
        f"({step_count:.0f} gradients a draw); ratio {ess / seconds / (nuts_ess / nuts_seconds):.0f}; "
        f"{len(z)} means differ by {np.sqrt(np.mean(z**2)):.2f} standard errors (RMS), "
        f"at most {abs(z).max():.1f}",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--warmup", type=int, default=300)
    parser.add_argument("--draws", type=int, default=700)
    arguments = parser.parse_args()
    for name in arguments.cases:
        compare_case(name, arguments.warmup, arguments.draws)
