"""An open wgpu device, its errors, and waiting for it.

wgpu reports through callbacks, which it calls from inside its own functions. cffi swallows what a signal handler raises
in a callback, and the report is lost with it. So every call to wgpu that can report is made `uninterrupted`; only those
that record a launch are not.
"""

import threading
from collections.abc import Callable
from typing import Any

from kgen.errors import DeviceError
from kgen.runtime.backends.backend import Adapter
from kgen.runtime.backends.waiting import Waiter
from kgen.runtime.backends.webgpu.instance import FEATURES, NativeAdapter
from kgen.runtime.backends.webgpu.native import AT_ONCE, NULL, ffi, lasting_callback, lib, text_of


class _Reports(threading.local):
    """The errors that wgpu has reported to this thread, each as its kind and its text."""

    def __init__(self) -> None:
        self.errors: list[tuple[int, str]] = []


class WgpuDevice:
    """A device and its queue. `check` turns the errors that wgpu has reported into exceptions.

    Nothing that failed may reach a submission: wgpu-native would end the process.
    """

    handle: Any
    queue: Any
    has_timestamps = False

    def __init__(self, adapter: Adapter) -> None:
        self.name = adapter.name
        self.lost: str | None = None
        """Why the device can no longer be used, if it cannot."""
        self.reports = _Reports()
        self.submitted = 0
        self.completed = 0
        """Counts of submissions. The device finishes them in order."""
        self.waiter = Waiter(adapter, lambda: self.completed)
        on_done = lasting_callback("WGPUQueueWorkDoneCallback", self._count_completed)
        self._on_done = ffi.new("WGPUQueueWorkDoneCallbackInfo *", {"mode": AT_ONCE, "callback": on_done})

    def _count_completed(self, *_: object) -> None:
        self.completed += 1

    def lose(self, reason: str) -> None:
        self.lost = self.lost or _one_line(reason) or "the driver gave no reason"

    def check(self, doing: str) -> None:
        """Raises a DeviceError if the device is lost, or wgpu has reported an error since the last check."""
        if not (self.reports.errors or self.lost):
            return
        errors, self.reports.errors = self.reports.errors, []
        if self.lost:
            remedy = "Its arrays are gone. Restart the process to use it again."
            raise DeviceError(f"the device {self.name} is lost: {self.lost}", remedy=remedy)
        kind, text = errors[0]
        if kind == lib.WGPUErrorType_OutOfMemory or "not enough memory" in text.lower():
            remedy = "Let go of arrays that are no longer needed, or split the work."
            raise DeviceError(f"{self.name} is out of memory, and cannot {doing}", remedy=remedy)
        raise DeviceError(f"wgpu cannot {doing} on {self.name}: {_one_line(text)}")

    def create_buffer(self, size: int, usage: int) -> Any:
        self.check("allocate memory")
        descriptor = ffi.new("WGPUBufferDescriptor *", {"usage": usage, "size": size})
        handle = lib.wgpuDeviceCreateBuffer(self.handle, descriptor)
        try:
            self.check(f"allocate {size} bytes")
        except DeviceError:
            lib.wgpuBufferRelease(handle)
            raise
        return handle

    def submit(self, encoder: Any) -> None:
        """Submits what an encoder has recorded, and releases the encoder."""
        commands = lib.wgpuCommandEncoderFinish(encoder, NULL)
        try:
            self.check("run queued work")
            lib.wgpuQueueSubmit(self.queue, 1, [commands])
            lib.wgpuQueueOnSubmittedWorkDone(self.queue, self._on_done[0])
            self.submitted += 1
        except DeviceError as error:
            # Arrays now hold something other than what their kernels would have written.
            self.lose(error.message)
            raise
        finally:
            lib.wgpuCommandBufferRelease(commands)
            lib.wgpuCommandEncoderRelease(encoder)

    def wait(self, submission: int) -> None:
        """Waits until the device has finished so many submissions."""
        self.wait_until(lambda: self.completed >= submission)

    def wait_until(self, has_happened: Callable[[], bool]) -> None:
        """Polls until a callback has made `has_happened` true. wgpu's own wait has no deadline, and ignores Ctrl-C."""

        def is_done() -> bool:
            lib.wgpuDevicePoll(self.handle, False, NULL)
            return has_happened() or bool(self.lost)

        self.check("wait")
        if not has_happened():
            self.waiter.wait(is_done)
        self.check("wait")


class OwnDevice(WgpuDevice):
    """A device that kgen opens itself, with the adapter's full limits and every feature that shaders use."""

    def __init__(self, native: NativeAdapter) -> None:
        super().__init__(native.adapter)
        self.has_timestamps = bool(lib.wgpuAdapterHasFeature(native.handle, lib.WGPUFeatureName_TimestampQuery))
        wanted = [code for feature, code in FEATURES.items() if feature in native.target.features]
        if self.has_timestamps:
            wanted.append(lib.WGPUFeatureName_TimestampQuery)
        features = ffi.new("WGPUFeatureName[]", wanted)
        descriptor = {
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": native.limits,
            "deviceLostCallbackInfo": {
                "mode": AT_ONCE,
                "callback": lasting_callback("WGPUDeviceLostCallback", self._on_lost),
            },
            "uncapturedErrorCallbackInfo": {
                "callback": lasting_callback("WGPUUncapturedErrorCallback", self._on_error)
            },
        }
        self.handle, self._refusal = NULL, "it gave no answer"
        on_open = lasting_callback("WGPURequestDeviceCallback", self._on_open)
        request = ffi.new("WGPURequestDeviceCallbackInfo *", {"mode": AT_ONCE, "callback": on_open})
        lib.wgpuAdapterRequestDevice(native.handle, ffi.new("WGPUDeviceDescriptor *", descriptor), request[0])
        if not self.handle:
            raise DeviceError(f"wgpu cannot open {self.name}: {_one_line(self._refusal)}")
        self.queue = lib.wgpuDeviceGetQueue(self.handle)

    def _on_open(self, status: int, handle: Any, message: Any, *_: object) -> None:
        self.handle, self._refusal = handle, text_of(message)

    def _on_lost(self, device: Any, reason: int, message: Any, *_: object) -> None:
        self.lose(text_of(message))

    def _on_error(self, device: Any, kind: int, message: Any, *_: object) -> None:
        self.reports.errors.append((kind, text_of(message)))


def _one_line(text: str) -> str:
    return " ".join(text.split())
