"""Saved, pickled and shared fits."""

import copy
import datetime as dt
import io
import json
import os
import pickle
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import made_up
import numpy as np
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal

import bayes_metatensor as bmt
from bayes_metatensor.storage import container

pytestmark = pytest.mark.filterwarnings("ignore::bayes_metatensor.NoIntervalWarning")
IDS = ["a/b é", 7, 2.5, dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 3), ("x", 1), 2**70]


@pytest.fixture(scope="module")
def rows():
    return made_up.simulate_rows([*IDS, "<b>later</b>"], 12, seed=0).assign(unused="confidential")


@pytest.fixture(scope="module", params=["posterior", "point"])
def fit(request, rows):
    training = rows[: 12 * len(IDS)].query("order < 9")
    if request.param == "point":
        trained = made_up.create_model().fit(training, method="moments")
    else:
        trained = made_up.create_fit(training)
    return trained.adapt(rows.drop(training.index).query("order < 10"))


@pytest.fixture
def saved_path(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_a_loaded_pickled_or_copied_fit_is_the_same(fit, rows, saved_path):
    expected = fit.predict(rows)
    for other in (bmt.load(str(saved_path)), pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        assert_frame_equal(other.predict(rows.drop(columns="y")), expected, check_exact=True)
        assert_frame_equal(other.coef(), fit.coef(), check_exact=True)
        assert (repr(other), other.priors, other.encoder) == (repr(fit), fit.priors, fit.encoder)
        with pytest.raises(ValueError, match="count twice"):
            other.adapt(rows)
        later = rows.query("order >= 10")
        assert_frame_equal(other.adapt(later).predict(rows), fit.adapt(later).predict(rows), check_exact=True)


def test_every_array_of_the_posterior_survives(tmp_path):
    fit = made_up.create_fit(paper=True)
    fit.posterior.traces["empty"] = np.zeros((2, 128, 0), np.float32)
    fit.save(tmp_path / "fit.nc")
    loaded = bmt.load(tmp_path / "fit.nc").posterior
    assert loaded.info == fit.posterior.info
    for group in ("draws", "traces", "stats", "checks"):
        assert list(getattr(loaded, group)) == list(getattr(fit.posterior, group))
        for name, array in getattr(fit.posterior, group).items():
            np.testing.assert_array_equal(getattr(loaded, group)[name], array, strict=True)
    with xr.open_datatree(tmp_path / "fit.nc", engine="h5netcdf") as tree:
        assert tree["draws"]["A1"].dims[:2] == ("chain", "draw")


def test_a_fresh_process_predicts_the_same_without_jax(tmp_path):
    fit, query = made_up.create_fit(), made_up.simulate_rows([900], 3, seed=1)
    fit.save(tmp_path / "fit.nc")
    code = (
        "import sys, json, bayes_metatensor as bmt;"
        "print(bmt.load(sys.argv[1]).predict(json.loads(sys.argv[2])).to_numpy().tolist());"
        "assert 'jax' not in sys.modules"
    )
    command = [sys.executable, "-c", code, tmp_path / "fit.nc", json.dumps(query.to_dict("list"))]
    assert json.loads(subprocess.check_output(command)) == fit.predict(query).to_numpy().tolist()


def test_threads_share_one_fit(rows, saved_path, fit):
    loaded, parts = bmt.load(saved_path), [rows[i::4] for i in range(4)] * 2
    with ThreadPoolExecutor(8) as pool:
        for part, actual in zip(parts, pool.map(loaded.predict, parts), strict=True):
            assert_frame_equal(actual, fit.predict(part), check_exact=True)


def test_a_shared_only_file_holds_no_task(fit, saved_path):
    assert b"later" in saved_path.read_bytes()
    assert b"confidential" not in saved_path.read_bytes()
    fit.save(saved_path, shared_only=True)
    assert b"later" not in saved_path.read_bytes()
    loaded, new = bmt.load(saved_path), made_up.simulate_rows(["new"], 9, seed=2)
    assert len(loaded.coef()) == len(loaded.task_store.trained.x) == len(loaded.task_store.added.y) == 0
    assert_frame_equal(loaded.adapt(new[:6]).predict(new), fit.adapt(new[:6]).predict(new), check_exact=True)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_save_leaves_the_earlier_file(fit, saved_path, monkeypatch, failure):
    def raise_failure(*_):
        raise failure

    expected = saved_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(failure):
        fit.save(saved_path, shared_only=True)
    assert saved_path.read_bytes() == expected
    assert list(saved_path.parent.iterdir()) == [saved_path]


SAVE_PAST_SIZE_LIMIT = """
import resource, sys
import bayes_metatensor as bmt

fit = bmt.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    fit.save(sys.argv[1])
except OSError as error:
    print(error.strerror, bmt.load(sys.argv[1]).method)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_a_write_that_fails_part_way_raises_an_error_and_the_process_survives(tmp_path):
    made_up.create_fit().save(tmp_path / "fit.nc")
    output = subprocess.check_output([sys.executable, "-c", SAVE_PAST_SIZE_LIMIT, tmp_path / "fit.nc"])
    assert output == b"File too large gibbs\n"


@pytest.mark.skipif(os.name != "posix", reason="only POSIX syncs directories")
def test_save_syncs_the_file_and_then_its_directory_and_keeps_permissions(fit, saved_path, monkeypatch):
    synced_types = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced_types.append(stat.S_IFMT(os.fstat(fd).st_mode)))
    saved_path.chmod(0o600)
    fit.save(saved_path)
    assert synced_types == [stat.S_IFREG, stat.S_IFDIR]
    assert stat.S_IMODE(saved_path.stat().st_mode) == 0o600


def test_binary_file_objects_are_written_and_read_from_their_offset(fit, rows, tmp_path):
    with (tmp_path / "fit.nc").open("w+b") as file:
        for stream in (file, io.BytesIO()):
            stream.write(b"header")
            fit.save(stream)
            stream.seek(6)
            assert_frame_equal(bmt.load(stream).predict(rows), fit.predict(rows), check_exact=True)


def test_invalid_destinations_are_named(fit, tmp_path):
    for call in (fit.save, bmt.load):
        for path in (io.StringIO(), 3):
            with pytest.raises(TypeError, match="binary mode"):
                call(path)
    with pytest.raises(FileNotFoundError, match=r"parent directory .*absent' does not exist"):
        fit.save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(OSError, match="not a regular file"):
        fit.save(tmp_path)
    with pytest.raises(FileNotFoundError):
        bmt.load(tmp_path / "absent.nc")


def test_any_flipped_bit_is_detected(saved_path):
    content, rng = saved_path.read_bytes(), np.random.default_rng(0)
    trailer = range(len(content) - 100, len(content), 9)
    for offset in (content.index(b'"format": 2') + 10, *trailer, *rng.integers(len(content), size=100)):
        damaged = bytearray(content)
        damaged[offset] ^= 1 << rng.integers(8)
        with pytest.raises(ValueError, match="damaged"):
            bmt.load(io.BytesIO(damaged))


def test_truncated_and_foreign_files_are_refused(saved_path):
    content = saved_path.read_bytes()
    xr.Dataset({"a": ("i", [1.0])}).to_netcdf(saved_path, engine="h5netcdf")
    truncated = (content[:length] for length in (0, 100, -1000, content.index(container.DIGEST_MARKER), -1))
    for invalid in (saved_path.read_bytes(), pickle.dumps([1]), *truncated):
        with pytest.raises(ValueError, match="not a saved bayes_metatensor fit"):
            bmt.load(io.BytesIO(invalid))


def test_a_newer_format_is_refused(tmp_path):
    container.write_document(container.Document({"format": 3}, {}), tmp_path / "fit.nc")
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        bmt.load(tmp_path / "fit.nc")


def test_a_point_fit_of_real_data_loads_to_the_last_bit(tmp_path):
    rows, roles = bmt.datasets.load_flights()
    fit = bmt.MetaTensor(**roles, rank=2).fit(rows, method="moments")
    fit.save(tmp_path / "fit.nc")
    assert bmt.load(tmp_path / "fit.nc").predict(rows[:5]).equals(fit.predict(rows[:5]))
