import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data.frames_for_tests import FORMS, ROLES, make_rows

from bayes_metatensor.data import Encoder, Roles, SeenRows
from bayes_metatensor.data.repeats import compute_fingerprints

SHARED = Path(__file__).parents[3] / "shared" / "data"


def record_training_rows(train, roles=ROLES):
    encoder = Encoder.learn(Roles(**roles), train)

    def encode(rows, tasks=None):
        return encoder.encode(rows, tasks, response=True)

    return SeenRows.learn(encode(train)), encode


def test_one_repeat_of_continuous_data_is_an_error_unless_declared_new():
    rows = make_rows()
    seen, encode = record_training_rows(rows[::2])
    later = seen.add(encode(rows[1::2]))
    with pytest.raises(ValueError, match=r"holds 1 of these \d+ rows, in 1 task, such as 0.*new_rows=True"):
        seen.add(encode(pd.concat([rows[1::2], rows[:1]])))
    with pytest.raises(ValueError, match="count twice"):
        later.add(encode(rows[1:2]))
    assert len(seen.add(encode(rows[:1]), new_rows=True).by_task[0]) == len(seen.by_task[0]) + 1
    assert len(seen.add(encode(rows[:1].assign(school=77))).by_task) == 13


def test_fingerprints_are_the_same_from_every_library_and_after_a_text_file(tmp_path):
    rows = make_rows()
    encode = record_training_rows(rows)[1]
    rows.to_csv(tmp_path / "rows.csv", float_format="%.15g")
    for other in (*(form(rows) for form in FORMS.values()), [pd.read_csv(tmp_path / "rows.csv")]):
        assert np.array_equal(compute_fingerprints(encode(*other)), compute_fingerprints(encode(rows)))


def test_fingerprints_never_change_as_saved_fits_hold_them():
    rows = {"task": ["a", 7], "x": [0, 1], "r": [-1.0, 1.0]}
    encode = record_training_rows(rows, dict(response="r", task="task", features=["x"]))[1]
    assert compute_fingerprints(encode(rows)).tolist() == [1689517437707661144, 9045186718660042677]


def test_arrays_restore_what_was_seen():
    rows = make_rows()
    seen, encode = record_training_rows(rows)
    batch = encode(rows)
    restored = SeenRows.from_array(seen.rate, seen.to_array(batch.ids), batch.ids, np.bincount(batch.task))
    assert all(np.array_equal(restored.by_task[label], seen.by_task[label]) for label in batch.ids)


def simulate_counts(seed):
    """Counts at rates that differ widely by task, so that most rows repeat by chance."""
    rng = np.random.default_rng(seed)
    task = rng.integers(0, 40, 3000)
    rows = {"task": task, "a": rng.integers(0, 2, 3000), "r": rng.poisson(rng.lognormal(0, 1.5, 40)[task])}
    return pd.DataFrame(rows), dict(response="r", task="task", features=["a"])


def read_schools(seed):
    if not SHARED.exists():
        pytest.skip("the schools data are not distributed with the package")
    roles = json.loads((SHARED / "index.json").read_text())["schools"]
    rows = pd.read_csv(SHARED / "schools.csv.gz").sample(frac=1, random_state=seed)
    return rows.astype(dict.fromkeys(["gender", "vr_band", "ethnic"], "category")), roles


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("source", [simulate_counts, read_schools])
def test_discrete_data_may_repeat_by_chance_but_a_batch_may_not_be_sent_again(source, seed):
    rows, roles = source(seed)
    train, second, third = (rows[i::3] for i in range(3))
    seen, encode = record_training_rows(train, roles)
    assert np.isin(compute_fingerprints(encode(second)), compute_fingerprints(encode(train))).mean() > 0.02
    seen = seen.add(encode(second))
    for _, one_task in list(third.groupby(roles["task"]))[:20]:
        seen = seen.add(encode(one_task))
    for again in (train, second[::-1]):
        with pytest.raises(ValueError, match="count twice"):
            seen.add(encode(again))


def simulate_designed_rows(rng, draw_response, task_count=30, row_count=12):
    task = np.repeat(np.arange(task_count), row_count)
    a = rng.integers(7, size=len(task))
    return {"task": task, "a": a, "r": draw_response(rng, a + np.sin(task))}


@pytest.mark.parametrize(
    "draw_response",
    [
        lambda rng, mean: (mean + 5 * rng.normal(size=len(mean))).round(2),
        lambda rng, mean: (mean + rng.normal(size=len(mean))).round(1),
        lambda rng, mean: 2 * rng.binomial(1, 0.02 + mean.clip(0) / 10),
    ],
    ids=["rare collisions", "frequent collisions", "two values"],
)
@pytest.mark.parametrize("row_count", [1, 2, 12])
def test_a_stream_of_discrete_batches_is_accepted_and_each_is_refused_the_second_time(
    draw_response, row_count
):
    rng = np.random.default_rng(0)
    roles = dict(response="r", task="task", features=["a"], time=False)
    for _ in range(3):
        seen, encode = record_training_rows(simulate_designed_rows(rng, draw_response, 40), roles)
        for _ in range(4):
            batch = encode(simulate_designed_rows(rng, draw_response, 40, row_count))
            seen = seen.add(batch)
            if row_count == 12:
                with pytest.raises(ValueError, match="count twice"):
                    seen.add(batch)


def test_rows_that_differ_only_in_row_data_are_no_repeats():
    rows = make_rows()
    seen, encode = record_training_rows(rows, dict(ROLES, features=["age"], shared_features=["visits"]))
    assert len(seen.add(encode(rows.assign(visits=rows["visits"] + 1))).by_task[0]) == 2 * len(
        seen.by_task[0]
    )
