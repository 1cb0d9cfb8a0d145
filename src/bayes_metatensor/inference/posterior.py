"""What a run of the samplers returns."""

from dataclasses import dataclass, field

import numpy as np

from bayes_metatensor.models.priors import Priors


@dataclass(frozen=True)
class Posterior:
    """Draws of the shared parameters, and the evidence on their convergence, in standardised units.

    Attributes
    ----------
    draws
        Shared parameters by name, each with leading axes (chain, draw).
    traces
        Monitored quantities by name, each with leading axes (chain, draw).
    stats
        The sampler's own records by name, each (chain, draw), such as NUTS's ``diverging``.
    checks
        Arrays without draw axes: R-hat and ESS of everything monitored, and the blocks' step rates.
    info
        Plain JSON values: ``method``, ``structure``, ``warmup``, ``sweeps`` and the like.
    priors
        The priors that were sampled under, after any choice that the fit made from the data.
    """

    draws: dict[str, np.ndarray]
    traces: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    checks: dict[str, np.ndarray]
    info: dict[str, str | int | float | bool]
    priors: Priors = field(default_factory=Priors)
