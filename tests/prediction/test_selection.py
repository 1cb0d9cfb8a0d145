"""Choosing the rows to measure next."""

import made_up
import numpy as np
import pandas as pd
import polars as pl
import pytest

from bayes_metatensor.prediction.selection import select_greedily


@pytest.fixture(scope="module")
def fit():
    return made_up.create_fit()


@pytest.mark.parametrize("sample_count", [5, 50])
def test_each_choice_minimizes_the_dense_posterior_variance(sample_count):
    rng = np.random.default_rng(0)
    root, (information, slope) = rng.normal(size=(sample_count, 12)), rng.lognormal(size=(2, 12))
    prior, expected = root.T @ root, []

    def compute_total_variance(rows):
        marginal = prior[np.ix_(rows, rows)] + np.diag(1 / information[rows])
        return np.diag(prior - prior[:, rows] @ np.linalg.solve(marginal, prior[rows])) @ slope**2

    for _ in range(12):
        expected.append(
            min(set(range(12)) - set(expected), key=lambda j: compute_total_variance([*expected, j]))
        )
    assert select_greedily(root, information, slope, 20) == expected


def test_the_result_is_the_callers_rows_whatever_their_order(fit):
    candidates = made_up.simulate_rows([500, 501], 20, 1)[:22].drop(columns="r").set_axis(range(100, 122))
    selected = fit.select_rows(candidates, count=3)
    assert list(selected.task) == [500] * 3 + [501] * 2
    pd.testing.assert_frame_equal(selected, candidates.loc[selected.index])
    pd.testing.assert_frame_equal(selected, fit.select_rows(candidates[::-1], count=3))
    assert fit.select_rows(pl.from_pandas(candidates), count=3).equals(pl.from_pandas(selected))
    assert fit.select_rows(candidates[:0]).shape == (0, candidates.shape[1])


def test_chosen_rows_leave_less_error_than_random_ones(fit):
    rows = made_up.simulate_rows(range(500, 540), 60, 2)
    signal = made_up.simulate_rows(range(500, 540), 60, 2, sd=0).r
    chosen, random = (
        np.square(fit.adapt(support).predict(rows)["mean"] - signal).mean()
        for support in (fit.select_rows(rows, count=3), rows[rows.order < 3])
    )
    assert chosen < 0.6 * random
