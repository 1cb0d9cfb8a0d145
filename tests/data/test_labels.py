"""Ids and levels of every type and spelling."""

import datetime as dt
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data.frames_for_tests import ROLES, make_rows

from bayes_metatensor.data import Encoder, KnownTasks, Roles
from bayes_metatensor.data.frames import FrameReader

ROWS = make_rows()


def read_column(values):
    if isinstance(values, pl.Series):
        return FrameReader(pl.DataFrame({"id": values})).column("id")
    return FrameReader((pa.table if isinstance(values, pa.Array) else dict)({"id": values})).column("id")


def find_id(known_id, new_id):
    known, new = (
        read_column(pd.Series([value], dtype=object)).factorize()[1] for value in (known_id, new_id)
    )
    return KnownTasks(known, np.ones((1, 1))).find(new)[0]


@pytest.mark.parametrize(
    ("known", "respelled"),
    [
        *(
            ("Alder Road 7", text)
            for text in ("ALDER ROAD 7", "Alder\xa0Road 7", "Alder  Road 7", "AlderRoad7")
        ),
        ("Alder Road 7", "\ufeffAlder Road 7"),
        ("Alder Road 7", "Alder\u200b Road\t\uff17"),
        ("Straße", "STRASSE"),
        (7, "\ufeff7"),
        (("north", 1), ("North", 1)),
        (uuid.UUID(int=2**127 + 171), uuid.UUID(int=2**127 + 171).hex.upper()),
        (pd.Timestamp("2022-01-03", tz="America/New_York"), "2022-01-03T00:00-05:00"),
    ],
)
def test_a_respelled_id_is_an_error_that_shows_both_spellings(known, respelled):
    with pytest.raises(ValueError, match="written in two ways") as error:
        find_id(known, respelled)
    assert repr(respelled) in str(error.value)


@pytest.mark.parametrize(("known", "other"), [("1 12", "11 2"), ("é", "e"), (("a", "1.1"), ("a", "1.10"))])
def test_similar_but_different_ids_are_new_tasks(known, other):
    assert find_id(known, other) == -1


def test_a_respelled_level_is_an_error_in_training_and_later():
    rows = ROWS.assign(band=np.resize(["yes", "Yes", "no"], len(ROWS)))
    for frame in (rows, rows.astype({"band": "category"})):
        with pytest.raises(ValueError, match=r"'band' .* two ways, such as 'yes' and 'Yes'"):
            Encoder.learn(Roles(**ROLES), frame)
    with pytest.raises(ValueError, match="two ways, such as 'LOW' and 'low'"):
        Encoder.learn(Roles(**ROLES), ROWS).encode(ROWS.assign(band="LOW"), response=False)


def test_ids_that_an_earlier_release_accepted_are_still_found():
    assert KnownTasks(["a", "A"], np.ones((2, 1))).find(["A", "a", "b"]).tolist() == [1, 0, -1]


@pytest.mark.parametrize("naive", [dt.date(2022, 1, 3), dt.datetime(2022, 1, 3, 5), "2022-01-03"])
def test_a_dropped_or_added_time_zone_is_an_error(naive):
    zoned = pd.Timestamp("2022-01-03", tz="America/New_York")
    for pair in ((zoned, naive), (naive, zoned), (("a", zoned), ("a", naive))):
        with pytest.raises(ValueError, match="with and without a time zone"):
            find_id(*pair)


HOURS = pd.date_range("2021-11-07 05:00", periods=2, freq="h", tz="UTC").tz_convert("America/New_York")
NEW_YORK = zoneinfo.ZoneInfo("America/New_York")
INSTANTS = tuple(HOURS.tz_convert("UTC").to_pydatetime())
UUIDS = [uuid.UUID(int=1), uuid.UUID(int=2**127 + 5)]
TYPED_IDS = {
    "repeated hour, pandas": (pd.Series(HOURS), INSTANTS),
    "repeated hour, polars": (pl.from_pandas(pd.Series(HOURS)), INSTANTS),
    "repeated hour, Arrow": (pa.array(HOURS), INSTANTS),
    "repeated hour, objects": (
        pd.Series([dt.datetime(2021, 11, 7, 1, fold=fold, tzinfo=NEW_YORK) for fold in (0, 1)], dtype=object),
        INSTANTS,
    ),
    "uint64": (pa.array([1, 2**64 - 1], pa.uint64()), (1, 2**64 - 1)),
    "Int128": (pl.Series([10**20, 10**20 + 1], dtype=pl.Int128), (10**20, 10**20 + 1)),
    "Arrow UUID": (pa.array([u.bytes for u in UUIDS], pa.uuid()), tuple(map(str, UUIDS))),
    "UUID bytes": (pl.Series([u.bytes for u in UUIDS]), tuple(map(str, UUIDS))),
    "text bytes": ([b"sixteen letters.", b"x"], ("sixteen letters.", "x")),
    "string_view": (pa.array(["a", "b"], pa.string_view()), ("a", "b")),
    "float32 category": (pd.Categorical(np.float32([0.1, 0.2])), (0.1, 0.2)),
}


@pytest.mark.parametrize("name", TYPED_IDS)
def test_ids_of_every_type_stay_distinct_and_exact(name):
    values, expected = TYPED_IDS[name]
    forms = (
        [values, pd.Series(pd.arrays.ArrowExtensionArray(values))]
        if isinstance(values, pa.Array)
        else [values]
    )
    for form in forms:
        codes, labels = read_column(form).factorize()
        assert codes.tolist() == [0, 1] and labels == expected


@pytest.mark.parametrize("convert", [dict, pl.DataFrame, pa.table])
@pytest.mark.parametrize("ids", [[1, 2**64 - 1], [-1, 2**63], [1, 2**127]])
def test_large_integer_ids_come_back_exactly(convert, ids):
    table = FrameReader(convert({"a": [1]})).origin.make_table({"id": ids})
    assert list(map(int, FrameReader(table).column("id").factorize()[1])) == ids


@pytest.mark.parametrize("dtype", ["category", object])
def test_rounded_floats_are_refused_as_ids_in_any_container_but_are_valid_numbers(dtype):
    column = read_column(pd.Series([2.0**55, 2.0**56]).astype(dtype))
    with pytest.raises(ValueError, match="too large for float64"):
        column.factorize()
    assert column.read_numbers().tolist() == [2.0**55, 2.0**56]


def test_an_arrow_dictionary_of_integers_is_a_category():
    table = pa.Table.from_pandas(ROWS.assign(band=pd.Categorical(np.resize([10, 20, 70], len(ROWS)))))
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert Encoder.learn(Roles(**ROLES), frame).features[-1].levels == (10, 20, 70)


@pytest.mark.parametrize(
    "values",
    [
        pd.to_timedelta([-2, -1, 0], unit="D"),
        pd.period_range("2020Q1", periods=3, freq="Q"),
        pd.period_range("2020-01-06", periods=3, freq="W"),
        pd.Index([dt.time(hour) for hour in range(3)]),
        pd.Index(["2020Q1", "2020-W07", "-1 days +00:00:00"]),
    ],
)
def test_durations_and_periods_are_levels_only_if_declared(values):
    rows = ROWS.assign(band=values[np.arange(len(ROWS)) % 3])
    with pytest.raises(ValueError, match="'band' has dates or times"):
        Encoder.learn(Roles(**ROLES), rows)
    assert len(Encoder.learn(Roles(**ROLES), rows.astype({"band": "category"})).features[-1].levels) == 3
