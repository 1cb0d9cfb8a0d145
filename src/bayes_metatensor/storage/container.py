"""The file: JSON metadata and groups of arrays in netCDF-4, followed by a digest of all of it."""

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

type Location = str | os.PathLike | IO[bytes]

FORMAT = 2
METADATA_ATTRIBUTE = "bayes_metatensor"
DIGEST_MARKER = b"\nbayes_metatensor sha256 "


class Document(NamedTuple):
    """A file's content: plain JSON values, and arrays by group and name."""

    metadata: dict[str, Any]
    groups: dict[str, Mapping[str, np.ndarray]]


def write_document(document: Document, path: Location) -> None:
    """Write ``document`` to a binary file object, or atomically to a path."""
    if isinstance(path, str | os.PathLike):
        _replace_file(path, _encode_document(document))
        return
    _require_binary_stream(path, "write")
    content = _encode_document(document)
    if path.write(content) not in (None, len(content)):
        raise OSError(f"Cannot save to path={path!r}: it accepted only part of {len(content):,} bytes.")
    path.flush()


def read_document[T](path: Location, parse: Callable[[Document], T]) -> T:
    """Read, verify and ``parse`` a document. Any fault in its content raises a ValueError."""
    if isinstance(path, str | os.PathLike):
        path = os.fspath(path)
        content = Path(path).expanduser().read_bytes()
    else:
        _require_binary_stream(path, "read")
        content = path.read()
    try:
        document = _decode_document(content)
        if document.metadata["format"] <= FORMAT:
            return parse(document)
    except (OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"path={path!r} is not a saved bayes_metatensor fit, or it is truncated or damaged ({error}). "
            "Copy it again, or write it again with Fit.save."
        ) from error
    raise ValueError(
        f"path={path!r} is in format {document.metadata['format']}, and this version of bayes_metatensor "
        f"reads formats up to {FORMAT}. Upgrade the package."
    )


def _require_binary_stream(path: object, method: str) -> None:
    if isinstance(path, io.TextIOBase) or not hasattr(path, method):
        raise TypeError(f"path must be a path or a file object in binary mode, not {type(path).__name__}.")


def _encode_document(document: Document) -> bytes:
    import h5netcdf

    # In memory, because HDF5 crashes the process when a write fails under it.
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs[METADATA_ATTRIBUTE] = json.dumps({"format": FORMAT} | document.metadata)
        for name, arrays in document.groups.items():
            leading_axes = ("chain", "draw") if name in ("draws", "traces", "stats") else ()
            _write_group(file.create_group(name), arrays, leading_axes)
    # HDF5 ignores bytes past its own end, so the digest is verified before HDF5 parses anything.
    digest = hashlib.sha256(buffer.getbuffer()).hexdigest().encode()
    buffer.seek(0, io.SEEK_END)
    buffer.write(DIGEST_MARKER + digest)
    return buffer.getvalue()


def _decode_document(content: bytes) -> Document:
    import h5netcdf

    body = memoryview(content)[: -len(DIGEST_MARKER) - 64]
    has_digest = content.startswith(DIGEST_MARKER, len(body))
    if has_digest and hashlib.sha256(body).hexdigest().encode() != content[-64:]:
        raise ValueError("its SHA-256 digest does not match its content")
    with h5netcdf.File(io.BytesIO(content), "r") as file:
        metadata = json.loads(file.attrs[METADATA_ATTRIBUTE])
        if metadata["format"] == FORMAT and not has_digest:
            raise ValueError("its digest is missing")
        return Document(metadata, {name: _read_group(group) for name, group in file.groups.items()})


def _replace_file(path: str | os.PathLike, content: bytes) -> None:
    """Write a temporary file beside ``path``, sync it, rename it and sync the directory."""
    target, prefix = Path(path).expanduser().resolve(), f"Cannot save to path={os.fspath(path)!r}"
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{prefix}: parent directory {str(Path(path).parent)!r} does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"{prefix}: it exists and is not a regular file.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as directory:
        temporary = Path(directory, "fit.nc")
        with temporary.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    if os.name == "posix":  # Windows cannot open a directory.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write_group(group: Any, arrays: Mapping[str, np.ndarray], leading_axes: tuple[str, ...]) -> None:
    for name, array in arrays.items():
        array = np.asarray(array)
        axes = (*leading_axes, *(f"{name}_dim_{i}" for i in range(array.ndim - len(leading_axes))))
        sizes = dict(zip(axes, array.shape, strict=True))
        group.dimensions.update({axis: size for axis, size in sizes.items() if axis not in group.dimensions})
        stored = array.astype(np.int8) if array.dtype == bool else array  # netCDF has no booleans.
        variable = group.create_variable(name, axes, data=stored)
        if array.dtype == bool:
            variable.attrs["dtype"] = "bool"


def _read_group(group: Any) -> dict[str, np.ndarray]:
    return {
        name: np.asarray(variable[...], bool if "dtype" in variable.attrs else None)
        for name, variable in group.variables.items()
    }
