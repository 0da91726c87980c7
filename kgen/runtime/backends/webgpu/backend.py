"""Records launches into one compute pass, and submits them in batches."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgen.errors import DeviceError
from kgen.interrupts import uninterrupted
from kgen.ir.emit import Emitter
from kgen.ir.thread import Buffer as ShaderBuffer
from kgen.ir.thread import Shader
from kgen.ir.types import i32
from kgen.runtime.backends.backend import Backend, Bytes, Replay, Step
from kgen.runtime.backends.webgpu.device import Device
from kgen.runtime.backends.webgpu.instance import NativeAdapter
from kgen.runtime.backends.webgpu.native import NULL, Usage, ffi, lib
from kgen.runtime.backends.webgpu.pipelines import Builder, Layout, Pipeline
from kgen.runtime.backends.webgpu.timestamps import Timestamps
from kgen.runtime.backends.webgpu.transfers import Transfers

_FIRST_BATCH, _LARGEST_BATCH = 2, 128
"""Launches in a submission. The first after a wait is short, so that the device starts early; then they double."""

_GROUPS_PER_LAUNCH = 4096
"""A launch counts once more for each so many workgroups, which keeps a submission short of the driver's watchdog."""

_FIRST_REPLAYED = 32
_MOST_IN_FLIGHT = 64
_MOST_BIND_GROUPS = 8192
_RING_BYTES = 64 << 10

_set_pipeline = lib.wgpuComputePassEncoderSetPipeline
_set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
_dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups

_GroupKey = tuple[Any, ...]
"""A layout, the starts of the bindings, then their buffers."""


class Buffer:
    __slots__ = ("groups", "handle", "size")

    def __init__(self, handle: Any, size: int) -> None:
        self.handle, self.size = handle, size
        self.groups: set[_GroupKey] = set()


class WebGpuBackend(Backend):
    def __init__(self, native: NativeAdapter, device: Device | None = None) -> None:
        self.adapter, self.target = native.adapter, native.target
        self._device = device or Device(native)
        self._builder, self._transfers = Builder(self._device), Transfers(self._device)
        self.has_timestamps = self._device.has_timestamps
        self._timestamps: Timestamps | None = None
        self._groups: dict[_GroupKey, Any] = {}
        self._encoder: Any = None
        self._pass: Any = None
        self._room, self._batch = 0, _FIRST_BATCH
        self._has_writes = False
        self._in_flight: deque[int] = deque()
        self.submissions = 0
        # One region serves every batch: the queue orders its upload after the batch before.
        self._ring = self._device.create_buffer(_RING_BYTES, Usage.UNIFORM | Usage.COPY_DST)
        self._uniforms = bytearray(_RING_BYTES)
        self._cursor, self._offset = 0, ffi.new("uint32_t[1]")
        self._alignment = max(native.limits.minUniformBufferOffsetAlignment, 16)
        if "subgroups" in self.target.features:
            width = self._subgroup_width()
            limits = dataclasses.replace(
                self.target.limits, subgroup_width=min(width, native.narrowest_subgroup or width)
            )
            self.target = dataclasses.replace(self.target, limits=limits)

    def allocate(self, size: int) -> Buffer:
        usage = Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST
        with uninterrupted():
            return Buffer(self._device.create_buffer(size, usage), size)

    def free(self, buffer: Buffer) -> None:
        with uninterrupted():
            for key in list(buffer.groups):
                self._drop_group(key)
            lib.wgpuBufferRelease(buffer.handle)

    def write(self, buffer: Buffer, data: Bytes) -> None:
        self._submit()
        self._has_writes = True
        self._transfers.write(buffer.handle, data)
        self._room -= 1
        if self._room < -_LARGEST_BATCH:
            # wgpu holds a staging buffer for each small write until the next submission.
            self.flush()

    def read(self, buffer: Buffer, offset: int, out: Bytes) -> None:
        self._submit()
        self._transfers.read(buffer.handle, offset, out)
        self._went_idle()

    def build(self, shader: Shader) -> Pipeline:
        # wgpu does not enforce this limit, and some drivers then compute wrong results.
        if shader.shared_bytes > (most := self.target.limits.shared_bytes):
            raise DeviceError(
                f"{shader.name} takes {shader.shared_bytes} bytes of shared memory, and the limit is {most}"
            )
        with uninterrupted():
            return self._builder.build(shader)

    def launch(
        self, pipeline: Any, buffers: Sequence[Any], starts: Sequence[int] | None, uniforms: bytes, x: int, y: int
    ) -> None:
        # Ctrl-C may strike between any two lines; each launch sets all its state, so a half-made one is harmless.
        layout = pipeline.layout
        key = (layout, starts and tuple(starts), *buffers)
        group = self._groups.get(key) or self._make_group(key)
        if self._pass is None or self._cursor + layout.uniform_bytes > _RING_BYTES:
            self._begin()
        encoder = self._pass
        _set_pipeline(encoder, pipeline.handle)
        if uniforms:
            self._offset[0] = cursor = self._cursor
            self._uniforms[cursor : cursor + len(uniforms)] = uniforms
            self._cursor = cursor + layout.uniform_bytes + -layout.uniform_bytes % self._alignment
            _set_bind_group(encoder, 0, group, 1, self._offset)
        else:
            _set_bind_group(encoder, 0, group, 0, NULL)
        _dispatch(encoder, x, y, 1)
        self._room -= 1 + x * y // _GROUPS_PER_LAUNCH
        if self._room <= 0:
            self._submit()

    def launch_timed(self, *arguments: Any) -> None:
        if not self.has_timestamps:
            super().launch_timed(*arguments)
            return
        self._submit()
        self._timestamps = self._timestamps or Timestamps(self._device, self._transfers.read)
        self._begin(self._timestamps.next_pass())
        self.launch(*arguments)
        self._submit()

    def take_times(self) -> list[float]:
        return self._timestamps.take() if self._timestamps else super().take_times()

    def record(self, steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> Replay:
        return _TightReplay(self, steps, given, fixed)

    def flush(self) -> None:
        if self._has_writes and self._pass is None:
            self._begin()
        self._submit()

    def synchronize(self) -> None:
        self.flush()
        with uninterrupted():
            self._device.wait()
        self._went_idle()

    def close(self) -> None:
        if self._device.lost:
            return
        self.synchronize()
        with uninterrupted():
            for key in list(self._groups):
                self._drop_group(key)
            self._transfers.close()
            if self._timestamps:
                self._timestamps.close()
            lib.wgpuBufferRelease(self._ring)
            self._device.lose("it was closed")
            lib.wgpuQueueRelease(self._device.queue)
            lib.wgpuDeviceRelease(self._device.handle)

    def _begin(self, descriptor: Any = NULL) -> None:
        self._submit()
        with uninterrupted():
            self._encoder = lib.wgpuDeviceCreateCommandEncoder(self._device.handle, NULL)
            self._pass = lib.wgpuCommandEncoderBeginComputePass(self._encoder, descriptor)
            self._room = self._batch

    def _submit(self) -> None:
        device = self._device
        if self._pass is None or device.lost:
            self._pass = None
            device.check("go on")
            return
        with uninterrupted():
            ended, self._pass = self._pass, None
            lib.wgpuComputePassEncoderEnd(ended)
            lib.wgpuComputePassEncoderRelease(ended)
            if used := min(self._cursor, _RING_BYTES):
                lib.wgpuQueueWriteBuffer(device.queue, self._ring, 0, ffi.from_buffer(self._uniforms), used)
            self._cursor = self._room = 0
            self._has_writes = False
            self._batch = min(2 * self._batch, _LARGEST_BATCH)
            self._in_flight.append(device.submit(self._encoder))
            self.submissions += 1
            if len(self._in_flight) > _MOST_IN_FLIGHT:
                device.wait(self._in_flight.popleft())

    def _went_idle(self) -> None:
        self._in_flight.clear()
        self._batch, self._room, self._has_writes = _FIRST_BATCH, 0, False

    def _make_group(self, key: _GroupKey) -> Any:
        layout: Layout = key[0]
        buffers: tuple[Buffer, ...] = key[2:]
        most = self.target.limits.max_binding_bytes // 16 * 16
        entries = [
            {"binding": n, "buffer": buffer.handle, "offset": start, "size": min(buffer.size - start, most)}
            for n, (buffer, start) in enumerate(zip(buffers, key[1] or (0,) * len(buffers), strict=True))
        ]
        if layout.uniform_bytes:
            entries.append({"binding": len(entries), "buffer": self._ring, "size": layout.uniform_bytes})
        native = ffi.new("WGPUBindGroupEntry[]", entries)
        fields = {"layout": layout.group, "entryCount": len(entries), "entries": native}
        with uninterrupted():
            self._device.check("bind buffers")
            if len(self._groups) >= _MOST_BIND_GROUPS:
                self._drop_group(next(iter(self._groups)))
            group = lib.wgpuDeviceCreateBindGroup(self._device.handle, ffi.new("WGPUBindGroupDescriptor *", fields))
            self._device.check("bind buffers")
            self._groups[key] = group
            for buffer in buffers:
                buffer.groups.add(key)
        return group

    def _drop_group(self, key: _GroupKey) -> None:
        for buffer in key[2:]:
            buffer.groups.discard(key)
        lib.wgpuBindGroupRelease(self._groups.pop(key))

    def _subgroup_width(self) -> int:
        emit, out = Emitter(), ShaderBuffer("width", i32, access="write")
        with emit.when(emit.op("eq", emit.builtin("thread"), 0)):
            emit.store(out, emit.const(0, i32), emit.builtin("subgroup_width"))
        buffer, width = self.allocate(16), np.zeros(1, np.int32)
        self.launch(self.build(Shader("subgroup_width", 64, [out], [], [], emit.root)), [buffer], None, b"", 1, 1)
        self.read(buffer, 0, width.view(np.uint8))
        self.free(buffer)
        return int(width[0])


class _TightReplay(Replay):
    """WebGPU cannot run a command buffer twice, so this encodes anew, with all else worked out before."""

    def __init__(self, backend: WebGpuBackend, steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> None:
        super().__init__(backend.launch, steps, given, fixed)
        self._backend = backend
        self._commands: list[list[Any]] = []
        """The key of its bind group, its pipeline unless that is set, its uniforms' offset, and its grid."""
        self._batches: list[tuple[list[list[Any]], bytearray]] = []
        self._places: list[tuple[bytearray, int]] = []
        room, bound = 0, None
        for pipeline, buffers, starts, uniforms, x, y in self._ready:
            size = pipeline.layout.uniform_bytes
            if room <= 0 or len(self._batches[-1][1]) + size > _RING_BYTES:
                # The first batches are short, so that the device works while the rest are encoded.
                room, bound = min(_FIRST_REPLAYED << len(self._batches), _LARGEST_BATCH), None
                self._batches.append(([], bytearray()))
            commands, block = self._batches[-1]
            key = (pipeline.layout, starts and tuple(starts), *buffers)
            offset = ffi.new("uint32_t[1]", [len(block)]) if size else NULL
            commands.append([key, None if pipeline is bound else pipeline.handle, int(size > 0), offset, x, y])
            self._commands.append(commands[-1])
            self._places.append((block, len(block)))
            block += uniforms.ljust(size + -size % backend._alignment, b"\0")
            room, bound = room - 1 - x * y // _GROUPS_PER_LAUNCH, pipeline

    def run(self, buffers: Sequence[Any], words: bytes) -> None:
        backend, launches = self._backend, self.launches(buffers, words)
        if len(launches) < _FIRST_REPLAYED:  # So few are better off sharing a submission with other work.
            for arguments in launches:
                backend.launch(*arguments)
            return
        for n, _ in self._changing:
            (_, bound, _, uniforms, _, _), (block, at), command = launches[n], self._places[n], self._commands[n]
            command[0] = (*command[0][:2], *bound)
            block[at : at + len(uniforms)] = uniforms
        groups = backend._groups
        with uninterrupted():
            for commands, block in self._batches:
                backend._begin()
                encoder, backend._cursor = backend._pass, len(block)
                backend._uniforms[: len(block)] = block
                for key, pipeline, count, offset, x, y in commands:
                    if pipeline is not None:
                        _set_pipeline(encoder, pipeline)
                    _set_bind_group(encoder, 0, groups.get(key) or backend._make_group(key), count, offset)
                    _dispatch(encoder, x, y, 1)
            backend._submit()
