"""Small valid inputs for each response family."""

from dataclasses import replace

import numpy as np

from bayes_metatensor.data.frames import FrameReader
from bayes_metatensor.families import FAMILIES, learn_family

PARAMETERS = {"dispersion": 4.0, "dof": 6.0}


def simulate_response(name, link, rng, noise_sd=0.5):
    """Columns ``r`` and those of the family's roles, for a predictor on the link scale."""
    size, probability = len(link), 1 / (1 + np.exp(-link))
    scale, trials = rng.uniform(0.5, 2, size), rng.integers(1, 12, size)
    match name:
        case "gaussian":
            return {"r": link + noise_sd * rng.normal(size=size) / np.sqrt(scale), "weights": scale}
        case "lognormal":
            return {"r": np.exp(link + noise_sd * rng.normal(size=size) / np.sqrt(scale)), "weights": scale}
        case "student_t":
            return {"r": link + noise_sd * rng.standard_t(4, size) / np.sqrt(scale), "weights": scale}
        case "bernoulli":
            return {"r": rng.binomial(1, probability)}
        case "binomial":
            return {"r": rng.binomial(trials, probability), "trials": trials}
        case "poisson":
            return {"r": rng.poisson(3 * scale * np.exp(link)), "exposure": scale}
    return {"r": rng.poisson(3 * scale * np.exp(link) * rng.gamma(4, 1 / 4, size)), "exposure": scale}


def create_columns(name, index=slice(None)):
    rng = np.random.default_rng(0)
    values = simulate_response(name, rng.normal(0, 0.5, 50), rng)
    reader = FrameReader({key: value[index] for key, value in values.items()})
    return reader.column("r"), {role: reader.column(role) for role in FAMILIES[name].column_roles}


def learn_case(name, index=slice(None), row_count=None):
    """A learned family, with the encoded response and the row data of its first ``row_count`` rows."""
    response, role_columns = create_columns(name, index)
    family = learn_family(
        name, response, role_columns, lambda values: (np.median(values), np.ptp(values) / 5)
    )
    row_data = family.encode_row_data(role_columns, len(response.values))
    r = family.encode_response(response, row_data)
    return family, r[:row_count], {key: value[:row_count] for key, value in row_data.items()}


def create_observations(name, task_count=4, row_count=4):
    """A problem small enough for Geweke's test, with a linear predictor near the prior's centre."""
    from bayes_metatensor.models.observations import Likelihood, Observations

    family, r, row_data = learn_case(name, row_count=task_count * row_count)
    rng = np.random.default_rng(0)
    x, y = (np.column_stack([np.ones(count), rng.normal(0, 0.7, count)]) for count in (len(r), task_count))
    task = np.repeat(np.arange(task_count), row_count)
    return Observations(x, y, task, r, row_data=row_data, likelihood=Likelihood(type(family)))


def compute_geweke_z_score(name, replicate_count):
    """The largest z-score of Geweke's test at the default priors, and the name of its statistic."""
    from sampler_checks import create_chain, run_geweke_test, simulate_rows

    observations = create_observations(name)
    data, state = create_chain(observations)
    if FAMILIES[name].is_discrete:  # The end of adaptation, at a step size that rejects some proposals.
        state = state.replace_sites(
            sweep_count=np.float64(1e12), log_step_size=np.log(0.3), curvature=data.rows.mask * 1.0
        )

    def simulate_data(data, state, key):
        data = simulate_rows(observations, data, state, key)
        return replace(data, block_data=data.block_data | {"dispersion": (data.rows.r, data.rows.mask)})

    return next(run_geweke_test(observations, data, state, (False,), simulate_data, replicate_count))
