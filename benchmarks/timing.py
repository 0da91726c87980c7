"""Times a call that does not wait for its work."""

import statistics
import time
from collections.abc import Callable

WAKING_SECONDS = 1.0
"""After a pause, an H200 runs at a fifth of its speed for up to half a second."""


def seconds(call: Callable[[], object], wait: Callable[[], object], warm_up: float = 0.5, batch: float = 0.03) -> float:
    """The median of five batches of calls, each with one wait at its end."""

    def each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    each(1)
    count, until = 2, time.perf_counter() + warm_up
    while True:
        count = min(max(int(batch / each(count)), 2), 2000)
        if time.perf_counter() > until:
            return statistics.median(each(count) for _ in range(5))
