import numpy as np
import pytest

from bayes_metatensor.estimators import ConvergenceWarning, match_factors, robust_decomposition, sin_theta


def planted(shape, rank, seed, orthogonal):
    rng = np.random.default_rng(seed)
    factors = [rng.normal(size=(d, rank)) for d in shape]
    factors = [np.linalg.qr(f)[0] if orthogonal else f / np.linalg.norm(f, axis=0) for f in factors]
    weights = np.sort(rng.uniform(1, 3, rank))[::-1]
    return np.einsum("s,is,js,ks->ijk", weights, *factors), weights, factors


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("shape", "rank", "orthogonal"),
    [
        ((8, 5, 30), 5, True),
        ((8, 5, 30), 3, False),
        ((20, 15, 10), 6, False),
        ((4, 12, 12), 6, False),
        ((6, 5, 400), 3, False),
    ],
)
def test_planted_tensors_are_recovered(shape, rank, orthogonal, seed):
    tensor, weights, factors = planted(shape, rank, seed, orthogonal)
    result = robust_decomposition(tensor, rank, seed=seed)
    assert max(match_factors(result.factors, factors).errors) < 1e-8
    np.testing.assert_allclose(result.weights, weights, atol=1e-8)
    np.testing.assert_allclose(result.tensor(), tensor, atol=1e-8)


def test_equal_weights_need_no_completion():
    _, _, factors = planted((10, 8, 12), 3, 0, True)
    result = robust_decomposition(np.einsum("is,js,ks->ijk", *factors), 3)
    assert not result.completed
    assert max(match_factors(result.factors, factors).errors) < 1e-8


def test_error_is_proportional_to_noise():
    tensor, _, factors = planted((12, 10, 20), 4, 0, False)
    noise, levels = np.random.default_rng(1).normal(size=tensor.shape), np.logspace(-8, -2, 4)
    errors = [
        max(match_factors(robust_decomposition(tensor + e * noise, 4).factors, factors).errors)
        for e in levels
    ]
    np.testing.assert_allclose(errors / levels, errors[0] / levels[0], rtol=0.05)


def test_a_noisy_tensor_of_many_tasks_decomposes_as_with_its_axes_swapped():
    tensor = planted((6, 5, 400), 3, 0, False)[0] + np.random.default_rng(1).normal(0, 0.003, (6, 5, 400))
    tall, swapped = robust_decomposition(tensor, 3), robust_decomposition(tensor.T, 3)
    assert max(match_factors(tall.factors, swapped.factors[::-1]).errors) < 1e-3


@pytest.mark.parametrize("tasks", [7, 400])
@pytest.mark.parametrize("true_rank", [0, 1, 2])
def test_spare_components_are_returned_with_no_weight(true_rank, tasks):
    tensor = planted((6, 5, tasks), true_rank, 0, True)[0]
    result = robust_decomposition(tensor, 4)
    assert result.completed and result.weights[true_rank:].max() < 1e-8
    for factor in result.factors:
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), np.ones(4))


def test_a_matrix_gives_its_top_singular_vectors():
    matrix = np.random.default_rng(0).normal(size=(7, 30))
    result = robust_decomposition(matrix[:, None], 3)
    assert sin_theta(result.factors[0], np.linalg.svd(matrix)[0][:, :3]) < 1e-2


def test_a_tensor_with_no_best_approximation_warns():
    border = np.zeros((2, 2, 2))
    border[0, 0, 1] = border[0, 1, 0] = border[1, 0, 0] = 1
    with pytest.warns(ConvergenceWarning, match="still moving"):
        assert not robust_decomposition(border, 2).converged


def test_sin_theta_is_the_largest_angle_whatever_the_basis():
    angle = 1e-10
    tilted = np.array([[1, 0], [0, np.cos(angle)], [0, np.sin(angle)]])
    assert sin_theta(tilted @ [[2, 1], [0, -3]], np.eye(3)[:, :2]) == pytest.approx(angle, rel=1e-4)
    assert sin_theta(np.ones((3, 2)), np.eye(3)[:, :2]) == pytest.approx(1)


def test_matching_undoes_order_signs_and_scales():
    factors = planted((6, 5, 7), 4, 0, False)[2]
    match = match_factors([f[:, [2, 0, 3, 1]] * [-2, 3, 1, -1] for f in factors], [f[:, :3] for f in factors])
    assert match.order.tolist() == [1, 3, 0] and max(match.errors) < 1e-12
