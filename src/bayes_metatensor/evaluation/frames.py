"""The caller's rows as one frame that can be split into folds."""

from typing import Any

import pandas as pd

from bayes_metatensor.data import Encoder
from bayes_metatensor.data.frames import FrameReader
from bayes_metatensor.data.task_features import TaskSources


def build_canonical_frame(encoder: Encoder, rows: Any, tasks: Any) -> pd.DataFrame:
    """Gather every column that ``encoder`` reads, unscaled, so that any subset of rows declares every level.

    Tasks and levels are numbered in their canonical order, times are numbers, and a Bernoulli response is 0
    or 1.
    """
    roles, family, reader = encoder.roles, encoder.family, FrameReader(rows)
    task, ids = reader.column(roles.task).factorize()
    sources = TaskSources(reader, tasks, roles.task, task, ids)
    frame: dict[str, Any] = {
        name: sources.read_row_column(name).factorize()[0] for group in roles.group_columns for name in group
    }
    frame |= {name: reader.column(name).read_numbers() for name in roles.family_columns.values()}
    for feature in encoder.encodings:
        column = sources.read_row_column(feature.name)
        if feature.levels is None:
            frame[feature.name] = feature.read_numbers(column)
        else:
            frame[feature.name] = pd.Categorical(feature.find_levels(column), range(len(feature.levels)))
    response = reader.column(roles.response)
    if family.is_discrete:
        columns = {role: reader.column(name) for role, name in roles.family_columns.items()}
        frame[roles.response] = family.encode_response(response, family.encode_row_data(columns, len(task)))
    else:
        frame[roles.response] = response.read_numbers()
    return pd.DataFrame(frame | {roles.task: task})
