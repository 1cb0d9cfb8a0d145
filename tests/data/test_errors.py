import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data.frames_for_tests import ROLES, drop_task_features, make_rows, make_task_table, replace_ids

from bayes_metatensor.data import Encoder, KnownTasks, Roles

ROWS = make_rows()
N = len(ROWS)


def learn_encoder(rows, tasks=None):
    encoder = Encoder.learn(Roles(**ROLES), rows, tasks)
    batch = encoder.encode(rows, tasks, response=True)
    return encoder, KnownTasks(batch.ids, batch.y)


def corrupt_column(name, value, rows=ROWS):
    values = rows[name].tolist()
    values[3] = values[5] = value
    return rows.assign(**{name: values})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(features="age"), TypeError, r"features=\['age'\]"),
        (dict(task_features=None), TypeError, r"task_features=\[\]"),
        (dict(response=["score"]), TypeError, "response has"),
        (dict(features=[0, 1]), TypeError, "rename"),
        (dict(features=["age", "age"]), ValueError, "'age' is given twice"),
        (dict(features=["score"]), ValueError, "'score' is given as response and features"),
        (dict(features=["size"]), ValueError, "'size' is given as features and task_features"),
    ],
)
def test_roles_are_checked(change, error, message):
    with pytest.raises(error, match=message):
        Roles(**ROLES | change)


@pytest.mark.parametrize("form", [pd.DataFrame, pd.DataFrame.convert_dtypes, pl.from_pandas])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, None) for name in ROWS),
        ("age", np.inf),
        ("score", -np.inf),
        ("school", np.inf),
        ("band", " "),
    ],
)
def test_missing_values_are_named_and_counted(name, value, form):
    with np.errstate(invalid="ignore"):
        rows = form(corrupt_column(name, value))
    message = f"'{name}' is missing.* 2 rows, first at position 3"
    with pytest.raises(ValueError, match=message):
        learn_encoder(rows)
    with pytest.raises(ValueError, match=message):
        learn_encoder(ROWS)[0].encode(rows, response=True)


TRAINING_FAULTS = {
    "lacks 1 column: 'age'.*closest name in rows is 'Age '": ROWS.rename(columns={"age": "Age "}),
    "'size' is not given for 12 new tasks.*closest name": ROWS.rename(columns={"size": "Size"}),
    "lacks 7 columns: .* and 1 more. It has 'school;age;score'": {"school;age;score": ["1;2;3"]},
    "2 columns named 'age'": pd.concat([ROWS, ROWS["age"]], axis=1),
    "'size' varies within 1 task, such as 0, which has 1.0 and": corrupt_column("size", 1.0),
    "'sector' varies within 1 task, such as 0, which has 'city' and 'town'": corrupt_column("sector", "town"),
    f"'score' is constant: 2 in all {N} rows": ROWS.assign(score=2),
    "'school' has 1 task, 4.*at least two": ROWS[ROWS["school"] == 4],
    "'school' has 0 tasks": ROWS[:0],
    "'score' must hold numbers.* 2 rows, such as 'absent'": corrupt_column("score", "absent"),
    "'age' has numbers held as text.*'n/a'": corrupt_column("age", "n/a"),
    f"'band' looks like an id: {N} levels": ROWS.assign(band=[f"row{i}" for i in range(N)]),
    "'sector' looks like an id: 12 levels": ROWS.assign(sector=[f"name{i}" for i in ROWS["school"]]),
    "'band' looks like an id.*200 at most": ROWS.assign(band=pd.Categorical([0] * N, range(3000))),
    "'band' has 1 value written in two ways.*'low ' and 'low'": corrupt_column("band", "low "),
    "'school' has 1 value written in two ways.*'7' and 7": corrupt_column("school", "7"),
    "'school' has .* too large for float32": ROWS.assign(school=np.float32(ROWS["school"] + 2**24)),
    "'age' must hold one number or label a row": corrupt_column("age", [1, 2]),
    "'age' holds complex": ROWS.astype({"age": complex}),
    "'age' of rows has 3 values": {**ROWS.to_dict("list"), "age": [1, 2, 3]},
    r"rows\['age'\] must be a list": {**ROWS.to_dict("list"), "age": 3},
    "Series with different indexes": {**ROWS, "age": ROWS["age"][::-1]},
}


@pytest.mark.parametrize("message", TRAINING_FAULTS)
def test_faults_in_training_rows(message):
    with pytest.raises(ValueError, match=message):
        learn_encoder(TRAINING_FAULTS[message])


@pytest.mark.parametrize("text", ["{}", "{},5", "{} %", "${}.00", "1 00{}", "{}e-3", "({})", "{} kg", "{}°C"])
def test_numbers_held_as_text_never_become_levels(text):
    with pytest.raises(ValueError, match=r"'visits' has numbers held as text: \d+ distinct values, such as"):
        learn_encoder(ROWS.assign(visits=[text.format(v) for v in ROWS["visits"]]))


@pytest.mark.parametrize("form", [None, "%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%d %b %Y", "%B %d, %Y", "%H:%M"])
def test_dates_never_become_levels(form):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(ROWS["visits"] * 25, unit="h")
    rows = ROWS.assign(visits=dates.dt.strftime(form) if form else dates)
    for frame in (rows, pl.from_pandas(rows)):
        with pytest.raises(ValueError, match="'visits' has dates or times"):
            learn_encoder(frame)


@pytest.mark.parametrize("levels", [["18-25", "26-40", "41+"], ["1st", "2nd", "3rd"], ["2WD", "4WD", "9E"]])
def test_levels_that_only_contain_digits_are_levels(levels):
    assert learn_encoder(ROWS.assign(band=np.resize(levels, N)))[0].features[-1].levels == tuple(levels)


TABLE = make_task_table(ROWS)
QUERY_FAULTS = {
    "'band' has 1 level that the fit has not seen, in 2 rows, such as 'top'": (
        corrupt_column("band", "top"),
        None,
    ),
    "'age' must hold numbers.* 2 rows, such as '1,5'": (corrupt_column("age", "1,5"), None),
    "'size' has two values for 12 tasks, such as 0: 7 in rows, but .* in the fit": (
        ROWS.assign(size=7),
        None,
    ),
    "such as 0: 'town' in tasks, but 'city' in the fit": (
        drop_task_features(ROWS),
        TABLE.assign(sector="town"),
    ),
    "such as 50: 7 in tasks, but .* in rows": (ROWS[:1].assign(school=50), {"school": [50], "size": [7]}),
    "'school' of tasks repeats 2 ids, such as 0": (drop_task_features(ROWS), pd.concat([TABLE, TABLE[:2]])),
    "tasks lacks 1 column: 'school'": (drop_task_features(ROWS), TABLE.drop(columns="school")),
    "'size' is missing .* 1 row, first at position 3": (
        drop_task_features(ROWS),
        corrupt_column("size", None, TABLE)[:4],
    ),
    "'size' is not given for 1 new task, such as 50": (
        corrupt_column("school", 50, drop_task_features(ROWS)),
        TABLE,
    ),
    "12 values written in two ways, such as '0' and 0": (ROWS.astype({"school": str}), None),
    "two ways, such as '007.0' and 7": (ROWS[:1].assign(school="007.0"), None),
    "two ways, such as 50 and '50'": (
        drop_task_features(ROWS)[:1].assign(school=50),
        TABLE[:1].assign(school="50"),
    ),
}


@pytest.mark.parametrize("message", QUERY_FAULTS)
def test_faults_in_later_rows(message):
    encoder, known = learn_encoder(ROWS)
    with pytest.raises(ValueError, match=message):
        encoder.encode(*QUERY_FAULTS[message], response=False, known=known)


@pytest.mark.parametrize(("kind", "other"), [("dates", "2020-01-03"), ("digits", 7), ("text", "é/003 ")])
def test_a_respelled_id_is_never_a_new_task(kind, other):
    known = learn_encoder(replace_ids(ROWS, kind))[1]
    with pytest.raises(ValueError, match="written in two ways"):
        learn_encoder(ROWS)[0].encode(ROWS[:1].assign(school=other), response=False, known=known)


def test_texts_that_read_as_one_number_are_different_ids():
    assert KnownTasks(["1.1", "12e345678"], np.ones((2, 1))).find(["1.10", "1.1"]).tolist() == [-1, 0]


@pytest.mark.parametrize("rows", [ROWS.to_numpy(), ROWS.iloc[0], pl.from_pandas(ROWS).lazy(), "rows.csv"])
def test_what_is_not_a_frame_is_refused(rows):
    with pytest.raises(TypeError, match="rows must be a pandas or polars DataFrame"):
        learn_encoder(rows)


def test_an_unused_task_table_warns():
    with pytest.warns(UserWarning, match="tasks= is not used"):
        Encoder.learn(Roles("score", "school", ["age"]), ROWS, TABLE)


PAST_THE_LIMIT = """
import resource
import numpy as np
from bayes_metatensor.data import Encoder, Roles
import pandas as pd

level = pd.Categorical(np.arange(200_000) % 200)
rows = {f"x{j}": level for j in range(100)} | {"task": np.arange(200_000) % 50, "r": np.arange(200_000.0)}
# Libraries reserve more at import on a machine with more cores, so the cap counts from here.
cap = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize() + 2 * 10**9
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
Encoder.learn(Roles("r", "task", list(rows)[:100]), rows)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is enforced on Linux only")
def test_a_problem_past_the_limit_is_refused_within_a_memory_cap():
    error = subprocess.run([sys.executable, "-c", PAST_THE_LIMIT], capture_output=True, text=True).stderr
    assert "20,001 encoded features" in error and "about 628 GB of memory; the limit is 32 GB" in error
