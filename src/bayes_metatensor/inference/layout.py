"""Lay tasks out for the sweep: grouped by size, and padded so that similar data share compiled code."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from bayes_metatensor.data import TaskData
from bayes_metatensor.inference.hardware import is_on_cpu
from bayes_metatensor.inference.linalg.grams import GramGroup
from bayes_metatensor.inference.linalg.groups import TaskGroups
from bayes_metatensor.inference.linalg.padded_rows import PaddedRows
from bayes_metatensor.inference.linalg.partition import can_update_coordinatewise, partition_features
from bayes_metatensor.inference.linalg.rows import RowGroup
from bayes_metatensor.inference.sweep import DataShape, create_extension_blocks, create_sweep
from bayes_metatensor.inference.sweep_data import SweepData
from bayes_metatensor.models.observations import Observations
from bayes_metatensor.models.priors import Priors, PriorScales

CHUNK_LENGTHS = (4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 112, 128)
MIN_SPLIT_SAVING = 4e6  # Operations a sweep that a second group must save to pay for its compilation.


def lay_out_tasks(
    observations: Observations, is_full: bool, priors: Priors, shard_count: int = 1
) -> tuple[SweepData, Int[np.ndarray, " task"]]:
    """The data of a sweep, and each task's index in it.

    The other indices hold tasks with no rows. They are proper members of the model, and leave the
    posterior of everything else unchanged.
    """
    tasks, (d1, d2) = observations.approximate_as_gaussian(), (np.shape(a)[1] for a in observations[:2])
    reads_rows = any(create_extension_blocks(observations.likelihood))
    groups, index = _group_likelihoods(tasks, shard_count, reads_rows)
    task_count = sum(group.task_count for group in groups)

    def scatter_tasks(value: np.ndarray) -> np.ndarray:
        result = np.zeros((task_count, *value.shape[1:]))
        result[index] = value
        return result

    y = scatter_tasks(tasks.y)
    y[:, 0] = 1
    spectrum, basis = np.linalg.eigh(y[:, 1:].T @ y[:, 1:])
    feature_blocks = partition_features(
        tasks.x.T @ tasks.x, d2 * is_full + 8, isinstance(groups[0], RowGroup)
    )
    is_coordinatewise = feature_blocks.shape[1] == 1 and can_update_coordinatewise(
        tasks.y.T * tasks.size @ tasks.y
    )
    shape = DataShape(task_count, d1, float(np.median(tasks.count)) / d1, is_coordinatewise)
    data = SweepData(
        likelihood=TaskGroups(groups),
        rows=_pad_rows(observations, task_count, shard_count) if reads_rows else None,  # type: ignore[arg-type]
        count=scatter_tasks(tasks.count),
        rss=scatter_tasks(np.broadcast_to(observations.rss if reads_rows else tasks.rss, len(tasks))),
        y=y,
        basis=basis,
        spectrum=np.maximum(spectrum, 0),
        feature_blocks=feature_blocks,
        scales=PriorScales.from_priors(priors, d1, d2),
        block_data={},
        blocks=create_sweep(observations.likelihood, is_full, shape),
        is_full=is_full,
        has_task_noise=is_full and observations.likelihood.has_task_noise,
        may_gate=not is_full or priors.may_gate(d2),
    )
    return replace(data, block_data={block.name: block.prepare_data(data) for block in data.blocks}), index


def _group_likelihoods(
    tasks: TaskData, shard_count: int, is_single_gram_group: bool
) -> tuple[tuple[RowGroup | GramGroup, ...], Int[np.ndarray, " task"]]:
    """Each group of tasks in its cheaper form, and each task's index among the padded groups."""
    d1, index, total = tasks.x.shape[1], np.zeros(len(tasks), int), 0
    is_local = shard_count == 1 and is_on_cpu()
    groups: list[RowGroup | GramGroup] = []
    for members in [np.arange(len(tasks))] if is_single_gram_group else _split_by_size(tasks.size, d1):
        group = tasks.take(members)
        width = _round_up(max(group.size.max(), 1))
        as_rows = not is_single_gram_group and _estimate_row_cost(width, d1) < _estimate_gram_cost(d1)
        x, r = group.pad_rows(width if as_rows else d1)
        padding = (0, _round_up(len(members), shard_count) - len(members))
        x, r = np.pad(x.mT, (padding, (0, 0), (0, 0))), np.pad(r, (padding, (0, 0)))
        groups.append(RowGroup(x, r, is_local) if as_rows else GramGroup.from_rows(x, r, is_local))
        index[members] = total + np.arange(len(members))
        total += len(r)
    return tuple(groups), index


def _pad_rows(observations: Observations, task_count: int, shard_count: int) -> PaddedRows:
    """Keep each task's rows in their order, in chunks of the length that costs the least."""
    x, _, task, r = map(np.asarray, observations[:4])
    size = np.bincount(task)
    # A chunk costs its rows, and about 6 more for summing its Gram matrix into its task's.
    length = min(CHUNK_LENGTHS, key=lambda n: (-(-size // n)).sum() * (n + 6))
    chunk_counts = -(-size // length)
    chunk_task = np.full(_round_up(int(chunk_counts.sum()), shard_count), task_count - 1, np.int32)
    chunk_task[: chunk_counts.sum()] = np.repeat(np.arange(len(size)), chunk_counts)
    padding = chunk_counts * length - size
    target = np.arange(len(r)) + np.repeat(np.cumsum(padding) - padding, size)
    order = np.argsort(task, kind="stable")

    def scatter_rows(value: np.ndarray) -> np.ndarray:
        result = np.zeros((len(chunk_task) * length, *value.shape[1:]), value.dtype)
        result[target] = value[order]
        return result

    x, r, mask, row_data = jax.tree.map(scatter_rows, (x, r, np.ones(len(r)), observations.row_data or {}))
    return PaddedRows(x, r, mask, row_data, chunk_task, task_count)


def _round_up(count: int, divisor: int = 1) -> int:
    """The next number with at most four significant bits, and then the next multiple of ``divisor``.

    The steps stop growing where sweeping the padding would cost far more than compiling again. A multiple of
    128 gains 8: at such a stride, the rows of an array compete for the same few sets of a processor's cache.
    """
    step = min(2 ** max(int(count).bit_length() - 4, 0), 1024)
    count = math.ceil(count / step) * step
    return math.ceil((count + 8 * (count % 128 == 0)) / divisor) * divisor


def _estimate_row_cost(width: Any, d1: int) -> Any:
    """The operations that a sweep spends on a task of a `RowGroup`."""
    return 1.5 * width**2 * (width + d1) + 36 * width * d1


def _estimate_gram_cost(d1: int) -> float:
    return 0.55 * d1**3 + 9 * d1**2


def _split_by_size(size: Int[np.ndarray, " task"], d1: int) -> list[np.ndarray]:
    """All tasks, or the small and the large separately if padding the small would dominate the cost."""
    widths, counts = np.unique(size, return_counts=True)
    cost = np.minimum(_estimate_row_cost(widths, d1), _estimate_gram_cost(d1))
    saving = np.cumsum(counts) * (cost[-1] - cost)
    if saving.max() < max(MIN_SPLIT_SAVING, len(size) * cost[-1] / 2):
        return [np.arange(len(size))]
    threshold = widths[saving.argmax()]
    return [np.flatnonzero(size <= threshold), np.flatnonzero(size > threshold)]
