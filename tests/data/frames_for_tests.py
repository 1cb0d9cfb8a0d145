"""A small table with every kind of column, and the ways in which users bring the same table."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

ROLES = dict(
    response="score",
    task="school",
    features=["age", "visits", "paid", "sex", "band"],
    task_features=["size", "sector"],
)


def make_rows(seed=0, tasks=12, first_id=0):
    """Ragged tasks. Every number is exact in float32, so that no type changes a value."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(tasks), rng.integers(12, 25, tasks))
    n = len(task)
    rows = pd.DataFrame(
        {
            "school": task + first_id,
            "age": np.float32(rng.normal(40, 10, n)).astype(float),
            "visits": rng.poisson(3, n),
            "paid": rng.random(n) < 0.3,
            "sex": rng.choice(["f", "m"], n),
            "band": rng.choice(["high", "low", "mid"], n),
            "size": np.float32(rng.normal(500, 100, tasks)).astype(float)[task],
            "sector": np.resize(["city", "rural", "town"], tasks)[task],
        }
    )
    signal = rng.normal(size=tasks)[task] * (rows["age"] - 40) / 10 + rows["paid"] + rows["size"] / 100
    return rows.assign(score=np.float32(signal + rng.normal(size=n)).astype(float))


def make_task_table(rows):
    return rows.drop_duplicates("school")[["school", *ROLES["task_features"]]]


def drop_task_features(rows):
    return rows.drop(columns=ROLES["task_features"])


def reverse_levels(rows):
    levels = {"sex": ["m", "f"], "band": ["mid", "low", "high"], "sector": ["town", "rural", "city"]}
    return rows.astype({name: pd.CategoricalDtype(values) for name, values in levels.items()})


# Each takes the clean frame and gives (rows, tasks) with the rows in the same order.
FORMS = {
    "columns reversed": lambda d: (d.iloc[:, ::-1], None),
    "extra columns": lambda d: (d.assign(note=np.nan, lists=[[1]] * len(d)), None),
    "repeated index": lambda d: (d.set_axis(np.zeros(len(d), int)), None),
    "id in the index": lambda d: (d.set_index("school"), None),
    "levels reversed": lambda d: (reverse_levels(d), None),
    "float ids": lambda d: (d.astype({"school": float}), None),
    "categorical ids": lambda d: (d.astype({"school": pd.CategoricalDtype(range(200, -1, -1))}), None),
    "narrow types": lambda d: (d.astype({"age": "float32", "size": "float32", "visits": "uint8"}), None),
    "bool as int": lambda d: (d.astype({"paid": int}), None),
    "objects": lambda d: (d.astype(object), None),
    "decimals": lambda d: (d.assign(visits=[Decimal(v) for v in d["visits"]]), None),
    "nullable": lambda d: (d.convert_dtypes(), None),
    "arrow types": lambda d: (d.convert_dtypes(dtype_backend="pyarrow"), None),
    "polars": lambda d: (pl.from_pandas(d), None),
    "polars enum": lambda d: (
        pl.from_pandas(d).cast({"sex": pl.Enum(["m", "f"]), "band": pl.Categorical}),
        None,
    ),
    "pyarrow": lambda d: (pa.Table.from_pandas(reverse_levels(d)), None),
    "dict of arrays": lambda d: ({name: np.array(d[name].tolist()) for name in d}, None),
    "dict of lists": lambda d: (d.to_dict("list"), None),
    "list of records": lambda d: (d.to_dict("records"), None),
    "task table": lambda d: (drop_task_features(d), make_task_table(d).iloc[::-1]),
    "indexed task table": lambda d: (drop_task_features(d), make_task_table(d).set_index("school")),
    "polars task table": lambda d: (
        drop_task_features(d),
        pl.from_pandas(make_task_table(d).astype({"school": float})),
    ),
    "task table with spare rows": lambda d: (
        drop_task_features(d),
        pd.concat([make_task_table(d), pd.DataFrame({"school": [998, 999], "sector": [None, "moon"]})]),
    ),
    "features in both": lambda d: (d.drop(columns="size"), make_task_table(d)),
}

# Each keeps the order of the ids 0, 1, 2, ...
IDS = {
    "gapped": lambda i: 10 * i + 1,
    "huge": lambda i: 2**60 + i,
    "fractions": lambda i: i / 4,
    "text": lambda i: f"é/{i:03}",
    "digits": lambda i: f"{i:03}",
    "dates": lambda i: dt.date(2020, 1, 1) + dt.timedelta(i),
    "times": lambda i: pd.Timestamp("2020-01-01") + pd.Timedelta(hours=12 * i),
    "nanoseconds": lambda i: pd.Timestamp("2020-01-01") + pd.Timedelta(i + 1),
    "zoned": lambda i: pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + pd.Timedelta(days=i),
    "uuids": lambda i: uuid.UUID(int=i),
    "pairs": lambda i: ("store", i),
    "mixed": lambda i: i if i < 5 else f"s{i:03}",
}


def replace_ids(rows, kind):
    return rows.assign(school=[IDS[kind](i) for i in rows["school"]])
