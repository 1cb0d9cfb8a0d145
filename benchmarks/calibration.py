"""Simulation-based calibration (Talts et al. 2018) of both structures, at the default priors.

    python benchmarks/calibration.py [DATA_SETS]

Each data set is drawn from the NumPyro model. The sampler starts and warms up as in a fit, and the rank of
each true value among its thinned draws should be uniform.
"""

import sys
from functools import partial

import jax
import numpy as np
from numpyro import handlers
from scipy import stats
from timing import warm_up_chain

from bayes_metatensor.inference.convergence import Probes
from bayes_metatensor.models import Observations, Priors, full_model, paper_model
from bayes_metatensor.models.parameters import get_shared_parameters

TASK_COUNT, ROW_COUNT, D1, D2, RANK, DRAW_COUNT, THIN = 12, 8, 3, 2, 2, 19, 25


def compute_quantities(draws, probes):
    traces = probes.compute_traces(draws)
    quantities = {
        "sigma": traces["sigma"],
        "coefficient": draws["traced_coef"][..., 0],
        "new task's sd": traces["new_spread"][..., 0],
    }
    if np.isinf(draws["eta"]).all():
        return quantities
    return quantities | {
        "new task's mean": traces["new_mean"][..., 0],
        "eta": draws["eta"],
        "delta": draws["delta"][..., 0],
    }


def calibrate_structure(is_full, data_set_count):
    rng, task = np.random.default_rng(0), np.repeat(np.arange(TASK_COUNT), ROW_COUNT)
    x, y = (
        np.column_stack([np.ones(n), rng.normal(size=(n, d - 1))])
        for n, d in ((len(task), D1), (TASK_COUNT, D2))
    )
    data, probes, priors = Observations(x, y, task), Probes(x[:1], y[:1]), Priors(gated=True)

    @jax.jit
    def simulate(key):
        model = handlers.seed(partial(full_model if is_full else paper_model, data, RANK, priors), key)
        sites = {name: site["value"] for name, site in handlers.trace(model).get_trace().items()}
        truth = get_shared_parameters(sites) | {"traced_coef": sites["beta"][0]}
        return sites["R"], jax.tree.map(lambda value: value[None, None], truth)

    ranks = []
    for seed in range(data_set_count):
        r, truth = jax.device_get(simulate(jax.random.key(seed)))
        chain = warm_up_chain(data._replace(r=r), RANK, is_full, priors, 200, seed)
        draws = chain.unflatten_draws(chain.run(DRAW_COUNT, THIN).draws)
        sampled, true = compute_quantities(draws, probes), compute_quantities(truth, probes)
        ranks.append([np.sum(sampled[name] < true[name]) for name in sampled])
    for name, rank in zip(sampled, np.transpose(ranks), strict=True):
        p_value = stats.chisquare(np.bincount(rank // 2, minlength=10)).pvalue
        inside = np.mean((rank > 0) & (rank < DRAW_COUNT))
        print(
            f"{'full' if is_full else 'paper':6}{name:16} p = {p_value:.3f}, 90% coverage {inside:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    with jax.enable_x64(True):
        for structure in (True, False):
            calibrate_structure(structure, int(sys.argv[1]) if sys.argv[1:] else 500)
