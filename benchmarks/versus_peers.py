"""Whole fits beside Bambi and glmmTMB, each in a fresh process.

    apt-get install r-cran-glmmtmb
    python -m venv bambi && bambi/bin/pip install bambi nutpie
    python benchmarks/versus_peers.py lenk verbagg --bambi bambi/bin/python

This package and Bambi both keep compiled code on disk. Each is timed with an empty cache and, with
``--cached``, a second time. Their times include R-hat and ESS; glmmTMB's is that of the fit alone.
Bambi is stopped at ``--timeout-ratio`` times this package's time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
from cases import load_case

import bayes_metatensor as bmt


def time_process(python, fitter, case, cache, timeout=None):
    """The wall time of a whole process, and the last line that it prints."""
    caches = dict(
        BAYES_METATENSOR_CACHE=cache, PYTENSOR_FLAGS=f"base_compiledir={cache}", NUMBA_CACHE_DIR=cache
    )
    command, start = [python, Path(__file__).with_name("cold_fit.py"), fitter, case], time.perf_counter()
    output = subprocess.check_output(command, text=True, env=os.environ | caches, timeout=timeout)
    return time.perf_counter() - start, output.splitlines()[-1]


def time_adaptation(case):
    """Seconds to adapt to 10 rows of a new task and to predict 100."""
    rows, roles = load_case(case)
    fit = bmt.MetaTensor(**roles).fit(rows, progress=False, warmup=100, draws=64)
    new = rows[rows[roles["task"]] == rows[roles["task"]].iloc[0]].assign(**{roles["task"]: -1})
    query = new.sample(100, replace=True, random_state=0)
    return np.median(timeit.repeat(lambda: fit.adapt(new[:10]).predict(query), number=1, repeat=20))


def compare_case(case, arguments):
    with tempfile.TemporaryDirectory() as cache:
        print(f"{case}: glmmTMB {time_process(sys.executable, 'glmmTMB', case, cache)[1]} s")
        for state in ["empty cache"] + ["cached"] * arguments.cached:
            seconds, report = time_process(sys.executable, "package", case, cache)
            print(f"  {state}: {seconds:.1f} s ({report})")
            if not arguments.bambi:
                continue
            timeout = arguments.timeout_ratio * seconds
            try:
                peer_seconds, report = time_process(arguments.bambi, "bambi", case, cache, timeout)
                print(f"    Bambi {peer_seconds:.1f} s ({report}), ratio {seconds / peer_seconds:.2f}")
            except subprocess.TimeoutExpired:
                print(f"    Bambi stopped at {timeout:.0f} s")
    if arguments.cached:
        print(f"  adapt and predict: {1e3 * time_adaptation(case):.0f} ms")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--bambi", help="the Python of an environment that has Bambi and nutpie")
    parser.add_argument("--cached", action="store_true", help="also time a second fit, and adaptation")
    parser.add_argument("--timeout-ratio", type=float, default=10)
    arguments = parser.parse_args()
    for name in arguments.cases:
        compare_case(name, arguments)
