"""Coverage on tasks of 200 rows with AR(1) noise of 0.8, at the default ``time=None``.

python benchmarks/serial_coverage.py [REPLICATES]
"""

import sys
from pathlib import Path

import numpy as np

import bayes_metatensor as bmt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from term_cases import simulate_series

ROW_COUNT, HORIZON = 200, 10


def measure_coverage(seed):
    rows, coefficients = simulate_series(seed, 40, ROW_COUNT + HORIZON, correlation=0.8)
    fit = bmt.MetaTensor("r", "task", ["t", "x0", "x1"]).fit(rows[rows["t"] < ROW_COUNT], progress=False)
    query, table = rows[rows["t"] >= ROW_COUNT], fit.coef()
    prediction = fit.predict(query)
    is_covered = query["r"].between(prediction["lower"], prediction["upper"])
    slopes = (
        ((table["lower"] < coefficients.ravel()) & (coefficients.ravel() < table["upper"]))
        .groupby(table["feature"])
        .mean()
    )
    return (
        slopes["t"],
        slopes[["x0", "x1"]].mean(),
        is_covered[query["t"] == ROW_COUNT].mean(),
        is_covered.mean(),
        fit.diagnose().ok,
    )


if __name__ == "__main__":
    results = np.mean(
        [measure_coverage(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 4)], axis=0
    )
    print(
        "Time slope {:.1%}, other slopes {:.1%}, next row {:.1%}, "
        "next 10 rows {:.1%}; converged {:.0%}".format(*results)
    )
