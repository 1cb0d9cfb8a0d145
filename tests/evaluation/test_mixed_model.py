"""The mixed-model baseline against dense calculations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from bayes_metatensor.data import compress_tasks
from bayes_metatensor.evaluation.mixed_model import fit_mixed_model


def simulate_design(correlation, intercept_sd=2.0):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(30), rng.integers(1, 9, 30))
    design = np.column_stack([np.ones(len(task)), rng.normal(size=(len(task), 2))])
    effects = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 30) * [intercept_sd, 1]
    r = design @ [1, 2, 3] + np.vecdot(design[:, :2], effects[task]) + 0.5 * rng.normal(size=len(task))
    return design, r, task


def fit_design(design, r, task):
    y = np.ones((task.max() + 1, 1))
    return fit_mixed_model(compress_tasks(design[:, :2], r, task, y, {"shared": design[:, 2:]}))


def build_covariance(design, task, effect_covariance, noise):
    return (task[:, None] == task) * (design[:, :2] @ effect_covariance @ design[:, :2].T) + noise * np.eye(
        len(task)
    )


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_estimates_maximise_the_dense_restricted_likelihood(correlation):
    design, r, task = simulate_design(correlation)

    def unpack(values):
        root = np.array([[values[0], 0], [values[1] * bool(correlation), values[2]]])
        return root @ root.T, values[3] ** 2

    def compute_deviance(values):
        precision = np.linalg.inv(build_covariance(design, task, *unpack(values)))
        information = design.T @ precision @ design
        residual = r - design @ np.linalg.solve(information, design.T @ precision @ r)
        return (
            residual @ precision @ residual
            + np.linalg.slogdet(information)[1]
            - np.linalg.slogdet(precision)[1]
        )

    expected_covariance, expected_noise = unpack(minimize(compute_deviance, [2, 0.5, 1, 0.5]).x)
    model = fit_design(design, r, task)
    assert_allclose(model.noise, expected_noise, rtol=2e-3)
    assert_allclose(model.noise * model.root @ model.root.T, expected_covariance, rtol=2e-3, atol=1e-9)


def test_prediction_is_dense_conditioning_with_a_flat_prior_on_the_fixed_effects():
    design, r, task = simulate_design(0.9)
    model = fit_design(design, r, task)
    query = np.column_stack([np.ones(3), np.arange(6).reshape(3, 2)])
    everything = np.vstack([design, query])
    covariance = model.noise * build_covariance(
        everything, np.append(task, [99] * 3), model.root @ model.root.T, 1
    )
    covariance += 1e6 * everything @ everything.T
    gain = np.linalg.solve(covariance[:-3, :-3], covariance[:-3, -3:]).T
    mean, variance = model.predict(design[:0], r[:0], query)
    assert_allclose(mean, gain @ r, rtol=1e-4)
    assert_allclose(variance, np.diag(covariance[-3:, -3:] - gain @ covariance[:-3, -3:]), rtol=1e-4)

    # With support rows, the fixed effects keep their distribution from training.
    support, observed = design[:4], r[:4]
    both = np.vstack([support, query])
    covariance = build_covariance(both, np.zeros(7), model.root @ model.root.T, 1)
    gain = np.linalg.solve(covariance[:4, :4], covariance[:4, 4:]).T
    transfer = query - gain @ support
    expected = covariance[4:, 4:] - gain @ covariance[:4, 4:] + transfer @ model.coef_covariance @ transfer.T
    mean, variance = model.predict(support, observed, query)
    assert_allclose(mean, query @ model.coef + gain @ (observed - support @ model.coef))
    assert_allclose(variance, model.noise * np.diag(expected))


def test_collinear_columns_and_large_task_offsets_leave_the_noise_estimate():
    design, r, task = simulate_design(0.0, intercept_sd=1e4)
    model = fit_design(np.column_stack([design, design[:, 1:].sum(axis=1)]), r, task)
    assert 0.4 < model.noise**0.5 < 0.6
