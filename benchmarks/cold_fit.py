"""One default fit in a fresh process, for versus_peers.py: ``cold_fit.py package|bambi|glmmTMB CASE``."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
from cases import load_case


def fit_package(rows, roles):
    import bayes_metatensor as bmt

    report = bmt.MetaTensor(**roles).fit(rows, progress=False).diagnose()
    print(f"R-hat {report.max_rhat:.3f}, ESS {report.min_ess:.0f}")


def build_peer_problem(rows, roles):
    """Standardised columns; the fixed and the varying columns; and the further groupings."""

    def standardize(names, prefix):
        frame = pd.get_dummies(rows[names], drop_first=True).astype(float) if names else rows[[]]
        return ((frame - frame.mean()) / frame.std()).set_axis(
            [f"{prefix}{j}" for j in range(frame.shape[1])], axis=1
        )

    x, fixed = (
        standardize(roles["features"], "x"),
        standardize(roles["task_features"] + roles.get("shared_features", []), "y"),
    )
    groups = {
        f"g{j}": rows.groupby(columns).ngroup().map("level{}".format)
        for j, columns in enumerate(roles.get("groups", []))
    }
    response = rows[roles["response"]]
    if roles.get("family") == "lognormal":
        response = np.log(response)
    if roles.get("family") not in ("bernoulli", "negative_binomial"):
        response = (response - response.mean()) / response.std()
    data = pd.concat([x, fixed], axis=1).assign(
        r=response, task=rows[roles["task"]].map("task{}".format), **groups
    )
    terms = [*x, *fixed, *(f"(1 | {name})" for name in groups)]
    if "exposure" in roles:
        data["log_exposure"] = np.log(rows[roles["exposure"]])
        terms.append("offset(log_exposure)")
    return data, " + ".join(terms), " + ".join(x)


def fit_bambi(rows, roles):
    """Uncorrelated varying slopes. Curves and time terms are left out, which favours the peer."""
    import arviz_stats
    import bambi as bmb

    data, fixed, varying = build_peer_problem(rows, roles)
    family = {"bernoulli": "bernoulli", "negative_binomial": "negativebinomial", "student_t": "t"}
    model = bmb.Model(
        f"r ~ {fixed} + ({varying} | task)", data, family=family.get(roles.get("family"), "gaussian")
    )
    tree = model.fit(inference_method="nutpie", progressbar=False, random_seed=0)
    max_rhat, min_ess = (
        reduce([reduce(values) for values in statistic(tree).data_vars.values()])
        for statistic, reduce in ((arviz_stats.rhat, np.max), (arviz_stats.ess, np.min))
    )
    print(f"{tree.posterior.sizes['chain']} chains, R-hat {max_rhat:.3f}, ESS {min_ess:.0f}")


def fit_glmmtmb(rows, roles):
    """The same model as Bambi's."""
    data, fixed, varying = build_peer_problem(rows, roles)
    family = {"bernoulli": "binomial", "negative_binomial": "nbinom2"}.get(roles.get("family"), "gaussian")
    call = f"glmmTMB::glmmTMB(r ~ {fixed} + diag({varying} | task), rows, family = {family})"
    program = f"library(glmmTMB); rows <- read.csv('stdin'); cat(system.time({call})[['elapsed']])"
    subprocess.run(["Rscript", "-e", program], input=data.to_csv(), text=True, check=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"package": fit_package, "bambi": fit_bambi, "glmmTMB": fit_glmmtmb}[sys.argv[1]](*load_case(sys.argv[2]))
