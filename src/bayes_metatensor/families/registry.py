"""The registered families, and the choice among them."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_metatensor.families.base import Family, ScalingEstimator
from bayes_metatensor.families.bernoulli import Bernoulli
from bayes_metatensor.families.binomial import Binomial
from bayes_metatensor.families.gaussian import Gaussian
from bayes_metatensor.families.lognormal import Lognormal
from bayes_metatensor.families.negative_binomial import NegativeBinomial
from bayes_metatensor.families.poisson import Poisson
from bayes_metatensor.families.student_t import StudentT

if TYPE_CHECKING:
    from bayes_metatensor.data.frames import Column

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (Gaussian, StudentT, Lognormal, Bernoulli, Binomial, Poisson, NegativeBinomial)
}


def check_family_options(name: str | None, roles: Collection[str]) -> None:
    """Raise an error unless ``family=name`` exists and accepts exactly such column roles.

    ``roles`` lists which of ``trials``, ``exposure`` and ``weights`` were given. ``name=None`` selects the
    Gaussian family if there are any.
    """
    if name is not None and (not isinstance(name, str) or name not in FAMILIES):
        raise ValueError(f"family must be None or one of {', '.join(map(repr, FAMILIES))}, not {name!r}.")
    family = FAMILIES[name or Gaussian.name]
    for role in roles:
        if role not in family.column_roles:
            accepting = " or ".join(
                repr(other.name) for other in FAMILIES.values() if role in other.column_roles
            )
            raise ValueError(f"{role}= requires family={accepting}, not family={name!r}.")
    for role in family.required_roles:
        if role not in roles:
            raise ValueError(f"family={name!r} requires {role}=, the name of a column.")


def learn_family(
    name: str | None, response: Column, role_columns: Mapping[str, Column], estimate_scaling: ScalingEstimator
) -> Family:
    """The family called ``name``, fitted to the training response. See `Family.learn` for the arguments.

    ``name=None`` selects Bernoulli for a boolean or 0/1 response, and Gaussian otherwise.
    """
    check_family_options(name, role_columns)
    name = name or _select_default_family(response, role_columns)
    return FAMILIES[name].learn(response, role_columns, estimate_scaling)


def _select_default_family(response: Column, roles: Collection[str]) -> str:
    if response.labels is not None:
        labels = response.factorize()[1]
        if len(labels) == 2 and any(isinstance(label, str) for label in labels):
            raise ValueError(
                f"The response {response.name!r} has the two labels {labels[0]!r} and {labels[1]!r}. Pass "
                "family='bernoulli' to model them as outcomes."
            )
    if not np.isin(response.read_numbers(), (0, 1)).all():
        return Gaussian.name
    if roles:
        raise ValueError(
            f"The response {response.name!r} holds only 0 and 1, which selects family='bernoulli'. That "
            "takes no weights=. For repeated outcomes use family='binomial' with trials=; for precision "
            "weights pass family='gaussian'."
        )
    return Bernoulli.name


def family_from_json(value: Mapping[str, Any]) -> Family:
    """The family that `Family.to_json` stored."""
    fields: dict[str, Any] = {
        key: tuple(item) if isinstance(item, list) else item for key, item in value.items()
    }
    return FAMILIES[fields.pop("name")](**fields)
