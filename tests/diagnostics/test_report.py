from dataclasses import replace

import numpy as np
import pytest

from bayes_metatensor.diagnostics import diagnose
from bayes_metatensor.inference.convergence import (
    Probes,
    compute_explained_variance_ratios,
    compute_rank_diagnostics,
)
from bayes_metatensor.prediction import thin_draws


def diagnose_draws(fit, draws):
    """The report that the sampler would give for these draws."""
    traces = fit.posterior.traces | Probes.from_tasks(fit.task_store.trained).compute_traces(draws)
    checks = dict(fit.posterior.checks)
    for name, trace in traces.items():
        checks[f"rhat_{name}"], checks[f"ess_{name}"] = compute_rank_diagnostics(trace)
    return diagnose(replace(fit.posterior, draws=draws, traces=traces, checks=checks))


def replace_info(fit, **info):
    return replace(fit.posterior, info=fit.posterior.info | info)


def test_a_default_fit_passes_and_finds_the_rank(fit):
    report = fit.diagnose()
    assert report.ok and report.max_rhat <= 1.01 and report.min_ess >= 400
    assert (report.components, report.rank, report.notes) == (2, 3, ())
    assert report.max_rhat == max(check.max_rhat for check in report.checks)
    assert report.min_ess == min(check.min_ess for check in report.checks)
    assert str(report).startswith("Converged")


@pytest.mark.parametrize("fixture_name", ["fit", "ungated"])
def test_relabelling_one_chain_changes_nothing(fixture_name, relabel, request):
    fit = request.getfixturevalue(fixture_name)
    draws, tasks = fit.posterior.draws, fit.task_store.trained
    other = relabel(draws)
    assert compute_rank_diagnostics(other["A1"])[0].max() > 1.3
    assert str(diagnose_draws(fit, other)) == str(diagnose_draws(fit, draws))
    np.testing.assert_allclose(
        compute_explained_variance_ratios(thin_draws(other), tasks),
        compute_explained_variance_ratios(thin_draws(draws), tasks),
        atol=1e-10,
    )


def test_a_chain_in_another_mode_fails_and_is_named(fit):
    draws = {name: value.copy() for name, value in fit.posterior.draws.items()}
    draws["A2"][2] = np.roll(draws["A2"][2], 1, axis=1)  # The same span of A1, under other gates.
    report = diagnose_draws(fit, draws)
    assert not report.ok and report.max_rhat > 1.2
    assert "chain 2" in report.next_step and "lower rank" in report.next_step
    saturated = replace(fit, parameters=replace_info(fit, components=3))
    assert "higher rank" in diagnose_draws(saturated, draws).next_step


def test_a_short_run_fails_and_says_so(ungated):
    report = ungated.diagnose()
    assert not report.ok and "too short" in report.next_step
    assert str(report).startswith("NOT converged")
    assert "draws=" in diagnose(replace_info(ungated, adaptive=True)).next_step.split("limit")[1]


def test_divergences_fail_a_run_whose_other_checks_pass(fit):
    diverging = np.zeros(fit.posterior.draws["sigma"].shape, bool)
    assert diagnose(replace(fit.posterior, stats={"diverging": diverging})).ok
    diverging[1, :7] = True
    report = diagnose(replace(fit.posterior, stats={"diverging": diverging}))
    assert not report.ok and report.divergences == 7
    assert "diverged in 7" in report.next_step and str(report).startswith("NOT converged")


def test_a_saturated_rank_is_noted(fit):
    report = diagnose(replace_info(fit, components=3))
    assert report.ok and "rank=6" in report.notes[0]


def test_tail_ess_and_the_chain_count_enter_the_result(fit):
    checks = fit.posterior.checks
    report = diagnose(replace(fit.posterior, checks=checks | {"ess_tail_sigma": np.array(150.0)}))
    assert not report.ok and report.min_ess == 150
    assert [check.quantity for check in report.checks if check.min_ess == 150] == ["noise level"]
    many_chains = {name: np.concatenate([value] * 10) for name, value in fit.posterior.draws.items()}
    report = diagnose(replace(fit.posterior, draws=many_chains))
    assert not report.ok and report.required_ess == 4000


def test_block_statistics_are_reported(fit):
    checks = fit.posterior.checks | {"acceptance_noise": np.array(0.25), "exhausted_noise": np.array(0.5)}
    report = diagnose(replace(fit.posterior, checks=checks))
    assert (report.acceptance_rates["noise"], report.exhaustion_rates["noise"]) == (0.25, 0.5)
    assert "noise 25.0%" in str(report) and "noise 50.0%" in str(report)
    assert "check_residuals()" in report.next_step


def test_labels_stay_text_in_html(fit):
    rhat = fit.posterior.checks["rhat_coef"].copy()
    rhat[3, 1] = 2
    posterior = replace(fit.posterior, checks=fit.posterior.checks | {"rhat_coef": rhat})
    html = replace(fit, parameters=posterior).diagnose()._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html and "in task 3" in html


def test_shared_only_keeps_the_diagnostics_and_a_point_fit_has_none(fit, shared_only, point):
    assert shared_only.diagnose() == fit.diagnose()
    for call in (
        point.diagnose,
        point.summarize_effects,
        point.check_residuals,
        point.to_datatree,
        point.compare_bounds,
        point.plot.loadings,
    ):
        with pytest.raises(ValueError, match="no posterior"):
            call()
