"""Fits whose draws are constructed around known values, for tests that need no sampler."""

import numpy as np
import pandas as pd

from bayes_metatensor import Fit, MetaTensor, Priors
from bayes_metatensor.data import Encoder, FrameBackend
from bayes_metatensor.inference.posterior import Posterior
from bayes_metatensor.prediction import TaskStore
from bayes_metatensor.terms import TermLayout

RANK = 2


def create_model(features=4):
    return MetaTensor("r", "task", [f"x{j}" for j in range(features)], ["y"])


def create_loadings(features):
    return np.linalg.qr(np.random.default_rng(0).normal(size=(features + 1, RANK)))[0]


def simulate_rows(ids, rows, seed, features=4, slopes=None, sd=0.5):
    """``rows`` rows for each id. The slopes lie in the span of `create_loadings`, unless they are given."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(ids)), rows)
    x = np.column_stack([np.ones(len(task)), rng.normal(size=(len(task), features))])
    beta = rng.normal(0, 0.6, (len(ids), RANK)) @ create_loadings(features).T
    signal = np.vecdot(x, beta[task]) if slopes is None else x @ slopes
    columns = {f"x{j}": x[:, j + 1] for j in range(features)}
    columns |= {"y": rng.normal(size=len(ids))[task], "r": signal + sd * rng.normal(size=len(task))}
    return pd.DataFrame(
        {"task": [ids[t] for t in task], "order": np.tile(np.arange(rows), len(ids)), **columns}
    )


def simulate_draws(features=4, jitter=0.02, paper=False, shape=(2, 128), coupling=0.0, dof=30.0):
    """Draws near the values behind `simulate_rows`. A large ``jitter`` leaves the factors nearly unknown."""
    rng, d1 = np.random.default_rng(1), features + 1
    A1 = create_loadings(features) + jitter * rng.normal(size=(*shape, d1, RANK))
    return {
        "A1": 0.6 * A1 / np.linalg.norm(A1, axis=-2, keepdims=True),
        "A2": np.eye(2)[:, :1] + rng.normal(0, 0.02, (*shape, 2, RANK)),
        "W": rng.normal(0, 0 if paper else 0.01, (*shape, d1, 2)),
        "m": np.zeros((*shape, RANK)),
        "nu": np.zeros((*shape, RANK)),
        "tau": np.full((*shape, d1), 0 if paper else 0.02),
        "sigma": rng.normal(0.5, 0.01, shape),
        "gamma": np.zeros((*shape, 1)),
        "eta": np.full(shape, np.inf if paper else dof),
        "delta": np.full((*shape, d1), coupling),
    }


def create_fit(rows=None, features=4, **settings):
    rows = simulate_rows(range(100), 30, 0, features) if rows is None else rows
    encoder = Encoder.learn(create_model(features), rows)
    return assemble_fit(encoder, rows, simulate_draws(features, **settings))


def create_term_fit(model, rows, jitter=0.0, shape=(2, 4), dof=np.inf):
    """A fit of any terms and one task feature. Without ``jitter``, all its draws are equal."""
    encoder, rng = Encoder.learn(model, rows), np.random.default_rng(2)
    layout, d1 = TermLayout.from_terms(encoder.terms), len(encoder.x_names)
    values = {name: value[0, 0] for name, value in simulate_draws(d1 - 1, dof=dof).items()}
    values["tau"] = np.full(d1, 0.2)
    term_values = {
        "shared_coef": rng.normal(0, 0.1, layout.shared_count),
        "smooth_sd": np.ones(len(layout.smooth_sizes)),
        "group_effect": rng.normal(0, 0.2, len(layout.level_factors)),
        "group_sd": rng.uniform(0.4, 0.8, len(layout.factors)),
        "serial_ratio": np.array(1.3),
        "serial_range": np.array(6.0),
    }
    values |= {name: term_values[name] for name in layout.parameter_names}
    if not encoder.family.has_noise:
        values |= {"sigma": np.array(1.0), "gamma": 0 * values["gamma"], "dispersion": np.array(4.0)}
    draws = {name: np.tile(value, (*shape, *[1] * value.ndim)) for name, value in values.items()}
    for name in draws.keys() & {"W", "A1", "shared_coef", "group_effect", "delta"}:
        draws[name] += np.random.default_rng(len(name)).normal(0, jitter, draws[name].shape)
    return assemble_fit(encoder, rows, draws)


def assemble_fit(encoder, rows, draws):
    sigma = draws["sigma"]
    posterior = Posterior(
        draws, {"noise": sigma}, {"diverging": sigma > 0.51}, {"rhat": np.array(1.0)}, {"method": "gibbs"}
    )
    task_store = TaskStore.learn(encoder.encode(rows, response=True))
    return Fit(encoder, Priors(), posterior, task_store, FrameBackend())
