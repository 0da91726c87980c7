"""One open wgpu device, behind the interface that all backends share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kgen.errors import ShaderRefused
from kgen.interrupts import uninterrupted
from kgen.ir.target import Target
from kgen.ir.thread import Shader
from kgen.ir.uniformity import needed_shared_bytes
from kgen.runtime.backends import probes
from kgen.runtime.backends.backend import Backend, Bytes, Replay, Step
from kgen.runtime.backends.vendors import adjusted
from kgen.runtime.backends.webgpu.bindings import BindGroups, WgpuBuffer
from kgen.runtime.backends.webgpu.commands import UNIFORM_BYTES, Queue, weight_of
from kgen.runtime.backends.webgpu.device import WgpuDevice
from kgen.runtime.backends.webgpu.instance import NARROWEST_SUBGROUP, NativeAdapter
from kgen.runtime.backends.webgpu.native import NULL, Usage, dispatch, ffi, lib, set_bind_group, set_pipeline
from kgen.runtime.backends.webgpu.pipelines import Pipeline, Pipelines
from kgen.runtime.backends.webgpu.replays import FIRST_BATCH_WEIGHT, BatchedReplay
from kgen.runtime.backends.webgpu.timestamps import Timestamps
from kgen.runtime.backends.webgpu.transfers import Transfers

_PROBE_THREADS = 128
"""The widest subgroup that WebGPU allows."""

_log = logging.getLogger("kgen.wgpu")


class WebGpuBackend(Backend):
    """The backend for wgpu. It is made with interrupts held back."""

    builds_in_parallel = True

    def __init__(self, native: NativeAdapter, device: WgpuDevice) -> None:
        self.adapter, self.target = native.adapter, adjusted(native.target, native.adapter)
        self._device, self.has_timestamps = device, device.has_timestamps
        self._queue = Queue(device)
        self._pipelines = Pipelines(device, native.limits.minUniformBufferOffsetAlignment)
        self._transfers = Transfers(device, self._queue)
        self._groups = BindGroups(device, self._queue.uniform_buffer, self.target.limits.max_binding_bytes)
        self._timestamps: Timestamps | None = None
        self._offset = ffi.new("uint32_t[1]")
        if not self._passes(probes.judge_unpacking, probes.unpacking_shader()):
            self.target = replace(self.target, flushes_halves=True)
        # WGSL leaves the rounding to the driver.
        if self._passes(probes.judge_packing, probes.packing_shader()):
            self.target = replace(self.target, features=self.target.features | {"half_rounding"})
        if "subgroups" in self.target.features:
            self.target = self._with_probed_subgroups(native.narrowest_subgroup)
        device.waiter.is_probing = False

    def _passes(self, judge: Callable[[Backend, Shader], None], probe: Shader) -> bool:
        try:
            judge(self, probe)
        except probes.ProbeError as error:
            _log.info("%s: %s", self.adapter.name, error)
            return False
        return True

    def _with_probed_subgroups(self, narrowest: int | None) -> Target:
        """Gives the target with its subgroups' width, which wgpu does not report, or without them if they misbehave.

        WGSL does not say which threads make a subgroup, so that is probed too.
        """
        target = self.target
        threads = min(_PROBE_THREADS, target.limits.max_threads)

        def probe(width: int) -> int:
            masks = probes.shuffle_masks(width)
            return probes.judge_lanes(self, masks, probes.lane_shader(threads, masks))

        try:
            width = probe(narrowest or probe(NARROWEST_SUBGROUP))
        except (probes.ProbeError, ShaderRefused) as error:
            _log.warning("%s: not using subgroups: %s", self.adapter.name, error)
            return replace(target, features=target.features - {"subgroups"})
        return replace(target, limits=replace(target.limits, subgroup_width=narrowest or width))

    def allocate(self, size: int) -> WgpuBuffer:
        with uninterrupted():
            return WgpuBuffer(self._device.create_buffer(size, Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST), size)

    def free(self, buffer: WgpuBuffer) -> None:
        with uninterrupted():
            self._groups.forget(buffer)
            lib.wgpuBufferRelease(buffer.handle)

    def write(self, buffer: WgpuBuffer, data: Bytes) -> None:
        self._transfers.write(buffer.handle, data)

    def read(self, buffer: WgpuBuffer, offset: int, out: Bytes) -> None:
        self._transfers.read(buffer.handle, offset, out)

    def build(self, shader: Shader) -> Pipeline:
        # Past these limits, some drivers compute wrong results and Metal skips the dispatch. wgpu does not notice.
        limits = self.target.limits
        if (used := needed_shared_bytes(shader)) > limits.shared_bytes:
            most = limits.shared_bytes
            raise ShaderRefused(f"{shader.name} takes {used} bytes of shared memory, and the limit is {most}")
        if shader.threads > limits.max_threads:
            raise ShaderRefused(f"{shader.name} has {shader.threads} threads, and the limit is {limits.max_threads}")
        if len(shader.buffers) > limits.max_bindings:
            used, most = len(shader.buffers), limits.max_bindings
            raise ShaderRefused(f"{shader.name} has {used} bindings, and the limit is {most}")
        return self._pipelines.build(shader)

    def launch(
        self,
        pipeline: Pipeline,
        buffers: Sequence[WgpuBuffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
        seconds: float = 0.0,
    ) -> None:
        self._record_launch(pipeline, buffers, starts, uniforms, x, y)
        self._queue.spend(weight_of(x * y, seconds))

    def _record_launch(
        self,
        pipeline: Pipeline,
        buffers: Sequence[WgpuBuffer],
        starts: Sequence[int] | None,
        uniforms: bytes,
        x: int,
        y: int,
    ) -> None:
        """Records a dispatch. Each sets all its own state, so one that a signal handler cuts short is harmless."""
        queue, layout = self._queue, pipeline.layout
        group = self._groups[layout, tuple(starts) if starts else None, *buffers]
        if queue.compute_pass is None or queue.uniform_bytes + layout.uniform_bytes > UNIFORM_BYTES:
            queue.begin()
        compute_pass = queue.compute_pass
        set_pipeline(compute_pass, pipeline.handle)
        if uniforms:
            self._offset[0] = at = queue.uniform_bytes
            queue.uniforms[at : at + len(uniforms)] = uniforms
            queue.uniform_bytes = at + layout.uniform_stride
            set_bind_group(compute_pass, 0, group, 1, self._offset)
        else:
            set_bind_group(compute_pass, 0, group, 0, NULL)
        dispatch(compute_pass, x, y, 1)

    def launch_timed(self, *arguments: Any) -> None:
        if not self.has_timestamps:
            super().launch_timed(*arguments)
            return
        *recorded, _seconds = arguments
        self._timestamps = self._timestamps or Timestamps(self._device, self._queue, self._transfers)
        self._timestamps.time(partial(self._record_launch, *recorded))

    def take_times(self) -> list[float]:
        return self._timestamps.take() if self._timestamps else super().take_times()

    def record(self, steps: Sequence[Step], given: int, fixed: Sequence[Any]) -> Replay:
        if len(steps) < FIRST_BATCH_WEIGHT:  # So few are better off sharing a submission with other work.
            return super().record(steps, given, fixed)
        return BatchedReplay(self.launch, steps, given, fixed, self._queue, self._groups)

    def flush(self) -> None:
        self._queue.flush()

    def synchronize(self) -> None:
        self._queue.synchronize()

    def close(self) -> None:
        device = self._device
        if device.lost:
            return
        with uninterrupted():
            self.synchronize()
            for part in self._groups, self._transfers, self._timestamps, self._queue:
                if part is not None:
                    part.close()
            device.lose("it was closed")
            lib.wgpuQueueRelease(device.queue)
            lib.wgpuDeviceRelease(device.handle)
