"""The structured sweep as a kernel of ``numpyro.infer.MCMC``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from bayes_metatensor.estimators.moments import moment_factors
from bayes_metatensor.inference.layout import lay_out_tasks
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep import get_model_sites, run_sweep, set_model_sites
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.inference.warmup.initial_state import estimate_starting_point, initialize_state
from bayes_metatensor.models.observations import Observations
from bayes_metatensor.models.parameters import get_shared_parameters
from bayes_metatensor.models.priors import Priors
from bayes_metatensor.models.tensor import full_model, paper_model


class KernelState(NamedTuple):
    """One chain. It carries its data, because ``MCMC`` may reuse a compiled step for other arguments."""

    z: dict[str, Array]
    state: State
    data: SweepData
    task_index: Array
    checksum: Array
    rng_key: Array


class StructuredGibbs(MCMCKernel):
    """The default sampler's sweep, for `full_model` or `paper_model`.

    Run it in double precision, with the model's arguments: ``mcmc.run(key, data, rank)``. The draws are the
    shared parameters, ``beta`` and ``noise``. It has no warm-up phase of its own, so it does not search for
    gates as `MetaTensor.fit` does: with more than a few gated components, check that the chains agree.
    """

    def __init__(self, model: Callable[..., None] = full_model) -> None:
        if model not in (full_model, paper_model):
            raise ValueError("The sweep is derived for full_model and paper_model. Sample others with NUTS.")
        self.model = model

    @property
    def sample_field(self) -> str:
        return "z"

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> Any:
        """Start near Algorithm 2's estimate, or at any sites that ``init_params`` gives."""
        if jnp.result_type(float) != jnp.float64:
            raise RuntimeError("StructuredGibbs needs float64. Run it inside `with jax.enable_x64(True):`.")
        observations, rank, priors = _bind_arguments(*model_args, **model_kwargs)
        data, task_index = lay_out_tasks(observations, self.model is full_model, priors)
        tasks = observations.approximate_as_gaussian()
        A1 = moment_factors(tasks.x, tasks.y, tasks.task, tasks.r)[0]
        start, d2 = estimate_starting_point(tasks, task_index, data, A1, rank), data.y.shape[1]

        def start_chain(key: Array, sites: Any) -> KernelState:
            def sample_normal(shape: tuple[int, ...]) -> Array:
                nonlocal key
                key, subkey = jax.random.split(key)
                return jax.random.normal(subkey, shape)

            state = initialize_state(data, start, sample_normal)
            if data.may_gate:
                gates = (np.arange(d2) == 0)[:, None] + sample_normal((d2, rank)) / (3 * np.sqrt(d2))
                state = state.replace_sites(A2=gates, nu=state.scores.nu * data.is_full, is_gated=np.True_)
            state = set_model_sites(state, data, sites or {})
            state, chain_data, index = jax.tree.map(jnp.asarray, (state, data, task_index))
            draw = _collect_draw(state, chain_data, index, observations)
            return KernelState(draw, state, chain_data, index, _compute_checksum(observations), key)

        return (start_chain if is_prng_key(rng_key) else jax.vmap(start_chain))(rng_key, init_params)

    def sample(self, state: KernelState, model_args: Any, model_kwargs: Any) -> KernelState:
        """One sweep of one chain, or of each vectorised chain."""
        observations = _bind_arguments(*model_args, **model_kwargs)[0]
        is_current = jnp.allclose(state.checksum, _compute_checksum(observations), rtol=1e-10, atol=0)
        jax.lax.cond(is_current, lambda: None, lambda: jax.debug.callback(_raise_stale_state))

        def advance_chain(old: KernelState) -> KernelState:
            key, subkey = jax.random.split(old.rng_key)
            new = run_sweep(old.state, old.data, subkey)[0]
            return old._replace(
                z=_collect_draw(new, old.data, old.task_index, observations), state=new, rng_key=key
            )

        return (advance_chain if is_prng_key(state.rng_key) else jax.vmap(advance_chain))(state)


def _bind_arguments(
    data: Observations, rank: int, priors: Priors = Priors()
) -> tuple[Observations, int, Priors]:
    return data, rank, priors


def _collect_draw(
    state: State, data: SweepData, task_index: Array, observations: Observations
) -> dict[str, Array]:
    sites = get_model_sites(state, data)
    by_task = {name: sites[name][task_index] for name in ("beta", "noise")}
    return (
        get_shared_parameters(sites)
        | by_task
        | {name: sites[name] for name in observations.likelihood.parameter_names}
    )


def _compute_checksum(observations: Observations) -> Array:
    """A sum of non-negative terms that changes with the value or the position of any number."""
    values = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(observations)])
    return jnp.sum((values - jnp.arange(len(values)) % 7 - 0.5) ** 2)


def _raise_stale_state() -> None:
    raise ValueError(
        "StructuredGibbs was resumed from the state of a run on other data. Set "
        "mcmc.post_warmup_state = None before running it on new data."
    )
