"""A backend on a device that the application opened with the wgpu package, and goes on using."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from wgpu.backends.wgpu_native._api import error_handler

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.ir.thread import Shader
from kgen.runtime.backends.backend import BUFFER_GRAIN, Adapter, Bytes, Replay, Step
from kgen.runtime.backends.pool import Allocation
from kgen.runtime.backends.webgpu.backend import WebGpuBackend
from kgen.runtime.backends.webgpu.bindings import WgpuBuffer
from kgen.runtime.backends.webgpu.device import WgpuDevice
from kgen.runtime.backends.webgpu.instance import describe
from kgen.runtime.backends.webgpu.native import NULL, Usage, ffi, lib
from kgen.runtime.backends.webgpu.pipelines import Pipeline

_SLOT = "kgen"


class _AdoptedDevice(WgpuDevice):
    """The application's device. Its errors go to the wgpu package, which hands over those that `watched` asks for."""

    def __init__(self, owner: Any, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._owner = owner
        self.handle, self.queue = owner._internal, owner.queue._internal

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Takes the errors of the calls in a `with` block, which must be `uninterrupted`."""
        error_handler.capture(_SLOT)
        try:
            self.check("go on")
            yield
        finally:
            self._collect()

    def _collect(self) -> None:
        if error := error_handler.release(_SLOT):
            self.reports.errors.append((lib.WGPUErrorType_Validation, error[1]))

    def check(self, doing: str) -> None:
        self._collect()
        error_handler.capture(_SLOT)
        # The package stops its poller when the device is destroyed.
        if self._owner._poller is None:
            self.lose("the application destroyed it")
        super().check(doing)


class _Wrapped(WgpuBuffer):
    """One of the application's buffers. Its size is cut to a multiple of BUFFER_GRAIN, like that of any other."""

    __slots__ = ("allocation", "owner")

    def __init__(self, owner: Any, allocation: Allocation) -> None:
        super().__init__(owner._internal, owner.size // BUFFER_GRAIN * BUFFER_GRAIN)
        self.owner, self.allocation = owner, weakref.ref(allocation)


class AdoptedBackend(WebGpuBackend):
    """A backend on the application's device.

    It submits each launch at once, so that the application's own work on the queue is in the order of the calls.
    """

    _device: _AdoptedDevice
    builds_in_parallel = False

    def __init__(self, owner: Any) -> None:
        native = describe(0, owner.adapter._internal, owner._internal)
        name = f"{native.adapter.name} (the application's)"
        native = dataclasses.replace(native, adapter=dataclasses.replace(native.adapter, name=name))
        self._wrapped: dict[int, _Wrapped] = {}
        device = _AdoptedDevice(owner, native.adapter)
        with device.watched():
            super().__init__(native, device)

    def wrap(self, owner: Any) -> Allocation:
        """Gives the allocation of an application's buffer. Each has only one, so that overlaps are seen."""
        with uninterrupted():
            self._forget_unused()
            allocation = self._wrapped[id(owner)].allocation() if id(owner) in self._wrapped else None
            if allocation is None:
                allocation = Allocation(None)
                allocation.handle = self._wrapped[id(owner)] = _Wrapped(owner, allocation)
            return allocation

    def _forget_unused(self) -> None:
        for number, buffer in list(self._wrapped.items()):
            if buffer.allocation() is None:
                del self._wrapped[number]
                self._groups.forget(buffer)

    def _require_usable(self, buffer: _Wrapped, usage: int) -> None:
        """Refuses a buffer that is destroyed or mapped, which would end the process if it reached a submission.

        The only way to tell that one is destroyed is to bind it.
        """
        if buffer.owner.map_state != "unmapped":
            raise DeviceError("a wrapped buffer is mapped", remedy="Unmap it before kgen uses it.")
        if not buffer.owner.usage & usage:
            remedy = "Give it that usage, or read array.copy()."
            raise DeviceError("a wrapped buffer lacks the usage COPY_SRC, so it cannot be read back", remedy=remedy)
        entry = ffi.new("WGPUBindGroupEntry[]", [{"buffer": buffer.handle, "size": BUFFER_GRAIN}])
        fields = {"layout": self._pipelines.layout((False,), 0).group, "entryCount": 1, "entries": entry}
        group = lib.wgpuDeviceCreateBindGroup(self._device.handle, ffi.new("WGPUBindGroupDescriptor *", fields))
        if group != NULL:
            lib.wgpuBindGroupRelease(group)
        self._device.check("use a wrapped buffer")

    def allocate(self, size: int) -> WgpuBuffer:
        with uninterrupted(), self._device.watched():
            return super().allocate(size)

    def write(self, buffer: WgpuBuffer, data: Bytes) -> None:
        with uninterrupted(), self._device.watched():
            super().write(buffer, data)

    def read(self, buffer: WgpuBuffer, offset: int, out: Bytes) -> None:
        with uninterrupted(), self._device.watched():
            if isinstance(buffer, _Wrapped):
                self._require_usable(buffer, Usage.COPY_SRC)
            super().read(buffer, offset, out)

    def build(self, shader: Shader) -> Pipeline:
        with uninterrupted(), self._device.watched():
            return super().build(shader)

    def launch(
        self,
        pipeline: Any,
        buffers: Sequence[Any],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
        seconds: float = 0.0,
    ) -> None:
        with uninterrupted(), self._device.watched():
            for buffer in buffers:
                if isinstance(buffer, _Wrapped):
                    self._require_usable(buffer, Usage.STORAGE)
            super().launch(pipeline, buffers, starts, uniforms, x, y, seconds)
            self._queue.submit()

    def record(self, steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> Replay:
        return Replay(self.launch, steps, given, fixed)

    def flush(self) -> None:
        with uninterrupted(), self._device.watched():
            super().flush()

    def synchronize(self) -> None:
        with uninterrupted(), self._device.watched():
            self._forget_unused()
            super().synchronize()

    def close(self) -> None:
        """Waits for kgen's work. The device itself is the application's to close."""
        self.synchronize()
