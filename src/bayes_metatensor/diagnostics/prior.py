"""Draws from a fit's prior, and its density, from the NumPyro model. This module imports JAX."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import Predictive

from bayes_metatensor.diagnostics.context import DiagnosticContext, Draws
from bayes_metatensor.diagnostics.curves import CurveGrid
from bayes_metatensor.inference.hardware import select_device
from bayes_metatensor.models import Observations, full_model, paper_model
from bayes_metatensor.models.observations import Likelihood
from bayes_metatensor.models.parameters import get_shared_parameters
from bayes_metatensor.terms import TermLayout


def sample_prior(
    context: DiagnosticContext, model: Callable[..., None] | None, count: int, seed: int
) -> Draws:
    """``count`` draws of the shared parameters, from ``model`` or else from the fit's built-in model."""
    predictive = Predictive(_bind_model(context, model), num_samples=count)

    def sample_parameters(key: jax.Array) -> dict[str, Any]:
        sites = predictive(key)
        parameters = {name: sites[name] for name in context.posterior.draws if name in sites}
        return parameters | jax.vmap(get_shared_parameters)(sites)

    with jax.enable_x64(True), select_device(0):
        # Compilation takes far longer than the draws, and this generator and option each shorten it.
        compiled = jax.jit(sample_parameters, compiler_options={"xla_backend_optimization_level": 0})
        return jax.device_get(compiled(jax.random.key(seed, impl="unsafe_rbg")))


def compute_log_prior(context: DiagnosticContext, model: Callable[..., None] | None, sites: Draws) -> Draws:
    """The log prior density of each draw of ``sites``, whose priors must not depend on other sites."""

    def evaluate_sites(sites: Draws) -> dict[str, Any]:
        def substitute_ones(site: dict[str, Any]) -> Any:
            return jnp.ones(site["fn"].shape()) if site["type"] == "sample" else None

        substituted = handlers.substitute(_bind_model(context, model), substitute_fn=substitute_ones)
        trace = handlers.trace(substituted).get_trace()
        return {name: jax.vmap(trace[name]["fn"].log_prob)(value) for name, value in sites.items()}

    with jax.enable_x64(True), select_device(0):
        densities = jax.device_get(jax.jit(evaluate_sites)(sites))
    return {name: value.reshape(len(value), -1).sum(axis=1) for name, value in densities.items()}


def _bind_model(context: DiagnosticContext, model: Callable[..., None] | None) -> Callable[[], None]:
    """The model with the fit's rank and priors, for one row of one task."""
    encoder, info = context.encoder, context.posterior.info
    x, row_data = CurveGrid(encoder, "", np.zeros(1)).encode_rows()
    likelihood = Likelihood(type(encoder.family), TermLayout.from_terms(encoder.terms), str(info["noise"]))
    y, task = np.eye(1, len(encoder.y_names)), np.zeros(1, int)
    data = Observations(x, y, task, np.zeros(1), row_data=dict(row_data), likelihood=likelihood)
    priors = replace(context.posterior.priors, gated=bool(info["gated"]))
    built_in = full_model if info["structure"] == "full" else paper_model
    return partial(model or built_in, data, int(info["rank"]), priors)
