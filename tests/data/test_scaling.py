"""Centres, scales and the response's resolution."""

import numpy as np
import pytest
from data.frames_for_tests import ROLES, make_rows
from numpy.testing import assert_allclose

from bayes_metatensor.data import Encoder, Roles
from bayes_metatensor.data.columns import Column
from bayes_metatensor.data.scaling import estimate_resolution, estimate_scaling

ROWS = make_rows()
COLUMNS = {
    "normal": lambda rng, n: rng.normal(50, 3, n),
    "skewed": lambda rng, n: rng.lognormal(0, 1.5, n),
    "mostly zero": lambda rng, n: rng.poisson(0.02, n) + 1.0 * (np.arange(n) < 5),
    "zero-inflated": lambda rng, n: (np.arange(n) % 10 == 0) * rng.exponential(100, n),
    "two clusters": lambda rng, n: rng.normal(size=n) + 1e4 * (np.arange(n) % 5 == 0),
}


def estimate(values):
    return estimate_scaling(Column("a", values), values)


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("row_count", [100, 20_000])
def test_an_ordinary_column_gets_its_mean_and_sd_and_an_extreme_cell_changes_neither(name, row_count):
    values = COLUMNS[name](np.random.default_rng(0), row_count)
    expected = values.mean(), values.std()
    assert_allclose(estimate(values), expected, rtol=1e-12)
    for extreme in (1e5, -1e4):
        assert_allclose(estimate(np.append(values, extreme * values.std())), expected, rtol=1e-12)


def test_one_nonzero_value_sets_the_scale():
    values = 99999.0 * (np.arange(500) == 3)
    assert_allclose(estimate(values), (values.mean(), values.std()))


@pytest.mark.parametrize("name", ["age", "score"])
def test_a_cell_past_the_precision_of_a_gram_matrix_is_named(name):
    rows = ROWS.copy()
    rows.loc[7, name] = 9.5e36
    with pytest.raises(ValueError, match=rf"'{name}' has 9.5e\+36 in the row at position 7"):
        Encoder.learn(Roles(**ROLES), rows)


def test_an_extreme_feature_is_refused_in_support_rows_but_not_in_a_query():
    encoder, rows = Encoder.learn(Roles(**ROLES), ROWS), ROWS[:3].assign(age=[1, 1e12, 2])
    assert encoder.encode(rows, response=False).x.max() > 1e10
    with pytest.raises(ValueError, match=r"'age' has 1000000000000.0 in the row at position 1"):
        encoder.encode(rows, response=True)


@pytest.mark.parametrize(
    ("transform", "step"),
    [
        (lambda z: z, 0),
        (lambda z: np.float32(z), 0),
        (lambda z: np.maximum(z, 0), 0),
        (lambda z: np.repeat(z[:250], 2), 0),
        (lambda z: z.round(1), 0.1),
        (lambda z: np.float32(100 + z.round(1)), 0.1),
        (lambda z: 5 * np.floor(np.exp(z - 1.5)), 5),
        (lambda z: np.where(np.arange(500) < 20, 0.271, z.round()), 1),
        (lambda z: (300 * z).round(2), 0.01),
    ],
)
def test_the_resolution_is_the_grid_step_in_any_unit(transform, step):
    values = transform(np.random.default_rng(0).normal(size=500)).astype(float)
    for factor in (1, 3.7e-9):
        rows = {"t": np.arange(500) % 10, "r": factor * (values + 2)}
        encoder = Encoder.learn(Roles("r", "t"), rows)
        assert_allclose(encoder.response_resolution * encoder.response_scale, factor * step, rtol=1e-3)


def test_a_few_continuous_values_have_no_resolution():
    assert estimate_resolution(np.array([-1.0, 1.0])) == 0
