"""Buffers, and the bind groups that launches reach them through."""

from typing import Any

from kgen.interrupts import uninterrupted
from kgen.runtime.backends.backend import BUFFER_GRAIN
from kgen.runtime.backends.webgpu.device import WgpuDevice
from kgen.runtime.backends.webgpu.native import ffi, lib

GroupKey = tuple[Any, ...]
"""A layout, the starts of the bindings or None, and then their buffers."""

_MOST_GROUPS = 8192
"""Bind groups that are kept. That is several for each launch of a large model."""


class WgpuBuffer:
    """A storage buffer, with the keys of the bind groups that hold it."""

    __slots__ = ("groups", "handle", "size")

    def __init__(self, handle: Any, size: int) -> None:
        self.handle, self.size = handle, size
        self.groups: set[GroupKey] = set()


class BindGroups(dict[GroupKey, Any]):
    """A cache of bind groups, which makes each when it is first asked for. That costs several launches."""

    def __init__(self, device: WgpuDevice, uniform_buffer: Any, max_binding_bytes: int) -> None:
        self._device, self._uniform_buffer = device, uniform_buffer
        self._longest = max_binding_bytes // BUFFER_GRAIN * BUFFER_GRAIN

    def __missing__(self, key: GroupKey) -> Any:
        layout, starts, *buffers = key
        entries = [
            {"binding": n, "buffer": buffer.handle, "offset": start, "size": min(buffer.size - start, self._longest)}
            for n, (buffer, start) in enumerate(zip(buffers, starts or [0] * len(buffers), strict=True))
        ]
        if layout.uniform_bytes:
            entries.append({"binding": len(entries), "buffer": self._uniform_buffer, "size": layout.uniform_bytes})
        native = ffi.new("WGPUBindGroupEntry[]", entries)
        fields = {"layout": layout.group, "entryCount": len(entries), "entries": native}
        with uninterrupted():
            self._device.check("bind buffers")
            if len(self) >= _MOST_GROUPS:
                self._drop(next(iter(self)))
            group = lib.wgpuDeviceCreateBindGroup(self._device.handle, ffi.new("WGPUBindGroupDescriptor *", fields))
            self._device.check("bind buffers")
            self[key] = group
            for buffer in buffers:
                buffer.groups.add(key)
        return group

    def forget(self, buffer: WgpuBuffer) -> None:
        """Releases the groups that hold a buffer, which would keep it alive. The caller holds interrupts back."""
        for key in list(buffer.groups):
            self._drop(key)

    def _drop(self, key: GroupKey) -> None:
        _, _, *buffers = key
        for buffer in buffers:
            buffer.groups.discard(key)
        lib.wgpuBindGroupRelease(self.pop(key))

    def close(self) -> None:
        for key in list(self):
            self._drop(key)
