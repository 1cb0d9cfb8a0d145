"""Tasks' intercepts and slopes in the user's units, as the linear predictor of constructed rows."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import EncodedRows, Encoder, FrameBackend
from bayes_metatensor.data.features import iterate_slices
from bayes_metatensor.data.tasks import iterate_blocks
from bayes_metatensor.prediction.predictor import Predictor
from bayes_metatensor.prediction.task_model import NO_LEVEL
from bayes_metatensor.prediction.task_store import TaskStore
from bayes_metatensor.terms import SmoothTerm, TermLayout


def list_coefficient_names(encoder: Encoder) -> list[str]:
    """The intercept, the features, and the shared features."""
    features = (*encoder.features, *encoder.shared_features)
    return [encoder.x_names[0], *(name for feature in features for name in feature.names)]


def encode_known_tasks(task_store: TaskStore, indices: Int[np.ndarray, " task"]) -> EncodedRows:
    """One row for each of these known tasks, in the form of ``Encoder.encode_tasks``."""
    known, row_data = task_store.known, {}
    if "levels" in task_store.trained.row_data:
        levels = np.empty((len(known), task_store.trained.row_data["levels"].shape[1]), int)
        for tasks in (task_store.trained, task_store.added):
            levels[np.flatnonzero(tasks.size)] = tasks.row_data["levels"][tasks.start[tasks.size > 0]]
        row_data["levels"] = levels[indices]
    ids, x = tuple(known.ids[index] for index in indices), np.ones((len(indices), 1))
    return EncodedRows(x, None, np.arange(len(ids)), ids, known.y[indices], indices, FrameBackend(), row_data)


def summarize_coefficients(
    predictor: Predictor, tasks: EncodedRows, probabilities: Sequence[float]
) -> Float[np.ndarray, "task coefficient statistic"]:
    """The mean, sd and quantiles of each coefficient of the task of each row of ``tasks``, on the link scale.

    The intercept includes a task's nested effects and the curves of its task features. The basis of a curve
    or a trajectory is orthogonal to its column, whose coefficient is therefore the average slope.
    """
    encoder, layout = predictor.encoder, TermLayout.from_terms(predictor.encoder.terms)
    matrix = np.eye(len(list_coefficient_names(encoder)))
    for feature, columns in iterate_slices((*encoder.features, *encoder.shared_features)):
        matrix[columns] /= feature.scale
        matrix[0, columns] = -np.array(feature.center) / feature.scale
    scale = np.abs(matrix).max(axis=1, keepdims=True)  # The quantile solver needs numbers of ordinary size.
    x, slopes = np.split(matrix / scale, [len(matrix) - layout.slope_count], axis=1)
    x = np.pad(x, ((0, 0), (0, len(encoder.x_names) - x.shape[1])))

    result = np.empty((len(tasks.task), len(x), 2 + len(probabilities)))
    for block in iterate_blocks(len(result), x.size // 4 + 1):
        task = tasks.task[block]
        y, row_data = tasks.y[task], {}
        if layout.shared_count:
            curves = x[:, :1] * _evaluate_task_curves(encoder, y)[:, None]
            row_data["shared"] = np.hstack([np.tile(slopes, (len(y), 1)), np.concatenate(curves)])
        if layout.factors:
            levels = np.where(
                [factor.is_nested for factor in layout.factors], tasks.row_data["levels"][block], NO_LEVEL
            )
            row_data["levels"] = np.repeat(levels, len(x), axis=0)
        row_task = np.repeat(np.arange(len(y)), len(x))
        rows = EncodedRows(
            np.tile(x, (len(y), 1)), None, row_task, (), y, tasks.position[task], tasks.origin, row_data
        )
        result[block] = predictor.summarize(rows, probabilities, "linear").reshape(result[block].shape)
    result *= encoder.family.scale * scale
    result[:, 0] += encoder.family.center * (np.arange(result.shape[-1]) != 1)
    return result


def _evaluate_task_curves(
    encoder: Encoder, y: Float[np.ndarray, "task d2"]
) -> Float[np.ndarray, "task basis"]:
    """The shared columns after the slopes: each task feature's basis, and zeros for row features' curves."""
    blocks = [y[:, :0]]
    for term in encoder.terms:
        if isinstance(term, SmoothTerm) and term.column in encoder.y_names:
            blocks.append(term.evaluate_basis(y[:, encoder.y_names.index(term.column)]))
        elif not term.is_linear:
            blocks.append(np.zeros((len(y), len(term.shared_names))))
    return np.hstack(blocks)
