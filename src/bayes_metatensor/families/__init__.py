"""Response families: validation, scaling, likelihood and predictive distribution. No JAX is imported."""

from bayes_metatensor.families.base import Family
from bayes_metatensor.families.gaussian import Gaussian
from bayes_metatensor.families.registry import FAMILIES, check_family_options, family_from_json, learn_family

__all__ = ["FAMILIES", "Family", "Gaussian", "check_family_options", "family_from_json", "learn_family"]
