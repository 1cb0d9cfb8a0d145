"""The interface through which a fit predicts, from a posterior or from a point estimate."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float, Int

from bayes_metatensor.data import EncodedRows, Encoder
from bayes_metatensor.prediction.task_store import TaskStore

if TYPE_CHECKING:
    from bayes_metatensor.inference.posterior import Posterior


@dataclass(frozen=True, eq=False)
class Predictor(ABC):
    """Predictive distributions for encoded rows of any tasks, given the rows in ``task_store``.

    ``kind`` is ``"response"`` or ``"mean"`` for a new response or its expected value, in the user's units,
    and ``"linear"`` for the standardised linear predictor.
    """

    encoder: Encoder
    task_store: TaskStore

    @property
    @abstractmethod
    def method(self) -> str:
        """The method that estimated the shared parameters."""

    @abstractmethod
    def get_posterior(self) -> Posterior:
        """The draws of the shared parameters, or an error if there are none."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines on the estimate and the choices that it made from the data, for ``print(fit)``."""

    @abstractmethod
    def summarize(
        self, batch: EncodedRows, probabilities: Sequence[float], kind: str
    ) -> Float[np.ndarray, "row statistic"]:
        """Each row's mean, standard deviation, and quantile at each of ``probabilities``."""

    @abstractmethod
    def compute_log_density(self, batch: EncodedRows) -> Float[np.ndarray, " row"]:
        """The log density of each row's response on its own, in the user's units."""

    @abstractmethod
    def compute_cdf(self, batch: EncodedRows) -> Float[np.ndarray, "row 2"]:
        """The probabilities of a response below each row's, and of one at most that large."""

    @abstractmethod
    def sample(
        self, batch: EncodedRows, count: int, seed: Sequence[int], kind: str
    ) -> Float[np.ndarray, "sample row"]:
        """``count`` joint samples of all the rows."""

    def replace_tasks(self, task_store: TaskStore) -> Self:
        """The same shared parameters, with more rows."""
        return replace(self, task_store=task_store)

    def find_tasks_to_refit(self, indices: Int[np.ndarray, " task"]) -> Int[np.ndarray, " flagged"]:
        """Some of these adapted tasks for which a refit would do clearly better, if that merits a warning."""
        return indices[:0]

    def warn_if_undetermined(self, values: np.ndarray, unit: str) -> None:  # noqa: B027
        """Explain any NaN among ``values``, each of which belongs to one ``unit``."""
