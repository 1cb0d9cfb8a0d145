"""The test for serial correlation that runs at ``time=None``."""

import numpy as np
import pytest
from family_cases import simulate_response
from term_cases import simulate_series

from bayes_metatensor import MetaTensor
from bayes_metatensor.data import Encoder
from bayes_metatensor.terms.detection import _compute_excess_autocorrelation, _compute_task_basis


def detect_time(rows, **options):
    features = [name for name in rows if name[0] == "x"]
    return Encoder.learn(MetaTensor("r", "task", [*features, "t"], **options), rows).roles.time


def simulate_exchangeable(seed):
    """Linear tasks of random number and size, with ties, skewed features and unequal, heavy-tailed noise."""
    rng = np.random.default_rng(seed)
    task_count, row_count = rng.choice([3, 10, 60]), rng.choice([5, 8, 15, 50])
    rows, _ = simulate_series(seed, task_count, row_count, feature_count=rng.integers(1, 7))
    rows["x_skewed"] = rng.lognormal(size=len(rows)).round(1)
    sd, slope = rng.lognormal(0, 0.7, (2, task_count))[:, rows["task"]]
    rows["r"] = rows["signal"] + slope * rows["x_skewed"] + sd * rng.standard_t(4, len(rows))
    return rows.sample(frac=0.9, random_state=seed)


def test_exchangeable_data_rarely_get_a_time_term():
    assert sum(bool(detect_time(simulate_exchangeable(seed))) for seed in range(100)) <= 5


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_curvature_of_the_link_is_not_serial_correlation(family):
    for seed in range(5):
        rows, _ = simulate_series(seed, row_count=40, feature_count=1)
        link = rows["signal"] + (6 if family == "bernoulli" else 2) * rows["x0"]
        rows["r"] = simulate_response(family, link.to_numpy(), np.random.default_rng(seed))["r"]
        assert not detect_time(rows, family=family)


@pytest.mark.parametrize(("row_count", "feature_count"), [(12, 2), (200, 2), (15, 14)])
def test_serial_correlation_is_found_along_its_column(row_count, feature_count):
    rows, _ = simulate_series(0, row_count=row_count, correlation=0.8, feature_count=feature_count)
    if feature_count > 2:  # Too short for each task's own least squares, so the slopes must be alike.
        rows["r"] += rows.filter(like="x").sum(axis=1) - rows["signal"]
    assert detect_time(rows.sample(frac=1, random_state=0)) == "t"
    assert detect_time(rows, time=False) is False


def test_serial_correlation_is_found_in_counts():
    rows, _ = simulate_series(0, row_count=50, correlation=0.8)
    rows["r"] = np.random.default_rng(0).poisson(np.exp(1 + rows["r"]))
    assert detect_time(rows, family="poisson") == "t"


def test_input_order_of_tied_rows_is_not_serial_correlation():
    rows, _ = simulate_series(0, row_count=100, feature_count=0)
    assert not detect_time(rows.assign(t=rows["t"] // 20).sort_values("r"))


def test_exact_linear_data_get_no_time_term():
    rows, _ = simulate_series(0)
    assert not detect_time(rows.assign(r=rows["signal"]))


def test_statistic_has_its_null_mean_and_at_most_its_variance():
    rng, count = np.random.default_rng(0), np.array([5, 6, 9, 30])
    task = np.repeat(np.arange(len(count)), count)
    basis = _compute_task_basis(np.vander(np.arange(len(task)) / 10, 3), count)
    excess, precision = np.transpose(
        [_compute_excess_autocorrelation(basis, rng.normal(size=len(task)), task) for _ in range(2000)]
    )
    z_scores = excess * np.sqrt(precision)
    assert abs(z_scores.mean()) < 4 * z_scores.std() / np.sqrt(len(z_scores))
    assert 0.6 < z_scores.std() < 1


def test_identical_discrete_rows_are_not_serial_correlation():
    rows, _ = simulate_series(0, row_count=100, feature_count=0)
    assert not detect_time(rows.assign(t=rows["t"] // 20, r=rows["r"].round().clip(-1, 3)))
