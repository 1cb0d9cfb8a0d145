"""Compare `adapt` with a refit, on few rows, on many, and on tasks unlike any in training.

python benchmarks/adapt_vs_refit.py [many] [underdetermined] [CASE ...]

A case is one of ``cases.OPTION_CASES``, which is compared at 1, 5 and 20 rows.
"""

import sys
import warnings
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import ndtr

import bayes_metatensor as bmt

SIZE = dict(d1=10, d2=3, rank=2)
TASKS, ROWS, QUERY = 100, 20, 30


def simulate(new_tasks, new_rows, size=SIZE, tasks=TASKS, rows=ROWS):
    """A model, its training rows, and new tasks with ``new_rows`` rows after `QUERY` rows to score."""
    counts = np.repeat([rows, QUERY + new_rows], [tasks, new_tasks])
    frame, roles = bmt.datasets.simulate(**size, tasks=len(counts), rows=counts).frame()
    return bmt.MetaTensor(**roles), frame[frame.task < tasks], frame[frame.task >= tasks]


def split(new, rows):
    return new[new.order.between(QUERY, QUERY + rows - 1)], new[new.order < QUERY]


def predict_by_chain(fit, query):
    """The expected response's mean and sd, and their Monte Carlo variances from the spread between chains."""
    estimates, draws = [], fit.posterior.draws
    for chain in range(len(draws["sigma"])):
        posterior = replace(fit.posterior, draws={name: value[[chain]] for name, value in draws.items()})
        estimates.append(replace(fit, parameters=posterior).predict(query, kind="mean")[["mean", "sd"]])
    return np.mean(estimates, axis=0), np.var(estimates, axis=0, ddof=1) / len(estimates)


def compute_gaps(model, fit, training, support, query):
    """The RMS gap between adapt and a refit, for the mean and the sd: in standard errors, and in sds."""
    # The refit keeps the first fit's centres and scales. New ones would move its priors slightly.
    with patch.object(type(fit.encoder), "learn", lambda *_: fit.encoder):
        refit = model.fit(pd.concat([training, support]), seed=len(support), draws=1000, progress=False)
    (actual, variance), (expected, refit_variance) = (
        predict_by_chain(f, query) for f in (fit.adapt(support), refit)
    )
    squares = np.mean(((actual - expected) / expected[:, 1:]) ** 2, axis=0)
    return np.sqrt(squares / np.mean((variance + refit_variance) / expected[:, 1:] ** 2, axis=0)), np.sqrt(
        squares
    )


def compare_few_rows(case):
    from cases import load_case, simulate_option_case

    training, roles = load_case(case)
    new = simulate_option_case(case, row_count=36, seed=21)[0].query("task == 0").assign(task=-1)
    new = new.assign(order=(new["order"] % 16), is_query=new["order"] >= 20)
    model = bmt.MetaTensor(**roles)
    fit = model.fit(training, draws=1000, progress=False)
    gaps = [compute_gaps(model, fit, training, new[:count], new[new["is_query"]]) for count in (1, 5, 20)]
    errors, sds = np.round(gaps, 2).swapaxes(0, 1)
    print(
        f"{case}, mean and sd at 1, 5, 20 rows: {errors.tolist()} standard errors, {sds.tolist()} sds",
        flush=True,
    )


def score(fit, query, sigma=1.0):
    """Squared error of the mean in noise variances, and the exact coverage of the 90% intervals."""
    found = fit.predict(query)
    inside = ndtr((found.upper - query.signal) / sigma) - ndtr((found.lower - query.signal) / sigma)
    return {"error": np.mean((found["mean"] - query.signal) ** 2) / sigma**2, "coverage": inside.mean()}


def least_squares_error(support, query, features, sigma):
    errors = []
    for (_, given), (_, asked) in zip(support.groupby("task"), query.groupby("task"), strict=True):
        x, z = (np.column_stack([np.ones(len(part)), part[features]]) for part in (given, asked))
        errors.append((z @ np.linalg.lstsq(x, given.response)[0] - asked.signal) ** 2)
    return np.mean(errors) / sigma**2


def many_rows(new_tasks=60):
    model, training, new = simulate(new_tasks, 5000)
    fit, features, table = model.fit(training, progress=False), list(model.features), {}
    slopes = np.random.default_rng(1).normal(size=(TASKS + new_tasks, len(features)))
    noise, elsewhere = new.response - new.signal, np.vecdot(new[features].to_numpy(), slopes[new.task])
    kinds = {
        "ordinary": (new.signal, 1.0),
        "other slopes": (elsewhere, 1.0),
        "somewhat other slopes": (new.signal + elsewhere / 3, 1.0),
        "noise / 10": (new.signal, 0.1),
        "noise x 2.5": (new.signal, 2.5),
        "noise x 10": (new.signal, 10.0),
    }
    for kind, (signal, sigma) in kinds.items():
        for rows in (20, 500, 5000):
            support, query = split(new.assign(signal=signal, response=signal + sigma * noise), rows)
            adapted = fit.adapt(support)
            table[kind, rows] = score(adapted, query, sigma) | {
                "least squares error": least_squares_error(support, query, features, sigma),
                "told to refit": adapted.adaptation().refit.mean(),
            }
            if rows == 500 and sigma == 1:
                refit = model.fit(pd.concat([training, support]), progress=False)
                table[kind, rows]["refit error"] = score(refit, query, sigma)["error"]
    print(f"{new_tasks} new tasks of each kind; errors in noise variances")
    print(pd.DataFrame(table).T.round(4).to_string(), end="\n\n")


def underdetermined(new_tasks=200):
    model, training, new = simulate(new_tasks, 20, dict(d1=100, d2=50, rank=10), tasks=200, rows=5)
    fit, table = model.fit(training, progress=False, warmup=200, draws=200), {}
    for rows in (0, 2, 5, 10, 20):
        support, query = split(new, rows)
        adapted = fit.adapt(support)
        table[rows] = score(adapted, query) | {"median efficiency": adapted.adaptation().efficiency.median()}
    print(f"1,000 training rows for 100 features and rank 10; zero's error is {np.mean(query.signal**2):.2f}")
    print(pd.DataFrame(table).T.round(3), end="\n\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", bmt.RefitWarning)
    parts = {"many": many_rows, "underdetermined": underdetermined}
    for name in sys.argv[1:] or parts:
        parts[name]() if name in parts else compare_few_rows(name)
