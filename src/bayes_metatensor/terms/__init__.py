"""The additive terms of the linear predictor. Only `bayes_metatensor.terms.sites` imports JAX."""

from bayes_metatensor.terms.base import ColumnSource, Factor, Term, TermColumns
from bayes_metatensor.terms.group import GroupTerm
from bayes_metatensor.terms.layout import TermLayout, compute_offset
from bayes_metatensor.terms.linear import LinearTerm, SharedTerm
from bayes_metatensor.terms.registry import (
    TERMS,
    encode_terms,
    get_time_term,
    learn_terms,
    remove_levels,
    term_from_json,
)
from bayes_metatensor.terms.smooth import SmoothTerm
from bayes_metatensor.terms.time import TimeTerm

__all__ = [
    "TERMS",
    "ColumnSource",
    "Factor",
    "GroupTerm",
    "LinearTerm",
    "SharedTerm",
    "SmoothTerm",
    "Term",
    "TermColumns",
    "TermLayout",
    "TimeTerm",
    "compute_offset",
    "encode_terms",
    "get_time_term",
    "learn_terms",
    "remove_levels",
    "term_from_json",
]
