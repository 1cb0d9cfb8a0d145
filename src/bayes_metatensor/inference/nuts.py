"""NumPyro's NUTS on the non-centred model, as a `Kernel`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import NUTS, init_to_value
from numpyro.infer.reparam import LocScaleReparam

from bayes_metatensor.inference.blocks.regression import compute_explained, compute_score_prior
from bayes_metatensor.inference.chains import Kernel
from bayes_metatensor.inference.state import State
from bayes_metatensor.inference.sweep import get_model_sites
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.sites import get_base_distribution

NUTS_STATISTICS = ("diverging", "energy", "num_steps", "accept_prob")


def non_centred(model: Callable[..., None]) -> Callable[..., None]:
    """The model with each latent normal variable written as its mean plus its sd times a standard one."""
    return handlers.reparam(model, lambda site: LocScaleReparam(0) if _is_latent_normal(site) else None)


def create_nuts_kernel(
    model: Callable[[], None],
    initial_sites: list[dict[str, Any]],
    seeds: np.ndarray,
    warmup: int,
    observe: Callable[[dict[str, Any]], tuple[dict[str, Any], Any]],
) -> tuple[Kernel, list[Any]]:
    """The kernel, which adapts over its first ``warmup`` steps, and each chain's state at its sites."""
    states = []
    for sites, seed in zip(initial_sites, seeds, strict=True):
        values = jax.jit(partial(_standardize_sites, model))(sites)
        # At NumPyro's default of 0.8, about 1% of the transitions diverge on the hierarchical scales.
        sampler = NUTS(
            non_centred(model), target_accept_prob=0.99, init_strategy=init_to_value(values=values)
        )
        states.append(sampler.init(jnp.asarray(seed), warmup, model_args=(), model_kwargs={}))
    constrain = sampler.postprocess_fn((), {})

    def observe_nuts(state: Any, _: None) -> tuple[dict[str, Any], Any]:
        kept, streamed = observe(constrain(state.z))
        return kept | {name: getattr(state, name) for name in NUTS_STATISTICS}, streamed

    return Kernel(lambda state, _, key: (sampler.sample(state, (), {}), {}), observe_nuts), states


def convert_state_to_sites(state: State, data: SweepData, task_index: np.ndarray) -> dict[str, Any]:
    """The sites of the tasks at ``task_index``, with ``alpha`` and ``e`` at their means given the scores."""
    scores, (gate, variance) = state.scores, (a.T for a in compute_score_prior(state, data))
    weight = (scores.c - scores.m * gate) / variance
    by_task = {
        "alpha": scores.m + gate * weight,
        "e": scores.nu * weight,
        "u": state.coefficients.beta - compute_explained(state, data),
        "noise": state.noise.noise,
    }
    return get_model_sites(state, data) | {name: value[task_index] for name, value in by_task.items()}


def _standardize_sites(model: Callable[[], None], values: dict[str, Any]) -> dict[str, Any]:
    """The same point, as values of the non-centred model's sites."""
    latent = handlers.substitute(
        handlers.seed(model, 0),
        substitute_fn=lambda site: values.get(site["name"]) if site["type"] == "sample" else None,
    )
    result = {}
    for name, site in handlers.trace(latent).get_trace().items():
        if _is_latent_normal(site):
            result[f"{name}_decentered"] = (site["value"] - site["fn"].mean) / jnp.sqrt(site["fn"].variance)
        elif site["type"] == "sample" and not site["is_observed"]:
            result[name] = site["value"]
    return result


def _is_latent_normal(site: dict[str, Any]) -> bool:
    if site["type"] != "sample" or site["is_observed"] or site["name"].endswith("_decentered"):
        return False
    return isinstance(get_base_distribution(site["fn"]), dist.Normal)
