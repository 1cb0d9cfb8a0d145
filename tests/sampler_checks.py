"""Checks that any sweep must pass: the conformance suite of `GibbsBlock`, and Geweke's test."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from bayes_metatensor.families.discrete import MAX_COUNT
from bayes_metatensor.inference.blocks.base import StepCounts
from bayes_metatensor.inference.blocks.regression import (
    compute_explained,
    compute_loading_sd,
    compute_score_prior,
    get_loadings,
)
from bayes_metatensor.inference.layout import lay_out_tasks
from bayes_metatensor.inference.randomness import RandomPool
from bayes_metatensor.inference.sweep import create_workspace, get_model_sites, run_sweep, set_model_sites
from bayes_metatensor.inference.warmup.initial_state import estimate_starting_point, initialize_state
from bayes_metatensor.models import Priors, full_model, paper_model
from bayes_metatensor.models.task_prior import NOISE_COMPONENTS
from bayes_metatensor.models.tensor import observe_rows

MAX_Z_SCORE = 4.5


def create_chain(observations, rank=2, is_full=True, priors=None, seed=0):
    """The sweep's data, and an initial state."""
    data, task_index = lay_out_tasks(observations, is_full, priors or Priors())
    A1 = np.eye(observations.x.shape[1])
    start = estimate_starting_point(observations.approximate_as_gaussian(), task_index, data, A1, rank)
    return data, initialize_state(data, start, np.random.default_rng(seed).standard_normal)


def assert_blocks_conform(observations, is_full=True):
    """Each block is a constant, consumes the draws that it declares, and keeps the state's types."""
    data, state = create_chain(observations, is_full=is_full)
    blocks = create_chain(observations._replace(y=2 * observations.y), is_full=is_full)[0].blocks
    assert blocks == data.blocks and hash(blocks) == hash(data.blocks)
    assert len({block.name for block in blocks}) == len(blocks)

    def get_types(state):
        return jax.tree.map(lambda a: (a.shape, a.dtype), tuple(state[:-1]))

    def apply_blocks(state, data):
        expected_types, state = get_types(state), state._replace(workspace=create_workspace(data))
        for block in blocks:
            declared = block.count_draws(state, data)
            rng = RandomPool(jnp.zeros(declared.normals), jnp.zeros(declared.uniforms))
            state, counts = block.update(rng, state, data)
            assert rng.consumed == declared, block.name
            assert get_types(state) == expected_types, block.name
            assert counts is None or isinstance(counts, StepCounts), block.name

    with jax.enable_x64(True):
        jax.eval_shape(apply_blocks, state, data)


def sample_prior_state(observations, data, state, priors, key):
    """``state`` with every site drawn from the NumPyro model, and the mixture indicators given those."""
    model_key, component_key = jax.random.split(key)
    model = partial(
        full_model if data.is_full else paper_model,
        observations._replace(r=None),
        len(state.scores.m),
        priors,
    )
    trace = handlers.trace(handlers.seed(model, model_key)).get_trace()
    sites = {name: site["value"] for name, site in trace.items()}
    sites.setdefault("noise", jnp.full(len(data.y), jnp.exp(sites.get("log_noise", 0.0))))
    state = set_model_sites(state, data, sites).replace_sites(is_gated=priors.gated)
    if not data.is_full:
        return state.replace_sites(nu=0 * state.scores.nu)
    if data.has_task_noise:
        log_joint = trace["noise"]["fn"].base_dist.component_log_probs(sites["noise"])
        assert log_joint.shape[1] == len(NOISE_COMPONENTS.weight)
        state = state.replace_sites(noise_component=jax.random.categorical(component_key, log_joint))
    return state


def simulate_rows(observations, data, state, key):
    """``data`` with new responses from the NumPyro model, for a sweep that reads ``data.rows``."""
    model = handlers.substitute(handlers.seed(observe_rows, key), state.extensions)
    trace = handlers.trace(model).get_trace(
        observations._replace(r=None), state.coefficients.beta, state.noise.noise
    )
    index = jnp.flatnonzero(data.rows.mask, size=len(observations.task))
    return replace(data, rows=replace(data.rows, r=data.rows.r.at[index].set(1.0 * trace["R"]["value"])))


def compute_statistics(state, data, names):
    """Bounded functions of the sites, of each level's standardised values, and of the residuals."""
    scores, (gate, variance) = state.scores, compute_score_prior(state, data)
    tensor_sites = state._replace(extensions={})
    values = get_model_sites(tensor_sites, data) | {name: state.extensions[name] for name in names}
    values |= {
        "loadings": get_loadings(state) / compute_loading_sd(state, data),
        "scores": (scores.c.T - scores.m[:, None] * gate) / jnp.sqrt(variance),
        "gates": scores.A2 / scores.A2_scale,
        "A1_column_ratios": state.factors.A1_columns / state.factors.A1_scale,
        "W_column_ratios": state.effects.W_columns / state.effects.W_scale,
        "gamma_ratios": state.noise.gamma / state.noise.gamma_scale,
        "noise_ratios": state.noise.noise / jnp.exp(state.noise.log_noise),
    }
    if data.is_full:
        u = state.coefficients.beta - compute_explained(state, data)
        values["row_ratios"] = state.effects.W_rows / state.factors.A1_rows[1:]
        values["u"] = u / state.tau
    if data.rows is None:
        squares = data.likelihood.subtract_fitted(state.coefficients.beta).sum_squares()
        values["residuals"] = (squares + data.rss) / state.noise.noise
    statistics = {}
    for name, value in values.items():
        bounded = jnp.ravel(jnp.arctan(jnp.log(jnp.abs(value * 1.0) + 1e-9) / 2))
        if bounded.size:
            statistics |= {name: jnp.append(bounded, bounded.mean()), f"{name}^2": jnp.mean(bounded**2)[None]}
    return statistics


def run_geweke_test(
    observations, data, state, gates=(False,), simulate_data=None, replicate_count=1500, sweep_count=8
):
    """For each value of ``Priors.gated``, the largest z-score of a change in the statistics, and its name.

    A chain starts from the prior at its defaults, and alternates ``simulate_data(data, state, key)`` with a
    sweep, which must leave the joint distribution invariant. Replicates are independent, so the standard
    errors are exact however slowly a chain mixes. ``observations`` must be sorted by task, and have a number
    of tasks that needs no padding, such as at most 16.
    """
    simulate_data = simulate_data or partial(simulate_rows, observations)
    names = observations.likelihood.parameter_names

    def run_replicate(arguments):
        def take_step(state, key):
            data_key, sweep_key = jax.random.split(key)
            current = simulate_data(data, state, data_key)
            new = run_sweep(state, current, sweep_key)[0]
            if current.rows is not None:  # Data past the size limit get the identity, which is invariant too.
                new = jax.tree.map(partial(jnp.where, current.rows.r.max() > MAX_COUNT), state, new)
            return new, jax.tree.map(
                jnp.subtract, *(compute_statistics(s, current, names) for s in (new, state))
            )

        changes = jax.lax.scan(take_step, arguments[0], jax.random.split(arguments[1], sweep_count))[1]
        return jax.tree.map(lambda a: a.sum(axis=0), changes)

    with jax.enable_x64(True):
        data, options = jax.tree.map(jnp.asarray, data), {"xla_backend_optimization_level": 1}
        run_replicates = jax.jit(partial(jax.lax.map, run_replicate), compiler_options=options)
        for is_gated in gates:
            keys = jax.random.split(jax.random.key(1), (2, replicate_count))
            sample_state = partial(sample_prior_state, observations, data, state, Priors(gated=is_gated))
            states = jax.jit(jax.vmap(sample_state), compiler_options=options)(keys[0])
            changes = jax.device_get(run_replicates((jax.device_get(states), keys[1])))
            z_scores = {
                name: np.abs(change.mean(axis=0) / (change.std(axis=0) + 1e-9)).max() * replicate_count**0.5
                for name, change in changes.items()
            }
            assert np.isfinite(list(z_scores.values())).all(), z_scores
            yield max((z_score, name) for name, z_score in z_scores.items())
