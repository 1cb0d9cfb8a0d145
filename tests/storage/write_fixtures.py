"""Write the saved fits that the tests load, and their expected predictions.

    PYTHONPATH=<checkout of the release>/src python tests/storage/write_fixtures.py <format>

Format 1 is that of release 4aeacbb. The files of a released format are never written again.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_metatensor as bmt

DIRECTORY = Path(__file__).with_name("fixtures")


def simulate_rows():
    """24 tasks of 14 rows. The first 20 train on 8 rows, tasks 19 to 21 adapt, and the last two are new."""
    rng = np.random.default_rng(0)
    task, order = np.divmod(np.arange(24 * 14), 14)
    size, intercept, slope = rng.normal(size=(3, 24))[:, task]
    dose, noise = rng.normal(size=(2, len(task)))
    arm = rng.choice(["control", "treated"], len(task))
    score = 50 + 3 * (size + intercept) + (2 + slope) * dose + (arm == "treated") + noise
    role = np.select(
        [order >= 12, (task < 20) & (order < 8), (task >= 19) & (task < 22) & (order >= 8)],
        ["query", "train", "support"],
        "unused",
    )
    columns = dict(site=[f"site {t}" for t in task], order=order, role=role, arm=arm)
    return pd.DataFrame(dict(columns, dose=10 + dose, size=100 + 20 * size, score=score)).round(4)


def fit_models(rows):
    roles = ("score", "site", ["dose", "arm"], ["size"])
    train, support = rows.query("role == 'train'"), rows.query("role == 'support'")
    sampling = dict(chains=2, draws=64, progress=False)
    fits = {
        "full": bmt.MetaTensor(*roles, rank=2, priors=bmt.Priors(mean=0.75)).fit(train, **sampling),
        "paper": bmt.MetaTensor(*roles, rank=2, structure="paper").fit(train, **sampling),
        "point": bmt.MetaTensor(*roles, rank=2).fit(train, method="moments"),
        "pruned": bmt.MetaTensor(*roles).fit(train[-32:], **sampling),
    }
    return {name: fit.adapt(support) for name, fit in fits.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    prefix, rows = f"format{sys.argv[1]}", simulate_rows()
    rows.to_csv(DIRECTORY / "rows.csv", index=False)
    fits = fit_models(rows)
    for name, fit in fits.items():
        fit.save(DIRECTORY / f"{prefix}_{name}.nc")
    fits["full"].save(DIRECTORY / f"{prefix}_shared_only.nc", shared_only=True)
    query = rows.query("role == 'query'")
    expected = {
        name: bmt.load(DIRECTORY / f"{prefix}_{name}.nc").predict(query) for name in (*fits, "shared_only")
    }
    pd.concat(expected, names=["fit", "row"]).to_csv(
        DIRECTORY / f"{prefix}_expected.csv", float_format="%.10g"
    )
