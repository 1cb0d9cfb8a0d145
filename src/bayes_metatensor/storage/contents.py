"""What a fit consists of."""

from dataclasses import dataclass, replace

from bayes_metatensor.data import Encoder, FrameBackend
from bayes_metatensor.inference.posterior import Posterior
from bayes_metatensor.models.priors import Priors
from bayes_metatensor.prediction import PointEstimate, TaskStore


@dataclass(frozen=True, eq=False, repr=False)
class Contents:
    """The state of a fit.

    Attributes
    ----------
    encoder
        The columns, family and terms, with their centres, scales and levels.
    priors
        The prior scales that the fit sampled under, or None for a point fit.
    parameters
        The shared parameters in standardised units: posterior draws or a point estimate.
    task_store
        The tasks, with their rows.
    origin
        The library of the frame that the fit was last given, in which it returns tables.
    """

    encoder: Encoder
    priors: Priors | None
    parameters: Posterior | PointEstimate
    task_store: TaskStore
    origin: FrameBackend


def remove_tasks(contents: Contents) -> Contents:
    """Keep what the tasks share: drop their ids, features, rows and traces, and the groups' levels."""
    parameters = contents.parameters
    if isinstance(parameters, Posterior):
        draws = dict(parameters.draws)
        if "group_effect" in draws:
            draws["group_effect"] = draws["group_effect"][..., :0]
        parameters = replace(parameters, draws=draws, traces={})
    return Contents(
        contents.encoder.remove_levels(),
        contents.priors,
        parameters,
        contents.task_store.remove_tasks(),
        contents.origin,
    )
