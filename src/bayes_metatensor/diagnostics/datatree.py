"""A fit as the labelled tree that ArviZ reads. This module imports xarray, so import it when needed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from bayes_metatensor.data import EncodedRows, Encoder, Label, TaskData
from bayes_metatensor.diagnostics.alignment import align_components
from bayes_metatensor.diagnostics.context import DiagnosticContext, Draws, compute_task_means, remove_rows
from bayes_metatensor.diagnostics.effects import (
    build_coefficient_rows,
    build_contrasts,
    compute_mean_effects,
    compute_scale_effects,
    compute_task_covariance,
)
from bayes_metatensor.diagnostics.lazy_array import LazyArray
from bayes_metatensor.inference.convergence import compute_explained_variance_ratios
from bayes_metatensor.prediction import compute_task_log_likelihood, sample_linear_predictor, sample_tasks
from bayes_metatensor.terms import GroupTerm, SmoothTerm

# The variables that are exported, with their dimensions after chain and draw.
DIMENSIONS = {
    "sigma": (),
    "eta": (),
    "mean_effect": ("effect",),
    "task_sd": ("coefficient",),
    "group_sd": ("group",),
    "smooth_sd": ("curve",),
    "serial_sd": (),
    "serial_range": (),
    "strength": ("direction",),
    "A1": ("feature", "component"),
    "A2": ("task_feature", "component"),
    "m": ("component",),
    "nu": ("component",),
    "W": ("feature", "task_feature"),
    "gamma": ("noise_feature",),
    "delta": ("feature",),
    "new_mean": ("probe",),
    "new_spread": ("probe",),
    "traced_coef": ("traced",),
    "coef": ("task", "feature"),
    "task_sigma": ("task",),
    "task_mean": ("task",),
    "response": ("row",),
}


def to_datatree(
    context: DiagnosticContext,
    rows: Any,
    tasks: Any,
    task_draws: bool,
    prior: bool | Callable[..., None],
    draws: int | None,
    seed: int,
) -> xr.DataTree:
    """See `Fit.to_datatree`."""
    posterior, encoder, trained = context.posterior, context.encoder, context.tasks
    if rows is not None or task_draws:
        context.require_tasks("to_datatree with rows or task_draws=True")
    index, flat = context.thin_draws(draws)
    shape, coords, family = (context.chain_count, len(index)), _build_coordinates(context), encoder.family

    values = _compute_shared_variables(flat, context)
    for name in posterior.traces.keys() & {"new_mean", "new_spread", "traced_coef"}:
        trace = np.concatenate(posterior.traces[name][:, index])
        values[name] = (
            trace if name == "traced_coef" else trace * family.scale + family.center * (name == "new_mean")
        )
    if task_draws:
        values |= _sample_task_variables(flat, context, seed)
    groups = {"posterior": _build_dataset(values, shape, coords)}
    groups["posterior"].attrs = {k: int(v) if isinstance(v, bool) else v for k, v in posterior.info.items()}
    groups["posterior"].attrs["inference_library"] = "bayes_metatensor"
    if posterior.stats:
        names = {"num_steps": "n_steps", "accept_prob": "acceptance_rate"}
        stats = {names.get(name, name): np.concatenate(v[:, index]) for name, v in posterior.stats.items()}
        groups["sample_stats"] = _build_dataset(stats, shape, coords)

    if len(trained):
        log_likelihood = LazyArray(lambda: _compute_log_likelihood(flat, context), (*shape, len(trained)))
        groups["log_likelihood"] = xr.Dataset(
            {"task_mean": (("chain", "draw", "task"), log_likelihood)},
            {"chain": np.arange(shape[0]), "draw": np.arange(shape[1]), "task": coords["task"]},
        )
        # ArviZ's `compare` tests these for exact equality, so the rounding error of compression is removed.
        observed_means = family.decode_response(compute_task_means(trained, trained.r))
        observed_means = observed_means.round(8 - int(np.log10(np.abs(observed_means).max() + family.scale)))
        groups["observed_data"] = _build_dataset({"task_mean": observed_means}, (), coords)
        groups["constant_data"] = xr.Dataset(
            {"rows": ("task", trained.count.copy())}, {"task": coords["task"]}
        )
    if rows is not None:
        batch, task_index = context.encode_rows(rows, tasks)
        observed = _build_dataset({"response": family.decode_response(np.asarray(batch.r))}, (), coords)
        observed.coords["row_task"] = ("row", coords["task"][task_index])
        groups["observed_data"] = groups["observed_data"].merge(observed)
        predicted = {
            "task_mean": _sample_task_means(flat, context, seed),
            "response": _sample_responses(flat, trained.take(batch.position), batch, encoder, seed),
        }
        groups["posterior_predictive"] = _build_dataset(predicted, shape, coords)
    model = prior if callable(prior) else None
    has_known_prior = model is not None or not posterior.info.get("custom_model")
    if has_known_prior:
        groups["log_prior"] = _build_log_prior(flat, context, model, shape)
    if prior:
        from bayes_metatensor.diagnostics.prior import sample_prior

        if not has_known_prior:
            raise ValueError(
                "This fit sampled a changed numpyro_model. Pass that function as prior=, not True."
            )
        count = 500
        prior_draws = sample_prior(context, model, count, seed)
        groups["prior"] = _build_dataset(_compute_shared_variables(prior_draws, context), (1, count), coords)
        if rows is not None:
            empty = remove_rows(trained.take(batch.position))
            responses = _sample_responses(prior_draws, empty, batch, encoder, seed)
            groups["prior_predictive"] = _build_dataset({"response": responses}, (1, count), coords)
    return xr.DataTree.from_dict(groups)


def _compute_shared_variables(draws: Draws, context: DiagnosticContext) -> Draws:
    """The identified effects in the data's units, and the aligned parameters of the components in use."""
    encoder, tasks, aligned = context.encoder, context.tasks, align_components(draws, context.tasks)
    values: Draws = {name: aligned[name] for name in ("eta", "W", "gamma", "delta")}
    values |= {name: aligned[name][..., : context.component_count] for name in ("A1", "A2", "m", "nu")}
    for kind, _, effect in compute_scale_effects(draws, encoder):
        values["sigma" if kind == "noise" else kind] = effect if kind == "group_sd" else effect[:, 0]
    values["mean_effect"] = compute_mean_effects(draws, encoder).values
    values["task_sd"] = np.sqrt(np.linalg.diagonal(compute_task_covariance(draws, encoder, tasks)))
    if "smooth_sd" in draws:
        values["smooth_sd"] = draws["smooth_sd"] * encoder.family.scale
    if len(tasks):
        values["strength"] = compute_explained_variance_ratios(draws, tasks)
    return {name: value for name, value in values.items() if np.any(value != value[0])}


def _sample_task_variables(draws: Draws, context: DiagnosticContext, seed: int) -> Draws:
    """Each training task's coefficients and noise sd, in the data's units."""
    encoder, family = context.encoder, context.encoder.family
    beta, sigma = sample_tasks(draws, context.tasks, seed, encoder)
    matrix, offset = encoder.compute_coefficient_map()
    noise_unit = family.scale * getattr(family, "weight_scale", 1.0) ** 0.5
    return {"coef": beta @ matrix.T + offset} | (
        {"task_sigma": sigma * noise_unit} if family.has_noise else {}
    )


def _compute_log_likelihood(draws: Draws, context: DiagnosticContext) -> Float[np.ndarray, "draw task"]:
    """The log density of each task's rows in the data's units, with its own parameters integrated out."""
    tasks, rows, family = context.tasks, context.uncompressed_rows, context.encoder.family
    if np.array_equal(rows.count, tasks.count):
        log_jacobian = np.bincount(rows.task, family.compute_log_jacobian(rows.r))
    elif context.encoder.roles.weights and family.link != "identity":
        raise ValueError(
            f"The log likelihood of family={family.name!r} with weights needs every training row, and this "
            f"fit holds {len(rows.r):,} of {tasks.count.sum():,}. Compare models with evaluate()."
        )
    else:  # The log Jacobian is affine in the encoded response, so a task's mean gives its sum.
        log_jacobian = tasks.count * family.compute_log_jacobian(compute_task_means(tasks, tasks.r))
    return compute_task_log_likelihood(draws, tasks, context.encoder) + log_jacobian


def _build_log_prior(
    draws: Draws, context: DiagnosticContext, model: Callable[..., None] | None, shape: tuple[int, int]
) -> xr.Dataset:
    """The log density of each top-level site, computed when first read.

    Power scaling applies to those alone in a hierarchical model (Kallioinen et al., 2024).
    """
    lower_level = {"A1", "A2", "W", "tau", "sigma", "gamma", "eta", "shared_coef", "group_effect"}
    sites = {name: value for name, value in draws.items() if name not in lower_level}
    sites |= {"log_noise": 2 * np.log(draws["sigma"]), "log_dof": np.log(draws["eta"] - 2)}
    sites = {name: value for name, value in sites.items() if np.any(value != value[0])}

    @cache
    def compute_densities() -> Draws:
        from bayes_metatensor.diagnostics.prior import compute_log_prior

        return compute_log_prior(context, model, sites)

    arrays = {name: LazyArray(partial(lambda key: compute_densities()[key], name), shape) for name in sites}
    coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    return xr.Dataset({name: (tuple(coords), array) for name, array in arrays.items()}, coords)


def _sample_responses(
    draws: Draws, tasks: TaskData, rows: EncodedRows | TaskData, encoder: Encoder, seed: int
) -> Float[np.ndarray, "draw row"]:
    """One response for each draw and each of ``rows``, given the rows in ``tasks``."""
    task, rng = rows.task, np.random.default_rng([seed, 1])
    predictor, noise, _ = sample_linear_predictor(draws, tasks, encoder, rows.x, task, rows.row_data, seed)
    return encoder.family.sample_response(predictor, noise[:, task], draws, rows.row_data, "response", rng)


def _sample_task_means(draws: Draws, context: DiagnosticContext, seed: int) -> Float[np.ndarray, "draw task"]:
    """The mean response of a new task with the design of each training task.

    It is not conditioned on the task's own rows, so ArviZ's leave-one-task-out weights apply to it. Rotation
    leaves normal noise unchanged, so compressed rows can be simulated as they are.
    """
    tasks, family = context.tasks, context.encoder.family
    responses = _sample_responses(draws, remove_rows(tasks), tasks, context.encoder, seed + 1)
    if not family.is_discrete:
        responses = (
            (np.log(responses) if family.link == "log" else responses) - family.center
        ) / family.scale
    return family.decode_response(compute_task_means(tasks, responses))


def _convert_ids(ids: Sequence[Label]) -> np.ndarray:
    """Task ids as a coordinate that netCDF can store: integers if one type holds them all, else text."""
    if ids and all(type(label) is int for label in ids):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(ids) and max(ids) <= np.iinfo(dtype).max:  # type: ignore[operator]
                return np.array(ids, dtype)
    return np.array([str(label) for label in ids])


def _build_coordinates(context: DiagnosticContext) -> dict[str, Any]:
    encoder, task = context.encoder, _convert_ids(context.ids)
    traced = zip(*np.divmod(context.posterior.checks["traced"], len(encoder.x_names)), strict=True)
    coefficients = build_coefficient_rows(encoder)[0]
    return {
        "effect": coefficients + build_contrasts(encoder.shared_features).names,
        "coefficient": coefficients,
        "group": [term.name for term in encoder.terms if isinstance(term, GroupTerm)],
        "curve": [term.column for term in encoder.terms if isinstance(term, SmoothTerm)],
        "feature": list(encoder.x_names),
        "task_feature": list(encoder.y_names),
        "noise_feature": list(encoder.y_names[1:]),
        "component": np.arange(context.component_count) + 1,
        "direction": np.arange(int(context.posterior.info["rank"])) + 1,
        "task": task,
        "traced": [f"{task[t]}: {encoder.x_names[j]}" for t, j in traced] if len(task) else [],
    }


def _build_dataset(
    values: Mapping[str, np.ndarray], shape: tuple[int, ...], coords: Mapping[str, Any]
) -> xr.Dataset:
    """Label arrays whose leading axis flattens ``shape``: (chain, draw), or no axis at all."""
    leading, order = ("chain", "draw")[: len(shape)], [*DIMENSIONS, *values]
    dataset = xr.Dataset()
    for name in sorted(values, key=order.index):
        dimensions, value = DIMENSIONS.get(name, ()), values[name]
        dataset[name] = (*leading, *dimensions), value.reshape(*shape, *value.shape[bool(shape) :])
    return dataset.assign_coords(
        {name: coords.get(str(name), np.arange(n)) for name, n in dataset.sizes.items()}
    )
