"""Redraw the paper's Figure 1, with error bars over seeds, more references and two more synthetic settings.

    python benchmarks/paper_experiments.py --schools schools.csv --lenk lenk.csv

The tables are those of `datasets.read_schools` and `read_lenk`; a panel whose table is not given is left out.
"""

import argparse
import json
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from tqdm import tqdm

import bayes_metatensor as bmt
from bayes_metatensor import datasets, estimators
from bayes_metatensor.estimators.arrays import Sample

FIGURE = Path(__file__).resolve().parents[1] / "docs" / "figures" / "paper_experiments.png"
REAL_RANKS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Experiment:
    """Training rows, and new tasks whose first rows are support and whose last rows are scored."""

    sample: Sample
    evaluation: np.ndarray  # Marks the meta-evaluation rows of `sample`, if the rank is to be chosen.
    ranks: tuple[int, ...]
    x: np.ndarray  # (new task, row, d1)
    r: np.ndarray  # (new task, row)
    y: dict[int, np.ndarray]  # The new tasks' features at each number of support rows.
    target: np.ndarray  # (new task, query row)
    noise: float = 0.0  # Added to the error where the target is the noiseless signal.
    y_from_responses: bool = False

    @property
    def query(self) -> np.ndarray:
        return self.x[:, -self.target.shape[1] :]


def synthetic(seed, d1, d2, d3, rank, tasks, rows, shots, variance=1.0, new=100, queries=50):
    sizes = np.repeat([rows, max(shots) + queries], [tasks, new])
    truth = datasets.simulate(d1, d2, rank, tasks + new, sizes, d3=d3, feature_variance=variance, seed=seed)
    n = tasks * rows
    x, r, signal = (a[n:].reshape(new, -1, *a.shape[1:]) for a in (truth.X, truth.R, truth.signal))
    sample = Sample(truth.X[:n], truth.Y[:tasks], truth.R[:n], truth.task[:n])
    y = dict.fromkeys(shots, truth.Y[tasks:])
    return Experiment(sample, np.zeros(n, bool), (rank,), x, r, y, signal[:, -queries:], truth.sigma**2)


def split(table, seed, per_task, new_rows):
    """Shuffled row numbers: 50 tasks' training then evaluation rows, and the other tasks' rows."""
    rng = np.random.default_rng(seed)
    groups = [rng.permutation(np.flatnonzero(table.task == t)) for t in rng.permutation(table.task.max() + 1)]
    groups = [rows for rows in groups if len(rows) >= 2 * per_task]
    old = np.concatenate([rows[: 2 * per_task] for rows in groups[:50]])
    new = np.array([rows[:new_rows] for rows in groups[50:] if len(rows) >= new_rows])
    return old, new, np.arange(50).repeat(2 * per_task), np.arange(len(old)) // per_task % 2 == 1


def schools(seed, table, shots=(5, 10, 20, 30, 40)):
    old, new, task, evaluation = split(table, seed, 20, 60)
    x = table.X / np.abs(table.X[old]).max(axis=0)  # Two columns are percentages, the rest are -1 or 1.
    typical_distance = np.sqrt(2 * x[old].var(axis=0).sum())
    y = datasets.fourier_embedding(x, table.task, 50, scale=1 / typical_distance, seed=seed)
    sample = Sample(x[old], y[table.task[old[::40]]], table.R[old], task)
    new_y = dict.fromkeys(shots, y[table.task[new[:, 0]]])
    return Experiment(sample, evaluation, REAL_RANKS, x[new], table.R[new], new_y, table.R[new[:, 40:]])


def lenk(seed, table, shots=(2, 4, 6, 8, 10)):
    old, new, task, evaluation = split(table, seed, 10, 20)

    def embed(rows):
        flat, owner = rows.ravel(), np.arange(len(rows)).repeat(rows.shape[1])
        return datasets.response_embedding(table.X[flat], table.R[flat], owner)

    sample = Sample(table.X[old], embed(old[~evaluation].reshape(50, 10)), table.R[old], task)
    x, r, y = table.X[new], table.R[new], {k: embed(new[:, :k]) for k in shots}
    return Experiment(sample, evaluation, REAL_RANKS, x, r, y, r[:, 10:], y_from_responses=True)


def random_factors(X, Y, R, task, rank):
    rng = np.random.default_rng(2**32)  # Not a seed of the data, whose true factors are drawn the same way.
    return estimators.Factors(*(np.linalg.qr(rng.normal(size=(a.shape[1], rank)))[0] for a in (X, Y)))


def least_squares(method, e):
    if e.evaluation.any():
        estimate = estimators.select_rank(method, *e.sample, e.ranks, e.evaluation).estimate
    else:
        estimate = method(*e.sample, *e.ranks)
    for k, features in e.y.items():
        tasks = zip(e.x, features, e.r, e.query, strict=True)
        yield [estimators.meta_test(estimate, x[:k], y, r[:k]).predict(query) for x, y, r, query in tasks]


def posterior(e):
    train = e.sample.rows(~e.evaluation)
    varying = np.ptp(train.X, axis=0) > 0  # The model adds its own constant.
    x_names = [f"x{j}" for j in np.flatnonzero(varying)]
    # Conditioning already uses a task's responses; features made from them would count them twice.
    y_names = [] if e.y_from_responses else [f"y{j}" for j in range(train.Y.shape[1])]

    def frame(x, y, task, **response):
        values = np.hstack([x[:, varying], y[:, : len(y_names)]])
        return pd.DataFrame(values, columns=x_names + y_names).assign(task=task, **response)

    def new_rows(x, y, **response):
        task = np.arange(len(x)).repeat(x.shape[1])
        return frame(np.concatenate(x), y[task], len(train.Y) + task, **response)

    model = bmt.MetaTensor(response="r", task="task", features=x_names, task_features=y_names)
    rows = frame(train.X, train.Y[train.task], train.task, r=train.R)
    fit = model.fit(rows, chains=2, draws=500, progress=False)
    if len(x_names) > 50:  # Conditioning on 200 rows is slow, and the mean needs few draws.
        few = {name: value[:, ::25] for name, value in fit.posterior.draws.items()}
        fit = replace(fit, parameters=replace(fit.posterior, draws=few))
    for k, y in e.y.items():
        adapted = fit.adapt(new_rows(e.x[:, :k], y, r=e.r[:, :k].ravel()))
        yield np.reshape(adapted.predict(new_rows(e.query, y))["mean"].to_numpy(), e.target.shape)


MATRIX_FEATURES = {"x": ("X", "#009E73"), "kron": ("X kron Y", "#E69F00"), "concat": ("[X, Y]", "#CC79A7")}
MATRIX_METHODS = {
    "matrix first order": (estimators.matrix_first_order, "-"),
    "matrix moments": (estimators.matrix_moments, "--"),
}
METHODS = {
    "posterior": (posterior, dict(color="#D55E00", marker="D", lw=2.2, zorder=4)),
    "Algorithm 1": (
        partial(least_squares, estimators.tensor_regression),
        dict(color="#0072B2", marker="o", lw=2.2, zorder=1),
    ),
    "Algorithm 2": (
        partial(least_squares, estimators.method_of_moments),
        dict(color="#0072B2", marker="s", ls="--", lw=2.2, zorder=1),
    ),
    **{
        f"{name}, {label}": (partial(least_squares, partial(method, features=key)), dict(color=colour, ls=ls))
        for name, (method, ls) in MATRIX_METHODS.items()
        for key, (label, colour) in MATRIX_FEATURES.items()
    },
    "random factors": (partial(least_squares, random_factors), dict(color="0.5", ls="-.")),
    "zero": (lambda e: [0.0] * len(e.y), dict(color="black", ls=":", zorder=5)),
}


def score(method, experiment):
    """The mean squared error at each number of support rows, and any warnings on the way."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        predictions = list(METHODS[method][0](experiment))
    errors = [experiment.noise + np.mean((np.asarray(p) - experiment.target) ** 2) for p in predictions]
    return dict(shots=list(experiment.y), mse=errors, warnings=[str(w.message) for w in caught])


def draw(results, path):
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    *axes, key = figure.subplots(2, 3).flat
    for axis in (*axes[results["panel"].nunique() :], key):
        axis.set_axis_off()
    for axis, (panel, rows) in zip(axes, results.groupby("panel", sort=False), strict=False):
        for method, runs in rows.groupby("method", sort=False):
            logs = runs.groupby("shots")["log_mse"]
            centre = np.exp(logs.mean())
            bars = np.abs(np.expm1([-logs.sem(), logs.sem()])) * centre.to_numpy()
            style = dict(lw=1.2, ms=4, capsize=2, elinewidth=0.8) | METHODS[method][1]
            axis.errorbar(centre.index, centre, bars, label=method, **style)
        means = np.exp(rows.groupby(["method", "shots"])["log_mse"].mean())
        # Least squares has unbounded risk near N2 = r, which would flatten everything else.
        axis.set(yscale="log", ylim=(0.92 * means.min(), min(1.15 * means.max(), 10 * means.min())))
        axis.set(title=panel, xlabel="rows of the new task, $N_2$", ylabel="test mean squared error")
        axis.set_xticks(rows["shots"].unique())
        axis.yaxis.set_major_locator(LogLocator(subs=(1, 1.25, 1.5, 2, 3, 4, 6, 8), numticks=100))
        axis.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.yaxis.set_minor_formatter(NullFormatter())
    curves = {curve.get_label(): curve for axis in axes for curve in axis.containers}
    key.legend(
        handles=[curves[method] for method in METHODS if method in curves],
        loc="center",
        frameon=False,
        handlelength=3.5,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--schools", type=Path)
    parser.add_argument("--lenk", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--skip", nargs="*", choices=METHODS, default=[], metavar="METHOD")
    parser.add_argument(
        "--cache", type=Path, help="a folder of finished runs; delete a file to repeat its run"
    )
    parser.add_argument("--figure", type=Path, default=FIGURE)
    args = parser.parse_args()

    paper = partial(synthetic, d1=100, d2=50, d3=50, rank=10, tasks=200, rows=5, shots=(20, 40, 60, 100, 200))
    panels = {
        "paper": ("The paper's size, variance 1/d", partial(paper, variance=(1 / 100, 1 / 50, 1 / 50))),
        "unit": ("The paper's size, variance 1", paper),
        "enough": (
            "Enough data: 20 x 5 x 3, N = 8,000",
            partial(synthetic, d1=20, d2=5, d3=3, rank=3, tasks=200, rows=40, shots=(6, 10, 20, 30, 40)),
        ),
    }
    if args.schools:
        panels["schools"] = "Schools", partial(schools, table=datasets.read_schools(args.schools))
    if args.lenk:
        panels["lenk"] = "Lenk", partial(lenk, table=datasets.read_lenk(args.lenk))

    frames = []
    for name, seed in tqdm([(name, seed) for name in panels for seed in range(args.seeds)], disable=None):
        title, build = panels[name]
        experiment = build(seed)
        for method in METHODS:
            if method in args.skip:
                continue
            saved = args.cache and args.cache / f"{name} {seed} {method}.json"
            run = json.loads(saved.read_text()) if saved and saved.exists() else score(method, experiment)
            if saved:
                saved.parent.mkdir(parents=True, exist_ok=True)
                saved.write_text(json.dumps(run))
            for message in run.pop("warnings"):
                tqdm.write(f"{name}, seed {seed}, {method}: {message}")
            frames.append(pd.DataFrame(run).assign(panel=title, method=method))
    # Seeds are averaged on the log scale: near N2 = r the error has no finite mean.
    results = pd.concat(frames).assign(log_mse=lambda runs: np.log(runs["mse"]))
    for panel, rows in results.groupby("panel", sort=False):
        table = np.exp(rows.pivot_table("log_mse", "method", "shots", sort=False))
        print(f"\n{panel}\n{table.round(3).to_string()}")
    draw(results, args.figure)


if __name__ == "__main__":
    main()
