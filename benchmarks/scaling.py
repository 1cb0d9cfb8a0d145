"""How a sweep's cost grows, and the time and memory of each step after a fit. Linux only.

python benchmarks/scaling.py sweeps                     # ten times the tasks, rows or levels
python benchmarks/scaling.py steps million poisson      # cases of cases.py
python benchmarks/scaling.py steps poisson:1290         # a family or a term, with this many tasks
python benchmarks/scaling.py evaluate poisson:1290      # `steps` omits it if a task count is given
python benchmarks/scaling.py points million             # the point estimators
"""

import io
import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from cases import OPTION_CASES, load_case, simulate_option_case
from timing import create_sweep_timer

import bayes_metatensor as bmt


def measure_step(name, function):
    """Print a step's time and the process's peak memory during it."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start, result = time.perf_counter(), function()
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(f"{name} {time.perf_counter() - start:.2f} s, {peak:.0f} MB;", end=" ", flush=True)
    return result


def simulate_crossed_rows(multiple):
    """``multiple`` times 73,000 rows, 1,128 tasks and 2,972 crossed levels."""
    rows, roles = simulate_option_case("groups", 1128 * multiple, 65)
    return rows.assign(rater=np.random.default_rng(0).integers(2972 * multiple, size=len(rows))), roles


def simulate_compressible_rows(multiple):
    rows, roles = simulate_option_case("smooth", 256, 30 * multiple)
    return rows, roles | dict(groups=["school"])


def measure_sweeps():
    for name, simulate in {
        "tasks": lambda multiple: bmt.datasets.simulate(tasks=1000 * multiple).frame(),
        "rows, with a curve, a shared slope and a nested group": simulate_compressible_rows,
        "rows, tasks and crossed levels": simulate_crossed_rows,
    }.items():
        timers = [create_sweep_timer(*simulate(multiple)) for multiple in (1, 10)]
        # The sizes alternate, so that a drift in the machine's speed is not read as growth.
        small, large = np.median([[timer() for timer in timers] for _ in range(3)], axis=0)
        print(
            f"10 times the {name}: {1e3 * small:.1f} to {1e3 * large:.1f} ms, {large / small:.1f} times",
            flush=True,
        )


def load_sized_case(case):
    name, _, task_count = case.partition(":")
    return simulate_option_case(name, int(task_count)) if task_count else load_case(name)


def measure_steps(case):
    rows, roles = load_sized_case(case)
    query, task = rows.sample(min(len(rows), 100_000), random_state=0), roles["task"]
    new = rows[rows[task] == rows[task].iloc[-1]][:16].assign(**{task: -1})
    print(f"\n{case}:", end=" ")
    fit, stream = measure_step("fit", lambda: bmt.MetaTensor(**roles).fit(rows, progress=False)), io.BytesIO()
    print(f"converged {fit.diagnose().ok};", end=" ")
    for step, function in {
        "adapt": lambda: fit.adapt(new).predict(new),
        "predict": lambda: fit.predict(query),
        "coef": fit.coef,
        "sample": lambda: fit.sample(query[:1000]),
        "summarize_effects": fit.summarize_effects,
        "check_residuals": fit.check_residuals,
        "select_rows": lambda: fit.select_rows(new, 5),
        "save": lambda: fit.save(stream),
        "load": lambda: bmt.load(io.BytesIO(stream.getvalue())),
    }.items():
        measure_step(step, function)
    if case in OPTION_CASES:
        measure_evaluation(case)


def measure_evaluation(case):
    rows, roles = load_sized_case(case)
    measure_step("evaluate", lambda: bmt.evaluate(bmt.MetaTensor(**roles), rows, progress=False))


def measure_point_fits(case):
    rows, roles = load_case(case)
    for method in ("moments", "regression"):
        measure_step(method, lambda method=method: bmt.MetaTensor(**roles).fit(rows, method=method))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "sweeps":
        measure_sweeps()
    commands = {"steps": measure_steps, "evaluate": measure_evaluation, "points": measure_point_fits}
    for argument in sys.argv[2:]:
        commands[sys.argv[1]](argument)
    print()
