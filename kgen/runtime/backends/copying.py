"""Copies between NumPy arrays and mapped device memory, on several threads when there is much to copy."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from kgen.interrupts import uninterrupted
from kgen.ir.types import divide_up
from kgen.runtime.backends.backend import Bytes

BYTES_PER_THREAD = 2 << 20
"""The least that is worth handing to another thread."""
_MOST_THREADS = 8
"""This many threads fill the bus, so more gain nothing."""
_PAGE_BYTES = 4096


class Copier:
    """A pool of threads that copy. One core cannot keep up with the bus, least of all on a fresh array's pages."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = min(cores or 1, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "kgen-copy")

    def copy(self, target: Bytes, source: Bytes) -> None:
        threads = min(self._threads, source.size // BYTES_PER_THREAD)
        if threads < 2:
            target[:] = source
            return
        step = divide_up(source.size, threads * _PAGE_BYTES) * _PAGE_BYTES
        parts = [(target[n : n + step], source[n : n + step]) for n in range(0, source.size, step)]
        jobs = []
        with uninterrupted():  # No thread may still be copying when the memory is next used.
            with suppress(RuntimeError):  # No thread starts while Python shuts down.
                while len(parts) > 1:
                    jobs.append(self._pool.submit(np.copyto, *parts[-1]))
                    parts.pop()
            for part in parts:
                np.copyto(*part)
            for job in jobs:
                job.result()

    def close(self) -> None:
        self._pool.shutdown()
