"""The structured Gibbs sampler, NUTS, their starting points and the running of chains."""

from typing import TYPE_CHECKING

from bayes_metatensor.inference.posterior import Posterior
from bayes_metatensor.lazy import export_lazily

if TYPE_CHECKING:
    from bayes_metatensor.inference.kernel import StructuredGibbs
    from bayes_metatensor.inference.nuts import non_centred
    from bayes_metatensor.inference.sample import sample_posterior

__all__ = ["Posterior", "StructuredGibbs", "non_centred", "sample_posterior"]
__getattr__ = export_lazily(
    __name__, {"StructuredGibbs": "kernel", "non_centred": "nuts", "sample_posterior": "sample"}
)
