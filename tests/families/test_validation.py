"""The choice of a family, and the errors for responses that it cannot have."""

import numpy as np
import pandas as pd
import pytest

from bayes_metatensor import MetaTensor
from bayes_metatensor.data import Encoder

ROWS = pd.DataFrame(dict(task=np.arange(12) // 4, r=np.arange(12) % 3 + 1.0, size=5.0))


def learn_encoder(rows=ROWS, **options):
    return Encoder.learn(MetaTensor("r", "task", **options), rows)


@pytest.mark.parametrize(
    ("options", "column", "value"),
    [
        (dict(family="poisson"), "r", -1),
        (dict(family="poisson"), "r", 10**12),
        (dict(family="negative_binomial"), "r", 2.5),
        (dict(family="binomial", trials="size"), "r", 6),
        (dict(family="binomial", trials="size"), "size", 4.5),
        (dict(family="poisson", exposure="size"), "size", 0),
        (dict(family="student_t", weights="size"), "size", -2),
        (dict(family="lognormal"), "r", 0),
    ],
)
def test_an_invalid_value_is_named_with_its_column_and_row(options, column, value):
    rows = ROWS.assign(**{column: ROWS[column].mask(ROWS.index == 7, value)})
    message = f"'{column}' .* has {value} in the row at position 7"
    with pytest.raises(ValueError, match=message):
        learn_encoder(rows, **options)
    with pytest.raises(ValueError, match=message):
        learn_encoder(**options).encode(rows, response=True)


@pytest.mark.parametrize(
    "options",
    [dict(family="binomial", trials="size"), dict(family="poisson", exposure="size"), dict(weights="size")],
)
def test_a_query_needs_its_own_sizes(options):
    with pytest.raises(ValueError, match="'size'"):
        learn_encoder(**options).encode(ROWS.drop(columns="size"), response=False)


def test_the_default_family_follows_the_response():
    responses = ROWS.r > 1, 1 * (ROWS.r > 1), ROWS.r
    assert [learn_encoder(ROWS.assign(r=r)).family.name for r in responses] == ["bernoulli"] * 2 + [
        "gaussian"
    ]


def test_two_labels_need_the_family_and_the_second_is_the_event():
    rows = ROWS.assign(r=np.where(ROWS.r > 1, "Yes", "no"))
    with pytest.raises(ValueError, match="family='bernoulli'"):
        learn_encoder(rows)
    encoder = learn_encoder(rows, family="bernoulli")
    assert "the event is 'Yes'" in encoder.family.describe()
    np.testing.assert_array_equal(encoder.encode(rows, response=True).r, ROWS.r > 1)
    with pytest.raises(ValueError, match="'maybe' in the row at position 0"):
        encoder.encode(rows.assign(r="maybe"), response=True)
