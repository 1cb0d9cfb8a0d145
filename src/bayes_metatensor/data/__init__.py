"""Frames to arrays and back: checks, encoding, scaling and task compression."""

from .encoder import Encoder
from .frames import FrameBackend
from .known import KnownTasks
from .labels import Label, label_from_json, label_to_json
from .repeats import SeenRows
from .roles import Roles
from .rows import EncodedRows
from .tasks import RowData, TaskData, compress_tasks, compute_canonical_order, take_rows

__all__ = [
    "EncodedRows",
    "Encoder",
    "FrameBackend",
    "KnownTasks",
    "Label",
    "Roles",
    "RowData",
    "SeenRows",
    "TaskData",
    "compress_tasks",
    "compute_canonical_order",
    "label_from_json",
    "label_to_json",
    "take_rows",
]
