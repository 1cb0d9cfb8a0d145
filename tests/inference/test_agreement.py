"""The structured sampler against NUTS, and as a kernel of NumPyro's MCMC."""

import jax
import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpyro.infer import MCMC

from bayes_metatensor.data import compress_tasks
from bayes_metatensor.inference import StructuredGibbs, sample_posterior
from bayes_metatensor.models import Observations, paper_model

pytestmark = pytest.mark.filterwarnings("ignore::bayes_metatensor.ConvergenceWarning")


def simulate_problem():
    rng = np.random.default_rng(3)
    task = np.repeat(np.arange(12), rng.integers(4, 8, 12))
    x, y = (np.column_stack([np.ones(n), rng.normal(size=(n, d))]) for n, d in ((len(task), 2), (12, 1)))
    beta = np.outer((0.6 + 0.3 * y[:, 1]) * rng.normal(size=12), [0.3, 0.4, -0.2])
    return x, y, task, np.vecdot(x, beta[task]) + 0.7 * rng.normal(size=len(task))


def assert_agree(first, second):
    """Means and deviations within 4.5 Monte Carlo standard errors, which are far below an sd."""
    centre, sd = first.mean(axis=(0, 1)), first.std(axis=(0, 1))
    for function in (lambda z: np.tanh(z / 2), lambda z: np.abs(np.tanh(z / 2))):
        a, b = function((first - centre) / sd), function((second - centre) / sd)
        error = np.hypot(*(array_stats.mcse(v, chain_axis=0, draw_axis=1) for v in (a, b)))
        assert error.max() < 0.04
        assert (np.abs(a.mean(axis=(0, 1)) - b.mean(axis=(0, 1))) < 4.5 * error).all()


def sample_problem(**options):
    x, y, task, r = simulate_problem()
    return sample_posterior(compress_tasks(x, r, task, y), rank=2, chains=2, progress=False, **options)


def test_gibbs_and_nuts_agree_at_the_default_priors():
    gibbs, nuts = sample_problem(draws=3000), sample_problem(method="nuts", warmup=300, draws=1000)
    assert nuts.stats["diverging"].shape == (2, 1000) and gibbs.traces.keys() == nuts.traces.keys()
    for name, trace in gibbs.traces.items():
        assert_agree(trace, nuts.traces[name])


def test_the_sweep_is_a_numpyro_kernel_that_reads_each_runs_data():
    options = dict(num_warmup=300, num_samples=3000, progress_bar=False, jit_model_args=True)
    mcmc, data = MCMC(StructuredGibbs(paper_model), **options), Observations(*simulate_problem())
    with pytest.raises(RuntimeError, match="float64"):
        mcmc.run(jax.random.key(0), data, 2)
    with jax.enable_x64(True):
        for responses in (data.r / 10, data.r):
            mcmc.run(jax.random.key(0), data._replace(r=responses), rank=2)
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    reference = sample_problem(structure="paper", draws=3000).traces
    assert_agree(reference["sigma"], draws["sigma"])
    assert_agree(reference["traced_coef"], draws["beta"].reshape(1, 3000, -1))
