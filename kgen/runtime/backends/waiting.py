"""Waits for a device: quick to notice that it is done, open to Ctrl-C, and never without a deadline."""

import math
import os
import time
from collections.abc import Callable

from kgen.errors import DeviceError
from kgen.interrupts import run_held_handlers
from kgen.runtime.backends.backend import Adapter

DEADLINE_SECONDS = 120.0
"""How long a GPU may go without finishing anything. Desktops reset a GPU after 2 s, so only servers get near it."""
PROBE_DEADLINE_SECONDS = 10.0
"""The deadline while a device is being opened, when it runs nothing but tiny shaders."""
_SOFTWARE_SLOWDOWN = 10
"""A driver that runs on the CPU gets this many times as long."""

_SPIN_SECONDS = {"discrete": 0.25, "cpu": 0.0}
"""How long a wait polls before it sleeps. Waking takes up to 0.5 ms, which is 0.2% of the longest poll.

Polling would starve a driver that runs on the CPU.
"""
_DEFAULT_SPIN_SECONDS = 0.002
"""The same for any other GPU. An integrated one shares its power with the CPU, so only the shortest waits poll."""

_NAP_SHARE = 1 / 16
_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 20e-6, 0.002
"""A wait that has stopped polling sleeps for that share of the time that it has taken so far, within these bounds."""


class DeviceTimeout(DeviceError):
    """A device finished nothing before the deadline. It may still do so, and can be waited for again."""


class Waiter:
    """Waits for one device. `progress` gives a number that grows whenever the device finishes a submission."""

    def __init__(self, adapter: Adapter, progress: Callable[[], int]) -> None:
        self._adapter, self._progress = adapter, progress
        self._spin_seconds = _SPIN_SECONDS.get(adapter.kind, _DEFAULT_SPIN_SECONDS)
        self.is_probing = True
        """The backend clears this once the device is open."""
        self.is_stuck = False
        """Whether the latest wait ended at its deadline."""

    def wait(self, is_done: Callable[[], bool], block: Callable[[], None] | None = None) -> None:
        """Returns once `is_done()`, and raises a DeviceTimeout if the device makes no progress for too long.

        `block` is the driver's own wait, if it has one that gives up within a fraction of a second.
        """
        start = last_progress = time.perf_counter()
        seen = self._progress()
        while not is_done():
            run_held_handlers()
            now = time.perf_counter()
            if now - start < self._spin_seconds:
                continue
            if (progress := self._progress()) != seen:
                seen, last_progress = progress, now
            self._check_deadline(now - last_progress)
            if block:
                block()
            else:
                time.sleep(min(max(_NAP_SHARE * (now - start), _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))
        self.is_stuck = False

    def _check_deadline(self, waited: float) -> None:
        deadline = _chosen_deadline()
        if deadline is None:
            deadline = PROBE_DEADLINE_SECONDS if self.is_probing else DEADLINE_SECONDS
            if self._adapter.kind == "cpu":
                deadline *= _SOFTWARE_SLOWDOWN
        if waited > deadline:
            self.is_stuck = True
            raise DeviceTimeout(
                f"{self._adapter.name} has finished nothing for {deadline:g} s",
                remedy="A kernel may loop for ever, or the driver may have hung. KGEN_TIMEOUT sets the deadline.",
            )


def _chosen_deadline() -> float | None:
    """Gives the seconds that KGEN_TIMEOUT names, if it is set."""
    if not (text := os.environ.get("KGEN_TIMEOUT")):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise DeviceError(f"KGEN_TIMEOUT is {text!r}", remedy='Give a positive number of seconds, or "inf".')
    return seconds
