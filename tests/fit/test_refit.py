"""`adapt` on a real posterior, against a refit that includes the new rows."""

import runpy
from pathlib import Path

import pytest

import bayes_metatensor as bmt

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "adapt_vs_refit.py"))
split, compute_gaps, score = (BENCHMARK[name] for name in ("split", "compute_gaps", "score"))
# So few training tasks that one more moves the shared parameters, and the weights matter.
MODEL, TRAINING, NEW = BENCHMARK["simulate"](20, 500, dict(d1=4, d2=2, rank=1), tasks=27, rows=10)


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(TRAINING, progress=False, init="moments")


@pytest.mark.filterwarnings("ignore::bayes_metatensor.ConvergenceWarning")
@pytest.mark.parametrize("rows", [1, 5, 20])
def test_adapt_matches_a_refit(fit, rows):
    in_standard_errors, in_sds = compute_gaps(MODEL, fit, TRAINING, *split(NEW[NEW.task == 27], rows))
    assert in_standard_errors.max() < 4 and in_sds.max() < 0.1


def test_unusual_tasks_are_covered_and_flagged(fit):
    support, query = split(
        NEW.assign(signal=NEW.signal + 5 * NEW.x0, response=NEW.response + 5 * NEW.x0), 500
    )
    with pytest.warns(bmt.RefitWarning):
        adapted = fit.adapt(support)
    found = score(adapted, query)
    assert found["coverage"] == pytest.approx(0.9, abs=0.015)
    assert found["error"] < 1.5 * 5 / 500  # Least squares has five coefficients to find.
    assert adapted.adaptation().refit.all()


def test_a_real_posterior_survives_saving(fit, tmp_path):
    query = split(NEW, 0)[1][:40]
    for shared_only in (False, True):
        fit.save(tmp_path / "fit.nc", shared_only=shared_only)
        loaded = bmt.load(tmp_path / "fit.nc")
        assert loaded.predict(query).equals(fit.predict(query))
        assert repr(loaded.diagnose()) == repr(fit.diagnose())
