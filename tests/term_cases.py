"""Simulated panels with known effects, for the tests and the benchmark of the terms."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from bayes_metatensor import MetaTensor

ALL_TERMS = MetaTensor(
    "r",
    "task",
    ["x", "t"],
    ["y"],
    shared_features=["s"],
    smooth=["s", "y"],
    groups=["school", "district", "rater"],
    time="t",
)


def simulate_autoregression(rng, shape, correlation):
    """Stationary AR(1) series of unit variance along the last axis."""
    innovations = rng.normal(size=shape)
    innovations[..., 1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], innovations)


def simulate_series(seed, task_count=40, row_count=20, correlation=0.0, feature_count=2):
    """Linear tasks whose noise is AR(1) along the feature ``t``. Also returns their coefficients."""
    rng, task = np.random.default_rng(seed), np.repeat(np.arange(task_count), row_count)
    columns = {f"x{index}": rng.normal(size=len(task)) for index in range(feature_count)}
    rows = pd.DataFrame({"t": np.tile(np.arange(row_count), task_count), **columns})
    scale = np.r_[1, 1 / row_count, np.ones(feature_count)]
    coefficients = scale * rng.normal(0.5, 0.5, (task_count, len(scale)))
    signal = np.vecdot(np.column_stack([np.ones(len(task)), rows]), coefficients[task])
    noise = simulate_autoregression(rng, (task_count, row_count), correlation).ravel()
    return rows.assign(task=task, signal=signal, r=signal + noise), coefficients


def simulate_panel(seed, task_count=48, row_count=30, rater_count=12, correlation=0.7):
    """Rows for `ALL_TERMS`, with each true part of the response in a column of its own."""
    rows, _ = simulate_series(seed, task_count, row_count, correlation, feature_count=1)
    rng, task = np.random.default_rng([seed, 1]), rows["task"].to_numpy()
    rows = rows.rename(columns={"x0": "x"}).assign(
        y=rng.uniform(-2, 2, task_count)[task],
        s=rng.uniform(-2, 2, len(rows)),
        school=task // 4,
        district=task // 16,
        rater=rng.integers(rater_count, size=len(rows)),
    )
    rows["curve"] = 0.5 * rows["s"] + np.cos(2 * rows["s"])
    for name, sd in (("school", 1.5), ("district", 0.5), ("rater", 0.8)):
        rows[f"{name}_effect"] = rng.normal(0, sd, rows[name].max() + 1)[rows[name]]
    shift = rows["curve"] + 0.5 * rows["y"] ** 2 + rows.filter(like="_effect").sum(axis=1)
    return rows.assign(signal=rows["signal"] + shift, r=rows["r"] + shift)
