"""Default fits on simulated designs with known truth, beside lme4. Needs Rscript and Debian's r-cran-lme4.

    python benchmarks/robustness.py [--replicates 4] [DESIGN ...]

Each fit predicts further rows of its training tasks, and rows of new tasks from 0 and from 5 rows. lme4 has
correlated random slopes, and gets the exact conditional of its own estimates. A design passes if in each of
the three settings, over the replicates, predictions are finite, the squared error is at most 1.1 times
lme4's, and 90% intervals cover at least 85%.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_metatensor as bmt

MODEL = bmt.MetaTensor("y", "task", ["x1", "x2"], ["z"])
NEW_TASK_COUNT, SUPPORT_ROWS, QUERY_ROWS = 60, 5, 8


def sample_normal(rng, size):
    return rng.normal(size=size)


@dataclass(frozen=True)
class Design:
    """``y = z + level + (1 + slope_1) x1 + (slope_2 - 0.5) x2 + noise``, and departures from it.

    The functions take a generator and either a size, or a frame of the rows so far.
    """

    task_count: int = 48
    sample_sizes: Callable = lambda rng, size: np.full(size, 12)
    level_sd: float = 1.0
    slope_sd: float = 0.5
    noise_sd: float = 0.5
    sample_task_feature: Callable = sample_normal
    sample_effects: Callable = sample_normal
    sample_noise: Callable = sample_normal
    sample_x1: Callable = lambda rng, rows: rng.normal(size=len(rows))
    scale_noise: Callable = lambda rng, rows: 1.0
    transform_rows: Callable = lambda rows: rows


def create_sizes(count):
    return lambda rng, size: np.full(size, count)


def sample_by_task(rng, rows):
    return rng.normal(size=rows.task.max() + 1)[rows.task]


def sample_poisson_response(rows):
    rate = np.exp((rows.signal / 2 - 1.5).clip(upper=3))
    return rows.assign(signal=rate, y=np.random.default_rng(rows.z.argmax()).poisson(rate))


DESIGNS = {
    "baseline": Design(),
    "tiny_and_huge_columns": Design(
        transform_rows=lambda r: r.assign(x1=r.x1 * 1e-7, x2=r.x2 * 1e8, z=r.z * 1e5)
    ),
    "shifted_columns": Design(
        transform_rows=lambda r: r.assign(x1=r.x1 + 2e3, y=r.y + 1e8, signal=r.signal + 1e8)
    ),
    "tiny_response": Design(transform_rows=lambda r: r.assign(y=r.y * 1e-9, signal=r.signal * 1e-9)),
    "identical_tasks": Design(level_sd=0, slope_sd=0),
    "levels_only": Design(slope_sd=0),
    "slopes_only": Design(level_sd=0),
    "levels_100_noise_sds": Design(level_sd=50),
    "levels_1e5_noise_sds": Design(level_sd=5e4),
    "slopes_20_noise_sds": Design(slope_sd=10),
    "mostly_noise": Design(noise_sd=8),
    "nearly_exact": Design(noise_sd=1e-3),
    "1_row": Design(task_count=192, sample_sizes=create_sizes(1)),
    "2_rows": Design(task_count=192, sample_sizes=create_sizes(2)),
    "2000_rows": Design(sample_sizes=create_sizes(2000)),
    "1_to_3000_rows": Design(sample_sizes=lambda rng, size: np.geomspace(1, 3000, size).astype(int)),
    "3_tasks": Design(task_count=3, sample_sizes=create_sizes(30)),
    "8_tasks": Design(task_count=8),
    "5000_tasks": Design(task_count=5000),
    "rounded_response": Design(transform_rows=lambda r: r.assign(y=r.y.round())),
    "coarse_response": Design(transform_rows=lambda r: r.assign(y=3 * (r.y / 3).round())),
    "sparse_counts": Design(transform_rows=sample_poisson_response),
    "binary_feature": Design(sample_x1=lambda rng, rows: 1.0 * (rng.random(len(rows)) < 0.5)),
    "rare_feature": Design(sample_x1=lambda rng, rows: 3.0 * (rng.random(len(rows)) < 0.04)),
    "lognormal_feature": Design(sample_x1=lambda rng, rows: rng.lognormal(0, 1.5, len(rows))),
    "lognormal_task_feature": Design(sample_task_feature=lambda rng, size: rng.lognormal(0, 1.2, size)),
    "collinear_features": Design(sample_x1=lambda rng, rows: rows.x2 + 0.05 * rng.normal(size=len(rows))),
    "feature_follows_level": Design(sample_x1=lambda rng, rows: rows.level + rng.normal(size=len(rows))),
    "feature_opposes_level": Design(sample_x1=lambda rng, rows: rng.normal(size=len(rows)) - 2 * rows.level),
    "staggered_windows": Design(
        slope_sd=0.02, sample_x1=lambda rng, rows: 30 * sample_by_task(rng, rows) + rng.normal(size=len(rows))
    ),
    "heavy_tailed_noise": Design(sample_noise=lambda rng, size: rng.standard_t(3, size)),
    "skewed_noise": Design(sample_noise=lambda rng, size: rng.exponential(size=size) - 1),
    "heavy_tailed_effects": Design(sample_effects=lambda rng, size: rng.standard_t(3, size)),
    "two_kinds_of_task": Design(
        sample_effects=lambda rng, size: (
            2 * np.sign(rng.normal(size=(size[0], 1))) + 0.2 * rng.normal(size=size)
        )
    ),
    "noise_varies_by_task": Design(scale_noise=lambda rng, rows: np.exp(sample_by_task(rng, rows))),
    "noise_follows_level": Design(scale_noise=lambda rng, rows: np.exp(0.7 * rows.level)),
}


def simulate_rows(design, seed):
    """Training rows, support rows of new tasks, and query rows of all tasks, by the column ``part``."""
    rng, task_count = np.random.default_rng(seed), design.task_count + NEW_TASK_COUNT
    sizes = np.append(design.sample_sizes(rng, design.task_count), np.full(NEW_TASK_COUNT, SUPPORT_ROWS))
    task = np.repeat(np.arange(task_count), sizes + QUERY_ROWS)
    level, slope_1, slope_2 = design.sample_effects(rng, (task_count, 3))[task].T
    z = design.sample_task_feature(rng, task_count)[task]
    rows = pd.DataFrame({"task": task, "z": z, "level": level, "x2": rng.normal(size=len(task))})
    rows["x1"] = design.sample_x1(rng, rows)
    slopes = (1 + design.slope_sd * slope_1) * rows.x1 + (design.slope_sd * slope_2 - 0.5) * rows.x2
    rows["signal"] = z + design.level_sd * level + slopes
    rows["y"] = rows.signal + design.noise_sd * design.scale_noise(rng, rows) * design.sample_noise(
        rng, len(task)
    )
    is_query, is_new = rows.groupby("task").cumcount() >= sizes[task], task >= design.task_count
    rows["part"] = np.array(["train", "support", "known", "new"])[2 * is_query + is_new]
    return design.transform_rows(rows[(rows.part != "known") | (task < 200)])


def predict_mixed_model(estimates, observed, query):
    """The conditional mean of standardised query rows, given their task's observed rows."""
    fixed, covariance, noise = estimates[:4], estimates[4:13].reshape(3, 3), estimates[13]
    observed, query = (rows.assign(constant=1.0) for rows in (observed, query))
    prediction, columns = query[["constant", "x1", "x2", "z"]] @ fixed, ["constant", "x1", "x2"]
    for task, rows in observed[observed.task.isin(query.task)].groupby("task"):
        x, residual = rows[columns].to_numpy(), rows.y - rows[[*columns, "z"]] @ fixed
        effect = np.linalg.solve(covariance @ x.T @ x + noise * np.eye(3), covariance @ x.T @ residual)
        prediction[query.task == task] += query.loc[query.task == task, columns] @ effect
    return prediction


def score_design(design, replicate_count):
    """Each setting's scores, and the number of converged fits."""
    frames = [simulate_rows(design, seed) for seed in range(replicate_count)]
    columns, scores, converged_count = ["y", "x1", "x2", "z"], [], 0
    with tempfile.TemporaryDirectory() as directory:
        scalings = [rows.loc[rows.part == "train", columns].agg(["mean", "std"]) for rows in frames]
        standardised = [
            rows.assign(**(rows[columns] - s.loc["mean"]) / s.loc["std"])
            for rows, s in zip(frames, scalings, strict=True)
        ]
        for seed, rows in enumerate(standardised):
            rows[rows.part == "train"].to_csv(Path(directory, f"{seed}.csv"))
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), directory], check=True)
        estimates = [np.loadtxt(Path(directory, f"{seed}.csv.out")) for seed in range(replicate_count)]
    for rows, scaled, scaling, estimate in zip(frames, standardised, scalings, estimates, strict=True):
        fit = MODEL.fit(rows[rows.part == "train"], progress=False)
        converged_count += fit.diagnose().ok
        for setting, predictor, observed_part, query_part in (
            ("known", fit, "train", "known"),
            ("new_0", fit, "train", "new"),
            ("new_5", fit.adapt(rows[rows.part == "support"]), "support", "new"),
        ):
            query = rows[rows.part == query_part]
            ours = predictor.predict(query)
            peer = predict_mixed_model(estimate, scaled[rows.part == observed_part], scaled.loc[query.index])
            peer = scaling.y["mean"] + scaling.y["std"] * peer
            errors = {
                f"{name}_{target}": (mean - query[target]) ** 2
                for name, mean in (("ours", ours["mean"]), ("peer", peer))
                for target in ("y", "signal")
            }
            is_covered, is_finite = query.y.between(ours.lower, ours.upper), np.isfinite(ours).all(axis=1)
            scores.append(pd.DataFrame(errors).assign(setting=setting, coverage=is_covered, finite=is_finite))
    return pd.concat(scores).groupby("setting").mean(), converged_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--replicates", type=int, default=4)
    arguments, failed = parser.parse_args(), []
    warnings.simplefilter("ignore")
    print(
        "Over lme4's: squared error on responses, and on true means. Columns: known, new with 0 and 5 rows."
    )
    for name in arguments.designs:
        table, converged_count = score_design(DESIGNS[name], arguments.replicates)
        ratio, signal_ratio = table.ours_y / table.peer_y, table.ours_signal / table.peer_signal
        is_met = ((ratio <= 1.1) & (table.coverage >= 0.85) & (table.finite == 1)).all()
        failed += [] if is_met else [name]
        figures = (
            "/".join(f"{value:.2f}" for value in column) for column in (ratio, signal_ratio, table.coverage)
        )
        print(
            "{:4} {:24} responses {}  means {}  coverage {}".format(
                "ok" if is_met else "FAIL", name, *figures
            ),
            f" converged {converged_count}/{arguments.replicates}",
            flush=True,
        )
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
