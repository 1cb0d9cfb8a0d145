import datetime as dt
import json
from dataclasses import astuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data.frames_for_tests import FORMS, IDS, ROLES, drop_task_features, make_rows, replace_ids
from numpy.testing import assert_allclose, assert_array_equal

from bayes_metatensor.data import Encoder, KnownTasks, Roles, compress_tasks, label_from_json, label_to_json
from bayes_metatensor.storage.schema import deserialize_encoder, serialize_encoder

ROWS = make_rows()
ENCODER = Encoder.learn(Roles(**ROLES), ROWS)
CLEAN = ENCODER.encode(ROWS, response=True)
KNOWN = KnownTasks(CLEAN.ids, CLEAN.y)


def encode(rows, tasks=None, **roles):
    encoder = Encoder.learn(Roles(**ROLES | roles), rows, tasks)
    return encoder, encoder.encode(rows, tasks, response=True)


def round_trip_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


def assert_clean(batch):
    for name in ("x", "r", "task", "y"):
        assert_array_equal(getattr(batch, name), getattr(CLEAN, name), err_msg=name)


def test_columns_are_standardised_over_rows_and_task_features_over_tasks():
    assert ENCODER.x_names[1:] == ("age", "visits", "paid", "sex[m]", "band[high]", "band[low]", "band[mid]")
    assert ENCODER.y_names[1:] == ("size", "sector[city]", "sector[rural]", "sector[town]")
    for values, scaled in ((CLEAN.x, slice(1, 5)), (CLEAN.y, slice(1, 2))):
        assert_array_equal(values[:, 0], 1)
        assert_allclose(values[:, 1:].mean(axis=0), 0, atol=1e-12)
        assert_allclose(values[:, scaled].std(axis=0), 1)
    assert_allclose(ENCODER.response_center + ENCODER.response_scale * CLEAN.r, ROWS["score"], atol=1e-12)


def test_coefficients_in_user_units_predict_from_raw_columns():
    beta = np.random.default_rng(0).normal(size=CLEAN.x.shape[1])
    matrix, offset = ENCODER.compute_coefficient_map()
    raw = [
        np.ones(len(ROWS)),
        ROWS[["age", "visits", "paid"]],
        ROWS["sex"] == "m",
        pd.get_dummies(ROWS["band"]),
    ]
    expected = ENCODER.response_center + ENCODER.response_scale * CLEAN.x @ beta
    assert_allclose(np.column_stack(raw).astype(float) @ (matrix @ beta + offset), expected)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_encodes_to_the_same_bits(form):
    encoder, batch = encode(*FORMS[form](ROWS))
    assert encoder == ENCODER and batch.ids == CLEAN.ids
    assert_clean(batch)
    assert_clean(ENCODER.encode(*FORMS[form](ROWS), response=True, known=KNOWN))
    assert ENCODER.encode(*FORMS[form](ROWS[:0]), response=True, known=KNOWN).x.shape == (0, 8)


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_rows_compress_to_the_same_bits(seed):
    rows = make_rows(seed).assign(age=lambda d: d["age"] / 3, size=lambda d: d["size"] / 7)
    (first, a), (second, b) = encode(rows), encode(rows.sample(frac=1, random_state=seed))
    assert first == second
    for left, right in zip(*(astuple(compress_tasks(c.x, c.r, c.task, c.y)) for c in (a, b)), strict=True):
        assert_array_equal(left, right)


@pytest.mark.parametrize("kind", IDS)
def test_ids_of_every_kind_keep_their_tasks_and_survive_json(kind):
    batch = encode(replace_ids(ROWS, kind))[1]
    assert_clean(batch)
    restored = tuple(label_from_json(round_trip_json(label_to_json(label))) for label in batch.ids)
    assert restored == batch.ids and list(map(type, restored)) == list(map(type, batch.ids))
    assert (
        len(
            pl.DataFrame(
                ENCODER.encode(pl.from_pandas(ROWS), response=False).origin.make_table({"id": restored})
            )
        )
        == 12
    )


@pytest.mark.parametrize("kind", ["huge", "fractions", "text", "dates", "times", "nanoseconds", "zoned"])
def test_ids_match_across_libraries(kind):
    rows = replace_ids(ROWS, kind)
    ids = encode(rows)[1].ids
    for other in (
        pl.from_pandas(rows),
        rows.convert_dtypes(dtype_backend="pyarrow"),
        rows.astype({"school": "category"}),
    ):
        assert encode(other)[1].ids == ids


def test_ids_come_back_in_a_type_that_joins_with_the_callers():
    rows = replace_ids(ROWS, "times")
    batch = encode(rows)[1]
    assert len(batch.origin.make_table({"school": list(batch.ids)}).merge(rows)) == len(rows)


@pytest.mark.parametrize(
    "levels",
    [[3, 1, 2], [0.5, "a", dt.date(2020, 1, 1)], ["1", "2", "3"], pd.interval_range(0, 3)],
    ids=["integers", "mixed", "digits", "intervals"],
)
def test_declared_levels_of_every_kind_survive_json(levels):
    rows = ROWS.assign(band=pd.Categorical.from_codes(np.arange(len(ROWS)) % 3, levels))
    encoder, batch = encode(rows)
    restored = deserialize_encoder(round_trip_json(serialize_encoder(encoder)))
    assert restored == encoder and restored.roles == Roles(**ROLES, family="gaussian", time=False)
    assert_array_equal(restored.encode(rows.astype({"band": object}), response=False).x, batch.x)


def test_odd_column_names_change_nothing():
    names = {"age": "âge (ans)", "band": "a.b/c", "score": "<b>$x$", "school": "^.*$", "size": "*"}
    roles = {k: names[v] if isinstance(v, str) else [names.get(n, n) for n in v] for k, v in ROLES.items()}
    rows = ROWS.rename(columns=names)
    assert_clean(encode(rows, **roles)[1])
    assert_clean(encode(pl.from_pandas(rows), **roles)[1])


@pytest.mark.parametrize("factor", [1e-200, 1e6, 1e200])
def test_units_and_shifts_change_nothing(factor):
    batch = encode(ROWS.assign(score=ROWS["score"] * factor, age=ROWS["age"] + 1e6))[1]
    assert_allclose(batch.r, CLEAN.r, atol=1e-12)
    assert_allclose(batch.x, CLEAN.x, atol=1e-9)


def test_a_column_that_is_constant_but_for_rounding_is_not_amplified():
    rows = ROWS.assign(age=np.where(ROWS["paid"], 0.1 + 0.2, 0.3), size=0, sex="f")
    batch = encode(rows)[1]
    assert_allclose(np.r_[batch.x[:, 1], batch.x[:, 4], batch.y[:, 1]], 0, atol=1e-12)


@pytest.mark.parametrize("declared", [["a", "z"], ["a", "b", "z"]])
def test_a_level_never_observed_has_a_column_that_training_leaves_at_zero(declared):
    rows = ROWS.assign(band=pd.Categorical(np.resize(declared[:-1], len(ROWS)), declared))
    encoder, batch = encode(rows)
    assert encoder.x_names[-1] == "band[z]" and not batch.x[:, -1].any()
    assert 1 < encoder.encode(ROWS.assign(band="z"), response=False).x[0, -1] <= 2


def test_a_rare_level_is_as_far_from_the_others_as_a_common_one():
    x = encode(ROWS.assign(band=["rare", *np.resize(["a", "b"], len(ROWS) - 1)]))[1].x[:3, -3:]
    assert_allclose(np.linalg.norm(x - np.roll(x, 1, axis=0), axis=1), 2)


def test_known_tasks_need_no_features_beside_new_ones_that_have_them():
    query = drop_task_features(ROWS).iloc[[-1, 0, 40]].assign(school=[11.0, -4.0, 3.0], score="never read")
    table = {"school": [-4], "size": [ROWS["size"][0]], "sector": [ROWS["sector"][0]]}
    batch = ENCODER.encode(query, table, response=False, known=KNOWN)
    assert batch.ids == (-4, 3, 11) and batch.position.tolist() == [-1, 3, 11] and batch.r is None
    assert_array_equal(batch.y[batch.task], CLEAN.y[[11, 0, 3]])
    extended = KNOWN.extend(batch.ids, batch.y)
    assert extended.find([-4, 3, 50]).tolist() == [12, 3, -1] and KNOWN.find([-4]).tolist() == [-1]
    assert_array_equal(extended.y[12], CLEAN.y[0])


def test_rounding_of_a_task_feature_contradicts_nothing():
    rows = ROWS.assign(size=ROWS["size"] / 3 * np.where(ROWS["paid"], 1 + 4e-16, 1))
    encoder, batch = encode(rows)
    again = encoder.encode(
        rows.astype({"size": "float32"}), response=False, known=KnownTasks(batch.ids, batch.y)
    )
    assert_array_equal(again.y, batch.y)


def test_results_return_as_the_callers_kind_of_frame_and_arguments_are_unchanged():
    rows = ROWS.set_axis(np.resize(["b", "a"], len(ROWS)))
    before, result = rows.copy(), {"mean": CLEAN.r}
    assert encode(rows)[1].origin.make_row_frame(result).index.equals(rows.index)
    assert isinstance(encode(pl.from_pandas(rows))[1].origin.make_row_frame(result), pl.DataFrame)
    assert isinstance(encode(rows.to_dict("list"))[1].origin.make_row_frame(result), pd.DataFrame)
    pd.testing.assert_frame_equal(rows, before)
