"""Many training tasks at once, where the shared parameters are so well known that their effect is linear.

A task is conditioned once, on its prior averaged over the draws. The variation between draws is then added
to first order: a draw's prior ``N(m_s, Sigma_s)`` acts as the average one with its mean moved to
``m_s + Sigma_s p``, where ``p = x' C^-1 residual`` and ``C`` is the covariance of the task's rows.
Discrete rows are first replaced by the Gaussian sites that expectation propagation finds under that average.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_metatensor.data import EncodedRows, TaskData
from bayes_metatensor.data.tasks import iterate_blocks, take_rows
from bayes_metatensor.families.discrete import DiscreteFamily
from bayes_metatensor.models.task_prior import NOISE_COMPONENTS, compute_task_prior
from bayes_metatensor.prediction.classes import list_task_classes
from bayes_metatensor.prediction.gaussian import MAX_NODE_COUNT, GaussianTask
from bayes_metatensor.prediction.noise import NoisePosterior, normalize_log_weights
from bayes_metatensor.prediction.protocols import Draws, LatentPrior, LinearPredictor, RowData, TaskRows
from bayes_metatensor.prediction.task_model import NO_LEVEL, ModelStructure
from bayes_metatensor.prediction.task_store import TaskStore
from bayes_metatensor.terms import compute_offset
from bayes_metatensor.threads import map_in_threads, raise_if_cancelled


class LinearizedTasks:
    """Tasks with equal numbers of stored rows. They take the place of the draws in one `GaussianTask`.

    Attributes
    ----------
    is_accurate
        Whether the draws move a task's rows and their sum of squares by a mean squared Mahalanobis distance
        under 0.25. Other tasks need conditioning draw by draw.
    """

    def __init__(self, structure: ModelStructure, draws: Draws, tasks: TaskData, node_count: int) -> None:
        self._draws, count, family = draws, len(tasks), structure.family
        # The response's variance is linear in the inverse of the dispersion.
        self._parameters = {
            name: 1 / np.mean(1 / draws[name], keepdims=True) for name in family.parameter_names
        }
        mean, loadings, score_variance, tau_squared, noise, dof = compute_task_prior(draws, tasks.y)
        coupling = draws["delta"]
        mean = mean - (coupling * draws["sigma"][:, None])[:, None]
        stacked = np.hstack(list(loadings))
        covariance = stacked * score_variance.swapaxes(0, 1).reshape(count, 1, -1) @ stacked.T / len(mean)
        jitter = 1e-13 * np.diagonal(covariance, axis1=1, axis2=2)[:, None] + 1e-100
        prior = LatentPrior(
            mean.mean(axis=0),
            np.linalg.cholesky(covariance + jitter * np.eye(mean.shape[-1])),
            np.ones(mean.shape[1:]),
            tau_squared.mean(axis=0),
            noise.mean(axis=0),
            np.full(count, np.median(dof)),
            np.tile(coupling.mean(axis=0), (count, 1)),
            np.zeros(count),
            {name: np.repeat(value, count) for name, value in self._parameters.items()},
        )

        x, r = tasks.x.reshape(count, -1, tasks.x.shape[1]), tasks.r.reshape(count, -1)
        row_data = {name: value.reshape(*r.shape, *value.shape[1:]) for name, value in tasks.row_data.items()}
        offset = self._compute_offset(tasks.x, tasks.row_data).reshape(-1, *r.shape)
        rss = structure.correct_rss(x, r, tasks.count, tasks.rss)[:, None]
        row_weight = row_data.get("weights", np.ones(r.shape))
        if isinstance(family, DiscreteFamily):
            rows = TaskRows(x, r, tasks.count, row_data=row_data, offset=offset.mean(axis=0))
            sites = family.propagate_rows(prior, rows)[1]
            row_weight = np.maximum(sites.precision, 1e-12)
            r = sites.shift / row_weight
        x, r = x * np.sqrt(row_weight)[..., None], ((r - offset) * np.sqrt(row_weight)).swapaxes(0, 1)
        if x.shape[1] > x.shape[2]:
            basis, x = np.linalg.qr(x)
            r, rss = r @ basis, rss + np.square(r - r @ basis @ basis.mT).sum(axis=-1)
        rows = TaskRows(x, r.mean(axis=1), tasks.count, rss.mean(axis=1))
        self._task = task = GaussianTask(prior, rows)

        surplus = tasks.count - x.shape[2]
        classes = list_task_classes(
            bool(np.isfinite(dof).any()),
            surplus.max(),
            may_scale_tau=False,
            outlier_odds=structure.outlier_odds,
        )
        log_joint, variances, weights = [], [], []
        for index, log_prior in enumerate(np.log(classes.probability)):
            variant = classes.apply(prior, prior.idiosyncratic_variance, np.full(count, index))
            quadrature = NoisePosterior(task.spectrum, variant.noise, variant.dof).integrate(node_count)
            is_allowed = surplus >= NOISE_COMPONENTS.min_surplus[index]
            log_joint.append(np.where(is_allowed, log_prior + quadrature.log_likelihood, -np.inf))
            variances.append(quadrature.variance)
            weights.append(quadrature.probability)
        probability = normalize_log_weights(np.transpose(log_joint))[0]
        weight, v = np.hstack(list(probability.T[..., None] * weights)), np.hstack(variances)
        is_used = weight.max(axis=0) > 1e-16
        self._weight, self._noise = np.maximum(weight[:, is_used], 1e-200), v[:, is_used]

        v = np.exp(np.vecdot(weight, np.log(v)))[:, None]
        precision, rotated_x = 1 / (task.spectrum.signal + v), task.projection @ x
        p = np.vecmat(task.spectrum.compute_residual(v)[:, 0] * precision, rotated_x)
        shift = (
            mean
            + np.sqrt(v) * coupling[:, None]
            + (p @ loadings * score_variance) @ loadings.mT
            + tau_squared * p
        )
        shift = (shift - shift.mean(axis=0)).swapaxes(0, 1)
        row_shift = shift @ rotated_x.mT - (r - rows.r[:, None]) @ task.projection.mT
        self._deviation = shift - row_shift * precision[:, None] @ task.gain.mT
        distance = np.vecdot(np.square(row_shift).mean(axis=1), precision)
        distance += (rss / v).var(axis=1) / (2 * tasks.count)
        self.is_accurate: Bool[np.ndarray, " task"] = distance < 0.25

    def compute_predictor(
        self, x: Float[np.ndarray, "row d1"], row_data: RowData, mask: Bool[np.ndarray, "task width"]
    ) -> LinearPredictor:
        """The linear predictor of query rows, which fill the true entries of ``mask`` in order."""
        z, task = np.zeros((*mask.shape, x.shape[1])), np.nonzero(mask)[0]
        z[mask] = x
        mean, variance = (array.mT[mask] for array in self._task.compute_conditional_moments(z, self._noise))
        offset = self._compute_offset(x, row_data).T
        mean += offset.mean(axis=1, keepdims=True)
        variance += ((z @ self._deviation.mT)[mask] + offset).var(axis=1, keepdims=True)
        return LinearPredictor(
            self._weight[task], mean, variance, self._noise[task], self._parameters, row_data
        )

    def _compute_offset(
        self, x: Float[np.ndarray, "row d1"], row_data: RowData
    ) -> Float[np.ndarray, "#draw row"]:
        return np.atleast_2d(compute_offset(self._draws, x[:, 0], row_data))


def evaluate_linearized(
    structure: ModelStructure,
    draws: Draws,
    task_store: TaskStore,
    batch: EncodedRows,
    tail: float,
    store_result: Callable[[Int[np.ndarray, " selected"], LinearPredictor], None],
) -> None:
    """Call ``store_result`` on those rows of ``batch`` for which the linearisation is accurate."""
    trained, index, family = task_store.trained, batch.position, structure.family
    if structure.layout.is_serial or not (family.is_conjugate or isinstance(family, DiscreteFamily)):
        return
    is_eligible = (index >= 0) & (index < len(trained)) & (task_store.added.count[index] == 0)
    is_eligible = is_eligible[batch.task] & ~structure.encode_extrapolation(batch.row_data, len(batch.x)).any(
        axis=1
    )
    if "levels" in batch.row_data:
        is_eligible &= ((batch.row_data["levels"] >= 0) | (batch.row_data["levels"] == NO_LEVEL)).all(axis=1)
    rows = np.flatnonzero(is_eligible)
    rows = rows[np.argsort(batch.task[rows], kind="stable")]
    row_count = np.bincount(batch.task[rows], minlength=len(index))
    start, draw_count, d1 = row_count.cumsum() - row_count, len(draws["sigma"]), batch.x.shape[1]
    present = np.flatnonzero(row_count)
    blocks = list(_group_tasks(present, trained.size[index[present]], row_count[present], draw_count, d1))

    def evaluate_block(i: int) -> None:
        block = blocks[i]
        tasks = LinearizedTasks(
            structure, draws, trained.take(index[block]), MAX_NODE_COUNT if tail < 0.004 else 7
        )
        count = row_count[block] * tasks.is_accurate
        for columns in iterate_blocks(count.max(), 4 * len(block) * (draw_count + d1)):
            raise_if_cancelled()
            column = np.arange(count.max())[columns]
            mask = column < count[:, None]
            selected = rows[(start[block, None] + column)[mask]]
            store_result(
                selected,
                tasks.compute_predictor(batch.x[selected], take_rows(batch.row_data, selected), mask),
            )

    map_in_threads(evaluate_block, len(blocks))


def _group_tasks(
    tasks: Int[np.ndarray, " task"],
    size: Int[np.ndarray, " task"],
    query_count: Int[np.ndarray, " task"],
    draw_count: int,
    d1: int,
) -> Iterator[Int[np.ndarray, " _"]]:
    """Blocks of tasks with equal ``size``, and ``query_count`` within a factor of 4, to limit padding."""
    key = size * 32 + np.frexp(query_count)[1] // 2
    for value in np.unique(key):
        group = tasks[key == value]
        yield from (
            group[block] for block in iterate_blocks(len(group), 4 * (draw_count + d1) * max(value // 32, d1))
        )
