"""Hold out whole tasks, give each a few rows, and score the predictions for its other rows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from bayes_metatensor.data import Encoder, FrameBackend, Roles
from bayes_metatensor.model import ESTIMATORS, SAMPLERS, MetaTensor, resolve_roles
from bayes_metatensor.options import check_choice, check_count, check_level

from .baselines import BASELINES
from .competitors import check_estimator, train_baseline, train_estimator
from .forecasts import Forecaster, compute_row_scores, forecast_with_fit
from .frames import build_canonical_frame
from .result import Evaluation
from .splits import assign_folds, rank_rows, read_order


def evaluate(
    model: MetaTensor,
    rows: Any,
    tasks: Any = None,
    *,
    shots: Iterable[int] = (0, 2, 5, 10),
    methods: Iterable[Any] = ("gibbs", "mixed_model", "pooled_ridge", "task_ridge"),
    folds: int = 4,
    order: str | None = None,
    query_rows: int = 50,
    level: float = 0.9,
    seed: int = 0,
    progress: bool = True,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
) -> Evaluation:
    """Cross-validate by whole tasks: how well is a new task predicted from its first few rows?

    Each method is fitted once a fold, scaling included, to the other folds' tasks. A held-out task gives its
    first rows as support, and is scored on the same later rows for every method and number of shots.

    Parameters
    ----------
    model, rows, tasks
        As for `MetaTensor.fit`.
    shots
        The numbers of support rows. A task with no more rows than the largest is used for training only.
    methods
        Any of `MetaTensor.fit`'s; ``"mixed_model"``, ``"pooled_ridge"`` and ``"task_ridge"``;
        ``"matrix_moments"`` and ``"matrix_first_order"``, each also with the ending ``_kron`` or ``_concat``
        to use task features; and scikit-learn estimators, alone or as ``(name, estimator)`` pairs. The others
        are compared with the first.
    folds
        The number of groups of tasks.
    order
        A column of numbers or dates that orders each task's rows in time. By default it is the model's
        time column, declared or detected. Without one the order is random.
    query_rows
        The most rows to score in a task.
    level
        The probability of the intervals.
    seed
        Fixes the folds, the order and the fits.
    progress
        Whether to show a progress bar.
    chains, warmup, draws
        Passed to the samplers.

    Returns
    -------
    Evaluation
        Squared error, log score, coverage and width, with standard errors over tasks, paired differences
        and a plot.
    """
    if not isinstance(model, MetaTensor):
        raise TypeError(f"model must be a MetaTensor, for evaluate to fit, not {type(model).__name__}.")
    shots = _parse_list("shots", shots)
    for count in shots:
        check_count("Each of shots", count, 0)
    shots, method_by_name = sorted(set(shots)), _parse_methods(methods)
    for name, value, minimum in (("folds", folds, 2), ("query_rows", query_rows, 1), ("seed", seed, 0)):
        check_count(name, value, minimum)
    check_level(level)

    # This encoder validates every row, and settles the family, the time column and the levels for all folds.
    # Its scales reach no fit.
    encoder = Encoder.learn(resolve_roles(model, "gibbs"), rows, tasks)
    roles = encoder.roles
    for name, method in method_by_name.items():
        if not isinstance(method, str):
            check_estimator(name, method, encoder.family.name)
        elif method in ESTIMATORS:
            resolve_roles(replace(model, family=roles.family), method)  # Refuses before any fit starts.
    batch, frame = encoder.encode(rows, tasks, response=True), build_canonical_frame(encoder, rows, tasks)
    if order is None:
        times = frame[roles.time].to_numpy() if roles.time else np.zeros(len(frame))
    else:
        times = read_order(rows, order)
    rng = np.random.default_rng(seed)
    fold = assign_folds(np.bincount(batch.task), shots[-1], folds, rng)[batch.task]
    rank = rank_rows(batch, times, rng)
    ids, origin, by_rank = batch.ids, FrameBackend(batch.origin.backend), np.lexsort((rank, batch.task))
    frame, fold, rank = frame.iloc[by_rank], fold[by_rank], rank[by_rank]
    del batch

    scores, sampling = [], {"chains": chains, "warmup": warmup, "draws": draws}
    runs = list(product(range(folds), method_by_name))
    with tqdm(runs, desc="evaluate", unit="fit", disable=not progress) as bar:
        for k, name in bar:
            bar.set_postfix_str(f"fold {k + 1} of {folds}, {name}")
            forecaster = _train_method(method_by_name[name], model, roles, frame[fold != k], seed, sampling)
            query = frame[(fold == k) & (rank >= shots[-1]) & (rank < shots[-1] + query_rows)]
            for count in shots:
                forecast = forecaster(frame[(fold == k) & (rank < count)], query, level)
                by_row = compute_row_scores(forecast, query[model.response].to_numpy(), level)
                by_task = by_row.groupby(query[model.task].to_numpy()).mean().reset_index(names="task")
                scores.append(by_task.assign(method=name, shots=count, fold=k))
    return Evaluation(pd.concat(scores), ids, model.response, level, origin, order or roles.time or None)


def _parse_list(name: str, values: Any) -> list:
    is_list = isinstance(values, Iterable) and not isinstance(values, str) and not hasattr(values, "fit")
    if not (is_list and (items := list(values))):
        raise ValueError(f"{name} must be a list of at least one value, not {values!r}.")
    return items


def _parse_methods(methods: Any) -> dict[str, Any]:
    """Each method by the name that it has in the result: a built-in one's name, or an estimator."""
    method_by_name: dict[str, Any] = {}
    for item in _parse_list("methods", methods.items() if isinstance(methods, dict) else methods):
        default_name = item if isinstance(item, str) else type(item).__name__
        name, method = item if isinstance(item, tuple) and len(item) == 2 else (default_name, item)
        if not hasattr(method, "get_params") or isinstance(method, type):
            choices = (*SAMPLERS, *ESTIMATORS, *BASELINES)
            check_choice("Unless it is a scikit-learn estimator, each of methods", method, choices)
        if method_by_name.setdefault(str(name), method) != method:
            raise ValueError(
                f"methods has two named {name!r}. Pass (name, estimator) pairs with distinct names."
            )
    return method_by_name


def _train_method(
    method: Any, model: MetaTensor, roles: Roles, train: pd.DataFrame, seed: int, sampling: dict[str, Any]
) -> Forecaster:
    if not isinstance(method, str):
        return train_estimator(method, roles, train, seed)
    if method in BASELINES:
        return train_baseline(method, roles, model.rank, train, seed)
    if method in ESTIMATORS:
        return partial(forecast_with_fit, model.fit(train, method=method, seed=seed))
    resolved = replace(model, family=roles.family, time=roles.time)
    return partial(
        forecast_with_fit, resolved.fit(train, method=method, seed=seed, progress=False, **sampling)
    )
