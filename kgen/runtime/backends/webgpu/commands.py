"""The queue: launches gather in one compute pass, which is submitted when its budget is used up or a result is read."""

from typing import Any

from kgen.interrupts import uninterrupted
from kgen.ir.types import round_up
from kgen.runtime.backends.backend import SUBMISSION_WEIGHT, WEIGHT_PER_SECOND, WORD_BYTES
from kgen.runtime.backends.webgpu.device import WgpuDevice
from kgen.runtime.backends.webgpu.native import NULL, Usage, ffi, lib

UNIFORM_BYTES = 64 << 10
"""Room for the uniforms of one submission's launches."""

_FIRST_BUDGET = 2
"""The weight of the first submission to an idle device, which is small so that the device starts at once.

The budget then doubles with each submission, up to SUBMISSION_WEIGHT.
"""
_GROUPS_PER_WEIGHT = 4096
"""Shaders that were read from a bundle may have no estimate, so a launch also weighs 1 for each so many workgroups."""
_MOST_IN_FLIGHT = 64
"""Submissions that the host may be ahead of the device. Each holds memory in wgpu until it is done."""
_MOST_UNSUBMITTED_WRITES = 128
"""wgpu holds a staging buffer for each small write until the next submission."""


def weight_of(groups: int, seconds: float) -> float:
    """Gives how much of a submission's budget a launch uses."""
    return max(1 + groups // _GROUPS_PER_WEIGHT, seconds * WEIGHT_PER_SECOND)


class Queue:
    """Records launches and copies, and submits them in batches."""

    def __init__(self, device: WgpuDevice) -> None:
        self._device = device
        self._encoder: Any = None
        self.compute_pass: Any = None
        """The pass that launches are being recorded into, or None."""
        self._budget: float = 0
        self._next_budget = _FIRST_BUDGET
        self._unsubmitted_writes = 0
        # One buffer serves every submission, since the queue orders each upload after the submission before.
        self.uniform_buffer = device.create_buffer(UNIFORM_BYTES, Usage.UNIFORM | Usage.COPY_DST)
        self.uniforms = bytearray(UNIFORM_BYTES)
        self.uniform_bytes = 0
        """How much of `uniforms` the open pass has used."""
        self._uniform_pointer = ffi.from_buffer(self.uniforms)

    def begin(self, descriptor: Any = NULL) -> None:
        """Submits the open pass, if there is one, and opens another."""
        self.submit()
        # These report no errors until the encoder is finished. An interrupt between them leaks one empty encoder.
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device.handle, NULL)
        compute_pass = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
        self._encoder, self.compute_pass, self._budget = encoder, compute_pass, self._next_budget

    def spend(self, weight: float) -> None:
        """Counts a launch against the open submission's budget, and submits once that is used up."""
        self._budget -= weight
        if self._budget <= 0:
            self.submit()

    def submit(self) -> None:
        """Submits the open pass, if there is one. It waits first if the host is far ahead of the device."""
        device = self._device
        if self.compute_pass is None or device.lost:
            device.check("go on")
            return
        with uninterrupted():
            self._next_budget = min(2 * self._next_budget, SUBMISSION_WEIGHT)
            self.submit_encoder(self.take_encoder())
            if device.submitted - device.completed > _MOST_IN_FLIGHT:
                device.wait(device.submitted - _MOST_IN_FLIGHT)

    def take_encoder(self) -> Any:
        """Ends the open pass, and gives its encoder or else a new one. The caller submits it, uninterrupted."""
        device = self._device
        device.check("go on")
        if self.compute_pass is None:
            return lib.wgpuDeviceCreateCommandEncoder(device.handle, NULL)
        lib.wgpuComputePassEncoderEnd(self.compute_pass)
        lib.wgpuComputePassEncoderRelease(self.compute_pass)
        if used := min(self.uniform_bytes, UNIFORM_BYTES):
            lib.wgpuQueueWriteBuffer(device.queue, self.uniform_buffer, 0, self._uniform_pointer, used)
        self.compute_pass, self.uniform_bytes = None, 0
        return self._encoder

    def submit_encoder(self, encoder: Any) -> None:
        self._unsubmitted_writes = 0
        self._device.submit(encoder)

    def copy(self, source: Any, source_offset: int, target: Any, target_offset: int, size: int) -> None:
        """Submits the open pass and then a copy, as one submission. The caller holds interrupts back."""
        encoder, size = self.take_encoder(), round_up(size, WORD_BYTES)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source, source_offset, target, target_offset, size)
        self.submit_encoder(encoder)

    def write(self, buffer: Any, words: bytes) -> None:
        """Queues a small write to the start of a buffer. wgpu puts it before all that is not yet submitted."""
        with uninterrupted():
            self.submit()
            lib.wgpuQueueWriteBuffer(self._device.queue, buffer, 0, words, len(words))
            self._device.check("upload data")
            self._unsubmitted_writes += 1
            if self._unsubmitted_writes > _MOST_UNSUBMITTED_WRITES:
                self.flush()

    def flush(self) -> None:
        """Submits all launches and writes."""
        if self._unsubmitted_writes and self.compute_pass is None:
            self.begin()
        self.submit()

    def synchronize(self) -> None:
        with uninterrupted():
            self.flush()
            self._device.wait(self._device.submitted)
        self.note_idle()

    def note_idle(self) -> None:
        self._next_budget = _FIRST_BUDGET

    def close(self) -> None:
        lib.wgpuBufferRelease(self.uniform_buffer)
