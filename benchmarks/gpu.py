"""Whole default fits on a GPU and on its host's CPU. Needs JAX with CUDA, and at least four cores.

    python benchmarks/gpu.py cpu wide million million_binary
    python benchmarks/gpu.py gpu wide million million_binary

Each run writes its posterior means to the working directory. The second run of a case compares the two.
"""

import resource
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from cases import load_case

import bayes_metatensor as bmt


def time_fit(case, platform):
    rows, roles = load_case(case)
    start = time.perf_counter()
    with jax.default_device(platform):
        fit = bmt.MetaTensor(**roles).fit(rows, seed=int(platform == "gpu"), progress=False)
    seconds, posterior, report = time.perf_counter() - start, fit.posterior, fit.diagnose()
    print(
        f"{case} on the {platform}: {seconds:.0f} s, "
        f"{posterior.info['warmup'] + posterior.info['sweeps']} sweeps, "
        f"R-hat {report.max_rhat:.3f}, ESS {report.min_ess:.0f}, "
        f"peak host memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB",
        flush=True,
    )
    summaries = [
        (trace.mean(axis=(0, 1)), trace.var(axis=(0, 1)) / posterior.checks[f"ess_{name}"])
        for name, trace in sorted(posterior.traces.items())
    ]
    np.save(f"{case}.{platform}.npy", np.hstack([np.reshape(pair, (2, -1)) for pair in summaries]))


def compare_posteriors(case):
    paths = [Path(f"{case}.{platform}.npy") for platform in ("cpu", "gpu")]
    if all(path.exists() for path in paths):
        cpu, gpu = map(np.load, paths)
        z = (cpu[0] - gpu[0]) / np.sqrt(cpu[1] + gpu[1])
        print(
            f"{case}: {len(z)} means differ by {np.sqrt(np.mean(z**2)):.2f} standard errors (RMS), "
            f"at most {abs(z).max():.1f}"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[2:]:
        time_fit(name, sys.argv[1])
        compare_posteriors(name)
