"""The error left by 5 rows from `select_rows`, against that left by 5 random rows.

    python benchmarks/selection.py paper lenk schools flights

``paper`` is the paper's model, scored on the true means. Real cases are scored on the responses.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from cases import DATA, describe_case

import bayes_metatensor as bmt


def split_case(case):
    """The model, training rows, candidate rows of new tasks, their further rows, and the column to score."""
    if case == "paper":
        counts = np.repeat([20, 60], [200, 200])
        rows, roles = bmt.datasets.simulate(d1=20, d2=5, rank=3, tasks=400, rows=counts, seed=10).frame()
        is_new, target = rows["task"] >= 200, "signal"
    else:
        rows, roles = pd.read_csv(DATA / describe_case(case)["file"]), describe_case(case)["model"]
        rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
        is_new, target = rows["fold"] == 0, roles["response"]
    new = rows[is_new]
    is_candidate = new["order"] % 3 > 0
    return bmt.MetaTensor(**roles), rows[~is_new], new[is_candidate], new[~is_candidate], target


def compare_selection(case):
    model, training, candidates, query, target = split_case(case)
    fit = model.fit(training, progress=False)

    def compute_task_errors(support):
        return (
            ((fit.adapt(support).predict(query)["mean"] - query[target]) ** 2)
            .groupby(query[model.task])
            .mean()
        )

    chosen = compute_task_errors(fit.select_rows(candidates, 5))
    random = (
        sum(
            compute_task_errors(candidates.sample(frac=1, random_state=seed).groupby(model.task).head(5))
            for seed in range(4)
        )
        / 4
    )
    print(
        f"{case}: chosen over random {chosen.mean() / random.mean():.3f} "
        f"± {(chosen - random).sem() / random.mean():.3f}",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", bmt.RefitWarning)
    for argument in sys.argv[1:]:
        compare_selection(argument)
