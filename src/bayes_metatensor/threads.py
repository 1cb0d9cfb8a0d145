"""Distribute work over threads, with BLAS limited to one thread meanwhile."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController
from tqdm import tqdm

MAX_THREAD_COUNT = 4  # Each thread holds a task's arrays, and a third of the work needs the GIL.

_lock, _worker = threading.Lock(), threading.local()
_limiter: Any = None
_holder_count = 0


@cache  # Finding the libraries takes as long as a prediction.
def _find_blas_libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """The BLAS libraries whose thread limit is process-wide, and those whose limit is per thread."""
    blas = ThreadpoolController().select(user_api="blas")
    return blas.select(threading_layer="pthreads"), blas.select(threading_layer=["openmp", "intel", "gnu"])


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Among overlapping calls, the last to exit restores a process-wide limit."""
    global _limiter, _holder_count
    process_wide, per_thread = _find_blas_libraries()
    with _lock:
        if not _holder_count:
            _limiter = process_wide.limit(limits=1)
            # threadpoolctl ignores other threads until the one that set a limit exits a context.
            with process_wide.limit():
                pass
        _holder_count += 1
    try:
        with per_thread.limit(limits=1):
            yield
    finally:
        with _lock:
            _holder_count -= 1
            if not _holder_count:
                with _limiter:  # Its exit restores the original limits.
                    pass


def raise_if_cancelled() -> None:
    """Stop a worker of `map_in_threads` whose caller was interrupted. Long loops call this."""
    if (event := getattr(_worker, "cancellation", None)) is not None and event.is_set():
        raise CancelledError


def map_in_threads[T](function: Callable[[int], T], count: int) -> list[T]:
    """Compute ``[function(i) for i in range(count)]``. After 3 seconds, a terminal shows the progress.

    BLAS rounds differently on several threads, so it is limited to one whatever the ``count``.
    """
    cancellation, chunk_size = threading.Event(), min(count // 64 + 1, 32)

    def run_chunk(start: int) -> list[T]:
        _worker.cancellation, results = cancellation, []
        with limit_blas_threads():
            for index in range(count)[start : start + chunk_size]:
                raise_if_cancelled()
                results.append(function(index))
        return results

    with limit_blas_threads():
        if count < 2 * MAX_THREAD_COUNT:  # Starting threads would take longer than it saves.
            return [function(index) for index in range(count)]
        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, MAX_THREAD_COUNT)) as pool:
            try:
                chunks = pool.map(run_chunk, range(0, count, chunk_size))
                results = (result for chunk in chunks for result in chunk)
                return list(tqdm(results, total=count, delay=3, leave=False, disable=None))
            finally:
                cancellation.set()
