"""Advance several chains: on threads, or together on an accelerator or a mesh of devices."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled
from jaxtyping import Array
from tqdm.auto import tqdm

from bayes_metatensor.inference.blocks.base import StepCounts
from bayes_metatensor.inference.compilation_cache import load_or_compile
from bayes_metatensor.inference.hardware import get_default_device, is_on_cpu

BUFFER_SIZE = 32  # The most draws that one compiled call returns.

_compilation_lock = threading.Lock()  # Concurrent fits of one shape compile once.


class Kernel(NamedTuple):
    """A sampler as two pure functions.

    ``step(state, data, key)`` gives the next state, and step counts by name. ``observe(state, data)`` gives
    the arrays to keep of a draw, by name, and one array (task, quantity) of which only moments are kept.
    ``cache_key`` identifies the functions in the cache on disk. It is None if they close over data.
    """

    step: Callable[[Any, Any, Array], tuple[Any, dict[str, StepCounts]]]
    observe: Callable[[Any, Any], tuple[dict[str, Array], Array]]
    cache_key: str | None = None


class DrawBatch(NamedTuple):
    """Flattened draws (chain, draw, value); and each chain's moments and step counts over all the steps."""

    draws: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    counts: dict[str, StepCounts]


class Chains:
    """Independent chains, each with a stream of random numbers that the scheduling does not affect.

    Parameters
    ----------
    steps_per_call
        About the most steps to take in one compiled call, which cannot be interrupted.
    """

    def __init__(
        self,
        kernel: Kernel,
        data: Any,
        states: list[Any],
        seeds: np.ndarray,
        steps_per_call: int,
        progress_bar: tqdm,
        mesh: Mesh | None,
    ) -> None:
        self.kernel, self.data, self.states, self.seeds = kernel, data, states, seeds
        self.steps_per_call, self.progress_bar, self.step_count = steps_per_call, progress_bar, 0
        self._is_vectorized = mesh is not None or not is_on_cpu()
        state, seed = (_stack_trees(states), seeds) if self._is_vectorized else (states[0], seeds[0])
        leaves, structure = jax.tree.flatten((jax.tree.map(np.asarray, state), seed, data, 0, 0, 0))
        types = tuple(
            jax.ShapeDtypeStruct(
                np.shape(a), jnp.result_type(a), sharding=mesh and getattr(a, "sharding", None)
            )
            for a in leaves
        )
        with _compilation_lock:
            self._advance = compile_kernel(kernel, structure, types, mesh or get_default_device())
        self._device, self._lock = jax.config.jax_default_device, threading.Lock()

    def run(self, draw_count: int, thin: int = 1) -> DrawBatch:
        """Take ``draw_count * thin`` steps of each chain."""
        stop = threading.Event()
        run_chain = partial(self._run_chain, draw_count=draw_count, thin=thin, stop=stop)
        if self._is_vectorized:
            state, batch = run_chain(_stack_trees(self.states), self.seeds)
            self.states = [jax.tree.map(lambda a, i=i: a[i], state) for i in range(len(self.seeds))]
        else:
            pool = ThreadPoolExecutor(min(len(self.seeds), os.process_cpu_count() or 1))
            try:
                futures = [
                    pool.submit(run_chain, *chain) for chain in zip(self.states, self.seeds, strict=True)
                ]
                while wait(futures, timeout=0.1).not_done:  # An unbounded wait can miss Ctrl-C.
                    pass
                states, batches = zip(*(future.result() for future in futures), strict=True)
            finally:
                stop.set()
                pool.shutdown(wait=False, cancel_futures=True)
            self.states, batch = list(states), _stack_trees(batches)
        self.step_count += draw_count * thin
        return batch

    def extend_progress_bar(self, step_count: int) -> None:
        """Set the bar's total to the steps so far plus ``step_count`` more of each chain."""
        bar = self.progress_bar
        bar.total = (self.step_count + step_count) * len(self.seeds)
        if hasattr(bar, "container"):  # A notebook's widget has its own maximum.
            bar.container.children[1].max = bar.total

    def _run_chain(
        self, state: Any, seed: np.ndarray, draw_count: int, thin: int, stop: threading.Event
    ) -> tuple[Any, DrawBatch]:
        buffers, sums = [], None
        draws_per_call = min(max(self.steps_per_call // thin, 1), BUFFER_SIZE)
        with jax.enable_x64(True), jax.default_device(self._device):  # Settings belong to the thread.
            for first in range(0, draw_count, draws_per_call):
                if stop.is_set():
                    raise InterruptedError
                count = min(draws_per_call, draw_count - first)
                state, *result = self._advance(
                    state, seed, self.data, self.step_count + first * thin, count, thin
                )
                buffer, new_sums = jax.device_get(result)
                buffers.append(buffer[..., :count, :])
                sums = new_sums if sums is None else jax.tree.map(np.add, sums, new_sums)
                with self._lock:
                    self.progress_bar.update(count * thin * (len(self.seeds) if self._is_vectorized else 1))
            state = jax.device_get(state)
        assert sums is not None
        total, squares, counts = sums
        mean = total / (draw_count * thin)
        moments = np.array(
            [mean, squares / (draw_count * thin) - mean**2], np.float32
        )  # Many are held at once.
        return state, DrawBatch(np.concatenate(buffers, axis=-2), moments[0], moments[1], counts)

    def unflatten_draws(self, draws: np.ndarray) -> dict[str, np.ndarray]:
        """Flattened draws by name."""
        shapes = jax.eval_shape(self.kernel.observe, self.states[0], self.data)[0]
        parts = np.split(draws, np.cumsum([value.size for value in shapes.values()])[:-1], axis=2)
        return {
            name: part.reshape(*draws.shape[:2], *value.shape).astype(value.dtype, copy=False)
            for (name, value), part in zip(shapes.items(), parts, strict=True)
        }


def _stack_trees(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@lru_cache(maxsize=16)
def compile_kernel(kernel: Kernel, structure: Any, types: tuple[Any, ...], target: Any) -> Compiled:
    """`_create_advance_function` for arguments of these types, on ``target``: a device or a mesh."""
    mesh = target if isinstance(target, Mesh) else None
    function = _create_advance_function(kernel, mesh is not None or not is_on_cpu(), mesh)

    def compile_function() -> Compiled:
        return function.lower(*structure.unflatten(types)).compile()

    if mesh is not None or kernel.cache_key is None:
        return compile_function()
    return load_or_compile(compile_function, repr((kernel.cache_key, structure, types)), target)


def _create_advance_function(kernel: Kernel, is_vectorized: bool, mesh: Mesh | None) -> Any:
    """A function that takes ``count * thin`` steps, and returns the state, the draws and the sums."""
    step = jax.jit(kernel.step, inline=True)  # Its shapes are needed first, and it is traced only once.

    def observe_flat(state: Any, data: Any) -> tuple[Array, Array]:
        kept, streamed = kernel.observe(state, data)
        return jnp.concatenate([jnp.ravel(value) for value in jax.tree.leaves(kept)]), streamed

    def advance_chain(state: Any, seed: Array, data: Any, first: Array, count: Array, thin: Array) -> Any:
        def take_step(i: Any, state: Any) -> tuple[Any, Array, Any]:
            # A counter-based generator needs only a distinct key for each step.
            key = jax.random.wrap_key_data(seed + jnp.array([0, first + i], jnp.uint32), impl="threefry2x32")
            state, counts = step(state, data, key)
            kept, streamed = observe_flat(state, data)
            return state, kept, (streamed, streamed**2, counts)

        def accumulate_step(i: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, kept, summands = take_step(i, carry[0])
            return state, carry[1].at[i // thin].set(kept), jax.tree.map(jnp.add, carry[2], summands)

        _, kept, summands = jax.eval_shape(take_step, 0, state)
        start = state, jnp.zeros((BUFFER_SIZE, kept.size)), jax.tree.map(jnp.zeros_like, summands)
        return lax.fori_loop(0, count * thin, accumulate_step, start)

    # On a CPU, higher optimisation levels give no faster a sweep. On a GPU, tuning costs more than it saves.
    options = {"xla_gpu_autotune_level": 0} if is_vectorized else {"xla_backend_optimization_level": 1}
    function = jax.vmap(advance_chain, (0, 0, None, None, None, None)) if is_vectorized else advance_chain
    return jax.jit(
        function, out_shardings=mesh and NamedSharding(mesh, PartitionSpec()), compiler_options=options
    )
