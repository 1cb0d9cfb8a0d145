"""Saved fits: what they contain, their schema, and the file that holds it."""

from .container import Location, read_document, write_document
from .contents import Contents, remove_tasks
from .migrations import migrate_document
from .schema import deserialize_fit, serialize_fit

__all__ = ["Contents", "Location", "read_fit", "remove_tasks", "write_fit"]


def write_fit(contents: Contents, path: Location) -> None:
    """Write a fit in the current format. If that fails, an earlier file at ``path`` is left whole."""
    write_document(serialize_fit(contents), path)


def read_fit(path: Location) -> Contents:
    """Read a fit of any released format, or raise a ValueError that says why the file is not one."""
    return read_document(path, lambda document: deserialize_fit(migrate_document(document)))
