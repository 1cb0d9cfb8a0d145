"""The conformance suite of `Term`, the spline basis, and the errors of each term."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from term_cases import ALL_TERMS, simulate_panel, simulate_series

from bayes_metatensor import MetaTensor
from bayes_metatensor.data import Encoder
from bayes_metatensor.terms import TERMS, SmoothTerm, TermLayout, TimeTerm, get_time_term, term_from_json
from bayes_metatensor.terms.spline import compute_roughness

ROWS = simulate_panel(0)


class ArraySource:
    """A `ColumnSource` over a frame whose columns are already encoded."""

    def __init__(self, rows):
        self.rows, self.task = rows, rows["task"].to_numpy()

    def get_names(self, column):
        return (column,)

    def get_values(self, column):
        return self.rows[[column]].to_numpy(float)

    def get_levels(self, columns):
        return self.rows[columns[0]].to_numpy()


@pytest.fixture(params=TERMS)
def term(request):
    """One term of each registered kind: a kind that `ALL_TERMS` lacks fails here."""
    return next(term for term in Encoder.learn(ALL_TERMS, ROWS).terms if term.kind == request.param)


def test_term_survives_json_and_is_hashable(term):
    restored = term_from_json(json.loads(json.dumps(term.to_json())))
    assert restored == term and hash(restored) == hash(term)
    assert restored.describe() == term.describe() != ""


def test_columns_match_the_declared_sizes(term):
    columns = term.encode(ArraySource(ROWS))
    for values, names in ((columns.x, term.x_names), (columns.shared, term.shared_names)):
        assert values.shape == (len(ROWS), len(set(names))) if names else values is None
    assert (columns.levels is None) == (term.factor is None)
    assert term.keeps_rows or columns.time is None
    assert columns.time is not None or not term.is_serial


@pytest.mark.parametrize("index", [[], [700], [900, 3, 3]])
def test_encoding_of_a_row_ignores_the_other_rows(term, index):
    parts = zip(term.encode(ArraySource(ROWS)), term.encode(ArraySource(ROWS.iloc[index])), strict=True)
    for whole, subset in parts:
        if whole is not None:
            np.testing.assert_array_equal(whole[index], subset)


def test_learning_ignores_the_order_of_the_rows(term):
    assert term in Encoder.learn(ALL_TERMS, ROWS.sample(frac=1, random_state=0)).terms


def test_layout_reads_nesting_from_the_data():
    layout = TermLayout.from_terms(Encoder.learn(ALL_TERMS, ROWS).terms)
    assert layout == TermLayout(1, (8, 8), ((12, True), (3, True), (12, False)), is_serial=True)
    compressible = replace(ALL_TERMS, groups=["school"], time=False)
    assert not Encoder.learn(compressible, ROWS).keeps_rows
    assert Encoder.learn(replace(compressible, groups=[["school", "rater"]]), ROWS).keeps_rows


@pytest.mark.parametrize("seed", range(5))
def test_spline_basis_is_the_penalty_in_mixed_model_form(seed):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(0, rng.uniform(0.1, 2), 300).round(seed)
    term = SmoothTerm.from_values("a", values, 10)
    basis = term.evaluate_basis(values)
    products = basis.T @ np.column_stack([np.vander(values, 2), basis]) / len(values)
    np.testing.assert_allclose(products, np.pad(np.diag(np.diag(products, 2)), ((0, 0), (2, 0))), atol=1e-7)
    assert np.trace(products, 2) == pytest.approx(1)

    grid = np.unique(np.linspace(term.knots[:-1], term.knots[1:], 400))
    second = term.spline(grid, 2)
    roughness = np.trapezoid(second[:, :, None] * second[:, None], grid, axis=0)
    np.testing.assert_allclose(
        roughness / compute_roughness(term.spline)[0, 0], np.eye(len(roughness)), atol=1e-3
    )


def test_spline_extrapolates_along_its_tangent():
    term = SmoothTerm.from_values("a", np.linspace(0, 1, 50), 10)
    for end, sign in ((0, -1), (1, 1)):
        inner, edge, *outside = term.evaluate_basis(end + sign * np.array([-1e-6, 0, 1, 10]))
        np.testing.assert_allclose(outside, edge + np.outer([1, 10], edge - inner) * 1e6, atol=1e-5)


def test_extrapolation_variance_continues_the_spline_prior():
    """An integrated Wiener process whose second derivative has intensity q has the variance q d^3 / 3."""
    term, distance = TimeTerm.from_values("t", np.linspace(0, 2, 50), 7, step=0.5), np.array([1.0, 2, 4, 8])
    assert not term.encode_extrapolation(np.linspace(0, 2, 9) / 0.5).any()
    for times in (2 + distance, -distance):
        variance = np.square(term.encode_extrapolation(times / 0.5)).sum(axis=1)
        np.testing.assert_allclose(
            variance, compute_roughness(term.spline)[0, 0] * distance**3 / 3, rtol=0.05
        )
    assert term.compute_extrapolation_variance(np.r_[9.0, 9.0, [0.3] * 5]) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("row_count", "window_shift", "basis_size", "is_serial"),
    [(2, 0, 0, False), (4, 0, 1, False), (12, 0, 5, False), (40, 0, 5, True), (12, 30, 5, True)],
)
def test_time_term_suits_the_length_of_the_series(row_count, window_shift, basis_size, is_serial):
    rows, _ = simulate_series(0, row_count=row_count)
    rows["t"] += window_shift * rows["task"]
    term = get_time_term(Encoder.learn(MetaTensor("r", "task", ["t"], time="t"), rows).terms)
    assert (len(term.x_names), term.is_serial) == (basis_size, is_serial)


@pytest.mark.parametrize("features", [["x"], ["x", "t"]])
def test_dates_and_durations_encode_as_numbers_do(features):
    model, durations = MetaTensor("r", "task", features, time="t"), pd.to_timedelta(7 * ROWS["t"], "D")
    expected = Encoder.learn(model, ROWS).encode(ROWS, response=True)
    for times in (durations, pd.Timestamp("2020-03-01", tz="Europe/Paris") + durations):
        rows = ROWS.assign(t=times)
        actual = Encoder.learn(model, rows).encode(rows, response=True)
        np.testing.assert_allclose(actual.x, expected.x, atol=1e-8)
        np.testing.assert_allclose(actual.row_data["time"], expected.row_data["time"], atol=1e-8)


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"smooth": ["x"]}, {"x": np.where(ROWS["x"] > 0, "a", "b")}, "smooth has 'x', which is a category"),
        ({"smooth": ["x"]}, {"x": 1.0 * (ROWS["x"] > 0)}, "'x', which has fewer than 3 distinct values"),
        ({"time": "t"}, {"t": ROWS["t"].where(ROWS.index != 5)}, "'t' is missing"),
        ({"time": "y"}, {}, "time='y' is constant within every task"),
        ({"groups": ["g"]}, {"g": 1}, "'g', which has 1 level"),
        ({"groups": ["g"]}, {"g": ROWS["task"] + 7}, "'g', which has one level for each task"),
    ],
)
def test_invalid_term_names_its_column(options, columns, message):
    with pytest.raises(ValueError, match=message):
        MetaTensor("r", "task", ["x"], **options).fit(ROWS.assign(**columns))


def test_too_many_levels_are_refused():
    index = np.arange(100_001)
    rows = {"task": index % 50, "x": np.sin(index), "r": np.cos(index), "id": index}
    with pytest.raises(ValueError, match="100,001 of them in 'id'; the limit is 100,000"):
        MetaTensor("r", "task", ["x"], groups=["id"]).fit(rows)
