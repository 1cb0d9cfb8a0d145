"""Conversion of documents in earlier formats to the current one."""

from typing import Any

import numpy as np

from bayes_metatensor.data.features import Feature

from .container import Document


def migrate_document(document: Document) -> Document:
    """Convert a document of any released format to the current one."""
    return _migrate_format_1(document) if document.metadata["format"] == 1 else document


def _migrate_format_1(document: Document) -> Document:
    """Format 1 holds a Gaussian linear model: what format 2 adds gets the value that leaves it unchanged."""
    metadata, groups = dict(document.metadata), dict(document.groups)
    metadata |= {"format": 2, "encoder": _migrate_encoder(metadata["encoder"])}
    for name in ("trained", "added"):
        defaults = {"log_weight": np.zeros(len(groups[name]["y"])), "keeps_rows": np.array(False)}
        groups[name] = {**groups[name], **defaults}
    groups["tasks"] = {"levels": np.empty((len(metadata["ids"]), 0), int)}
    if "estimate" in groups:
        return Document(metadata | {"priors": None}, groups)

    info = metadata["info"]
    noise = "task" if info["structure"] == "full" else "shared"
    # The prior of format 1 gave outlier tasks the probability 0.001, where `NOISE_COMPONENTS` gives 0.03.
    metadata["info"] = info | {"noise": noise, "resolution": 0.0, "noise_floor": 0.0, "outlier_odds": 1 / 30}
    groups["draws"] = {**groups["draws"], "delta": np.zeros_like(groups["draws"]["tau"])}
    if _has_disabled_factors(document):
        priors = metadata["priors"]
        metadata["priors"] = priors | {"factors": priors["factors"] / 1000, "gated": False}
    return Document(metadata, groups)


def _migrate_encoder(encoder: dict[str, Any]) -> dict[str, Any]:
    response = encoder["response"]
    features, task_features = (
        [feature | {"time_kind": None} for feature in encoder[key]] for key in ("features", "task_features")
    )
    return {
        "roles": {
            "response": response["name"],
            "task": encoder["task"],
            "features": [feature["name"] for feature in features],
            "task_features": [feature["name"] for feature in task_features],
            "family": "gaussian",
            "time": False,
        },
        "family": {"name": "gaussian", "center": response["center"][0], "scale": response["scale"]},
        "columns": features + task_features,
        "groupings": [],
        "terms": [
            {"kind": "linear", "column": feature["name"], "names": list(Feature.from_json(feature).names)}
            for feature in features
        ],
        "response_resolution": 0.0,
    }


def _has_disabled_factors(document: Document) -> bool:
    """Whether a format 1 fit sampled with ``factors / 1000`` and no gates, which its priors do not record.

    That happened with under 12 rows a feature, unless a rank was given. The file does not say whether one
    was, but the size of the draws of ``A1`` does.
    """
    metadata, groups = document
    info, loadings = metadata["info"], groups["draws"]["A1"]
    return bool(
        (info["structure"], info["rank"], info["gated"]) == ("full", 1, False)
        and groups["trained"]["count"].sum() < 12 * loadings.shape[-2]
        and np.median(np.linalg.norm(loadings, axis=-2)) < metadata["priors"]["factors"] / 1000**0.5
    )
