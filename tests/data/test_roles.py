"""The columns of families and terms: their roles and their encoding."""

import dataclasses

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data.frames_for_tests import ROLES, make_rows
from numpy.testing import assert_allclose, assert_array_equal

from bayes_metatensor.data import Encoder, KnownTasks, Roles

ROWS = make_rows().assign(
    district=lambda rows: "district " + (rows["school"] // 4).astype(str),
    day=lambda rows: rows.groupby("school").cumcount(),
)
GROUPED = Roles("score", "school", ["age"], groups=["district", ["band", "sex"]], time=False)


def learn_grouped(rows=ROWS, tasks=None):
    encoder = Encoder.learn(GROUPED, rows, tasks)
    batch = encoder.encode(rows, tasks, response=True)
    return encoder, batch, KnownTasks(batch.ids, batch.y, batch.task_levels)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(task=["school", "band"]), TypeError, r"task='school', groups=\['band'\]"),
        (dict(shared_features=["age"]), ValueError, "'age' is given as features and shared_features"),
        (dict(smooth=["day"]), ValueError, "smooth has 'day', which is not a feature"),
        (dict(smooth=["age", "age"]), ValueError, "'age' is given twice in smooth"),
        (dict(groups="district"), TypeError, r"groups=\['district'\]"),
        (dict(groups=["school"]), ValueError, "'school' is given as task and groups"),
        (dict(groups=[["a", "b"], ["b", "a"]]), ValueError, "same grouping twice"),
        (dict(time="size"), ValueError, "'size' is given as task_features and time"),
        (dict(time=True), TypeError, "time must be a column name"),
        (dict(weights="score"), ValueError, "'score' is given as response and weights"),
        (dict(family="normal"), ValueError, "family must be"),
    ],
)
def test_conflicting_roles_are_named(change, error, message):
    with pytest.raises(error, match=message):
        Roles(**ROLES | change)


@pytest.mark.parametrize("name", ["(intercept)", "band[low]"])
@pytest.mark.parametrize("role", ["features", "shared_features"])
def test_a_column_with_the_name_of_an_encoded_one_is_refused(name, role):
    roles = ROLES | {role: [*ROLES.get(role, []), name]}
    with pytest.raises(ValueError, match="Rename the column"):
        Encoder.learn(Roles(**roles), ROWS.assign(**{name: ROWS["day"]}))


def test_levels_index_the_groupings_in_turn_from_rows_or_a_task_table():
    encoder, batch, _ = learn_grouped()
    labels = [level for grouping in encoder.groupings for level in grouping.levels]
    expected = [[(row.district,), (row.band, row.sex)] for row in ROWS.itertuples()]
    assert [[labels[code] for code in codes] for codes in batch.row_data["levels"]] == expected
    table = ROWS.drop_duplicates("school")[["school", "district"]]
    other = learn_grouped(pl.from_pandas(ROWS.drop(columns="district")), table[::-1])[1]
    assert_array_equal(other.row_data["levels"], batch.row_data["levels"])


def test_an_unseen_level_keeps_its_negative_code_from_call_to_call():
    encoder = learn_grouped()[0]
    rows = ROWS[:3].assign(school=[50, 51, 52], district=["new", "other", "new"])
    codes = encoder.encode(rows, response=False).row_data["levels"][:, 0]
    assert codes[0] == codes[2] != codes[1] and (codes < 0).all()
    assert (
        encoder.encode(rows[1:2].assign(district="Other"), response=False).row_data["levels"][0, 0]
        == codes[1]
    )


def test_a_known_task_needs_no_nested_level_and_must_not_contradict_it():
    encoder, batch, known = learn_grouped()
    without = ROWS.drop(columns="district")
    assert_array_equal(
        encoder.encode(without, response=False, known=known).row_data["levels"], batch.row_data["levels"]
    )
    faults = {
        "'district'.* such as 0, in its rows and the fit": ROWS[:2].assign(district="district 1"),
        "'district'.* such as 50, in its rows[.]": ROWS[:2].assign(school=50, district=["a", "b"]),
        "'district' is not given for 1 new task": without[:2].assign(school=50),
        "two ways, such as 'District 1' and 'district 1'": ROWS[:2].assign(school=50, district="District 1"),
    }
    for message, rows in faults.items():
        with pytest.raises(ValueError, match=message):
            encoder.encode(rows, response=False, known=known)


def test_a_table_of_tasks_is_encoded_without_row_features():
    encoder, _, known = learn_grouped()
    batch = encoder.encode_tasks({"school": [50, 5]}, known)
    assert batch.x.tolist() == [[1, 0], [1, 0]] and batch.row_data["levels"].tolist() == [[-1, -1], [1, -1]]
    assert (
        encoder.encode_tasks({"school": [50], "district": ["district 2"]}, known).row_data["levels"][0, 0]
        == 2
    )


@pytest.mark.parametrize("is_feature", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda day: pd.to_timedelta(day - 5, unit="D"),
        lambda day: pd.Timestamp("2021-11-01") + pd.to_timedelta(day, unit="D"),
        lambda day: pd.Timestamp("2021-11-01", tz="America/New_York") + pd.to_timedelta(day, unit="D"),
        lambda day: pd.period_range("2021-11-01", periods=30, freq="D")[day],
    ],
)
def test_times_of_every_type_encode_as_their_days(convert, is_feature):
    roles = Roles("score", "school", ["age", *["day"] * is_feature], time="day")
    expected = Encoder.learn(roles, ROWS).encode(ROWS, response=False)
    rows = ROWS.assign(day=convert(ROWS["day"]))
    encoder = Encoder.learn(roles, rows)
    actual = encoder.encode(rows, response=False)
    assert_allclose(actual.x, expected.x, atol=1e-8)
    assert_allclose(actual.row_data["time"], expected.row_data["time"], atol=1e-8)
    assert_allclose(encoder.get_encoding("day").scale, ROWS["day"].std(ddof=0))
    with pytest.raises(ValueError, match="'day' has a number in each row, but had a"):
        encoder.encode(ROWS, response=False)


def test_shuffled_rows_with_every_term_are_stored_as_the_same_bits():
    roles = dataclasses.replace(GROUPED, shared_features=["paid"], smooth=["age"], time="day", weights="size")
    first, second = (
        Encoder.learn(roles, rows).encode(rows, response=True).group_by_task()
        for rows in (ROWS, ROWS.sample(frac=1, random_state=0))
    )
    assert first.keeps_rows and set(first.row_data) == {"shared", "levels", "time", "weights"}
    np.testing.assert_equal(vars(first), vars(second))
