"""Scores on held-out tasks of real data, beside the recorded scores of peers on the same split.

    python benchmarks/accuracy.py lenk schools verbagg gapminder

A held-out task gives its first rows by ``order`` as support, and is scored on the next 30 after the largest
support. ``peers.json`` and ``extended_peers.json``, in the directory of cases.py, hold the peers' mean
negative log densities (``nlpd``) and squared errors (``mse``) at each support size.
"""

import json
import sys

import numpy as np
import pandas as pd
from cases import DATA, describe_case

import bayes_metatensor as bmt
from bayes_metatensor.evaluation.forecasts import compute_row_scores, forecast_with_fit


def score_case(case):
    description, tables, reports = describe_case(case), [], []
    model, shots = bmt.MetaTensor(**description["model"]), description["shots"]
    rows = pd.read_csv(DATA / description["file"])
    columns = [*model.features, *model.shared_features, *model.task_features]
    rows = rows.astype(
        {name: "category" for name in columns if not pd.api.types.is_numeric_dtype(rows[name])}
    )
    for fold in description["folds"]:
        fit, new = model.fit(rows[rows["fold"] != fold], progress=False), rows[rows["fold"] == fold]
        query = new[(new["order"] >= shots[-1]) & (new["order"] < shots[-1] + 30)]
        reports.append(fit.diagnose().ok)
        for count in shots:
            forecast = forecast_with_fit(fit, new[new["order"] < count], query, 0.9)
            tables.append(
                compute_row_scores(forecast, query[model.response].to_numpy(), 0.9).assign(shots=count)
            )
    scores = pd.concat(tables).groupby("shots").mean()
    recorded = json.loads((DATA / "peers.json").read_text()) | json.loads(
        (DATA / "extended_peers.json").read_text()
    )
    name, peer = min(
        recorded[description.get("peers", case)].items(), key=lambda item: np.mean(item[1]["nlpd"])
    )
    print(
        f"{case}: against {name}, log score {scores['log_score'].mean() + np.mean(peer['nlpd']):+.3f}, "
        f"MSE ratio {scores['mse'].mean() / np.mean(peer['mse']):.3f}; coverage "
        f"{scores['coverage'].min():.1%} to {scores['coverage'].max():.1%}; "
        f"{sum(reports)} of {len(reports)} fits converged",
        flush=True,
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        score_case(argument)
