"""Check `summarize_effects` against lme4 and simulated truth, and the false alarms of `check_residuals`.

Usage: ``python benchmarks/effects.py [published] [FAMILY ...] [--count N]``. ``published`` needs
``Rscript`` with lme4, nlme and mlmRev. All simulations of a family have one shape, and compile once.
"""

import argparse
import io
import subprocess
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import bayes_metatensor as bmt

# For each data set: the R expression for it, lme4's call, and the same model here.
PUBLISHED = {
    "sleepstudy": (
        "lme4::sleepstudy",
        "lmer(Reaction ~ Days + (Days | Subject), rows)",
        dict(response="Reaction", task="Subject", features=["Days"], noise="shared"),
    ),
    "Orthodont": (
        "transform(nlme::Orthodont, Female = (Sex == 'Female') - mean(Sex == 'Female'))",
        "lmer(distance ~ age * Female + (age | Subject), rows)",
        dict(response="distance", task="Subject", features=["age"], task_features=["Female"], noise="shared"),
    ),
    "Penicillin": (
        "lme4::Penicillin",
        "lmer(diameter ~ 1 + (1 | plate) + (1 | sample), rows)",
        dict(response="diameter", task="plate", groups=["sample"], noise="shared"),
    ),
    "Contraception": (
        "transform(mlmRev::Contraception, age2 = age^2, livch = paste0('n', livch))",
        "glmer(use ~ urban + age + age2 + livch + (urban | district), rows, binomial)",
        dict(
            response="use",
            task="district",
            features=["urban"],
            shared_features=["age", "age2", "livch"],
            family="bernoulli",
        ),
    ),
}


def run_r(code):
    return subprocess.run(["Rscript", "-e", code], capture_output=True, text=True, check=True).stdout


def compare_published():
    for name, (data, call, roles) in PUBLISHED.items():
        rows = pd.read_csv(io.StringIO(run_r(f"write.csv({data}, row.names = FALSE)")))
        print(f"\n{name}: {call}")
        summary = "print(coef(summary(fit))[, 1:2], digits = 4); print(VarCorr(fit), digits = 3)"
        print(run_r(f"library(lme4); rows <- {data}; fit <- {call}; {summary}"))
        fit = bmt.MetaTensor(**roles, time=False).fit(rows, progress=False)
        print(fit.summarize_effects().to_string(index=False, float_format="{:.4g}".format))


def simulate_rows(family, seed, task_count=60, row_count=12):
    """Rows of a mixed model whose parameters vary with the seed, and the true value of each effect."""
    rng, names = np.random.default_rng(seed), ["(intercept)", "a", "b"]
    mean, interaction, sd = rng.normal(0, 0.5, 3), rng.normal(0, 0.2, 3), rng.uniform(0.25, 0.7, 3)
    factor = rng.normal(size=(3, 5))
    factor /= np.linalg.norm(factor, axis=1, keepdims=True)
    y, task = rng.normal(size=task_count), np.repeat(np.arange(task_count), row_count)
    beta = mean + np.outer(y, interaction) + rng.normal(size=(task_count, 5)) @ factor.T * sd
    x = np.column_stack([np.ones(len(task)), rng.normal(size=(len(task), 2))])
    predictor = np.vecdot(x, beta[task])
    response = {
        "gaussian": lambda: rng.normal(predictor),
        "student_t": lambda: predictor + rng.standard_t(4, len(task)),
        "lognormal": lambda: rng.lognormal(predictor),
        "bernoulli": lambda: rng.binomial(1, expit(predictor)),
        "poisson": lambda: rng.poisson(np.exp(predictor)),
        "negative_binomial": lambda: rng.poisson(np.exp(predictor) * rng.gamma(3, 1 / 3, len(task))),
    }[family]()
    rows = pd.DataFrame(dict(task=task, a=x[:, 1], b=x[:, 2], y=y[task], response=response))
    # Columns without any effect, which `check_residuals` must not report.
    rows = rows.assign(region=task % 10, shift=rng.integers(4, size=len(task)), order=np.arange(len(task)))
    truth = {("noise", "response", ""): 1.0}
    for j, name in enumerate(names):
        truth["mean", name, ""] = mean[j] + interaction[j] * y.mean()
        truth["interaction", name, "y"], truth["task_sd", name, ""] = interaction[j], sd[j]
        truth |= {("correlation", name, names[k]): factor[j] @ factor[k] for k in range(j + 1, 3)}
    return rows, truth


def measure_coverage(family, count):
    tables, findings = [], []
    for seed in range(count):
        rows, truth = simulate_rows(family, seed)
        model = bmt.MetaTensor("response", "task", ["a", "b"], ["y"], family=family)
        fit = model.fit(rows, chains=1, draws=400, seed=seed, progress=False)
        table = fit.summarize_effects().set_index(["kind", "feature", "task_feature"])
        tables.append(table.assign(truth=pd.Series(truth)).dropna(subset="truth"))
        findings.append(fit.check_residuals(rows).findings)
    table = pd.concat(tables)
    covered = table["truth"].between(table["lower"], table["upper"])
    print(f"\n{family}, {count} simulations: coverage of 90% intervals")
    print(
        covered.groupby("kind", sort=False)
        .agg(["size", "mean"])
        .round(3)
        .T.assign(all=[len(covered), covered.mean()])
    )
    print(f"Fits with a finding: {sum(map(bool, findings))}", [f.check for found in findings for f in found])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("studies", nargs="*", default=["published", "gaussian", "bernoulli", "poisson"])
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    for study in arguments.studies:
        if study == "published":
            compare_published()
        else:
            with warnings.catch_warnings(action="ignore", category=bmt.ConvergenceWarning):  # Short chains.
                measure_coverage(study, arguments.count)
