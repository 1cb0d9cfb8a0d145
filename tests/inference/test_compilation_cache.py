"""Compiled code on disk."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from bayes_metatensor.inference import compilation_cache

MATRIX = np.array([[4, 2], [2, 5]], np.float32)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYES_METATENSOR_CACHE", str(tmp_path))
    return tmp_path / "compiled"


def count_compilations(signature="cholesky"):
    """Run a cached function, check its result, and return how often it was compiled."""
    calls = []

    def compile_function():
        calls.append(signature)
        return jax.jit(lambda a: jax.numpy.linalg.cholesky(a)).lower(MATRIX).compile()

    compiled = compilation_cache.load_or_compile(compile_function, signature, jax.devices()[0])
    np.testing.assert_array_equal(compiled(MATRIX), [[2, 0], [1, 2]])
    return len(calls)


def test_an_entry_is_private_and_serves_only_its_signature_and_versions(directory, monkeypatch):
    settings = dict(jax.config.values)
    assert [count_compilations(), count_compilations(), count_compilations("other")] == [1, 0, 1]
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in (directory, *directory.iterdir()))
    monkeypatch.setattr(compilation_cache, "_describe_installation", lambda: "other versions")
    assert count_compilations() == 1 and jax.config.values == settings


def test_a_new_process_runs_a_cached_lapack_call():
    count_compilations()
    program = f"import runpy; assert runpy.run_path({__file__!r})['count_compilations']() == 0"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]]
)
def test_a_damaged_entry_costs_one_compilation(directory, damage):
    count_compilations()
    (path,) = directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_concurrent_writers_leave_one_intact_entry(directory):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(count_compilations, ["cholesky"] * 4)) >= 1
    assert count_compilations() == 0 and len(list(directory.iterdir())) == 1


def test_jaxs_own_cache_replaces_this_one(directory, tmp_path):
    program = f"import runpy; runpy.run_path({__file__!r})['count_compilations']()"
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0
    assert not directory.exists()


def test_a_directory_that_others_can_write_is_not_read(directory):
    count_compilations()
    directory.chmod(0o777)
    assert count_compilations() == 1


def test_an_unwritable_location_costs_only_compilations(directory, monkeypatch):
    directory.write_text("A file, where the directory would be.")
    assert [count_compilations(), count_compilations()] == [1, 1]
    directory.unlink()

    def refuse_write(**_):
        raise PermissionError

    monkeypatch.setattr(compilation_cache.tempfile, "NamedTemporaryFile", refuse_write)
    assert [count_compilations(), count_compilations()] == [1, 1]


def test_the_least_recently_used_entries_are_evicted(directory, monkeypatch):
    count_compilations("first")
    (first,) = directory.iterdir()
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 2.5 * first.stat().st_size)
    count_compilations("second")
    for path in directory.iterdir():
        os.utime(path, (1, 1))
    assert [count_compilations(name) for name in ("first", "third", "first", "second")] == [0, 1, 0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is a convention of Linux.")
def test_the_environment_moves_or_disables_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("BAYES_METATENSOR_CACHE", "off")
    assert count_compilations() == 1 and not list(tmp_path.iterdir())
    monkeypatch.delenv("BAYES_METATENSOR_CACHE")
    assert count_compilations() == 1 and len(list(tmp_path.glob("bayes_metatensor/compiled/*"))) == 1
