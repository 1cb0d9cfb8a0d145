"""Chains of the structured sampler on arrays, for timing and for calibration."""

import time
import timeit

import jax
import numpy as np
from cases import encode_case
from tqdm.auto import tqdm

from bayes_metatensor.estimators.moments import moment_factors
from bayes_metatensor.inference.chains import Chains
from bayes_metatensor.inference.layout import lay_out_tasks
from bayes_metatensor.inference.sample import create_gibbs_kernel
from bayes_metatensor.inference.warmup.initial_state import estimate_starting_point, initialize_state
from bayes_metatensor.inference.warmup.schedule import select_gates
from bayes_metatensor.models import Observations, Priors


def warm_up_chain(observations, rank, is_full, priors, sweep_count, seed=0):
    """One chain after the usual warm-up, which traces the first coefficient of the first task."""
    rng, (data, task_index) = np.random.default_rng(seed), lay_out_tasks(observations, is_full, priors)
    tasks = observations.approximate_as_gaussian()
    A1, A2 = moment_factors(tasks.x, tasks.y, tasks.task, tasks.r)
    state = initialize_state(
        data, estimate_starting_point(tasks, task_index, data, A1, rank), rng.standard_normal
    )
    kernel, seeds = (
        create_gibbs_kernel(observations.likelihood.parameter_names),
        rng.integers(2**32, size=(1, 2), dtype=np.uint32),
    )
    device_data = data.put_on_device(None), np.zeros(1, int)
    chain = Chains(kernel, device_data, [state], seeds, 10**6, tqdm(disable=True), None)
    chain.run(sweep_count // 4)
    select_gates(chain, data, A2, sweep_count, bool(priors.gated))
    return chain


def create_sweep_timer(rows, roles, rank=6, is_gated=False):
    """A function that advances a warm chain, and returns the CPU seconds of a sweep on all threads."""
    batch, _, likelihood = encode_case(rows, roles)
    observations = Observations.from_tasks(batch.group_by_task(), likelihood)
    count, rank = int(np.clip(5e6 // observations.x.size, 8, 200)), min(rank, observations.x.shape[1])
    with jax.enable_x64(True):
        chain = warm_up_chain(observations, rank, True, Priors(gated=is_gated), 12)
    return lambda: timeit.timeit(lambda: chain.run(1, count), timer=time.process_time, number=1) / count
