"""An open backend, with what all devices on it share: the lock, the pool, the error flag and timed launches."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Sequence, Sized
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.errors import BoundsError, DeviceError, Error, ShaderRefused
from kgen.interrupts import run_held_handlers, uninterrupted
from kgen.ir.plan import Fault
from kgen.ir.reports import DETAILED, FLAG_WORDS, PRINT_COUNT
from kgen.ir.thread import Shader
from kgen.ir.types import round_up
from kgen.runtime.backends import flags
from kgen.runtime.backends.backend import BUFFER_GRAIN, WORD_BYTES, Backend, Bytes, Step
from kgen.runtime.backends.forks import RefusingLock
from kgen.runtime.backends.pool import Allocation, Pool
from kgen.source import Site, is_library_file

if TYPE_CHECKING:
    from kgen.runtime.backends.profiling import Profile

_FLAG_BYTES = round_up(FLAG_WORDS * WORD_BYTES, BUFFER_GRAIN)

profiles: ContextVar[tuple[Profile, ...]] = ContextVar("profiles", default=())
"""The profiles that are open in this thread."""


class DeviceContext:
    """One open adapter. Devices that differ only in their profile share it, and so share their memory.

    Whoever uses `backend` or `pool` holds `lock`. A shader that meets a bad index writes the number of that fault to
    `flag`, and the next read or wait raises it.
    """

    def __init__(self, backend: Backend, pool: type[Pool] = Pool) -> None:
        self.backend = backend
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self.pool = pool(backend)
        self.flag = backend.allocate(_FLAG_BYTES)
        backend.write(self.flag, np.zeros(_FLAG_BYTES, np.uint8))
        self.may_have_faulted = False
        """Whether a plan that can raise the flag has run since the last look at it."""
        self.has_replayed = False
        """Whether such a plan ran in a replay."""
        self.sites: dict[tuple[int, int, int], Site] = {}
        """The user's calls, since the last look, that ran a library kernel which can fault. `note_site` fills it."""
        self._faults: list[Fault] = []
        """The faults of all plans. A value of the flag is a place in this list, plus DETAILED."""
        self._bases: dict[tuple[Fault, ...], int] = {}
        self._unraised: Error | None = None
        """A fault that was taken from the flag, and that an interrupt then kept from being raised."""
        self._timed: list[tuple[Step, tuple[Profile, ...]]] = []
        _contexts.add(self)

    def build_all(self, shaders: Iterable[Shader], changing: Container[Shader] = ()) -> dict[Shader, Any]:
        """Builds many shaders, and leaves out any that is refused.

        Where the driver allows, they are built side by side, each as soon as `shaders` gives it. Those that are
        `changing` will be replayed with other buffers or scalars in each run.
        """
        build = functools.partial(self._try_build, changing=changing)
        with self.lock:
            if self.backend.builds_in_parallel and not (isinstance(shaders, Sized) and len(shaders) < 2):
                built = _build_on_threads(build, shaders)
            else:
                built = {shader: build(shader) for shader in dict.fromkeys(shaders)}
        return {shader: pipeline for shader, pipeline in built.items() if pipeline is not None}

    def _try_build(self, shader: Shader, changing: Container[Shader]) -> Any:
        try:
            pipeline = self.backend.build(shader)
            if shader in changing:
                self.backend.prepare_to_change(pipeline, shader)
        except ShaderRefused:
            return None
        return pipeline

    def fault_base(self, faults: Sequence[Fault]) -> int:
        """Gives the flag's value for the first of a plan's faults. Plans of one kernel share their numbers."""
        key = tuple(faults)
        with self.lock:
            if key not in self._bases:
                self._faults += key
                self._bases[key] = len(self._faults) - len(key) + DETAILED
            return self._bases[key]

    def launch(self, step: Step, arguments: Sequence[Any]) -> None:
        """Calls `Backend.launch` with `arguments`, and times the step if a profile is open."""
        if not (opened := profiles.get()):
            self.backend.launch(*arguments)
            return
        for profile in opened:
            profile._contexts.add(self)
        with uninterrupted():
            self.backend.launch_timed(*arguments)
            self._timed.append((step, opened))

    def report_times(self) -> None:
        """Waits for the timed launches, and gives each to the profiles that were open for it."""
        with self.lock, uninterrupted():
            self.backend.synchronize()
            times = self.backend.take_times()
            timed, self._timed = self._timed, []
            for (step, opened), start, end in zip(timed, times[::2], times[1::2], strict=True):
                names = step.kernel, step.dispatch.shader.name, step.dispatch.schedule, str(self.backend.adapter)
                for profile in opened:
                    profile._add(*names, start=start, seconds=end - start)

    def upload(self, data: Bytes) -> Allocation:
        """Copies bytes to a buffer from the pool."""
        with self.lock:
            allocation = self.pool.take(self.pool.shelf(data.size))
            if data.size:
                self.backend.write(allocation.handle, data)
        return allocation

    def read(self, allocation: Allocation, offset: int, out: Bytes) -> None:
        """Fills `out` from a buffer, and raises any fault that earlier launches met."""
        with self.lock:
            if out.size:
                self.backend.read(allocation.handle, offset, out)
            self.raise_fault()

    def synchronize(self) -> None:
        """Waits for all queued work, and raises any fault that it met."""
        with self.lock:
            self.backend.synchronize()
            self.raise_fault()

    def raise_fault(self) -> None:
        """Raises the fault in the flag, once, and shows what was printed. It waits only if a plan can have reported."""
        if self.may_have_faulted and not self._unraised:
            head = flags.read_head(self.backend, self.flag)
            if head[0] or head[PRINT_COUNT]:
                with uninterrupted():
                    self.backend.write(self.flag, np.zeros(head.nbytes, np.uint8))
                    self._unraised = self._error_of(*flags.first_fault(head, self._faults)) if head[0] else None
                    if head[PRINT_COUNT]:
                        flags.show_prints(self.backend, self.flag, int(head[PRINT_COUNT]), self._faults)
            self.sites, self.may_have_faulted, self.has_replayed = {}, False, False
        if self._unraised:
            error, self._unraised = self._unraised, None
            raise error

    def _error_of(self, number: int, record: bytes | None) -> Error:
        """Makes the error that a value of the flag stands for."""
        if not 0 <= number - DETAILED < len(self._faults):
            return DeviceError("the device's error flag holds a value that no kernel writes")
        fault = self._faults[number - DETAILED]
        fault = dataclasses.replace(fault, message=flags.message_of(fault, record))
        if is_in_library(fault):
            base = max(first for first in self._bases.values() if first <= number)
            sites = [site for (first, _, _), site in self.sites.items() if first == base]
            return _late_error(fault, sites, self.has_replayed)
        return flags.class_of(fault)(fault.message, fault.at, fault.remedy or None)


def is_in_library(fault: Fault) -> bool:
    """Whether a fault is a bad index in one of kgen's own kernels, whose line would tell the user nothing."""
    return fault.bounds and fault.at is not None and is_library_file(fault.at.file)


def _late_error(fault: Fault, sites: list[Site], has_replayed: bool) -> BoundsError:
    """Makes the error for a fault in the library, which points at the user's call.

    The flag tells the kernel but not the launch, so where several calls ran that kernel, all are listed.
    """
    names = [site.op or "a library kernel" for site in sites]
    if has_replayed:
        names.append("a captured function")
    sources = [source for site in sites if (source := site.source)]
    remedy, at = "Keep each index within its dimension.", None
    if len(names) == len(sources) == 1:
        at = sources[0]
    elif sources:
        remedy = "\n".join([f"{remedy} These calls may have held it:", *map(str, sources)])
    error = BoundsError(f"{' or '.join(dict.fromkeys(names)) or 'an op'}: {fault.message}", at, remedy)
    # The op that happens to read next must not take the blame.
    error.__dict__["_is_late"] = True
    return error


def _disable_contexts() -> None:
    for context in _contexts:
        context.lock = RefusingLock()


_contexts: weakref.WeakSet[DeviceContext] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_contexts)


def _build_on_threads(build: Callable[[Shader], Any], shaders: Iterable[Shader]) -> dict[Shader, Any]:
    """Builds on a pool of threads. None of them may outlive the device's lock, even if a signal ends the wait."""
    from concurrent.futures import ThreadPoolExecutor

    with uninterrupted():
        builders, pending, built = ThreadPoolExecutor(os.cpu_count(), "kgen-build"), {}, {}
        try:
            for shader in shaders:
                if shader not in pending:
                    pending[shader] = builders.submit(build, shader)
                run_held_handlers()
            for shader, future in pending.items():
                built[shader] = future.result()
                run_held_handlers()
            return built
        finally:
            builders.shutdown(cancel_futures=True)
