"""`summarize_effects` and `check_residuals`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

RESPONSE = "$\\r$"
pytestmark = pytest.mark.filterwarnings("ignore::bayes_metatensor.ConvergenceWarning")


def test_effects_are_the_moments_of_new_tasks_coefficients(fit, rows, model):
    """The reference is `Fit.sample`, on new tasks with the training tasks' features."""
    table = fit.summarize_effects().set_index(["kind", "feature", "task_feature"])
    base = (
        rows.groupby("task")
        .head(1)
        .assign(task=lambda frame: frame.task + 1000, **dict.fromkeys(model.features, 0.0))
    )
    query = base.loc[base.index.repeat(3)].assign(x1=np.tile([0, 1, 0], 80), x2=np.tile([0, 0, 1], 80))
    samples = fit.sample(query, draws=2000, kind="mean").reshape(2000, 80, 3)
    slopes = samples[..., 1:] - samples[..., :1]
    design = np.column_stack(
        [np.ones(80), base[list(model.task_features)] - base[list(model.task_features)].mean()]
    )
    coefficients = np.linalg.lstsq(design, slopes.mean(axis=0))[0]
    covariance = np.cov((slopes - design @ coefficients).reshape(-1, 2).T)
    for key, expected in {
        ("mean", "x1", ""): coefficients[0, 0],
        ("interaction", "x2", "y1"): coefficients[2, 1],
        ("task_sd", "x1", ""): covariance[0, 0] ** 0.5,
        ("correlation", "x1", "x2"): covariance[0, 1] / np.diag(covariance).prod() ** 0.5,
    }.items():
        assert table.loc[key, "mean"] == pytest.approx(expected, abs=0.03), key
    assert table.loc[("noise", RESPONSE, ""), "mean"] == pytest.approx(0.5, abs=0.04)
    assert table.r_hat.max() < 1.05 and (table.lower <= table.upper).all()


def test_a_shared_only_fit_keeps_its_mean_effects_and_labels_stay_text(fit, shared_only):
    first, second = (f.summarize_effects().query("kind == 'mean'") for f in (fit, shared_only))
    assert first.equals(second)
    assert "$\\x$ <b>" in repr(fit) and "&lt;b&gt;" in fit._repr_html_() and "<b>" not in fit._repr_html_()


def test_correct_data_have_no_finding(fit, rows):
    report = fit.check_residuals(rows.drop(columns="signal"))
    assert report.ok and len(report.table) > 10 and not report.table["is_finding"].any()


def sample_effects(labels):
    return np.random.default_rng(1).normal(size=labels.max() + 1)[labels]


@pytest.mark.parametrize(
    ("check", "remedy", "compute_departure"),
    [
        ("heavy tails", "student_t", lambda rows, rng: 0.5 * rng.standard_t(2, len(rows))),
        ("curvature", "smooth=['x1']", lambda rows, rng: 0.3 * rows.x1**2),
        (
            "serial correlation",
            "time='order'",
            lambda rows, rng: lfilter([0.5], [1, -0.9], rng.normal(size=len(rows))),
        ),
        ("missing group", "groups=['shift']", lambda rows, rng: 0.4 * sample_effects(rows["shift"])),
        (
            "between-task slope",
            "mean of 'x2'",
            lambda rows, rng: 5 * rows.groupby("task").x2.transform("mean"),
        ),
    ],
)
def test_a_departure_is_found_with_its_remedy(model, rows, check, remedy, compute_departure):
    rng = np.random.default_rng(0)
    rows = rows.drop(columns="signal").assign(shift=rng.integers(8, size=len(rows)))
    rows[RESPONSE] += compute_departure(rows, rng)
    fit = replace(model, time=False).fit(rows, chains=2, warmup=100, draws=100, progress=False)
    assert any(
        finding.check == check and remedy in finding.remedy for finding in fit.check_residuals(rows).findings
    )


def test_excess_zeros_are_found(model, rows):
    rows = rows.assign(
        **{RESPONSE: (rows[RESPONSE] + 30) * (np.random.default_rng(0).random(len(rows)) > 0.6)}
    )
    fit = model.fit(rows, chains=2, warmup=100, draws=100, progress=False)
    assert "excess zeros" in [finding.check for finding in fit.check_residuals().findings]
