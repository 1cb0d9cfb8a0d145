"""Detection of rows that a fit has already counted."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Int, UInt64
from scipy.special import gammaln

from .labels import Label, format_count, get_sort_key
from .rows import EncodedRows
from .scaling import estimate_resolution
from .tasks import iterate_blocks

FALSE_ALARM_RATE = 1e-4


def compute_fingerprints(batch: EncodedRows) -> UInt64[np.ndarray, " row"]:
    """A 64-bit hash of each row's task id, features, response and ``row_data``, the same on any platform."""
    assert batch.r is not None
    digests = (hashlib.blake2b(ascii(get_sort_key(label)).encode(), digest_size=8) for label in batch.ids)
    id_hashes = np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")
    return id_hashes[batch.task] + _hash_covariates(batch) + _hash_columns([batch.r], batch.x.shape[1])


def _hash_covariates(batch: EncodedRows) -> UInt64[np.ndarray, " row"]:
    row_data = [values for _, values in sorted(batch.row_data.items())]
    hashes = _hash_columns([batch.x], 0)
    return hashes + _hash_columns(row_data, batch.x.shape[1] + 1) if row_data else hashes


def _hash_columns(arrays: Sequence[np.ndarray], first_column: int) -> UInt64[np.ndarray, " row"]:
    """Sum a hash of each value and its column number along the rows of ``arrays``."""
    width = np.column_stack([array[:0] for array in arrays]).shape[1]
    salt = _mix_bits(np.arange(first_column + 1, first_column + width + 1, dtype=np.uint64))
    hashes = np.empty(len(arrays[0]), np.uint64)
    for block in iterate_blocks(len(hashes), 16 * width):  # Small enough to stay in the cache.
        # On a grid of 2^-30 standard deviations, which survives a round trip through text. -0.0 is 0.0.
        values = np.rint(np.column_stack([array[block] for array in arrays]) * 2.0**30) + 0.0
        hashes[block] = _mix_bits(values.view(np.uint64) ^ salt).sum(axis=1)
    return hashes


def _mix_bits(z: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele, Lea and Flood 2014)."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@dataclass(frozen=True)
class SeenRows:
    """The fingerprints of the rows that a fit holds.

    Attributes
    ----------
    rate
        The probability that two independent rows of one task are equal: 0 for continuous data.
    by_task
        Each task's fingerprints: batch after batch, sorted within a batch.
    """

    rate: float
    by_task: Mapping[Label, np.ndarray] = field(default_factory=dict)

    @classmethod
    def learn(cls, batch: EncodedRows) -> "SeenRows":
        """Record the training rows."""
        hashes = compute_fingerprints(batch)
        return cls(_estimate_collision_rate(batch, hashes), _group_by_task(batch, hashes))

    def add(self, batch: EncodedRows, *, new_rows: bool = False) -> "SeenRows":
        """Record more rows. Unless ``new_rows``, more repeats than chance explains are an error."""
        added = _group_by_task(batch, compute_fingerprints(batch))
        pairs = {label: (self.by_task[label], new) for label, new in added.items() if label in self.by_task}
        if not new_rows:
            self._check_repeats(pairs, len(batch.task))
        merged = {label: np.concatenate(pair) for label, pair in pairs.items()}
        return SeenRows(self.rate, {**self.by_task, **added, **merged})

    def _check_repeats(self, pairs: dict[Label, tuple[np.ndarray, np.ndarray]], row_count: int) -> None:
        repeats = np.array([_count_repeats(old, new) for old, new in pairs.values()])
        if not repeats.any():
            return
        old_count, new_count, tied_count = np.array(
            [(len(old), len(new), np.sum(_count_occurrences(old, old) > 1)) for old, new in pairs.values()]
        ).T
        # The probability that a new row equals an old one: from the pooled rate, or the task's own
        # Good-Turing estimate if that is higher.
        probability = np.maximum(1 - (1 - self.rate) ** old_count, tied_count / (old_count + 1))
        # One task may be sent again among many new ones, or a few rows of each of many tasks.
        by_task = np.array(list(map(_compute_tail, repeats, new_count, probability, tied_count, strict=True)))
        overall = _compute_tail(
            repeats.sum(), new_count.sum(), np.average(probability, weights=new_count), tied_count.sum()
        )
        copies = [_compute_copy_probability(old, new) for old, new in pairs.values()]
        by_task = np.fmin(by_task, copies)
        # The product is NaN, and ignored, unless every task is a copy.
        if np.nanmin([by_task.min() * len(pairs), overall, np.prod(copies)]) < FALSE_ALARM_RATE:
            raise ValueError(
                f"The fit already holds {repeats.sum():,} of these {format_count(row_count, 'row')}, in "
                f"{format_count(np.count_nonzero(repeats), 'task')}, such as "
                f"{list(pairs)[by_task.argmin()]!r}; they would count twice. Pass only rows that it has not "
                "seen or, if these are new observations that happen to equal old ones, pass new_rows=True."
            )

    def to_array(self, ids: Sequence[Label]) -> UInt64[np.ndarray, " row"]:
        """Concatenate the fingerprints of the tasks ``ids``: as many for each as it has rows."""
        empty = np.empty(0, np.uint64)
        return np.concatenate([empty, *(self.by_task.get(label, empty) for label in ids)])

    @classmethod
    def from_array(
        cls,
        rate: float,
        hashes: UInt64[np.ndarray, " row"],
        ids: Sequence[Label],
        count: Int[np.ndarray, " task"],
    ) -> "SeenRows":
        """Invert `to_array`, given each task's number of rows."""
        return cls(rate, dict(zip(ids, np.split(hashes, np.cumsum(count))[:-1], strict=True)))


def _estimate_collision_rate(batch: EncodedRows, hashes: UInt64[np.ndarray, " row"]) -> float:
    """The probability that two independent rows of a task are equal.

    Whole rows may collide too rarely to be seen in training, so the observed rate is raised to the product
    of the rates of the covariates and of the response, which are far better observed.
    """
    assert batch.r is not None
    row_count, pair_count = len(hashes), _count_equal_pairs(batch.task)
    task_hashes = _mix_bits(batch.task.astype(np.uint64) + 1)

    def estimate_rate(part: np.ndarray) -> float:
        pooled = _count_equal_pairs(part) / max(1, row_count * (row_count - 1) // 2)
        return max(pooled, (_count_equal_pairs(part + task_hashes) + 1) / (pair_count + row_count))

    observed = _count_equal_pairs(hashes) / max(1, pair_count)
    responses = _hash_columns([batch.r], 0)
    if not (_count_equal_pairs(responses) or estimate_resolution(batch.r)):
        return observed
    covariates = _hash_covariates(batch)
    if not _count_equal_pairs(covariates):
        return observed
    return max(observed, estimate_rate(covariates) * estimate_rate(responses))


def _count_equal_pairs(values: np.ndarray) -> int:
    counts = np.unique(values, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def _group_by_task(batch: EncodedRows, hashes: np.ndarray) -> dict[Label, np.ndarray]:
    parts = np.split(hashes[np.lexsort((hashes, batch.task))], np.cumsum(np.bincount(batch.task)))
    return dict(zip(batch.ids, parts[:-1], strict=True))


def _count_repeats(old: np.ndarray, new: np.ndarray) -> int:
    """The size of the multiset intersection of ``old`` and the sorted ``new``."""
    earlier_copies = np.arange(len(new)) - np.searchsorted(new, new)
    return int((earlier_copies < _count_occurrences(new, old)).sum())


def _count_occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    among = np.sort(among)
    return np.searchsorted(among, values, "right") - np.searchsorted(among, values)


def _compute_tail(repeat_count: int, row_count: int, probability: float, tied_count: int) -> float:
    """The probability of ``repeat_count`` or more repeats among ``row_count`` new rows.

    ``probability`` is an estimate from about ``tied_count / 2`` collisions, so the count is beta-binomial.
    """
    from scipy.stats import betabinom

    if repeat_count == 0 or probability >= 1:
        return 1.0
    if probability == 0:
        return 0.0
    shape = 1 + tied_count / 2
    counts = np.arange(repeat_count, row_count + 1)
    return float(betabinom.pmf(counts, row_count, shape, shape * (1 / probability - 1)).sum())


def _compute_copy_probability(old: np.ndarray, new: np.ndarray) -> float:
    """A bound on the probability that ``new`` equals an earlier batch row for row, or NaN if it does not.

    This tells a batch sent twice from chance even where nearly every single row repeats by chance.
    """
    if new.tobytes() not in old.tobytes():
        return np.nan
    distinct, counts = np.unique(new, return_counts=True)
    frequency = _count_occurrences(distinct, old) / len(old)
    log_multinomial = gammaln(len(new) + 1) - gammaln(counts + 1).sum() + counts @ np.log(frequency)
    # A batch is sorted, so only the sorted windows of ``old`` can equal it.
    descents = np.concatenate([[0], np.cumsum(old[1:] < old[:-1])])
    window_count = np.sum(descents[len(new) - 1 :] == descents[: len(old) - len(new) + 1])
    return min(1.0, window_count * float(np.exp(log_multinomial)))
