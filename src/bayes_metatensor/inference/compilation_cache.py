"""Compiled code on disk, so that a new process neither traces nor compiles a sweep that has run before.

JAX's own persistent cache is a global setting, and still traces. An entry here holds machine code, array
shapes and the names of sites. It holds no data, which are arguments of the code.
"""

import hashlib
import os
import pickle
import platform
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled
from platformdirs import user_cache_path

MAX_CACHE_BYTES = 500_000_000


def get_cache_directory() -> Path | None:
    """The directory that ``BAYES_METATENSOR_CACHE`` names, by default the user's; None if it is ``off``."""
    setting = os.environ.get("BAYES_METATENSOR_CACHE", "")
    if setting.lower() == "off":
        return None
    return (Path(setting).expanduser() if setting else user_cache_path("bayes_metatensor")) / "compiled"


def load_or_compile(compile_function: Callable[[], Compiled], signature: str, device: Any) -> Compiled:
    """The result of ``compile_function()`` for ``device``, from the cache if it has an intact entry.

    ``signature`` must identify the function and its arguments' types. A fault of the cache costs only the
    compilation.
    """
    directory = get_cache_directory()
    # Code that JAX loads from its own cache serialises without its kernels, so that cache replaces this one.
    if directory is None or jax.config.jax_compilation_cache_dir or not _create_private_directory(directory):
        return compile_function()
    key = hashlib.sha256(f"{signature} {_describe_environment(device)}".encode()).hexdigest()
    path = directory / f"{key}.bin"
    with suppress(OSError, RuntimeError):
        content = path.read_bytes()
        if hashlib.sha256(key.encode() + content[32:]).digest() == content[:32]:
            # JAX loads LAPACK when it lowers a call to it. Without that, a cached call would crash.
            jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))
            code, in_tree, out_tree = pickle.loads(content[32:])
            compiled = deserialize_and_load(code, in_tree, out_tree, device.client, [device])
            with suppress(OSError):
                os.utime(path)
            return compiled
    compiled = compile_function()
    with suppress(OSError):
        content = pickle.dumps(serialize(compiled))
        with tempfile.NamedTemporaryFile(dir=directory, suffix=".bin", delete=False) as file:
            file.write(hashlib.sha256(key.encode() + content).digest() + content)
        os.replace(file.name, path)
        _evict_oldest_entries(directory)
    return compiled


def _create_private_directory(directory: Path) -> bool:
    """Whether it now exists and no other user can write to it. Loading an entry runs its code."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return False
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _evict_oldest_entries(directory: Path) -> None:
    entries, total = [(path.stat(), path) for path in directory.glob("*.bin")], 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def _describe_environment(device: Any) -> str:
    """All but the signature that the compiled code depends on."""
    settings = sorted((name, value) for name, value in os.environ.items() if name.startswith("XLA_"))
    # Of JAX's settings, these two are set for each call, and the device is described on its own.
    options = {
        name: value
        for name, value in jax.config.values.items()
        if name not in ("jax_enable_x64", "jax_default_device")
    }
    hardware = device.id, device.device_kind, device.client.platform_version, os.process_cpu_count()
    return repr((_describe_installation(), settings, options, hardware))


@cache
def _describe_installation() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [version(name) for name in ("jax", "jaxlib", "numpy", "numpyro", "scipy")]
    instruction_sets = np.show_config(mode="dicts").get("SIMD Extensions")
    return repr(
        (digest.hexdigest(), versions, platform.python_version(), platform.platform(), instruction_sets)
    )
