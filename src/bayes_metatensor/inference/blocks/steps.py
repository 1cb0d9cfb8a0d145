"""Slice and Hamiltonian steps that need no tuning."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_metatensor.inference.blocks.base import StepCounts
from bayes_metatensor.inference.hardware import is_on_cpu
from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.priors import compute_element_scale

SLICE_DRAWS = DrawCount(uniforms=16)  # For each coordinate: the bracket, the level and 14 proposals.

type LogDensity = Callable[[Array], Array]


def slice_sample(
    log_density: LogDensity, width: Any, rng: RandomPool, *shape: int, is_cheap: bool = True
) -> tuple[Array, StepCounts]:
    """A slice sampler's step from 0, in each of some independent coordinates.

    The bracket only shrinks. If the proposals are exhausted the step is 0, which keeps it reversible.
    On an accelerator each iteration of a loop waits for the host, so if the density ``is_cheap`` it is
    evaluated at every proposal at once. The step is the same.
    """
    uniform = rng.uniform(SLICE_DRAWS.uniforms, *shape)
    low = -width * uniform[0]
    search = _search_in_parallel if is_cheap and not is_on_cpu() else _search_in_sequence
    step = search(log_density, (low, low + width), uniform)
    return step, StepCounts.create(exhausted=jnp.sum(step == 0), slices=step.size)


def _search_in_sequence(log_density: LogDensity, bracket: tuple[Array, Array], uniform: Array) -> Array:
    def try_proposal(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        # The first iteration only sets the level, so that the density is compiled once.
        i, step, bracket, level, is_done = carry
        step = jnp.where(is_done | (i == 1), step, _interpolate_bracket(bracket, uniform[i]))
        value = log_density(step)
        level = jnp.where(i == 1, value + jnp.log(uniform[1]), level)
        return i + 1, step, _shrink_bracket(bracket, step), level, is_done | ((i > 1) & (value > level))

    zero = jnp.zeros(uniform.shape[1:])
    start = (1, zero, bracket, zero, jnp.zeros(zero.shape, bool))
    _, step, *_, is_done = lax.while_loop(lambda c: (c[0] < len(uniform)) & ~c[-1].all(), try_proposal, start)
    return jnp.where(is_done, step, 0.0)


def _search_in_parallel(log_density: LogDensity, bracket: tuple[Array, Array], uniform: Array) -> Array:
    """A proposal is used only if those before it fail, so its value does not depend on the density."""
    proposals = [jnp.zeros_like(uniform[0])]
    for fraction in uniform[2:]:
        proposals.append(_interpolate_bracket(bracket, fraction))
        bracket = _shrink_bracket(bracket, proposals[-1])
    steps = lax.optimization_barrier(jnp.stack(proposals))
    values = jax.vmap(log_density)(steps)
    is_accepted = (values > values[0] + jnp.log(uniform[1])).at[0].set(False)
    return jnp.take_along_axis(steps, is_accepted.argmax(axis=0, keepdims=True), axis=0)[0]


def _interpolate_bracket(bracket: tuple[Array, Array], fraction: Array) -> Array:
    return bracket[0] + (bracket[1] - bracket[0]) * fraction


def _shrink_bracket(bracket: tuple[Array, Array], step: Array) -> tuple[Array, Array]:
    return jnp.where(step < 0, step, bracket[0]), jnp.where(step > 0, step, bracket[1])


def slice_sample_log_scale(log_density: LogDensity, rng: RandomPool, *shape: int) -> tuple[Array, StepCounts]:
    """Positive multipliers, by a slice step on their logs. ``log_density`` is the density of the logs."""
    step, counts = slice_sample(lambda step: log_density(jnp.exp(step)), 3.0, rng, *shape)
    return jnp.exp(step), counts


def count_hamiltonian_draws(dimension: int) -> DrawCount:
    return DrawCount(dimension, 2) * (dimension > 0)


def sample_task_feature_slopes(
    log_likelihood: LogDensity,
    slopes: Float[Array, " features"],
    scale: Array,
    information: Array,
    leapfrog_count: int,
    y: Float[Array, "task features"],
    data: SweepData,
    rng: RandomPool,
) -> tuple[Float[Array, " features"], StepCounts]:
    """A Hamiltonian step for slopes on the task features, whose normal prior has a norm of about ``scale``.

    ``log_likelihood`` takes ``y @ slopes``. ``information`` estimates its curvature for one task, and must
    not depend on ``slopes``: it sets the mass matrix.
    """
    sd = scale * compute_element_scale(1.0, len(slopes))
    root = data.basis * lax.rsqrt(information * data.spectrum + sd**-2)
    compute_gradient = jax.value_and_grad(lambda q: log_likelihood(y @ q) - (q / sd) @ (q / sd) / 2)
    step_size = (0.3 + 1.1 * rng.uniform()) * len(slopes) ** -0.25

    def run_leapfrog(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        position, momentum, first, _ = carry
        position = position + jnp.where(i > 0, step_size, 0.0) * (root @ momentum)
        value, gradient = compute_gradient(position)
        momentum += jnp.where((i == 0) | (i == leapfrog_count), step_size / 2, step_size) * (gradient @ root)
        return position, momentum, jnp.where(i == 0, value, first), value

    start, zero = rng.normal(len(slopes)), jnp.zeros(())
    position, end, first, last = lax.fori_loop(
        0, leapfrog_count + 1, run_leapfrog, (slopes, start, zero, zero)
    )
    is_accepted = jnp.log(rng.uniform()) < last - first - (end @ end - start @ start) / 2
    return jnp.where(is_accepted, position, slopes), StepCounts.create(accepted=is_accepted, proposals=1)
