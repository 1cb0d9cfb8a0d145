"""NumPyro models, their priors and their data."""

from typing import TYPE_CHECKING

from bayes_metatensor.lazy import export_lazily
from bayes_metatensor.models.priors import Priors

if TYPE_CHECKING:
    from bayes_metatensor.models.observations import Observations
    from bayes_metatensor.models.tensor import full_model, paper_model

__all__ = ["Observations", "Priors", "full_model", "paper_model"]
__getattr__ = export_lazily(
    __name__, {"Observations": "observations", "full_model": "tensor", "paper_model": "tensor"}
)
