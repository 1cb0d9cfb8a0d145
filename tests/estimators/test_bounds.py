"""The rates against values worked by hand, their preconditions, and the examples of Appendix A."""

from dataclasses import replace

import numpy as np
import pytest

from bayes_metatensor import estimators as est
from bayes_metatensor.datasets.simulate import simulate
from bayes_metatensor.estimators.assumptions import Features

# d1 = 4, d2 = 9, T = 16 and N = 1600, so that D1 = 2 + 3 + 4 + 8 + 12 + 6.
DESIGN = est.Design(
    Features(1600, np.array([0.5, 1, 1.5, 2])), Features(16, np.full(9, 4.0)), np.full(16, 100)
)
NEW = est.NewTask(shots=10, Y0=np.r_[3, 4, np.zeros(7)], latent_norm=2, A2=np.eye(9, 2), delta=0.1, sigma=0.5)


def failed(bound):
    return {condition.statement for condition in bound.preconditions if condition.met is False}


def test_training_rates():
    assert est.theorem_1(DESIGN, 4, 3).rate == pytest.approx(3 * 16 * 35 * 2 / (4 * 0.5 * 40))
    first, third = est.lemma_1(DESIGN, 4, 3, np.eye(16, 4) * [2, 3, 4, 5])
    assert first.rate == pytest.approx(3 * 16 * 35 * 4 / (2 * 4 * 0.5 * 40))
    assert third.rate == pytest.approx(3 * 5 * 16 * 35 * 8 / (2 * 4 * 0.5 * 40))
    assert [bound.rate for bound in est.theorem_3(DESIGN, 4)] == pytest.approx([4 / 160, 6 / 40])


def test_meta_test_rates():
    b1, b2, c1, c2 = 4 * 5 * 25 * 4, 5 / 0.5, 5 * 25 * 16 * 4 / 0.6**4, 5 * 2 / 0.25 / 0.6**4
    excess = (b1 * 4 * 0.01 + b2 * 4 / 10) / 0.6**2
    assert est.theorem_4(DESIGN, NEW).rate == pytest.approx(excess)
    assert est.theorem_2(DESIGN, NEW).rate == pytest.approx(excess + 0.25)
    assert est.theorem_5(DESIGN, NEW).rate == pytest.approx(c1 * 2 * 0.01 + c2 * 2 / 10)
    assert failed(est.theorem_5(DESIGN, NEW)) == {"N2 is large enough"}
    assert est.theorem_5(DESIGN, replace(NEW, shots=1000)).applies is None
    assert est.theorem_4(DESIGN, replace(NEW, Y0=np.eye(9)[0])).rate == np.inf


def test_the_papers_model_meets_the_preconditions():
    truth = simulate(4, 3, 2, 50, 200)
    design = est.Design.of(*truth.arrays)
    assert est.theorem_1(design, 2, 1).applies
    lemma = est.lemma_1(design, 2, 1, truth.Z, (truth.A1, truth.A2, truth.A3))[0]
    assert {"0 < Z'Z <= I / sqrt(d3)", "N is large enough"} <= failed(lemma)
    assert "each factor has orthogonal columns" not in failed(lemma)
    assert "NOT met: N is large enough" in str(lemma)


def test_theorem_3_requires_a_small_failure_probability():
    truth = simulate(8, 7, 2, 110, 20)  # 109 exp(-7) = 0.0994, and 110 exp(-7) = 0.1003.
    X, Y, R, task = truth.arrays
    assert failed(est.theorem_3(est.Design.of(X, Y, R, task), 2, truth.Z)[0]) == {
        "the failure probability T exp(-min(d1, d2)) is at most 0.1"
    }
    design = est.Design.of(X[task < 109], Y[:109], R[task < 109], task[task < 109])
    assert all(bound.applies for bound in est.theorem_3(design, 2, truth.Z[:109]))
    assert est.theorem_3(design, 2)[0].applies is None


def test_each_departure_is_noticed():
    X, Y, R, task = simulate(8, 7, 2, 50, 400).arrays
    assert failed(est.theorem_3(est.Design.of(np.sign(X), Y, R, task), 2)[0]) == {
        "X is normal with mean zero"
    }
    assert failed(est.theorem_3(est.Design.of(2 * X, Y, R, task), 2)[0]) == {"X has identity covariance"}
    assert failed(est.theorem_1(est.Design.of(X, Y, R, task // 2), 2, 1)) == {
        "rows fall on the tasks uniformly"
    }
    collinear = est.theorem_1(est.Design.of(X[:, [0, 0, 1]], Y, R, task), 2, 1)
    assert collinear.rate == np.inf and "X has a covariance of full rank" in failed(collinear)


def coefficients(weights, A3, y, z):
    """Equation 1's coefficients on X, for a tensor whose first two factors are the leading unit vectors."""
    unit = np.eye(*A3.shape)
    return np.einsum("s,is,js,ks,j,k->i", weights, unit, unit, A3, y, z)


def test_lemma_2_weights_trade_against_latent_features():
    first, second = 2.0, 1.5
    z = np.sqrt([second**2 - 1, 1 - first**-2])
    z /= np.linalg.norm(z)
    weights, change = np.array([3.0, 0.7]), np.array([first, 1 / second])
    assert np.linalg.norm(z / change) == pytest.approx(1)
    np.testing.assert_allclose(
        coefficients(weights * change, np.eye(2), np.ones(2), z / change),
        coefficients(weights, np.eye(2), np.ones(2), z),
    )


def test_lemma_3_third_factors_differ_but_responses_match():
    d, r = 8, 4
    flat, plain, bidiagonal = np.full(d, d**-0.5), np.eye(d, r), (np.eye(d, r) + np.eye(d, r, -1)) / 2**0.5
    leading = plain.sum(axis=1)
    for A3, z in ((plain, leading / r**0.5), (bidiagonal, flat)):
        np.testing.assert_allclose(coefficients(np.ones(r), A3, flat, z), 2**0.5 / d * leading)
    assert est.sin_theta(bidiagonal, plain) > 0.8
