"""Select the device that runs the chains, and copy arrays to it."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

MIN_GPU_SIZE = 500_000  # Numbers in the compressed rows. With fewer, a CPU is done before a GPU has compiled.

_get_first_pid = cache(os.getpid)  # A forked child inherits the cached value, but not JAX's threads.


def is_on_cpu() -> bool:
    """Whether JAX's default device is a CPU. JAX traces again when that device changes."""
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def get_default_device() -> Any:
    """This thread's default device."""
    device = jax.config.jax_default_device
    return device if hasattr(device, "platform") else jax.local_devices(backend=device)[0]


def select_device(size: int, devices: Sequence[Any] | None = None) -> AbstractContextManager:
    """Set this thread's default device for work on ``size`` numbers, unless the user has set one.

    ``devices``, if given, decide its platform.

    Raises
    ------
    RuntimeError
        In a process that was forked after its parent ran JAX through this function, where JAX would hang.
    """
    if _get_first_pid() != os.getpid():
        raise RuntimeError(
            f"This process was forked from process {_get_first_pid()} after that one had run JAX, and JAX "
            "deadlocks in a forked child. Start workers with multiprocessing.get_context('spawn') or "
            "'forkserver', or use threads. Point fits, adapt and predict need no JAX and work here."
        )
    device = jax.config.jax_default_device
    if devices is not None:
        device = jax.local_devices(backend=devices[0].platform)[0]
    elif device is None and size < MIN_GPU_SIZE and "cpu" in (jax.config.jax_platforms or "cpu"):
        device = "cpu"
    return jax.default_device(device)


def create_task_mesh(devices: Sequence[Any] | None) -> Mesh | None:
    return None if devices is None else Mesh(np.array(devices), ("task",), axis_types=(AxisType.Auto,))


def put_on_device(value: Any, mesh: Mesh | None, task_axis: int | None = None) -> Any:
    """Copy arrays to the default device, or to a mesh, either replicated or sharded along ``task_axis``."""

    def put_array(array: np.ndarray) -> Array:
        axes = [] if task_axis is None else [None] * (task_axis % array.ndim) + ["task"]
        return jax.device_put(np.array(array, order="C"), mesh and NamedSharding(mesh, PartitionSpec(*axes)))

    return jax.tree.map(put_array, value)
