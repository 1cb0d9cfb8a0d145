"""What every registered `Family` must do, against SciPy's and NumPyro's distributions."""

import json

import jax
import numpy as np
import pytest
from family_cases import PARAMETERS, create_columns, learn_case
from numpyro import handlers
from scipy.special import logsumexp

from bayes_metatensor.families import FAMILIES, family_from_json
from bayes_metatensor.prediction.protocols import LinearPredictor

pytestmark = pytest.mark.parametrize("name", FAMILIES)
ROW_COUNT, SAMPLE_COUNT = 6, 100_000


def create_predictor(row_data, variance, component_count=40):
    rng = np.random.default_rng(0)
    shape = (ROW_COUNT, component_count)
    return LinearPredictor(
        rng.dirichlet(np.full(component_count, 20)),
        rng.normal(0, 0.5, (ROW_COUNT, 1)) + rng.normal(0, 0.1, shape),
        variance * rng.uniform(0.8, 1.2, shape),
        rng.uniform(0.2, 0.3, component_count),
        {key: value * rng.uniform(0.9, 1.1, component_count) for key, value in PARAMETERS.items()},
        row_data,
    )


def sample_components(eta, rng):
    """The leading arguments of `Family.sample_response`, drawn from the mixture."""
    index = rng.choice(len(eta.weight), SAMPLE_COUNT, p=eta.weight)
    predictor = rng.normal(eta.mean.T[index], np.sqrt(eta.variance.T[index]))
    return (
        predictor,
        eta.noise[index],
        {key: value[index] for key, value in eta.parameters.items()},
        eta.row_data,
    )


def compute_numpyro_log_density(family, predictor, noise, parameters, row_data, r):
    def compute(predictor, noise, parameters):
        model = handlers.substitute(family.observe, parameters)
        site = handlers.trace(model).get_trace(predictor, noise, r, row_data)["R"]
        return site["fn"].base_dist.log_prob(r)

    with jax.enable_x64(True):
        return np.asarray(jax.jit(jax.vmap(compute))(predictor, noise, parameters))


def test_json_round_trip_is_equal_and_hashable(name):
    family = learn_case(name)[0]
    restored = family_from_json(json.loads(json.dumps(family.to_json())))
    assert restored == family
    assert hash(restored) == hash(family)
    assert name in family.describe()


def test_encoding_is_invertible_and_independent_of_row_order(name):
    family, r, _ = learn_case(name)
    np.testing.assert_allclose(family.decode_response(r), create_columns(name)[0].read_numbers())
    assert learn_case(name, np.random.default_rng(0).permutation(len(r)))[0] == family


def test_blocks_are_equal_across_data_sets(name):
    first, second = learn_case(name)[0], learn_case(name, np.arange(20))[0]
    assert hash(first.create_blocks()) == hash(second.create_blocks())
    assert any(first.create_blocks()) != first.is_conjugate


@pytest.mark.parametrize("variance", [1e-4, 0.5])
def test_predictive_distribution_matches_simulation(name, variance):
    family, r, row_data = learn_case(name, row_count=ROW_COUNT)
    eta, rng = create_predictor(row_data, variance), np.random.default_rng(1)
    arguments, probabilities = sample_components(eta, rng), np.array([0.05, 0.5, 0.95])
    tolerance = 4.5 * 0.5 / np.sqrt(SAMPLE_COUNT)
    for kind in ("mean", "response"):
        samples = family.sample_response(*arguments, kind, rng)
        summary = family.summarize(eta, probabilities, kind)
        np.testing.assert_allclose(summary[:, 0], samples.mean(0), atol=0.02 * samples.std(0).max())
        np.testing.assert_allclose(summary[:, 1], samples.std(0), rtol=0.06)
        assert ((samples[..., None] < summary[:, 2:]).mean(0) < probabilities + tolerance).all()
        assert ((samples[..., None] <= summary[:, 2:]).mean(0) > probabilities - tolerance).all()

    observed = family.decode_response(r)
    expected = [(samples < observed).mean(0), (samples <= observed).mean(0)]
    np.testing.assert_allclose(family.compute_cdf(eta, r), expected, atol=tolerance)
    np.testing.assert_allclose(
        np.mean(family.compute_conditional_cdf(*arguments, r), 1), expected, atol=tolerance
    )


def test_log_density_matches_the_numpyro_likelihood(name):
    family, r, row_data = learn_case(name, row_count=ROW_COUNT)
    eta = create_predictor(row_data, 0.5, component_count=3)
    grid = np.linspace(-8, 8, 801)
    component = np.tile(np.arange(3), len(grid))
    predictor = eta.mean.T[component] + np.sqrt(eta.variance.T[component]) * np.repeat(grid, 3)[:, None]
    log_weight = np.log(eta.weight[component] * 0.02 / np.sqrt(2 * np.pi)) - np.repeat(grid, 3) ** 2 / 2
    parameters = {key: eta.parameters[key][component] for key in family.parameter_names}
    log_density = compute_numpyro_log_density(
        family, predictor, eta.noise[component], parameters, row_data, r
    )
    expected = logsumexp(log_density + log_weight[:, None], axis=0) + family.compute_log_jacobian(r)
    np.testing.assert_allclose(family.compute_log_density(eta, r), expected, atol=2e-3)


def test_log_jacobian_is_that_of_the_encoding(name):
    family, r, _ = learn_case(name)
    slope = (family.decode_response(r + 1e-6) - family.decode_response(r - 1e-6)) / 2e-6
    np.testing.assert_allclose(family.compute_log_jacobian(r), -np.log(slope), atol=1e-6)


def test_information_matches_the_variance_of_the_score(name):
    family, _, row_data = learn_case(name, row_count=ROW_COUNT)
    eta = create_predictor(row_data, 1e-10, component_count=1)
    information, slope = family.compute_information(eta)
    shifted = [eta._replace(mean=eta.mean + step) for step in (-1e-4, 1e-4)]
    lower, upper = (family.summarize(each, np.array([0.5]), "mean")[:, 0] for each in shifted)
    np.testing.assert_allclose(slope, (upper - lower) / 2e-4, rtol=1e-3)
    # No unbiased estimator beats the information, and these responses come within 25% of it.
    sd = family.summarize(eta, np.array([0.5]), "response")[:, 1]
    ratio = information * sd**2 / slope**2
    assert ((ratio > 0.999) & (ratio < 1.25)).all()
