"""The current format: the key under which each part of a fit is stored. docs/format.md describes it.

Every key is written out here or in a ``to_json`` method, and committed files pin them in the tests.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from bayes_metatensor.data import (
    Encoder,
    FrameBackend,
    KnownTasks,
    Roles,
    SeenRows,
    TaskData,
    label_from_json,
    label_to_json,
)
from bayes_metatensor.data.features import Feature
from bayes_metatensor.data.groupings import Grouping
from bayes_metatensor.families import family_from_json
from bayes_metatensor.inference.posterior import Posterior
from bayes_metatensor.models.priors import Priors
from bayes_metatensor.prediction import PointEstimate, TaskStore
from bayes_metatensor.terms import term_from_json

from .container import Document
from .contents import Contents


def serialize_fit(contents: Contents) -> Document:
    """Convert a fit to plain JSON values and arrays."""
    store, parameters = contents.task_store, contents.parameters
    metadata = {
        "encoder": serialize_encoder(contents.encoder),
        # The fields of Priors and Roles are public arguments, so their names are stable.
        "priors": None if contents.priors is None else asdict(contents.priors),
        "frames": contents.origin.backend,
        "ids": label_to_json(store.known.ids),
        "repeat_rate": store.seen.rate,
    }
    groups: dict[str, Mapping[str, np.ndarray]] = {
        "tasks": {"levels": store.known.levels},
        "trained": _serialize_tasks(store.trained),
        "added": _serialize_tasks(store.added),
        "rows": {"fingerprint": store.seen.to_array(store.known.ids)},
    }
    if store.retained is not None:
        groups["retained"] = _serialize_tasks(store.retained)
    if isinstance(parameters, PointEstimate):
        metadata["info"] = {"method": parameters.method}
        groups["estimate"] = {"A1": parameters.A1, "A2": parameters.A2}
    else:
        metadata["info"] = parameters.info
        groups |= {
            "draws": parameters.draws,
            "traces": parameters.traces,
            "stats": parameters.stats,
            "checks": parameters.checks,
        }
    return Document(metadata, groups)


def deserialize_fit(document: Document) -> Contents:
    """Invert `serialize_fit`."""
    metadata, groups = document
    ids = [label_from_json(label) for label in metadata["ids"]]
    trained, added = _deserialize_tasks(groups["trained"]), _deserialize_tasks(groups["added"])
    count = added.count + np.pad(trained.count, (0, len(ids) - len(trained)))
    seen = SeenRows.from_array(metadata["repeat_rate"], groups["rows"]["fingerprint"], ids, count)
    retained = _deserialize_tasks(groups["retained"]) if "retained" in groups else None
    store = TaskStore(KnownTasks(ids, added.y, groups["tasks"]["levels"]), trained, added, seen, retained)
    priors = None if metadata["priors"] is None else Priors(**metadata["priors"])
    parameters: Posterior | PointEstimate
    if "estimate" in groups:
        parameters = PointEstimate(
            groups["estimate"]["A1"], groups["estimate"]["A2"], metadata["info"]["method"]
        )
    else:
        draws, traces, stats, checks = (dict(groups[name]) for name in ("draws", "traces", "stats", "checks"))
        parameters = Posterior(draws, traces, stats, checks, metadata["info"], Priors(**metadata["priors"]))
    encoder = deserialize_encoder(metadata["encoder"])
    return Contents(encoder, priors, parameters, store, FrameBackend(metadata["frames"]))


def serialize_encoder(encoder: Encoder) -> dict[str, Any]:
    """Convert an encoder to plain JSON values."""
    return {
        "roles": asdict(encoder.roles),
        "family": encoder.family.to_json(),
        "columns": [feature.to_json() for feature in encoder.encodings],
        "groupings": [grouping.to_json() for grouping in encoder.groupings],
        "terms": [term.to_json() for term in encoder.terms],
        "response_resolution": encoder.response_resolution,
    }


def deserialize_encoder(value: Mapping[str, Any]) -> Encoder:
    """Invert `serialize_encoder`."""
    return Encoder(
        Roles(**value["roles"]),
        family_from_json(value["family"]),
        tuple(map(Feature.from_json, value["columns"])),
        tuple(map(Grouping.from_json, value["groupings"])),
        tuple(map(term_from_json, value["terms"])),
        value["response_resolution"],
    )


def _serialize_tasks(tasks: TaskData) -> dict[str, np.ndarray]:
    return {
        "x": tasks.x,
        "r": tasks.r,
        "size": tasks.size,
        "count": tasks.count,
        "rss": tasks.rss,
        "y": tasks.y,
        "log_weight": tasks.log_weight,
        "keeps_rows": np.array(tasks.keeps_rows),
        **{f"row_{name}": values for name, values in tasks.row_data.items()},
    }


def _deserialize_tasks(arrays: Mapping[str, np.ndarray]) -> TaskData:
    return TaskData(
        x=arrays["x"],
        r=arrays["r"],
        size=arrays["size"],
        count=arrays["count"],
        rss=arrays["rss"],
        y=arrays["y"],
        log_weight=arrays["log_weight"],
        row_data={key.removeprefix("row_"): array for key, array in arrays.items() if key.startswith("row_")},
        keeps_rows=bool(arrays["keeps_rows"]),
    )
