import numpy as np
import pytest

from bayes_metatensor.diagnostics.alignment import align_components
from bayes_metatensor.estimators import match_factors
from bayes_metatensor.inference.convergence import compute_rank_diagnostics
from bayes_metatensor.models.task_prior import compute_task_prior
from bayes_metatensor.prediction import thin_draws


def compute_moments(draws, y):
    prior = compute_task_prior(draws, y)
    return prior.mean, np.einsum("dis,dts,djs->dtij", prior.loadings, prior.variance, prior.loadings)


@pytest.mark.parametrize("fixture_name", ["fit", "ungated"])
def test_alignment_keeps_every_prior_and_forgets_the_labelling(fixture_name, relabel, request):
    fit = request.getfixturevalue(fixture_name)
    draws, tasks = thin_draws(fit.posterior.draws), fit.task_store.trained
    aligned, again = (
        align_components(draws, tasks),
        align_components(thin_draws(relabel(fit.posterior.draws)), tasks),
    )
    for before, after in zip(
        compute_moments(draws, tasks.y[:5]), compute_moments(aligned, tasks.y[:5]), strict=True
    ):
        np.testing.assert_allclose(after, before, atol=1e-10)
    np.testing.assert_allclose(np.linalg.norm(aligned["A1"], axis=1), 1)
    for name in aligned:
        np.testing.assert_allclose(again[name], aligned[name], atol=1e-6)


def test_aligned_chains_agree_with_each_other_and_with_the_truth(fit, truth, relabel):
    aligned = align_components(thin_draws(relabel(fit.posterior.draws)), fit.task_store.trained)
    used = [aligned[name][:, 1:, :2] for name in ("A1", "A2")]
    for factor in used:
        assert compute_rank_diagnostics(factor.reshape(4, -1, *factor.shape[1:]))[0].max() < 1.05
    assert max(match_factors([f.mean(axis=0) for f in used], [truth.A1, truth.A2]).errors) < 0.35
