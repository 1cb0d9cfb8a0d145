"""Choose the candidate rows whose responses would teach the most about each task."""

from functools import partial

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import EncodedRows
from bayes_metatensor.data.tasks import compute_canonical_order, take_rows
from bayes_metatensor.prediction.draws import sample_level_normals
from bayes_metatensor.prediction.posterior import PosteriorPredictor
from bayes_metatensor.prediction.task_store import split_by_task
from bayes_metatensor.threads import map_in_threads, raise_if_cancelled


def select_rows(
    predictor: PosteriorPredictor, batch: EncodedRows, count: int
) -> Int[np.ndarray, " selected"]:
    """The indices of up to ``count`` rows of each task: task by task, in the order of selection.

    The covariance of the candidates' linear predictors is estimated from joint samples with a fixed seed, so
    that every family and term is covered.
    """
    order = compute_canonical_order(batch.x, np.zeros(len(batch.x)), batch.task, batch.row_data)
    task_rows = [order[rows] for rows in split_by_task(batch.task[order], len(batch.y))]
    conditioners = predictor.prepare_tasks(batch, task_rows)

    def select_task_rows(i: int) -> Int[np.ndarray, " selected"]:
        posterior, rows, rng = conditioners[i](), task_rows[i], np.random.default_rng(0)
        x, row_data = batch.x[rows], take_rows(batch.row_data, rows)
        predictors = posterior.iterate_predictors(x, row_data, 0.05)
        information, slope = np.hstack(
            [predictor.encoder.family.compute_information(eta) for _, eta in predictors]
        )
        sample_count = int(np.clip(2**24 // len(rows), 128, 2048))
        quantiles = (np.arange(sample_count) + 0.5) / sample_count
        samples = posterior.classes.sample(np.searchsorted(posterior.draw_weight.cumsum(), quantiles), rng)
        sample_level = partial(sample_level_normals, [0], sample_count)
        eta = posterior.classes.model.sample_linear_predictor(x, row_data, samples, rng, sample_level)
        eta -= eta.mean(axis=0)
        return rows[select_greedily(eta / sample_count**0.5, information, slope, count)]

    return np.concatenate([np.arange(0), *map_in_threads(select_task_rows, len(task_rows))])


def select_greedily(
    root: Float[np.ndarray, "sample row"],
    information: Float[np.ndarray, " row"],
    slope: Float[np.ndarray, " row"],
    count: int,
) -> list[int]:
    """Repeatedly take the row that most reduces the summed variance of ``slope * eta``.

    ``C = root' root`` is the covariance of ``eta``, and observing row ``j`` subtracts
    ``C[:, j] C[j] / (C[j, j] + 1 / information[j])`` from it. ``C`` is never formed.
    """
    weighted = root * slope
    if root.shape[1] < len(root):
        numerator = np.square(weighted.T @ root).sum(axis=0)
    else:
        numerator = np.vecdot(weighted @ weighted.T @ root, root, axis=0)
    variance, updates = np.vecdot(root, root, axis=0), np.empty((0, root.shape[1]))
    selected: list[int] = []
    for _ in range(min(count, root.shape[1])):
        raise_if_cancelled()
        precision = information / (1 + information * np.maximum(variance, 0))
        reduction = numerator * precision
        reduction[selected] = -np.inf
        selected.append(j := int(reduction.argmax()))
        update = (root[:, j] @ root - updates[:, j] @ updates) * np.sqrt(precision[j])
        scaled = slope**2 * update
        numerator += update * (
            update * (scaled @ update) - 2 * (root @ scaled @ root - updates @ scaled @ updates)
        )
        variance, updates = variance - update**2, np.vstack([updates, update])
    return selected
