"""The model: the role of each column, and the priors."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from textwrap import fill
from typing import Any

import numpy as np

from bayes_metatensor.data import EncodedRows, Encoder, FrameBackend, Roles, compute_canonical_order
from bayes_metatensor.estimators.moments import moment_factors
from bayes_metatensor.families import FAMILIES
from bayes_metatensor.fit import Fit
from bayes_metatensor.models.priors import Priors
from bayes_metatensor.options import check_choice, check_count
from bayes_metatensor.prediction import PointEstimate, TaskStore
from bayes_metatensor.terms import TermLayout

SAMPLERS, ESTIMATORS = ("gibbs", "nuts"), ("regression", "moments")


@dataclass(frozen=True, repr=False)
class MetaTensor(Roles):
    """Linear regressions for many related tasks, whose slopes share low-rank factors.

    Parameters
    ----------
    response
        The column to predict.
    task
        The column of task ids.
    features
        Numeric, boolean or categorical columns that vary from row to row. An intercept is added.
    task_features
        Columns with one value for each task.
    rank
        The most components to use. The samplers' prior prunes spare ones, and a point fit uses exactly this
        many, up to the number of encoded features. By default it is chosen from the data.
    structure
        ``"full"``, or ``"paper"`` for the paper's model with no added terms. Point fits are the paper's.
    priors
        The scale of every prior, in standardised units.
    family
        The response's distribution: ``"gaussian"``, ``"student_t"``, ``"lognormal"``, ``"bernoulli"``,
        ``"binomial"``, ``"poisson"`` or ``"negative_binomial"``. By default it is Bernoulli for a boolean or
        0/1 response and Gaussian otherwise.
    trials
        The column of the binomial family's trial counts.
    exposure
        A column that multiplies a count family's mean.
    weights
        A column of precision weights for a continuous family: each divides its row's noise variance.
    noise
        ``"task"`` for a noise variance for each task, or ``"shared"`` for one for all tasks.
    shared_features
        Columns that vary from row to row and have one slope for all tasks.
    smooth
        Numeric features, of any of the three kinds, whose effect is a curve.
    groups
        Further grouping columns, each with varying intercepts. A list is an interaction:
        ``["store", ["brand", "week"]]``.
    time
        The column that orders each task's rows. By default the fit looks for serial correlation along the
        numeric features; ``False`` turns that off.
    """

    rank: int | None = None
    structure: str = "full"
    priors: Priors = field(default_factory=Priors)
    noise: str = field(default="task", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank is not None:
            check_count("rank", self.rank)
            object.__setattr__(self, "rank", int(self.rank))
        check_choice("structure", self.structure, ("full", "paper"))
        if not isinstance(self.priors, Priors):
            raise TypeError(f"priors must be a Priors value, such as Priors(mean=1.0), not {self.priors!r}.")
        check_choice("noise", self.noise, ("task", "shared"))
        if self.structure == "paper":
            _require_gaussian_linear(self, "structure='paper'", "structure='full'")
            self._check_paper_priors()
        if self.family is not None:
            self._check_noise(self.family)

    def _check_noise(self, family: str) -> None:
        if self.noise == "shared" and not FAMILIES[family].has_noise:
            raise ValueError(
                f"noise='shared' requires a continuous family, but family={family!r} has no noise variance. "
                "Remove noise=, or pass family='gaussian'."
            )

    def _get_prior_fields(self) -> dict[str, Any]:
        """The fields of ``priors`` that the structure reads."""
        values = asdict(self.priors)
        if self.structure == "full":
            return values
        return {name: values[name] for name in ("factors", "gate", "gate_slopes", "log_noise", "gated")}

    def _check_paper_priors(self) -> None:
        if self.priors.gated is False:
            raise ValueError("structure='paper' is always gated, which contradicts Priors.gated=False.")
        used = self._get_prior_fields()
        expected = asdict(Priors(**used))
        if unused := [name for name, value in asdict(self.priors).items() if value != expected[name]]:
            raise ValueError(
                f"structure='paper' has no parameter for {', '.join(f'Priors.{name}' for name in unused)}. "
                f"It reads only {', '.join(used)}. Remove the others, or use structure='full'."
            )

    def fit(
        self,
        rows: Any,
        tasks: Any = None,
        *,
        method: str = "gibbs",
        seed: int = 0,
        progress: bool = True,
        chains: int | None = None,
        warmup: int | None = None,
        draws: int | None = None,
        init: str | Fit | None = None,
        numpyro_model: Callable | None = None,
        devices: Sequence[Any] | None = None,
    ) -> Fit:
        """Learn what the tasks share.

        Parameters
        ----------
        rows
            A pandas, polars or Arrow frame, a dict of arrays or a list of dicts.
        tasks
            A table of task features keyed by the task column, if they are not columns of ``rows``.
        method
            ``"gibbs"`` or ``"nuts"`` for the posterior; ``"regression"`` (the paper's Algorithm 1) or
            ``"moments"`` (its Algorithm 2) for a point fit, to which the options after ``progress`` do not
            apply.
        seed
            The same seed gives the same fit.
        progress
            Whether to show a progress bar.
        chains, warmup, draws
            The number of chains (four by default), and the warm-up and kept draws of each. By default,
            sampling goes on until the convergence diagnostics pass or a limit is reached.
        init
            Starts the chains from a point estimate: ``"regression"``, ``"moments"``, or a point fit of the
            same columns.
        numpyro_model
            A changed NumPyro model for ``method="nuts"`` to sample.
        devices
            JAX devices to share the tasks among. By default one device samples: a GPU if there is one and the
            data are large, or else the CPU.
        """
        given = dict(
            chains=chains, warmup=warmup, draws=draws, init=init, numpyro_model=numpyro_model, devices=devices
        )
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        _check_options(method, seed, options)
        encoder = Encoder.learn(resolve_roles(self, method), rows, tasks)
        self._check_noise(encoder.family.name)
        batch = encoder.encode(rows, tasks, response=True)
        task_store, origin = TaskStore.learn(batch), FrameBackend(batch.origin.backend)
        if method in ESTIMATORS:
            estimate = PointEstimate.learn(method, batch, self.rank, seed, progress)
            return Fit(encoder, None, estimate, task_store, origin)

        from bayes_metatensor.inference import sample_posterior  # It imports JAX, which only sampling needs.
        from bayes_metatensor.models.observations import Likelihood

        options["init"] = self._compute_initial_factors(init, encoder, batch, seed)
        del batch  # The sampler reads only the task store, and may need the memory.
        posterior = sample_posterior(
            task_store.trained,
            likelihood=Likelihood(type(encoder.family), TermLayout.from_terms(encoder.terms), self.noise),
            resolution=encoder.response_resolution,
            method=method,
            structure=self.structure,
            rank=self.rank,
            priors=self.priors,
            seed=int(seed),
            progress=progress,
            **options,
        )
        return Fit(encoder, posterior.priors, posterior, task_store, origin)

    def _compute_initial_factors(
        self, init: str | Fit | None, encoder: Encoder, batch: EncodedRows, seed: int
    ) -> tuple[np.ndarray, ...]:
        """Estimates of ``A1`` and ``A2`` from which the chains start."""
        r, _ = encoder.family.compute_initial_working_data(np.asarray(batch.r), batch.row_data)
        if init is None:
            order = compute_canonical_order(batch.x, r, batch.task)
            return moment_factors(batch.x[order], batch.y, batch.task[order], r[order])
        if isinstance(init, str):
            estimate = PointEstimate.learn(init, replace(batch, r=r), self.rank, seed)
            return estimate.A1, estimate.A2
        if not isinstance(init.parameters, PointEstimate):
            raise ValueError(f"init must be a point fit, not one by method={init.method!r}.")
        feature_names = [name for feature in encoder.features for name in feature.names]
        if (list(init.encoder.x_names[1:]), init.encoder.y_names) != (feature_names, encoder.y_names):
            raise ValueError(
                "init was fitted to other features or levels. Fit it with this model and these rows."
            )
        time_column_count = len(encoder.x_names) - len(init.encoder.x_names)
        return np.pad(init.parameters.A1, ((0, time_column_count), (0, 0))), init.parameters.A2

    def __repr__(self) -> str:
        scales = ", ".join(f"{name}={value!r}" for name, value in self._get_prior_fields().items())
        lines = [f"{name}={value!r}," for name, value in vars(self).items() if name != "priors"]
        lines.append(fill(f"priors=Priors({scales}),", 96, subsequent_indent=" " * 8))
        return "\n    ".join(["MetaTensor(", *lines]) + "\n)"


def resolve_roles(model: MetaTensor, method: str) -> Roles:
    """The roles that ``method`` fits. For the paper's model, the data choose no family and no time term."""
    if method in ESTIMATORS:
        _require_gaussian_linear(model, f"method={method!r}", "method='gibbs'")
    elif model.structure == "full":
        return model
    return replace(model, family="gaussian", time=False)


def _require_gaussian_linear(roles: Roles, option: str, remedy: str) -> None:
    """Refuse the families and terms that the paper's model lacks."""
    names = ("trials", "exposure", "weights", "shared_features", "smooth", "groups", "time")
    unsupported = [name for name in names if getattr(roles, name)]
    if roles.family not in (None, "gaussian"):
        unsupported.insert(0, "family")
    if unsupported:
        arguments = ", ".join(f"{name}={getattr(roles, name)!r}" for name in unsupported)
        raise ValueError(f"{option} is Gaussian and linear, and does not support {arguments}. Use {remedy}.")


def _check_options(method: str, seed: int, options: dict[str, Any]) -> None:
    check_choice("method", method, SAMPLERS + ESTIMATORS)
    check_count("seed", seed, 0)
    if method in ESTIMATORS and options:
        raise ValueError(f"method={method!r} does not sample, so it takes no {', '.join(options)}.")
    if "numpyro_model" in options and method != "nuts":
        raise ValueError(
            "numpyro_model needs method='nuts': the Gibbs sampler is written for the built-in model."
        )
    for name, minimum in (("chains", 1), ("warmup", 0), ("draws", 4)):
        if name in options:
            check_count(name, options[name], minimum)
            options[name] = int(options[name])
    devices = options.get("devices")
    if devices is not None and not (np.ndim(devices) == 1 and np.size(devices)):
        raise ValueError(f"devices must be a list of JAX devices, such as jax.devices(), not {devices!r}.")
    if "init" in options and not isinstance(options["init"], Fit):
        check_choice("init, unless it is a point fit,", options["init"], ESTIMATORS)
