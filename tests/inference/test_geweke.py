"""Geweke's joint-distribution test of the Gaussian sweep, at the default priors."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_checks import MAX_Z_SCORE, assert_blocks_conform, create_chain, run_geweke_test

from bayes_metatensor.data import compress_tasks
from bayes_metatensor.inference.blocks import column_scales
from bayes_metatensor.inference.blocks.factor_partition import FactorPartitionBlock
from bayes_metatensor.inference.blocks.likelihood import LikelihoodBlock
from bayes_metatensor.inference.blocks.loadings import CoordinateLoadingsBlock
from bayes_metatensor.inference.blocks.marginal_noise import MarginalNoiseBlock
from bayes_metatensor.inference.blocks.noise_swap import NoiseSwapBlock
from bayes_metatensor.inference.linalg.grams import GramGroup
from bayes_metatensor.inference.linalg.groups import TaskGroups
from bayes_metatensor.inference.linalg.rows import RowGroup
from bayes_metatensor.inference.sweep import DataShape, create_sweep
from bayes_metatensor.models.observations import Likelihood, Observations

TASK_COUNT, D1, D2 = 6, 3, 5  # Enough task features that a sweep rescales only some of their columns.


def create_observations(noise="task", d2=D2):
    """Ragged tasks, of which one has no rows and one has surplus rows."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(TASK_COUNT), [0, 1, 2, 3, 3, 3])
    x, y = (
        np.column_stack([np.ones(n), rng.normal(size=(n, d - 1))]) for n, d in ((12, D1), (TASK_COUNT, d2))
    )
    y[3, 1:] *= 4  # Beyond the range of the noise model's features.
    surplus = 3.0 * (np.arange(TASK_COUNT) == 5)
    return Observations(x, y, task, rng.normal(size=12), surplus, likelihood=Likelihood(noise=noise))


def simulate_groups(x, data, state, key):
    """New responses, for one group of each form."""
    errors = jnp.sqrt(state.noise.noise)[:, None] * jax.random.normal(key, (TASK_COUNT, 6))
    r = jnp.einsum("tdk,td->tk", x, state.coefficients.beta) + errors[:, :3] * (x[:, 0] != 0)
    rss = jnp.where(data.count > D1, jnp.sum(errors[:, 3:] ** 2, axis=1), 0.0)
    groups = RowGroup(x[:3, :, :2], r[:3, :2], True), GramGroup.from_rows(x[3:], r[3:], True)
    return replace(data, likelihood=TaskGroups(groups), rss=rss)


def compute_z_scores(is_full, noise, feature_blocks, gates):
    observations = create_observations(noise)
    data, state = create_chain(observations, is_full=is_full)
    blocks = create_sweep(observations.likelihood, is_full, DataShape(1000, D1, 0.1))
    if is_full:  # Blocks that no one data set has together.
        blocks = (*blocks[:2], MarginalNoiseBlock(0.01), *blocks[2:4], CoordinateLoadingsBlock(), *blocks[4:])
    data = replace(data, feature_blocks=np.array(feature_blocks), blocks=blocks)
    x = compress_tasks(observations.x, observations.r, observations.task, observations.y).pad_rows()[0].mT
    return run_geweke_test(observations, data, state, gates, lambda *a: simulate_groups(jnp.asarray(x), *a))


@pytest.mark.parametrize(
    ("is_full", "noise", "feature_blocks", "gates"),
    [
        (True, "task", [[2, 0], [0, 1]], [True, False]),
        (False, "task", [[1], [0], [2]], [True]),
    ],
    ids=["default", "paper"],
)
def test_sweep_leaves_the_joint_distribution_invariant(is_full, noise, feature_blocks, gates):
    for z_score, name in compute_z_scores(is_full, noise, feature_blocks, gates):
        assert z_score < MAX_Z_SCORE, name


def test_factor_partition_leaves_the_prior_invariant():
    """Alone, so that no other block can repair an error. It reads no rows."""
    data, state = create_chain(observations := create_observations(d2=2))
    data = replace(data, blocks=(FactorPartitionBlock(),))
    z_score, name = next(run_geweke_test(observations, data, state, [False], lambda data, *_: data, 6000))
    assert z_score < MAX_Z_SCORE, name


@pytest.mark.slow
def test_noise_swap_leaves_the_joint_distribution_invariant():
    """Alone, and with enough replicates to resolve the wide component's prior weight of 2%."""
    data, state = create_chain(observations := create_observations(d2=2))
    data = replace(data, blocks=(LikelihoodBlock(has_fixed_weights=True), NoiseSwapBlock(probability=1)))
    x = compress_tasks(observations.x, observations.r, observations.task, observations.y).pad_rows()[0].mT
    simulate_data = partial(simulate_groups, jnp.asarray(x))
    z_score, name = next(run_geweke_test(observations, data, state, [True], simulate_data, 30_000, 2))
    assert z_score < MAX_Z_SCORE, name


def test_wrong_conditional_is_detected(monkeypatch):
    original = column_scales.sample_half_t_precision
    monkeypatch.setattr(column_scales, "sample_half_t_precision", lambda *args: 2 * original(*args))
    assert next(compute_z_scores(False, "task", [[1], [0], [2]], [True]))[0] > MAX_Z_SCORE


@pytest.mark.parametrize(
    ("is_full", "noise", "d2"),
    [(True, "task", D2), (True, "task", 1), (True, "shared", 2), (False, "task", 2)],
)
def test_blocks_conform(is_full, noise, d2):
    assert_blocks_conform(create_observations(noise, d2), is_full)
