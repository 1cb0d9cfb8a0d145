"""Check `compare_bounds` against the truth of simulations, and ArviZ's `loo` against exact refits.

Usage: ``python benchmarks/bounds_calibration.py [full] [paper] [loo]``. Figures go to docs/figures.
Every simulation of a study has one compressed shape, so the sampler is compiled once for it.
"""

import sys
import warnings
from pathlib import Path

import arviz_stats as azs
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import logsumexp

import bayes_metatensor as bmt
from bayes_metatensor.diagnostics.comparison import COLORS, TITLES
from bayes_metatensor.inference import sample_posterior
from bayes_metatensor.prediction import compute_task_log_likelihood, thin_draws

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
TASKS, NEW_TASKS, SIZES, SEEDS, SHOTS = 60, 20, (8, 32, 128, 512), 25, (5, 10, 20, 40)
KEY = ["quantity", "estimator", "shots"]


def replicate(structure, size, seed):
    """One simulation's table, with where each actual error falls in its posterior."""
    counts = [size] * TASKS + [max(SHOTS) + 20] * NEW_TASKS
    truth = bmt.datasets.simulate(d1=5, d2=3, rank=2, tasks=len(counts), rows=counts, sigma=0.5, seed=seed)
    rows, roles = truth.frame()
    train, new = rows[rows["task"] < TASKS], rows[rows["task"] >= TASKS]
    model = bmt.MetaTensor(**roles, structure=structure, rank=3 if structure == "full" else 2)
    fit = model.fit(train, chains=2, warmup=200, draws=160, seed=seed, progress=False)
    comparison = fit.compare_bounds(train, truth=truth, shots=SHOTS, seed=seed)
    below = [np.mean(draws < comparison.actual[key]) for key, draws in comparison.draws.items()]
    table = comparison.table.assign(below=below)
    if size == SIZES[1] and structure == "full":
        query, risks = new[new["order"] >= max(SHOTS)], []
        for shots in SHOTS:
            error = fit.adapt(new[new["order"] < shots]).predict(query)["mean"] - query["signal"]
            risks.append(("excess risk", "posterior", shots, np.mean(error**2) / train["response"].var()))
        table = pd.concat([table, pd.DataFrame(risks, columns=[*KEY, "actual"])])
    return table.assign(N=size * TASKS)


def errors(structure):
    runs = [replicate(structure, size, SEEDS * i + j) for i, size in enumerate(SIZES) for j in range(SEEDS)]
    results = pd.concat(runs, ignore_index=True)
    scored = results[results["shots"].isin([0, 10])].dropna(subset="below")
    scored = scored.assign(
        covered=scored["below"].between(0.05, 0.95), ratio=scored["median"] / scored["actual"]
    )
    summary = {"runs": ("covered", "size"), "covered": ("covered", "mean"), "ratio": ("ratio", "median")}
    print(
        f"structure={structure!r}: coverage of 90% intervals, and the posterior median over the actual error"
    )
    print(scored.groupby(KEY[:2], sort=False).agg(**summary).round(2))
    print(scored.groupby("N").agg(**summary).round(2))
    plot_calibration(scored, structure)
    if structure == "full":
        plot_contraction(results)


def panels(**options):
    figure, axes = plt.subplots(1, len(TITLES), figsize=(13, 3.5), layout="constrained", **options)
    for ax, title in zip(axes, TITLES.values(), strict=True):
        ax.set_title(title, fontsize="medium")
    return figure, dict(zip(TITLES, axes, strict=True))


def save(figure, ax, name):
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False)
    figure.savefig(FIGURES / name, dpi=85)


def plot_calibration(scored, structure):
    figure, axes = panels(sharey=True)
    for (quantity, estimator), group in scored.groupby(KEY[:2]):
        axes[quantity].ecdf(group["below"], color=COLORS[estimator], label=estimator)
    for quantity, ax in axes.items():
        level = np.linspace(0, 1, 101)
        half = 2 * np.sqrt(
            level * (1 - level) / scored[scored["quantity"] == quantity].value_counts(KEY).max()
        )
        ax.fill_between(
            level, level - half, level + half, color="0.88", label="calibrated ± 2 standard errors"
        )
        ax.set(xlabel="Posterior quantile", xlim=(0, 1), ylim=(0, 1))
    axes["tensor"].set_ylabel("Share of actual errors below it")
    save(figure, axes["A1 span"], f"bounds_calibration_{structure}.png")


def plot_contraction(results):
    figure, axes = panels()
    print("Slopes of the log median error and of the log rate, against log N or log N2")
    for (quantity, estimator), group in results.groupby(KEY[:2], sort=False):
        ax, colour, risk = axes[quantity], COLORS[estimator], quantity == "excess risk"
        group = group[group["N"] == SIZES[1] * TASKS] if risk else group
        line = group.groupby("shots" if risk else "N")[
            ["median", "lower", "upper", "actual", "rate"]
        ].median()
        ax.fill_between(line.index, line["lower"], line["upper"], color=colour, alpha=0.3, label=estimator)
        ax.loglog(line["actual"], "x-", color=colour, linewidth=1)
        ax.loglog(line["rate"] * (line["actual"] / line["rate"]).iloc[0], ":", color=colour)
        ax.set_xlabel("Rows of the new task, N2" if risk else "Training rows, N")
        ax.set_xticks(line.index, line.index)
        ax.set_xticks([], minor=True)
        steps = np.log(line.iloc[-1] / line.iloc[0]) / np.log(line.index[-1] / line.index[0])
        print(f"  {quantity:14}{estimator:12}{steps['actual']:6.2f}{steps['rate']:7.2f}")
    axes["A1 span"].plot([], "kx-", linewidth=1, label="actual error")
    axes["A1 span"].plot([], "k:", label="paper's rate, moved to start at the same point")
    save(figure, axes["A1 span"], "bounds_contraction.png")


def loo():
    rows, roles = bmt.datasets.simulate(d1=3, d2=2, rank=1, tasks=24, rows=6, sigma=0.5).frame()
    # The refits keep the full fit's scaling, rank and gating, so that all share one prior.
    model = bmt.MetaTensor(**roles, rank=2, priors=bmt.Priors(gated=False))
    fit = model.fit(rows, draws=512, progress=False)
    estimate, tasks = azs.loo(fit.to_datatree(), pointwise=True), fit.task_store.trained
    exact = np.empty(len(tasks))
    for t in range(len(tasks)):
        others = tasks.take(np.delete(np.arange(len(tasks)), t))
        refit = sample_posterior(
            others, rank=2, priors=model.priors, chains=2, draws=512, seed=t, progress=False
        )
        values = compute_task_log_likelihood(thin_draws(refit.draws), tasks.take(np.array([t])))
        exact[t] = (
            logsumexp(values) - np.log(len(values)) - tasks.count[t] * np.log(fit.encoder.response_scale)
        )
    gap, good = estimate.elpd_i.to_numpy() - exact, estimate.pareto_k.to_numpy() <= estimate.good_k
    print(f"loo {estimate.elpd:.2f}, exact {exact.sum():.2f}, in sample {estimate.elpd + estimate.p:.2f}")
    print(f"{good.sum()} tasks with a good Pareto k: largest gap {np.abs(gap[good]).max():.3f}")
    print(f"{(~good).sum()} others: gaps {gap[~good].round(2)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", bmt.ConvergenceWarning)  # The runs are short on purpose.
    warnings.simplefilter("ignore", bmt.RefitWarning)
    for study in sys.argv[1:] or ["full", "paper", "loo"]:
        loo() if study == "loo" else errors(study)
