"""The BLAS thread limit under overlapping calls, and cancellation."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info

from bayes_metatensor.threads import limit_blas_threads, map_in_threads, raise_if_cancelled


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_the_last_of_overlapping_threads_restores_the_blas_limit():
    expected = get_blas_thread_counts()
    if max(expected) == 1:
        pytest.skip("BLAS already has one thread.")
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first, second = limit_blas_threads(), limit_blas_threads()
        first_thread.submit(first.__enter__).result()
        second_thread.submit(second.__enter__).result()
        first_thread.submit(first.__exit__, None, None, None).result()
        assert second_thread.submit(get_blas_thread_counts).result() != expected
        second_thread.submit(second.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == expected


def test_an_interrupt_cancels_the_running_workers():
    deadline, call_count = time.monotonic() + 20, 0
    main_thread = threading.main_thread().ident

    def run_until_cancelled(index):
        nonlocal call_count
        call_count += 1
        if index == 0:
            time.sleep(0.1)
            signal.pthread_kill(main_thread, signal.SIGINT)
        while time.monotonic() < deadline:
            raise_if_cancelled()
            time.sleep(0.001)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    try:
        with pytest.raises(KeyboardInterrupt):
            map_in_threads(run_until_cancelled, 1000)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() < deadline - 15 and call_count <= 4
