"""The families' Gibbs blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from family_cases import compute_geweke_z_score, create_observations
from sampler_checks import MAX_Z_SCORE, assert_blocks_conform

from bayes_metatensor.families import FAMILIES
from bayes_metatensor.inference.blocks.polya_gamma import count_polya_gamma_draws, sample_polya_gamma
from bayes_metatensor.inference.randomness import RandomPool


@pytest.mark.parametrize("name", FAMILIES)
def test_blocks_conform(name):
    assert_blocks_conform(create_observations(name))


@pytest.mark.parametrize(
    "name",
    [
        name if name == "binomial" else pytest.param(name, marks=pytest.mark.slow)
        for name, family in FAMILIES.items()
        if not family.is_conjugate  # A conjugate family has the Gaussian sweep.
    ],
)
def test_sweep_leaves_the_joint_distribution_invariant(name):
    z_score, statistic = compute_geweke_z_score(name, replicate_count=1500)
    assert z_score < MAX_Z_SCORE, statistic


@pytest.mark.parametrize("shape", [0.3, 1.0, 40.0])
def test_polya_gamma_variates_have_the_exact_laplace_transform(shape, size=50_000):
    """``E exp(-s omega) = (cosh(c / 2) / cosh(sqrt(c^2 / 4 + s / 2)))^shape`` at the tilt ``c``."""
    tilt = np.array([0.0, 1.0, 4.0, 12.0])
    with jax.enable_x64(True):
        rng = RandomPool.from_key(jax.random.key(0), count_polya_gamma_draws(4 * size, shape == 1))
        omega = np.asarray(
            sample_polya_gamma(jnp.full(4 * size, shape), jnp.tile(tilt, size), shape == 1, rng)
        )
    omega = omega.reshape(size, 4)
    for s in np.outer([0.3, 1, 2], 1 / omega.mean(axis=0).round(4)):
        expected, values = (
            (np.cosh(tilt / 2) / np.cosh(np.sqrt(tilt**2 / 4 + s / 2))) ** shape,
            np.exp(-s * omega),
        )
        assert (abs(values.mean(axis=0) - expected) < 4.5 * values.std(axis=0) / size**0.5).all()
