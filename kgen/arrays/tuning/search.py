"""Times the scheduler's candidates, best first, for as long as a budget lasts.

Each dispatch is timed by itself, so one trial tries the next candidate of every stage at once.
"""

from __future__ import annotations

import contextvars
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from kgen.arrays.autograd.history import no_grad
from kgen.arrays.tuning.trials import Trials
from kgen.compiler.pipeline import compile_plan
from kgen.compiler.scheduling.schedule import Schedule
from kgen.errors import Error
from kgen.ir.plan import Facts
from kgen.runtime.backends.profiling import duration
from kgen.runtime.device import Device
from kgen.runtime.launch.calls import GpuCall
from kgen.runtime.launch.runner import Executable
from kgen.runtime.launch.traces import Traced
from kgen.runtime.launch.tuning import records
from kgen.runtime.launch.tuning.choices import NamedChooser, names_of
from kgen.runtime.launch.tuning.progress import progress
from kgen.runtime.launch.tuning.records import Entry, Key, log
from kgen.runtime.layout import Layout

_LEAST_GAIN = 0.02
"""The share of the time that a winner must save. Less may be noise, and the default stays."""
_LEAST_SHARE = 0.03
"""A stage that takes less than this share of the call's time is not tuned."""
_UNTILED_SLOWDOWN = 200
"""How many times slower a product may be without tiles. Such a candidate is tried only if the budget can bear that."""
_RUNS_A_TRIAL = 5
"""A trial runs its plan at least twice for its results, and three times for its time."""


class Outcome(NamedTuple):
    """The result of a search: the entry for the tuning file, and the plan that won."""

    key: Key
    entry: Entry
    executable: Executable
    tried: int
    rejected: int
    """The trials that failed, or gave other results than the default."""


class ScheduleSearch:
    """A search for the fastest schedules of one call."""

    def __init__(
        self, traced: Traced, facts: Facts, device: Device, layouts: Mapping[str, Layout], args: Sequence[Any]
    ) -> None:
        self._traced, self._facts, self._device, self._layouts, self._args = traced, facts, device, layouts, args
        self._tried = self._rejected = 0

    def run(self, seconds: float) -> Outcome:
        """Searches for at most about `seconds`. It raises what the default plan raises."""
        # In a context of its own, no capture or profile of the caller's hears of the trials.
        with _progress_on_terminal():
            return contextvars.Context().run(no_grad()(self._search), time.perf_counter() + seconds)

    def run_and_remember(self, seconds: float) -> Executable | None:
        """Searches for a kernel that tunes itself, and stores the result.

        It gives None if the call fails, which the caller's own call then shows.
        """
        self._device.synchronize()  # A fault of earlier work is the caller's, and must not pass for a trial's.
        try:
            outcome = self.run(seconds)
        except Error:
            return None
        try:
            records.store(records.own_file(), outcome.key, outcome.entry)
        except OSError as error:
            log.warning("cannot write %s, so the next run will tune again: %s", records.own_file(), error.strerror)
        return outcome.executable

    def _call(self, choice: NamedChooser) -> GpuCall:
        """Compiles the call with these schedules."""
        assert self._device._target is not None
        plan = compile_plan(self._traced.function, self._facts, self._device._target, choice)
        return GpuCall(self._traced, Executable(plan, self._device), self._layouts)

    def _search(self, deadline: float) -> Outcome:
        """Times the default plan, and then the other candidates until the deadline."""
        name, choice, start = self._traced.function.name, NamedChooser(), time.perf_counter()
        log.info("tuning %s", name)
        self._trials = trials = Trials(self._traced, self._device, self._layouts, self._args)
        default = self._call(choice)
        self._expected = trials.answers(default)
        first, defaults = trials.times(default), names_of(default.executable.plan)
        # For each stage, the least time so far with the name of its schedule, and the names still to try.
        best = list(zip(first, defaults, strict=True))
        waiting = [
            _candidates(offered, taken, seconds, deadline) if seconds > _LEAST_SHARE * sum(first) else iter(())
            for offered, (seconds, taken) in zip(choice.offered, best, strict=True)
        ]
        trial_seconds = time.perf_counter() - start
        # The last trial must leave time to confirm the winner.
        while time.perf_counter() + 2 * trial_seconds < deadline:
            start, names = time.perf_counter(), [next(candidates, "") for candidates in waiting]
            if not any(names):
                break
            if found := self._try([new or old for new, (_, old) in zip(names, best, strict=True)]):
                call, times = found
                best = list(map(min, best, zip(times, names_of(call.executable.plan), strict=True)))
            trial_seconds = time.perf_counter() - start
            best_time, default_time = duration(sum(seconds for seconds, _ in best)), duration(sum(first))
            log.info("tuning %s: %d tried, best %s, default %s", name, self._tried, best_time, default_time)
        return self._confirm(default, first, [name for _, name in best])

    def _try(self, names: list[str]) -> tuple[GpuCall, list[float]] | None:
        """Gives the call with the named schedules, and the time of each stage. It is None if that fails or is wrong."""
        self._tried += 1
        try:
            call = self._call(NamedChooser(names))
            if self._trials.agree(self._trials.answers(call), self._expected):
                return call, self._trials.times(call)
            problem = "its results differ from the default's"
        except Error as error:
            problem = error.message
        self._device.synchronize()  # A lost device ends the search.
        log.debug("rejected %s for %s: %s", names, self._traced.function.name, problem)
        self._rejected += 1
        return None

    def _confirm(self, default: GpuCall, first: list[float], names: list[str]) -> Outcome:
        """Times the winner against the default once more, since the least of many noisy times flatters its plan."""
        tried, winner, seconds, default_seconds = self._tried, default, sum(first), sum(first)
        if names != names_of(default.executable.plan) and (found := self._try(names)):
            seconds = default_seconds = min(default_seconds, sum(self._trials.times(default)))
            if sum(found[1]) < (1 - _LEAST_GAIN) * default_seconds:
                winner, seconds = found[0], sum(found[1])
        key = records.key_of(self._traced.function, self._device, self._layouts)
        entry = Entry(names_of(winner.executable.plan), seconds, default_seconds)
        return Outcome(key, entry, winner.executable, tried, self._rejected)


def _candidates(offered: Sequence[Schedule], taken: str, seconds: float, deadline: float) -> Iterator[str]:
    """Yields the names of the schedules to try for one stage, whose default is `taken` and takes `seconds`.

    The last that is offered is left out, since it is slow on purpose.
    """
    is_tiled, seen = any(schedule.slab for schedule in offered if str(schedule) == taken), {taken}
    for schedule in offered[:-1]:
        untiled_end = time.perf_counter() + _UNTILED_SLOWDOWN * _RUNS_A_TRIAL * seconds
        is_too_slow = is_tiled and not schedule.slab and untiled_end > deadline
        if str(schedule) not in seen and not is_too_slow:
            seen.add(str(schedule))
            yield str(schedule)


@contextmanager
def _progress_on_terminal() -> Iterator[None]:
    """Shows progress on the terminal, unless the program has logging of its own."""
    with progress() if sys.stderr and not log.hasHandlers() else nullcontext():
        yield
