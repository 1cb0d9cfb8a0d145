"""The same draws on a CPU, a GPU, and several devices or processes."""

import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sampler_checks import create_chain

import bayes_metatensor as bmt
from bayes_metatensor.inference import hardware, sweep_data
from bayes_metatensor.inference.blocks.steps import SLICE_DRAWS, slice_sample
from bayes_metatensor.inference.randomness import RandomPool
from bayes_metatensor.inference.sweep import run_sweep
from bayes_metatensor.models import Observations, Priors

pytestmark = pytest.mark.filterwarnings("ignore::bayes_metatensor.ConvergenceWarning")
needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="There is no GPU.")


def trace_vectorised_sweep():
    """A sweep of three gated chains, traced anew for the default device, and its arguments."""
    truth, rng = bmt.datasets.simulate(d1=8, d2=2, rank=2, tasks=8, rows=12), np.random.default_rng(0)
    x, y = (np.column_stack([np.ones(len(a)), a]) for a in (truth.X, truth.Y))
    data, state = create_chain(Observations(x, y, truth.task, truth.R), priors=Priors(gated=True))
    state = state.replace_sites(A2=rng.normal(size=(3, 2)), is_gated=np.True_)
    arguments = jax.tree.map(lambda a: np.stack([a] * 3), state), data, jax.random.split(jax.random.key(0), 3)
    function = jax.vmap(lambda *a: run_sweep(*a)[0].get_sites(), (0, None, 0))
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0}).trace(
        *arguments
    ), arguments


def test_the_sweep_for_a_gpu_draws_what_a_cpu_does(monkeypatch):
    """Without a GPU, the CPU runs the code that is meant for one."""
    with jax.enable_x64(True):
        with jax.default_device("cpu"):
            traced, arguments = trace_vectorised_sweep()
            expected = traced.lower().compile()(*arguments)
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        traced, arguments = trace_vectorised_sweep()
        actual = traced.lower().compile()(*arguments)
    # A loop of unknown length, or a branch, would wait for the host.
    assert not re.findall(r"\b(?:while|cond)\[", str(traced.jaxpr))
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_slice_step_is_the_same_in_sequence_and_in_parallel(monkeypatch):
    sd = np.geomspace(1e-7, 10, 200)  # The narrowest exhaust their proposals.
    uniforms = np.random.default_rng(0).uniform(size=SLICE_DRAWS.uniforms * len(sd))

    def take_step(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        rng = RandomPool(None, jnp.asarray(uniforms))
        return np.asarray(slice_sample(lambda s: -((s / sd - 1) ** 2) / 2, 3.0, rng, len(sd))[0])

    with jax.enable_x64(True):
        sequential, parallel = take_step("cpu"), take_step("gpu")
    np.testing.assert_allclose(parallel, sequential, atol=1e-14)
    assert 20 < np.sum(sequential == 0) < 180


def test_small_work_goes_to_the_cpu_unless_the_user_chooses(monkeypatch):
    def is_on_cpu(*arguments):
        with hardware.select_device(*arguments):
            return hardware.is_on_cpu()

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    small, large = hardware.MIN_GPU_SIZE - 1, hardware.MIN_GPU_SIZE
    assert is_on_cpu(small) and not is_on_cpu(large) and is_on_cpu(large, jax.devices("cpu"))
    with jax.default_device("gpu"):
        assert not is_on_cpu(small)
    with jax.default_device("cpu"):
        assert is_on_cpu(large)
    assert jax.config.jax_default_device is None


def sample_short_traces(**options):
    rows, roles = bmt.datasets.simulate(d1=4, d2=2, rank=1, tasks=128, rows=12).frame()
    model = bmt.MetaTensor(**roles, rank=1, priors=bmt.Priors(gated=True))
    return model.fit(rows, chains=2, warmup=8, draws=8, progress=False, **options).posterior.traces


@pytest.mark.parametrize("devices", [[], "gpu", jax.devices()[0]], ids=["none", "a name", "no list"])
def test_devices_must_be_a_list_of_devices(devices):
    with pytest.raises(ValueError, match="devices must be a list"):
        sample_short_traces(devices=devices)


@needs_gpu
@pytest.mark.parametrize("choice", ["large data", "devices"])
def test_a_gpu_gives_the_draws_of_a_cpu(choice, monkeypatch):
    used = set()

    def record_devices(*arguments):
        result = hardware.put_on_device(*arguments)
        used.update(device.platform for leaf in jax.tree.leaves(result) for device in leaf.devices())
        return result

    monkeypatch.setattr(sweep_data, "put_on_device", record_devices)
    expected = sample_short_traces()
    assert used == {"cpu"}
    if choice == "large data":
        monkeypatch.setattr(hardware, "MIN_GPU_SIZE", 0)
    actual = sample_short_traces(devices=jax.devices()[:1] if choice == "devices" else None)
    assert "gpu" in used
    for name, trace in actual.items():
        np.testing.assert_allclose(trace, expected[name], atol=1e-3)


SHARDED = """
import sys, warnings, jax
port, process, path = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
import bayes_metatensor as bmt
warnings.simplefilter("ignore")
rows, roles = bmt.datasets.simulate(d1=4, d2=2, rank=1, tasks=128, rows=12).frame()
model = bmt.MetaTensor(**roles, rank=1, priors=bmt.Priors(gated=True))
fit = model.fit(rows, devices=jax.devices("cpu"), chains=2, warmup=8, draws=8, progress=False)
fit.save(path)
"""


@pytest.mark.slow
def test_tasks_sharded_over_two_processes_give_the_draws_of_one_device(tmp_path, process_count=2):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    paths = [tmp_path / f"{process}.nc" for process in range(process_count)]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    runs = [
        subprocess.Popen([sys.executable, "-c", SHARDED, port, str(process), path], env=environment)
        for process, path in enumerate(paths)
    ]
    try:
        assert [run.wait(400) for run in runs] == [0] * process_count
    finally:
        for run in runs:
            run.kill()
    # The random numbers are the same, so a short run differs by rounding alone.
    # With several components, their rotation in warm-up would magnify that.
    expected = sample_short_traces()
    for path in paths:
        for name, trace in bmt.load(path).posterior.traces.items():
            np.testing.assert_allclose(trace, expected[name], atol=1e-4)
