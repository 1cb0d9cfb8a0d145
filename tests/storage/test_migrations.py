"""Files that earlier releases wrote. write_fixtures.py made them."""

import io
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bayes_metatensor as bmt

DIRECTORY = Path(__file__).with_name("fixtures")
ROWS = pd.read_csv(DIRECTORY / "rows.csv")
QUERY = ROWS.query("role == 'query'")
EXPECTED = pd.read_csv(DIRECTORY / "format1_expected.csv", index_col=["fit", "row"])
pytestmark = pytest.mark.filterwarnings("ignore::bayes_metatensor.NoIntervalWarning")


def load_format_1(name):
    return bmt.load(DIRECTORY / f"format1_{name}.nc")


@pytest.mark.parametrize("name", ["full", "paper", "pruned", "shared_only"])
def test_a_format_1_posterior_predicts_within_a_tenth_of_an_sd(name):
    expected, actual = EXPECTED.loc[name], load_format_1(name).predict(QUERY)
    columns = ["mean", "lower", "upper"]
    assert (actual - expected)[columns].div(expected["sd"], axis=0).abs().max(axis=None) < 0.1


def test_a_format_1_point_fit_predicts_the_same():
    np.testing.assert_allclose(load_format_1("point").predict(QUERY), EXPECTED.loc["point"], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("full", dict(mean=0.75, factors=0.3, gated=None)),
        ("shared_only", dict(mean=0.75, factors=0.3, gated=None)),
        ("pruned", dict(mean=0.5, factors=0.3 / 1000, gated=False)),
    ],
)
def test_a_migrated_fit_has_the_priors_that_it_sampled_under(name, expected):
    assert expected.items() <= vars(load_format_1(name).priors).items()


def test_a_migrated_point_fit_has_no_priors():
    assert load_format_1("point").priors is None


def test_every_array_of_a_format_1_posterior_is_kept():
    posterior = load_format_1("full").posterior
    with h5py.File(DIRECTORY / "format1_full.nc") as file:
        for group, name in (("draws", "A1"), ("draws", "eta"), ("checks", "traced")):
            np.testing.assert_array_equal(getattr(posterior, group)[name], file[group][name])


@pytest.mark.parametrize("name", ["full", "paper", "point"])
def test_a_migrated_fit_recognises_its_rows_adapts_and_saves(name):
    fit, stream = load_format_1(name), io.BytesIO()
    for role in ("train", "support"):
        with pytest.raises(ValueError, match="count twice"):
            fit.adapt(ROWS[ROWS["role"] == role][:1])
    adapted = fit.adapt(QUERY[:2])
    adapted.save(stream)
    stream.seek(0)
    assert_frame_equal(bmt.load(stream).predict(QUERY), adapted.predict(QUERY), check_exact=True)
    assert len(adapted.coef()) == 22 * 3


@pytest.mark.parametrize("name", ["full", "paper"])
def test_a_migrated_fit_is_diagnosed_and_exported(name):
    fit = load_format_1(name)
    assert 1 <= fit.diagnose().max_rhat < 3
    assert fit.to_datatree().posterior.sizes["draw"] == 64
