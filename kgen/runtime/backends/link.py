"""An open backend, with the state that all devices on it share: the lock, the pool and the error flag."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.errors import BoundsError, DeviceError
from kgen.interrupts import uninterrupted
from kgen.ir.plan import Fault
from kgen.runtime.backends.backend import Backend, Bytes, Step
from kgen.runtime.backends.forks import RefusingLock
from kgen.runtime.backends.memory import Allocation, Pool
from kgen.source import Site, is_library_file

if TYPE_CHECKING:
    from kgen.runtime.backends.profiling import Profile

profiles: ContextVar[tuple[Profile, ...]] = ContextVar("profiles", default=())
"""Those that are open."""


class Link:
    def __init__(self, backend: Backend, pool: type[Pool] = Pool) -> None:
        self.backend = backend
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self.pool = pool(backend)
        self.may_have_faulted = self.has_replayed = False
        self.sites: dict[tuple[int, int, int], Site] = {}
        """The calls since the last look at the flag that ran a library kernel with guards, by its first fault."""
        self._timed: list[tuple[Step, tuple[Profile, ...]]] = []
        self._faults: list[Fault] = []
        self._bases: dict[tuple[Fault, ...], int] = {}
        self.flag = backend.allocate(16)
        backend.write(self.flag, np.zeros(16, np.uint8))
        _links.add(self)

    def fault_base(self, faults: Sequence[Fault]) -> int:
        """The flag's value for the first of a plan's faults. Plans of one kernel share their numbers."""
        key = tuple(faults)
        with self.lock:
            if key not in self._bases:
                self._faults += key
                self._bases[key] = len(self._faults) - len(key) + 1
            return self._bases[key]

    def launch(self, step: Step, arguments: Sequence[Any]) -> None:
        """`Backend.launch`, timed if a profile is open."""
        if not (opened := profiles.get()):
            self.backend.launch(*arguments)
            return
        for profile in opened:
            profile._links.add(self)
        with uninterrupted():
            self.backend.launch_timed(*arguments)
            self._timed.append((step, opened))

    def report_times(self) -> None:
        """Waits for the timed launches, and gives each to the profiles that were open for it."""
        adapter = self.backend.adapter
        with self.lock:
            self.backend.synchronize()
            with uninterrupted():
                timed, self._timed = self._timed, []
                times = self.backend.take_times()
        for (step, opened), start, end in zip(timed, times[::2], times[1::2], strict=True):
            names = step.kernel, step.dispatch.shader.name, step.dispatch.schedule, str(adapter)
            for profile in opened:
                profile._add(*names, start=start, seconds=end - start)

    def upload(self, data: Bytes) -> Allocation:
        with self.lock:
            allocation = self.pool.take(self.pool.shelf(data.size))
            if data.size:
                self.backend.write(allocation.handle, data)
        return allocation

    def read(self, allocation: Allocation, offset: int, out: Bytes) -> None:
        with self.lock:
            if out.size:
                self.backend.read(allocation.handle, offset, out)
            self.raise_fault()

    def synchronize(self) -> None:
        with self.lock:
            self.backend.synchronize()
            self.raise_fault()

    def raise_fault(self) -> None:
        """Waits for the device, but only if a plan that can raise the flag has run since the last look."""
        if not self.may_have_faulted:
            return
        word = np.zeros(1, np.uint32)
        self.backend.read(self.flag, 0, word.view(np.uint8))
        if word[0]:
            self.backend.write(self.flag, np.zeros(4, np.uint8))
        sites, self.sites, has_replayed = self.sites, {}, self.has_replayed
        self.may_have_faulted = self.has_replayed = False
        if word[0] > len(self._faults):
            raise DeviceError("the device's error flag holds a value that no kernel writes")
        if word[0]:
            fault = self._faults[word[0] - 1]
            if is_in_library(fault):
                base = max(first for first in self._bases.values() if first <= word[0])
                raise _late_error(fault, [site for key, site in sites.items() if key[0] == base], has_replayed)
            raise (BoundsError if fault.bounds else DeviceError)(fault.message, fault.at, fault.remedy)


def is_in_library(fault: Fault) -> bool:
    """Whether it is a bad index whose own line would tell the user nothing."""
    return fault.bounds and fault.at is not None and is_library_file(fault.at.file)


def _late_error(fault: Fault, sites: list[Site], has_replayed: bool) -> BoundsError:
    """The flag tells the kernel but not the launch, so where several calls ran that kernel, all are listed."""
    names = [site.op or "a library kernel" for site in sites] + ["a captured function"] * has_replayed
    sources = [source for site in sites if (source := site.source)]
    remedy, at = "Keep each index within its dimension.", sources[0] if len(names) == len(sources) == 1 else None
    if sources and not at:
        remedy = "\n".join([f"{remedy} These calls may have held it:", *map(str, sources)])
    error = BoundsError(f"{' or '.join(dict.fromkeys(names)) or 'an op'}: {fault.message}", at, remedy)
    # The op that happens to read next must not take the blame.
    error.__dict__["_is_late"] = True
    return error


def _disable_links() -> None:
    for link in _links:
        link.lock = RefusingLock()


_links: weakref.WeakSet[Link] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_links)
