"""Running chains: seeds, stopping, compiled code and interruption."""

import _thread
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from tqdm import notebook

import bayes_metatensor as bmt
from bayes_metatensor import ConvergenceWarning
from bayes_metatensor.inference import chains, convergence, hardware, sample

pytestmark = pytest.mark.filterwarnings("ignore::bayes_metatensor.ConvergenceWarning")


def fit_simulation(tasks=128, data_seed=0, change=None, priors=None, **options):
    rows, roles = bmt.datasets.simulate(d1=4, d2=2, rank=1, tasks=tasks, rows=12, seed=data_seed).frame()
    return bmt.MetaTensor(**roles, priors=priors or bmt.Priors()).fit(
        change(rows) if change else rows, **{"progress": False} | options
    )


@pytest.fixture(scope="module")
def default():
    return fit_simulation()


def test_the_default_fit_converges_and_prunes(default):
    report = default.diagnose()
    assert report.ok and report.components == 1 and default.posterior.info["gated"]
    assert default.posterior.checks["rhat_coef"].shape == (128, 5)
    assert default.posterior.draws["A1"].dtype == np.float64 and not jax.config.jax_enable_x64


def test_the_seed_fixes_the_draws_even_among_other_fits():
    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(
            lambda seed: fit_simulation(seed=seed, draws=50).posterior.draws, [0, 0, 1]
        )
    assert all(np.array_equal(first[name], again[name]) for name in first)
    # A chain may stay put for a sweep, but no two chains share a draw.
    own = [np.unique(chain) for chain in (*first["sigma"], *other["sigma"])]
    assert first["sigma"].shape == (4, 50) and len(np.unique(np.concatenate(own))) == sum(map(len, own)) > 390


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_fails_at_once_with_the_remedy(default):
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="'spawn'"):
        pool.apply_async(hardware.select_device, [0]).get(timeout=30)


def test_a_notebook_progress_bar_grows_with_the_run(monkeypatch):
    bar = notebook.tqdm(total=1, display=False)
    monkeypatch.setattr(sample, "tqdm", lambda **_: bar)
    fit_simulation(warmup=8, draws=40)
    assert bar.container.children[1].max == bar.total == bar.n


def test_similar_data_and_other_priors_compile_nothing(default):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    try:
        fit_simulation(
            tasks=123, data_seed=5, draws=77, warmup=40, chains=3, priors=bmt.Priors(mean=2.0, log_noise=1.0)
        )
        assert not [name for name in events if "backend_compile" in name]
        jax.jit(lambda v: v + 61)(np.ones(3))
        assert [name for name in events if "backend_compile" in name], "the listener records compilations"
    finally:
        jax.monitoring.clear_event_listeners()


def test_units_change_nothing_else(default):
    def convert(rows):
        return rows.assign(response=1e6 * rows["response"], x0=rows["x0"] + 1e3, y1=7 * rows["y1"] - 50)

    rows = bmt.datasets.simulate(d1=4, d2=2, rank=1, tasks=128, rows=12).frame()[0]
    before, after = default.predict(rows), fit_simulation(change=convert).predict(convert(rows)) / 1e6
    # Rounding sends the chains apart, so the fits agree as two seeds do: within the error of 256 draws.
    assert ((before - after).abs().max(axis=1) < 4 * before["sd"] / 256**0.5).all()


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_data_with_next_to_no_noise(noise):
    def scale_noise(rows):
        return rows.assign(response=rows["signal"] + noise * (rows["response"] - rows["signal"]))

    rows = bmt.datasets.simulate(d1=4, d2=2, rank=1, tasks=128, rows=12).frame()[0]
    prediction = fit_simulation(change=scale_noise, draws=100).predict(rows)
    assert np.abs(prediction["mean"] - rows["signal"]).max() < 0.01 and np.isfinite(prediction["sd"]).all()


def test_a_capped_run_warns(monkeypatch):
    monkeypatch.setattr(sample, "compute_max_steps", lambda method, work: 1500)
    monkeypatch.setattr(convergence, "compute_min_ess", lambda chain_count: 1e9)
    with pytest.warns(ConvergenceWarning, match="not converged"):
        info = fit_simulation(chains=2).posterior.info
    assert info["thin"] == 2 and 1500 <= info["warmup"] + info["sweeps"] < 1700


def test_ctrl_c_stops_every_chain(default, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    updates, threads = [], set()

    def update(self, steps):
        threads.add(threading.current_thread())
        updates.append(steps)
        if len(updates) == 40:
            _thread.interrupt_main()

    monkeypatch.setattr(chains.tqdm, "update", update)
    with pytest.raises(KeyboardInterrupt):
        fit_simulation(warmup=1_000_000)
    for thread in threads:
        thread.join()
    assert sum(updates) < 100_000
