import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayes_metatensor.data import compress_tasks, take_rows, tasks


def simulate_ragged_rows(seed, counts=(0, 1, 4, 5, 6, 40, 0, 40, 300), d1=5):
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    x = rng.normal(size=(len(task), d1))
    x[:, 0], x[:, -1] = 1, x[:, 1]
    return x, rng.normal(size=len(task)), task, rng.normal(size=(len(counts), 2))


def assert_sufficient(data, x, r, task):
    """Every task's sum of squares is the rows' own, as a quadratic form in the coefficients."""
    assert_array_equal(data.count, np.bincount(task, minlength=len(data)))
    assert_array_equal(data.size, np.minimum(data.count, x.shape[1]))
    for t, rows in enumerate(np.dstack(data.pad_rows())):
        gram, raw = rows.T @ rows, np.column_stack([x, r])[task == t]
        gram[-1, -1] += data.rss[t]
        assert_allclose(gram, raw.T @ raw, atol=1e-10)


@pytest.mark.parametrize("block", [2**20, 100])
@pytest.mark.parametrize("seed", range(3))
def test_compression_keeps_the_likelihood(seed, block, monkeypatch):
    monkeypatch.setattr(tasks, "_BLOCK_SIZE", block)
    x, r, task, y = simulate_ragged_rows(seed)
    assert_sufficient(compress_tasks(x, r, task, y), x, r, task)


def test_a_task_does_not_depend_on_the_others():
    x, r, task, y = simulate_ragged_rows(0)
    alone = compress_tasks(x[task == 7], r[task == 7], np.zeros(40, int), y[[7]])
    for name, value in vars(compress_tasks(x, r, task, y).take(np.array([7]))).items():
        assert_array_equal(value, getattr(alone, name))


@pytest.mark.parametrize("seed", range(5))
def test_merging_in_batches_is_compressing_at_once(seed):
    x, r, task, y = simulate_ragged_rows(seed)
    batch = np.where(task < 6, np.random.default_rng(seed).integers(0, 3, len(task)), 2)
    data = compress_tasks(x[:0], r[:0], task[:0], y[:0])
    for number, known in ((0, y[:6]), (1, None), (3, None), (2, y)):
        data = data.merge(x[batch == number], r[batch == number], task[batch == number], known)
    assert_sufficient(data, x, r, task)
    assert_array_equal(data.y, y)


def test_padding_to_a_chosen_width_adds_only_zeros():
    data = compress_tasks(*simulate_ragged_rows(0)).take(np.array([2, 0, 1]))
    x, r = data.pad_rows(8)
    assert x.shape == (3, 8, 5) and np.count_nonzero(r, axis=1).tolist() == [4, 0, 1]


def simulate_row_data(task, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "shared": rng.normal(size=(len(task), 3)),
        "weights": rng.lognormal(size=len(task)),
        "levels": np.column_stack([task // 2, -1 - task]),
    }


@pytest.mark.parametrize("batch_count", [1, 3])
def test_weights_and_shared_columns_are_compressed_with_the_rows(batch_count):
    x, r, task, y = simulate_ragged_rows(0)
    row_data = simulate_row_data(task)
    data = compress_tasks(x[:0], r[:0], task[:0], y[:0], take_rows(row_data, slice(0)))
    for index in np.array_split(np.arange(len(r)), batch_count):
        data = data.merge(x[index], r[index], task[index], y, take_rows(row_data, index))
    assert_array_equal(data.size, np.minimum(data.count, 8))
    assert_array_equal(data.row_data["levels"], np.column_stack([data.task // 2, -1 - data.task]))
    assert_allclose(data.log_weight, np.bincount(task, np.log(row_data["weights"]), len(y)))
    original = np.column_stack([x, row_data["shared"], r]) * np.sqrt(row_data["weights"])[:, None]
    for t, rows in enumerate(data.pad_array(np.column_stack([data.x, data.row_data["shared"], data.r]))):
        gram = rows.T @ rows
        gram[-1, -1] += data.rss[t]
        assert_allclose(gram, original[task == t].T @ original[task == t], atol=1e-9)


def test_kept_rows_are_sorted_by_time_for_any_order_and_batching():
    x, r, task, y = simulate_ragged_rows(0)
    x, r = np.sign(x), np.sign(r)  # Ties, which only row_data breaks.
    row_data = simulate_row_data(task) | {"time": np.random.default_rng(1).integers(3, size=len(r)) / 2}
    expected = compress_tasks(x, r, task, y, row_data, keep_rows=True)
    assert_array_equal(np.lexsort((expected.row_data["time"], expected.task)), np.arange(len(r)))
    assert_array_equal(expected.size, expected.count)
    first, second = np.array_split(np.random.default_rng(2).permutation(len(r)), 2)
    data = compress_tasks(x[first], r[first], task[first], y, take_rows(row_data, first), keep_rows=True)
    data = data.merge(x[second], r[second], task[second], row_data=take_rows(row_data, second))
    np.testing.assert_equal(vars(data) | {"log_weight": 0}, vars(expected) | {"log_weight": 0})
    assert_allclose(data.log_weight, expected.log_weight)


def test_levels_that_vary_within_a_task_cannot_be_compressed():
    x, r, task, y = simulate_ragged_rows(0)
    with pytest.raises(ValueError, match="keep_rows"):
        compress_tasks(x, r, task, y, {"levels": np.arange(len(r))[:, None]})
