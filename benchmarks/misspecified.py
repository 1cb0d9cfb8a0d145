"""Coverage and log score on new tasks, when the data do not follow the model.

python benchmarks/misspecified.py
"""

import warnings

import numpy as np

import bayes_metatensor as bmt

SHOTS, NEW = (0, 2, 5, 10), 300


def simulate(tasks=144, rows=20, rank=3, slopes=None, noise=None, seed=0):
    """Rows of the paper's model at d1 = 10, d2 = 6, with other slopes or noise if these are given."""
    rng = np.random.default_rng(seed + 100)
    truth = bmt.datasets.simulate(10, 6, rank, tasks + NEW, np.repeat([rows, 30], [tasks, NEW]), seed=seed)
    frame, roles = truth.frame()
    if slopes:
        beta = slopes(rng, truth)
        frame["signal"] = beta[truth.task, 0] + np.vecdot(truth.X, beta[truth.task, 1:])
    frame["response"] = frame["signal"] + (noise or np.random.Generator.standard_normal)(rng, len(frame))
    return frame[frame["task"] < tasks], frame[frame["task"] >= tasks], roles


def score(name, train, new, roles, **options):
    fit = bmt.MetaTensor(**roles | options).fit(train, progress=False)
    query, coverage, log_score = new[new["order"] >= max(SHOTS)], [], []
    for shots in SHOTS:
        adapted = fit.adapt(new[new["order"] < shots])
        prediction = adapted.predict(query)
        coverage.append(query["response"].between(prediction["lower"], prediction["upper"]).mean())
        log_score.append(np.mean(adapted.log_density(query)))
    report = fit.diagnose()
    print(
        f"{name:32} coverage {np.round(coverage, 3)}  log score {np.mean(log_score):.4f}  "
        f"R-hat {report.max_rhat:.3f}  ESS {report.min_ess:.0f}",
        flush=True,
    )


def full_rank(rng, truth):
    return 0.3 + rng.normal(size=(len(truth.Y), 11)) @ rng.normal(size=(11, 11)) / 7


def random_intercept_and_two_factors(rng, truth):
    beta = 0.2 + rng.normal(size=(len(truth.Y), 2)) @ rng.normal(size=(2, 11)) / 4
    return beta + np.outer(rng.normal(size=len(beta)), np.arange(11) == 0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    score("Student-t noise, 3 dof", *simulate(noise=lambda rng, n: rng.standard_t(3, n), seed=1))
    useless = simulate(slopes=random_intercept_and_two_factors, seed=2)
    score("useless task features", *useless)
    score("  the same, left out", *useless, task_features=[])
    score("full-rank slopes", *simulate(slopes=full_rank, seed=3))
    rich = simulate(rank=6, seed=4)
    score("rank 6 under a maximum of 2", *rich, rank=2)
    score("  the same, at the default rank", *rich)
    score("2 rows a task", *simulate(rows=2, seed=5))
    score("15 tasks", *simulate(tasks=15, seed=6))
