"""A fitted model: adapt it to tasks, predict, and save it."""

from __future__ import annotations  # So that `inspect.signature` does not evaluate the deferred imports.

import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayes_metatensor import storage
from bayes_metatensor.data import EncodedRows, FrameBackend
from bayes_metatensor.data.frames import FrameReader
from bayes_metatensor.data.labels import format_count
from bayes_metatensor.data.tasks import take_rows
from bayes_metatensor.description import describe_fit, format_html, format_text
from bayes_metatensor.options import check_choice, check_count, check_level
from bayes_metatensor.prediction import (
    NoIntervalWarning,
    PointEstimate,
    PointPredictor,
    PosteriorPredictor,
    Predictor,
    ThinnedDraws,
    coefficients,
    selection,
)

if TYPE_CHECKING:
    from xarray import DataTree

    from bayes_metatensor.datasets.simulate import Simulation
    from bayes_metatensor.diagnostics import Comparison, DiagnosticContext, Plots, Report, ResidualReport
    from bayes_metatensor.inference.posterior import Posterior

__all__ = ["Fit", "NoIntervalWarning", "RefitWarning", "load"]


class RefitWarning(UserWarning):
    """The rows given to `Fit.adapt` say more about the shared parameters than adapting can use."""


@dataclass(frozen=True, eq=False, repr=False)
class Fit(storage.Contents):
    """What `MetaTensor.fit`, `Fit.adapt` and `load` return. It never changes, so threads may share it.

    Wherever rows are taken they may be a pandas or polars frame or a dict of arrays. A new task's features
    are read from the rows, or from ``tasks``, a table keyed by the task column. Results are in the units of
    the data.
    """

    @property
    def method(self) -> str:
        """The method that made it."""
        return self._predictor.method

    @property
    def posterior(self) -> Posterior:
        """The draws of the shared parameters, in standardised units. A point fit raises an error."""
        return self._predictor.get_posterior()

    def adapt(self, support: Any, tasks: Any = None, *, new_rows: bool = False) -> "Fit":
        """A fit that also knows the rows of ``support``, of any new or known tasks. No MCMC is run.

        Parameters
        ----------
        support, tasks
            Rows with their responses, and optionally a table of task features.
        new_rows
            Rows that the fit already holds are an error, as they would count twice. True says that any
            equal rows are new observations.

        Warns
        -----
        RefitWarning
            If fitting again with these rows would do clearly better. `adaptation` has the details.
        """
        batch = self._encode_rows(support, tasks, response=True)
        task_store = self.task_store.add_rows(batch, new_rows)
        adapted = replace(self, task_store=task_store, origin=FrameBackend(batch.origin.backend))
        vars(adapted)["_predictor"] = predictor = self._predictor.replace_tasks(task_store)
        if len(flagged := predictor.find_tasks_to_refit(task_store.known.find(batch.ids))):
            warnings.warn(
                f"The rows of at least {format_count(len(flagged), 'task')}, such as "
                f"{task_store.known.ids[flagged[0]]!r}, show what the fit did not learn in training. "
                "Fitting again with these rows would do better. adaptation() on the result lists the tasks.",
                RefitWarning,
                stacklevel=2,
            )
        return adapted

    def predict(
        self, query: Any, tasks: Any = None, *, level: float | Sequence[float] = 0.9, kind: str = "response"
    ) -> Any:
        """Predict each row, of a known task or of a new one from its features alone.

        Parameters
        ----------
        query, tasks
            Rows, whose response is never read, and optionally a table of task features.
        level
            The probability of the central interval, or a list of them.
        kind
            ``"response"`` for a new observation, or ``"mean"`` for its expected value, without the noise.

        Returns
        -------
        frame
            Columns ``mean``, ``sd``, ``lower`` and ``upper``, with the query's kind, order and index. A list
            of levels gives ``lower_0.5``, ``upper_0.5`` and so on. A point fit has NaN for all but ``mean``
            where a task has no more rows than the rank.
        """
        quantiles = _name_quantiles(level)
        check_choice("kind", kind, ("response", "mean"))
        batch = self._encode_rows(query, tasks, response=False)
        result = self._predictor.summarize(batch, list(quantiles.values()), kind)
        self._predictor.warn_if_undetermined(result[:, 2], "row")
        return batch.origin.make_row_frame(dict(zip(["mean", "sd", *quantiles], result.T, strict=True)))

    def log_density(self, query: Any, tasks: Any = None) -> Float[np.ndarray, " row"]:
        """The log predictive density of each row's response on its own, in the query's order."""
        result = self._predictor.compute_log_density(self._encode_rows(query, tasks, response=True))
        self._predictor.warn_if_undetermined(result, "row")
        return result

    def cdf(
        self, query: Any, tasks: Any = None
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """The predictive probabilities of a response below each row's, and of one at most that large.

        They differ only for a discrete family. A uniform number between the two is a randomised rank.
        """
        below, at_most = self._predictor.compute_cdf(self._encode_rows(query, tasks, response=True)).T
        self._predictor.warn_if_undetermined(below, "row")
        return below, at_most

    def sample(
        self, query: Any, tasks: Any = None, *, draws: int = 1000, seed: int = 0, kind: str = "response"
    ) -> Float[np.ndarray, "draw row"]:
        """Joint draws for all the rows, which share their task's coefficients and the shared parameters.

        Parameters
        ----------
        query, tasks
            Rows, whose response is never read, and optionally a table of task features.
        draws
            The number of draws.
        seed
            The random numbers depend on it and on the rows. Calls for different rows are therefore
            independent: put the rows of a sum or a difference in one call.
        kind
            ``"response"`` for new observations, or ``"mean"`` for their expected values.
        """
        check_count("draws", draws)
        check_count("seed", seed, 0)
        check_choice("kind", kind, ("response", "mean"))
        batch = self._encode_rows(query, tasks, response=False)
        result = self._predictor.sample(batch, int(draws), [_hash_rows(batch), int(seed)], kind)
        self._predictor.warn_if_undetermined(result[0], "row")
        return result

    def is_known(self, query: Any) -> Bool[np.ndarray, " row"]:
        """Whether the fit holds rows of each row's task. Only the task column is read.

        Other tasks are predicted from their features alone.
        """
        task, ids = FrameReader(query).column(self.encoder.task).factorize()
        return self.task_store.known.find(ids, self.encoder.task)[task] >= 0

    def select_rows(self, candidates: Any, count: int = 1, tasks: Any = None) -> Any:
        """For each task, the candidate rows whose responses would teach the most about it.

        Each choice most reduces the posterior variance of the expected response, summed over the task's
        candidates, given the rows that the fit holds and those chosen before.

        Parameters
        ----------
        candidates, tasks
            Rows of known or new tasks, whose response is never read, and optionally a table of task features.
        count
            The number of rows to choose for each task. A task with fewer candidates gives them all.

        Returns
        -------
        frame
            Those rows of ``candidates`` under their own index: task by task, in the order of choice.
        """
        check_count("count", count)
        predictor, batch = (
            self._get_posterior_predictor(),
            self._encode_rows(candidates, tasks, response=False),
        )
        return _take_frame_rows(candidates, selection.select_rows(predictor, batch, count))

    def coef(
        self,
        level: float | Sequence[float] = 0.9,
        *,
        ids: Iterable[Any] | None = None,
        tasks: Any = None,
        draws: int | None = None,
    ) -> Any:
        """Each task's intercept and slopes, on the link scale.

        Parameters
        ----------
        level
            The probability of the central interval, or a list of them.
        ids
            The tasks to report. By default, all that the fit holds.
        tasks
            In place of ``ids``, a table with the task column and the task features. Its tasks may be new.
        draws
            The posterior draws to average over. The default, 64 to 256, is quick but leaves the ends of an
            interval uncertain by 0.1 to 0.2 ``sd``; give 2,000 or so for figures to publish.

        Returns
        -------
        frame
            Columns ``task``, ``feature``, ``mean``, ``sd``, ``lower`` and ``upper``. A category has a row
            for each level's indicator; only their differences affect a prediction. A feature with a curve or
            a trajectory has its average slope over the training rows.
        """
        quantiles, predictor = _name_quantiles(level), self._predictor
        if draws is not None:
            check_count("draws", draws)
            predictor = self._get_posterior_predictor().replace_draw_count(draws)
        if tasks is None:
            batch = coefficients.encode_known_tasks(self.task_store, self.task_store.find_indices(ids))
        elif ids is None:
            batch = self.encoder.encode_tasks(tasks, self.task_store.known)
            rows = np.sort(np.unique(batch.task, return_index=True)[1])
            batch = replace(batch, task=batch.task[rows], row_data=take_rows(batch.row_data, rows))
        else:
            raise ValueError("coef takes ids or tasks, not both. A table of tasks may list known ones too.")
        result = coefficients.summarize_coefficients(predictor, batch, list(quantiles.values()))
        predictor.warn_if_undetermined(result[..., 2], "coefficient")
        names = coefficients.list_coefficient_names(self.encoder)
        labels = {"task": [batch.ids[t] for t in batch.task for _ in names], "feature": names * len(result)}
        columns = zip(["mean", "sd", *quantiles], result.reshape(-1, result.shape[-1]).T, strict=True)
        return self.origin.make_table(labels | dict(columns))

    def adaptation(self) -> Any:
        """How well `adapt` stands in for a refit, for each task that it has given rows.

        Returns
        -------
        frame
            ``task``; ``rows``, the number added; ``efficiency``, the share of the posterior draws that stay
            effective under those rows; ``unusual``, the probability that the task is an outlier in
            its noise or its slopes; and ``refit``, whether fitting again with its rows would do better.
        """
        indices = np.flatnonzero(self.task_store.added.count)
        ids, row_count = [self.task_store.known.ids[t] for t in indices], self.task_store.added.count[indices]
        columns = self._get_posterior_predictor().assess_adaptation(indices)
        return self.origin.make_table({"task": ids, "rows": row_count, **columns})

    def diagnose(self) -> Report:
        """The sampler's convergence diagnostics, with ``ok``, ``max_rhat`` and ``min_ess``.

        They judge the sampler alone. `check_residuals` judges the model.
        """
        from bayes_metatensor.diagnostics import diagnose

        return diagnose(self.posterior, self._context.ids, self.encoder.x_names)

    def check_residuals(self, rows: Any = None, tasks: Any = None, *, seed: int = 0) -> ResidualReport:
        """Posterior predictive checks of the model. Each finding names the option that addresses it.

        They cover tails, skewness, overdispersion, excess zeros, curvature, serial correlation, a missing
        group, and a slope that differs within and between tasks. Rows added by `adapt` are ignored.

        Parameters
        ----------
        rows, tasks
            The training data, whose columns without a role are then searched for a group or a time. By
            default the checks use the rows that the fit holds.
        seed
            Seeds the sampled residuals.
        """
        from bayes_metatensor.diagnostics import check_residuals

        return check_residuals(self._context, self.origin, rows, tasks, seed)

    def summarize_effects(self, level: float = 0.9) -> Any:
        """The population-level effects, in the data's units and on the link scale.

        Parameters
        ----------
        level
            The probability of the central interval.

        Returns
        -------
        frame
            Columns ``kind``, ``feature``, ``task_feature``, ``mean``, ``sd``, ``lower``, ``upper``, ``r_hat``
            and ``ess``. ``kind`` is ``"mean"``, at average task features; ``"interaction"``; ``"task_sd"``;
            ``"correlation"``, whose second feature is in ``task_feature``; ``"group_sd"``; ``"noise"``; or a
            parameter of the family or the time term. A category's levels are contrasts with its first.
        """
        from bayes_metatensor.diagnostics import summarize_effects

        return summarize_effects(self._context, self.origin, level)

    def to_datatree(
        self,
        rows: Any = None,
        tasks: Any = None,
        *,
        task_draws: bool = False,
        prior: bool | Callable[..., None] = False,
        draws: int | None = None,
        seed: int = 0,
    ) -> DataTree:
        """The posterior for ArviZ, with aligned components. Rows added by `adapt` play no part.

        ``log_likelihood`` holds each task's marginal likelihood, so ArviZ's ``loo`` leaves out whole tasks.
        It and ``log_prior`` are computed when first read.

        Parameters
        ----------
        rows, tasks
            Rows of training tasks, to add them to ``observed_data``, and to add ``posterior_predictive``.
        task_draws
            Whether to add every task's coefficients and noise, ``coef`` and ``task_sigma``.
        prior
            Whether to add ``prior`` and, with ``rows``, ``prior_predictive``. If the fit sampled a changed
            ``numpyro_model``, pass that function here.
        draws
            Keep at most this many evenly spaced draws of each chain.
        seed
            Seeds whatever is drawn here.
        """
        from bayes_metatensor.diagnostics.datatree import to_datatree

        if draws is not None:
            check_count("draws", draws)
        return to_datatree(self._context, rows, tasks, task_draws, prior, draws, seed)

    def compare_bounds(
        self,
        rows: Any = None,
        tasks: Any = None,
        *,
        truth: Simulation | None = None,
        shots: Sequence[int] | None = None,
        level: float = 0.9,
        max_tasks: int = 250,
        draws: int = 50,
        seed: int = 0,
    ) -> Comparison:
        """Run the paper's two algorithms, and set the posterior of their errors beside the paper's rates.

        It needs ``family="gaussian"``, and no weights, shared features, curves or groups.

        Parameters
        ----------
        rows, tasks
            The training data. Without them, rows that the fit does not hold are rebuilt from their sums of
            squares.
        truth
            The simulation whose ``frame()`` was fitted. It adds the actual errors, and sets the rank, which
            is otherwise the number of components in use.
        shots
            The numbers of a new task's rows at which to give its excess risk.
        level
            The probability of the intervals.
        max_tasks
            The algorithms get at most this many tasks, chosen at random, which bounds the time.
        draws
            The number of draws to use from each chain.
        seed
            Seeds the algorithms and whatever is drawn here.
        """
        from bayes_metatensor.diagnostics import compare_bounds

        check_level(level)
        check_count("max_tasks", max_tasks, 2)
        check_count("draws", draws, 4)
        return compare_bounds(
            self._context, self.origin, rows, tasks, truth, shots, level, max_tasks, draws, seed
        )

    @property
    def plot(self) -> Plots:
        """The plots, as the methods of `Plots`."""
        from bayes_metatensor.diagnostics import Plots

        return Plots(self)

    def save(self, path: storage.Location, *, shared_only: bool = False) -> None:
        """Write the fit to one netCDF file, for `load`. If that fails, an earlier file is left whole.

        Parameters
        ----------
        path
            The path to write, or a binary file object.
        shared_only
            Leave out every task's id, features, rows and traces, and the groups' labels and effects. To the
            loaded fit, all tasks and levels are new.
        """
        storage.write_fit(storage.remove_tasks(self) if shared_only else self, path)

    def __repr__(self) -> str:
        return format_text(describe_fit(self._predictor), self._format_main_effects())

    def _repr_html_(self) -> str:
        return format_html(describe_fit(self._predictor), self._format_main_effects())

    def _format_main_effects(self) -> pd.DataFrame | None:
        from bayes_metatensor.diagnostics import format_main_effects

        return (
            None if self.priors is None else format_main_effects(self._context)
        )  # A point fit has no priors.

    @property
    def _context(self) -> DiagnosticContext:
        from bayes_metatensor.diagnostics import DiagnosticContext

        return DiagnosticContext(self.posterior, self.encoder, self.task_store)

    @cached_property
    def _predictor(self) -> Predictor:
        match self.parameters:
            case PointEstimate() as estimate:
                return PointPredictor(self.encoder, self.task_store, estimate)
            case posterior:
                return PosteriorPredictor(
                    self.encoder, self.task_store, posterior, ThinnedDraws(posterior.draws)
                )

    def _get_posterior_predictor(self) -> PosteriorPredictor:
        self._predictor.get_posterior()  # A point fit raises an error.
        return cast(PosteriorPredictor, self._predictor)

    def _encode_rows(self, rows: Any, tasks: Any, *, response: bool) -> EncodedRows:
        return self.encoder.encode(rows, tasks, response=response, known=self.task_store.known)


def load(path: storage.Location) -> Fit:
    """Read a fit that `Fit.save` wrote. No code in the file is run.

    Raises
    ------
    ValueError
        If the file is not a saved fit, is damaged, or is in a newer format.
    """
    return Fit(**vars(storage.read_fit(path)))


def _name_quantiles(level: float | Sequence[float]) -> dict[str, float]:
    """The probability at each end of each central interval, by the name of its column."""
    is_list = isinstance(level, Iterable) and not isinstance(level, str)
    levels: list[Any] = list(cast(Iterable[float], level)) if is_list else [level]
    quantiles: dict[str, float] = {}
    for value in levels or [level]:
        check_level(value)
        suffix = f"_{value:.12g}" if is_list else ""
        quantiles |= {f"lower{suffix}": (1 - float(value)) / 2, f"upper{suffix}": (1 + float(value)) / 2}
    return quantiles


def _take_frame_rows(frame: Any, rows: Int[np.ndarray, " selected"]) -> Any:
    """These rows in a frame of the caller's library, which is pandas for a dict or a list of records."""
    if isinstance(frame, pd.DataFrame | Mapping | list | tuple):
        return pd.DataFrame(frame).iloc[rows]
    return nw.from_native(frame, eager_only=True)[rows].to_native()


def _hash_rows(batch: EncodedRows) -> int:
    """A hash of the rows' tasks and features, to seed their random numbers."""
    digest = hashlib.blake2b(ascii(batch.ids).encode(), digest_size=16)
    for array in (batch.task, batch.x, batch.y, *(batch.row_data[key] for key in sorted(batch.row_data))):
        digest.update(np.asarray(array, "<f4").tobytes())  # Single precision ignores differences in rounding.
    return int.from_bytes(digest.digest())
