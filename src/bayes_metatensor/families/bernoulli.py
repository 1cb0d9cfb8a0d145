"""A response with two outcomes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float

from bayes_metatensor.families.base import RowData, ScalingEstimator
from bayes_metatensor.families.binomial import Binomial

if TYPE_CHECKING:
    from bayes_metatensor.data.frames import Column
    from bayes_metatensor.prediction.protocols import LinearPredictor


@dataclass(frozen=True)
class Bernoulli(Binomial):
    """`Binomial` with one trial a row.

    Attributes
    ----------
    labels
        The two outcomes, in sorted order without regard to case. The second is the event, and is encoded as
        1.
    """

    labels: tuple[str | float, ...] = (0, 1)

    name = "bernoulli"
    column_roles = ()
    required_roles = ()

    @classmethod
    def learn(
        cls, response: Column, role_columns: Mapping[str, Column], estimate_scaling: ScalingEstimator
    ) -> Self:
        labels = _learn_labels(response)
        return cls(cls(labels=labels)._estimate_center(response, {}), cls.link_unit, labels)

    def encode_response(self, response: Column, row_data: RowData) -> Float[np.ndarray, " row"]:
        codes, labels = response.factorize()
        is_valid = np.array([label in self.labels for label in labels], bool)[codes]
        if not is_valid.all():
            first = int(is_valid.argmin())
            raise ValueError(
                f"Column {response.name!r} must hold the two outcomes of family='bernoulli', "
                f"{self.labels[0]!r} and {self.labels[1]!r}, but has {labels[codes[first]]!r} in the row at "
                f"position {first if response.rows is None else response.rows[first]}. Invalid rows: "
                f"{(~is_valid).sum():,} of {len(codes):,}."
            )
        return np.array([label == self.labels[1] for label in labels], float)[codes]

    def _find_quantiles(
        self,
        link: LinearPredictor,
        mean: Float[np.ndarray, " row"],
        sd: Float[np.ndarray, " row"],
        probabilities: Float[np.ndarray, " quantile"],
    ) -> Float[np.ndarray, "row quantile"]:
        return (1 - mean[:, None] < probabilities).astype(float)

    def describe(self) -> str:
        return f"{super().describe()}; the event is {self.labels[1]!r}"


def _learn_labels(response: Column) -> tuple[str | float, ...]:
    """The two most frequent labels, in sorted order. `Bernoulli.encode_response` rejects any others."""
    codes, labels = response.factorize()
    if len(labels) == 1:
        raise ValueError(
            f"The response {response.name!r} is constant: {labels[0]!r} in all {len(codes):,} rows. There is "
            "nothing to learn from it."
        )
    frequent = [labels[index] for index in np.argsort(-np.bincount(codes), kind="stable")[:2]]
    outcomes = [label for label in frequent if isinstance(label, str | int | float)]
    if len(outcomes) < 2:
        raise ValueError(
            f"Column {response.name!r} must hold numbers, booleans or text for family='bernoulli', not "
            f"{frequent[0]!r} and {frequent[1]!r}."
        )
    keys: list[tuple] = [
        (1, label.strip().casefold()) if isinstance(label, str) else (0, label) for label in outcomes
    ]
    if keys[0] == keys[1]:
        raise ValueError(
            f"Column {response.name!r} has the labels {outcomes[0]!r} and {outcomes[1]!r}, which differ "
            "only in case or spaces. Spell each outcome one way."
        )
    return tuple(outcomes if keys[0] < keys[1] else outcomes[::-1])
