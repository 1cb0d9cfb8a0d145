"""The data sets that the benchmarks share.

Real data are read from the directory in the environment variable ``BMT_DATA``, by default ``../shared/data``.
Each table has a column ``fold`` of whole tasks, and a column ``order`` within tasks. ``index.json`` gives the
roles of each ``NAME.csv.gz``. ``extended.json`` gives the file, folds, support sizes and model of the cases
that need a family or a term. docs/results.md lists the sources.
"""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd

DATA = Path(os.environ.get("BMT_DATA", "../shared/data"))
SIMULATED = {
    "small": dict(d1=20, d2=5, rank=3, tasks=200, seed=10),
    "shifted": dict(d1=20, d2=5, rank=3, tasks=200, latent_mean=1.0, seed=11),
    "paper_size": dict(d1=100, d2=50, rank=10, tasks=200, rows=5, seed=14),
    "wide": dict(d1=100, d2=50, rank=10, tasks=2000, seed=12),
}
OPTION_CASES = {
    "gaussian": {},
    "student_t": dict(family="student_t"),
    "lognormal": dict(family="lognormal"),
    "bernoulli": dict(family="bernoulli"),
    "binomial": dict(family="binomial", trials="size"),
    "poisson": dict(family="poisson", exposure="size"),
    "negative_binomial": dict(family="negative_binomial", exposure="size"),
    "shared": dict(shared_features=["s"]),
    "smooth": dict(shared_features=["s"], smooth=["s"]),
    "groups": dict(groups=["school", "rater"]),
    "time": dict(time="order"),
}


def describe_case(case):
    """The ``file``, ``model``, ``folds`` and ``shots`` of a real case."""
    index, extended = (json.loads((DATA / f"{name}.json").read_text()) for name in ("index", "extended"))
    return extended.get(case) or dict(
        file=f"{case}.csv.gz", model=index[case], folds=[0], shots=[0, 2, 5, 10]
    )


def load_case(case):
    """Training rows, which are all but fold 0, and the arguments of ``MetaTensor``."""
    if case.startswith("million"):
        return simulate_million_rows(is_binary=case == "million_binary")
    if case in OPTION_CASES:
        return simulate_option_case(case)
    if case in SIMULATED:
        from bayes_metatensor.datasets import simulate

        return simulate(**SIMULATED[case]).frame()
    description = describe_case(case)
    return pd.read_csv(DATA / description["file"]).query("fold != 0"), description["model"]


def simulate_million_rows(is_binary, task_count=10_000, row_count=1_000_000, largest=50_000):
    """Ragged tasks of 1 to ``largest`` rows, with 20 features and 10 task features."""
    from bayes_metatensor.datasets import simulate

    rng = np.random.default_rng(0)
    weights = rng.lognormal(0, 1.5, task_count - 1)
    sizes = 1 + rng.multinomial(row_count - largest - (task_count - 1), weights / weights.sum())
    rows, roles = simulate(
        d1=20, d2=10, rank=3, tasks=task_count, rows=np.append(largest, sizes), seed=13
    ).frame()
    if is_binary:
        rows["response"] = rng.logistic(size=row_count) < rows["signal"]
    return rows, roles


def encode_case(rows, roles):
    """The standardised arrays that the library fits, the encoder, and the form of the likelihood."""
    from bayes_metatensor import MetaTensor
    from bayes_metatensor.data import Encoder
    from bayes_metatensor.models.observations import Likelihood
    from bayes_metatensor.terms import TermLayout

    encoder = Encoder.learn(MetaTensor(**roles), rows)
    likelihood = Likelihood(type(encoder.family), TermLayout.from_terms(encoder.terms))
    return encoder.encode(rows, response=True), encoder, likelihood


def simulate_option_case(case, task_count=129, row_count=16, seed=20):
    """Rows for one of `OPTION_CASES`, with the true ``signal`` on the link scale, and the roles."""
    from scipy.signal import lfilter

    from bayes_metatensor.datasets import simulate

    rows, roles = simulate(d1=4, d2=2, rank=2, tasks=task_count, rows=row_count, seed=seed).frame()
    rng, task, size = np.random.default_rng(seed), rows["task"].to_numpy(), len(rows)
    rows = rows.assign(
        s=rng.uniform(-2, 2, size),
        school=task // 6,
        rater=rng.integers(20, size=size),
        size=rng.integers(1, 6, size),
    )
    parts = {
        "shared": 0.5 * rows["s"],
        "smooth": np.cos(2 * rows["s"]),
        "groups": rng.normal(0, 0.5, task_count)[rows["school"]] + rng.normal(0, 0.5, 20)[rows["rater"]],
        "time": 0.5 * lfilter([1], [1, -0.8], rng.normal(size=size)),
    }
    link = 0.4 * rows["signal"] + 0.5 * rows["x0"] + rng.normal(0, 0.7, task_count)[task] + parts.get(case, 0)
    sample_response = {
        "student_t": lambda: link + rng.standard_t(4, size),
        "lognormal": lambda: rng.lognormal(link, 0.5),
        "bernoulli": lambda: 1 * (rng.logistic(size=size) < link),
        "binomial": lambda: rng.binomial(rows["size"], 1 / (1 + np.exp(-link))),
        "poisson": lambda: rng.poisson(rows["size"] * np.exp(link)),
        "negative_binomial": lambda: rng.poisson(rows["size"] * np.exp(link) * rng.gamma(4, 1 / 4, size)),
    }.get(case, lambda: rng.normal(link))
    return rows.assign(signal=link, response=sample_response()), roles | OPTION_CASES[case]
